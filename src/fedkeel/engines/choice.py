"""Which engine runs a problem, and in which kind of number."""

import copy
import pkgutil
from collections.abc import Callable
from fractions import Fraction
from numbers import Integral
from typing import Any, TypeVar

import jax
import numpy as np

from fedkeel.engines.engine import Engine
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.local_work import LocalWork
from fedkeel.problems import arrays
from fedkeel.problems.problem import Problem
from fedkeel.values import Value, check_choice, is_number

V = TypeVar("V", bound=Value)

MOST_EAGER_CLIENTS = 1000  # on which a method of few rounds ends before it would have been compiled

ENGINES = {
    "compiled": "fedkeel.engines.compiled:CompiledEngine",
    "eager": "fedkeel.engines.eager:EagerEngine",
    "exact": "fedkeel.engines.eager:ExactEngine",
    "torch": "fedkeel.engines.pytorch:TorchEngine",
    "torch-batched": "fedkeel.engines.pytorch_batched:BatchedTorchEngine",
}
IN_TORCH = ("torch", "torch-batched")


def default_engine(problem: Problem, method: Method, start: Any = None) -> str:
    """The exact engine if there are fractions and no floats, and otherwise the one that suits the problem."""
    if problem.objective.rational and method.rational and not arrays.has_floats(problem.clients[0]):
        settings = [v for value in (method, problem.objective) for v in vars(value).values() if is_number(v)]
        numbers = problem.clients, problem.sizes, start, settings
        if arrays.has_fractions(numbers) and not arrays.has_floats(numbers):
            return "exact"
    engine = problem.objective.engine(problem)
    in_numpy = not problem.objective.jittable and len(problem) <= MOST_EAGER_CLIENTS
    return "eager" if engine == "compiled" and method.brief and in_numpy else engine


def connect(
    problem: Problem,
    method: Method,
    engine: str | type[Engine] | None = None,
    seed: int = 0,
    clients_per_round: int | None = None,
) -> Engine:
    """An engine for the problem, with the problem and the method in the numbers that it computes in."""
    if problem.connect is not None:
        return problem.connect(problem, in_floats(method), seed, clients_per_round)
    problem.recheck()
    engine = engine or problem.objective.engine(problem)
    if engine == "exact":
        if not method.rational:
            raise InputError(
                f"{type(method).__name__} needs floating-point arithmetic, so it cannot run exactly"
            )
        problem, method = problem.in_fractions(), _converted(method, Fraction)
        problem = problem.replaced(objective=_converted(problem.objective, Fraction))
    else:
        method = in_floats(method)
        if problem.objective.rational and arrays.has_fractions((problem.clients, problem.sizes)):
            clients, sizes = jax.tree.map(lambda v: np.asarray(v, float), (problem.clients, problem.sizes))
            problem = problem.replaced(clients=clients, sizes=sizes, cache={})
        batch_size = (method.local_work or LocalWork()).batch_size
        problem = problem.replaced(objective=in_floats(problem.objective).after_batches_of(batch_size))
    if engine == "compiled" and (needed := problem.objective.engine(problem)) != "compiled":
        raise InputError(f"this problem cannot be compiled whole; it runs on the {needed} engine")
    if engine in IN_TORCH and problem.objective.engine(problem) not in IN_TORCH:
        raise InputError(f"the {engine} engine runs problems from fk.from_torch(..., compile=False)")
    if not callable(engine):
        check_choice("engine", engine, ENGINES)
        return pkgutil.resolve_name(ENGINES[engine])(problem, method, seed, clients_per_round)
    return engine(problem, method, seed, clients_per_round)


def in_floats(value: V) -> V:
    return _converted(value, float)


def _converted(value: V, kind: Callable[[Any], Any]) -> V:
    value = copy.copy(value)
    for name, field in list(vars(value).items()):
        if isinstance(field, Value):
            vars(value)[name] = _converted(field, kind)
        elif is_number(field) and not isinstance(field, Integral):
            vars(value)[name] = kind(field if isinstance(field, Fraction) else float(field))
    return value
