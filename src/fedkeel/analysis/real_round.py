"""The round on the real losses, for methods whose clients remember nothing.

Such a client cannot cancel its own gradient, so it walks away even from the minimiser. It meets other
curvature on the way, which changes the derivative, and the server settles elsewhere.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from fedkeel.analysis.curvature import Curvature, rounding
from fedkeel.analysis.derivative import Derivative
from fedkeel.analysis.frozen import ROUND, ExactGradients, System
from fedkeel.driver.stopping import is_built_in
from fedkeel.engines.choice import connect
from fedkeel.engines.engine import Engine
from fedkeel.errors import NonFiniteReply
from fedkeel.methods.base import Method
from fedkeel.methods.local import LocalMethod
from fedkeel.methods.local_work import LocalWork
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, on_host

MOST_REMOTE_SIZE = 64  # a derivative takes two exchanges for each number in the state
MOST_EAGER_STEPS = 400  # in one round, of which a verdict takes some dozens
REACH = 2e-6  # of a central difference: its errors from rounding and from curvature are then near 1e-10
DIFFERENCE_ERROR = 1e-9
MOST_ROUNDS = 100
SECANTS = 24


def has_exact_rounds(problem: Problem) -> bool:
    """Whether real rounds are to be had in the numbers that a derivative takes."""
    return problem.simulated or (problem.has_closed_form_hessian and problem.start.size <= MOST_REMOTE_SIZE)


def _engine(problem: Problem, method: Method) -> Engine:
    work = method.local_work or LocalWork()
    many = len(problem) * (work.local_steps or 1) > MOST_EAGER_STEPS and work.batch_size is None
    quick = many and is_built_in(method) and problem.has_closed_form_hessian
    return connect(problem, method, None if quick else ExactGradients)


class RealDerivative:
    """Like the `Derivative` that it is given, but along the clients' real paths from the model."""

    def __init__(self, curvature: Curvature, frozen: Derivative) -> None:
        self.problem, self.method, self.layout = curvature.problem, frozen.method, frozen.layout
        self.size, self.model_size = frozen.size, frozen.model_size
        self.engine = _engine(self.problem, self.method)
        first = System.of(on_host(self.method.start(self.engine, curvature.at)), frozen.rest.memory)
        self.base = jax.tree.map(lambda now, later: now if _is_float(now) else later, first, frozen.rest)
        self.reach = REACH * (1 + float(np.abs(curvature.at.flat()).max()))

    def _round(self, engine: Engine, system: System) -> System:
        engine.begin(ROUND)
        return System.of(on_host(self.method.round(engine, system.state)[0]), system.memory)

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        layout = self.layout
        if self.problem.has_closed_form_hessian:  # smooth and in float64, and it works across real sites too
            reach = self.reach / (np.abs(vector).max() or 1)
            ends = [
                self._round(self.engine, layout.shifted(self.base, by * vector)) for by in (reach, -reach)
            ]
            return (layout.flat(ends[0]) - layout.flat(ends[1])) / (2 * reach)

        leaves, structure = jax.tree.flatten(self.base)
        chosen = [i for part in layout.scales for i in layout.parts[part]]
        zero = jax.tree.map(np.zeros_like, self.base)
        along = jax.tree.leaves(layout.shifted(zero, vector))

        def put(others: list[Any], values: list[Any]) -> System:
            given = dict(zip(chosen, values, strict=True))
            return jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(others)])

        def round_(values: list[Any]) -> list[Any]:
            after = jax.tree.leaves(self._round(_engine(self.problem, self.method), put(leaves, values)))
            return [after[i] for i in chosen]

        primals = [np.asarray(leaves[i]) for i in chosen]
        tangents = [np.asarray(along[i], value.dtype) for i, value in zip(chosen, primals, strict=True)]
        with jax.enable_x64(self.problem.double):
            return layout.flat(put(jax.tree.leaves(zero), on_host(jax.jvp(round_, [primals], [tangents])[1])))


def _is_float(leaf: Any) -> bool:
    return np.asarray(leaf).dtype.kind == "f"


def fixed_point(problem: Problem, method: Method, start: Vector) -> Vector | None:
    """The model that a round leaves where it is, by Anderson's method; None if none was found."""
    if isinstance(method, LocalMethod) and method.optimizer is not None:
        method = method.without_optimizer()
    if (work := method.local_work) and work.batch_size and not work.local_epochs:
        method = method.with_local_work(batch_size=None)  # the same steps, in a form that compiles
    engine = _engine(problem, method)

    def move(x: np.ndarray) -> np.ndarray:
        model = start.like(x)
        engine.begin(0)
        state = method.start(engine, model)
        engine.begin(ROUND)
        return on_host(method.round(engine, state)[0].model - model).flat().astype(float)

    x = start.flat().astype(float)
    points: list[np.ndarray] = []
    moves: list[np.ndarray] = []
    secants = start.size if start.size <= 4 * SECANTS else SECANTS
    try:
        first = np.linalg.norm(latest := move(x))
        for _ in range(MOST_ROUNDS + 2 * secants):
            if np.linalg.norm(latest) <= rounding(start) * (100 * first + np.linalg.norm(x)):
                return start.like(x)
            points, moves = [*points[-secants:], x], [*moves[-secants:], latest]
            steps, changes = np.diff(points, axis=0), np.diff(moves, axis=0)
            lengths = np.linalg.norm(changes, axis=1) + np.finfo(float).tiny
            mix = np.linalg.lstsq(changes.T / lengths, latest, rcond=1e-8)[0] / lengths
            x = x + latest - mix @ (steps + changes)
            latest = move(x)
    except (NonFiniteReply, np.linalg.LinAlgError):
        pass
    return None
