"""Noticing random numbers that a user's Python draws, which a trace would draw once and keep."""

import gc
import pickle
import random
import re
import sys
from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from fedkeel.errors import InputError
from fedkeel.problems.arrays import digest
from fedkeel.vector import Array

GENERATORS = {random.Random, np.random.Generator, np.random.RandomState}


class DrawsInTrace(InputError, jax.errors.JAXTypeError):
    """As for any code that JAX cannot trace, a run goes on to an engine that needs no trace."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)  # JAX's own would add a link to its manual


def moves_a_generator(work: Callable[[], object]) -> bool:
    """Whether `work` draws from a generator of Python or NumPy, whoever holds it, or from PyTorch's own."""
    generators = [thing for thing in gc.get_objects() if type(thing) in GENERATORS]

    def states() -> bytes:
        torch = sys.modules.get("torch")
        return pickle.dumps((generators, torch and torch.get_rng_state().numpy()))

    before = states()
    work()
    return states() != before


def held_by(traced: ClosedJaxpr) -> list[Array]:
    """The outside arrays that a trace has read."""
    concrete = (value for value in traced.consts if not isinstance(value, jax.core.Tracer))
    return [jax.random.key_data(value) if is_key(value) else value for value in concrete]


def numbers_in(traced: ClosedJaxpr) -> str:
    """A digest of those, and of its literals."""
    return digest((re.findall(r"([-+.\de]+|True|False):\w+\[\]", str(traced)), held_by(traced)))


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_traceable(function: Callable[[], object], name: str) -> None:
    """Refuse one that moves a generator, or that holds other numbers in a second trace, as a new one's."""
    seen: set[str] = set()

    def trace_twice() -> None:
        for _ in range(2):  # each with a new function, since JAX keeps traces by function
            seen.add(numbers_in(jax.make_jaxpr(lambda: function())()))

    if moves_a_generator(trace_twice) or len(seen) > 1:
        raise DrawsInTrace(
            f"{name} draws random numbers outside JAX, and compiling it would keep one draw for good; "
            "leave out engine=, or draw from jax.random.key(site.key) or jax.random.key(clients.key)"
        )
