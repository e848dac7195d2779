"""The divisors of a JAX loss, found by running only the part of its program that no parameter enters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedkeel.problems.divisor import Divisors, one_rows_part
from fedkeel.vector import Array, Batch, Scalar, Vector

BLOCK = 256  # rows at a time, so that clients of all sizes share one compilation


class Known(NamedTuple):
    value: Array
    from_rows: bool


@dataclass(frozen=True, eq=False)
class JaxDivisors(Divisors):
    loss: Callable[[Vector, Batch], Scalar]
    x: Vector

    def of_batch(self, batch: Batch) -> np.ndarray:
        with jax.enable_x64(self.x.double):
            traced = jax.jit(self._found).trace(batch)
            return np.array(traced.lower().compile()(batch) if traced.out_info else [], float)

    def of_rows(self, client: Batch, which: int) -> np.ndarray:
        rows = len(jax.tree.leaves(client)[0])
        places = np.arange(-(-rows // BLOCK) * BLOCK).reshape(-1, BLOCK) % rows
        with jax.enable_x64(self.x.double):
            blocks = [self._by_row(jax.tree.map(lambda v, at=at: v[at], client), which) for at in places]
        return np.concatenate(blocks, dtype=float)[:rows]

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _by_row(self, block: Batch, which: int) -> Array:
        def part(row: Batch) -> Scalar:
            return one_rows_part(
                lambda n: self._found(jax.tree.map(lambda v: jnp.stack([v] * n), row))[which]
            )

        return jax.vmap(part)(block)

    def follow_the_model(self, batch: Batch) -> bool:
        with jax.enable_x64(self.x.double):
            return any(by is None for by in jax.eval_shape(self._all, batch))

    def _found(self, batch: Batch) -> list[Scalar]:
        return [by for by in self._all(batch) if by is not None]

    def _all(self, batch: Batch) -> list[Scalar]:
        """The divisors, with None for each that a parameter moves."""
        found: list[Scalar] = []
        inputs = [None] * len(self.x.leaves) + [Known(column, True) for column in jax.tree.leaves(batch)]
        _run(jax.make_jaxpr(self.loss)(self.x, batch), inputs, found)
        return found[::-1]


def _run(program: core.ClosedJaxpr, inputs: list[Known | None], found: list[Scalar]) -> list[Known | None]:
    """The program's outputs, with None for whatever depends on a parameter. Divisors join `found`."""
    jaxpr = program.jaxpr
    constants = [Known(value, False) for value in program.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variables: list) -> list[Known | None]:
        return [Known(v.val, False) if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        known = [operand for operand in operands if operand is not None]
        if primitive is jax.lax.div_p and (by := operands[1]) and by.from_rows and np.size(by.value) == 1:
            found.append(jnp.reshape(by.value, ()))
        elif primitive is jax.lax.div_p and operands[1] is None:
            found.append(None)
        if primitive.name == "jit":
            results = _run(equation.params["jaxpr"], operands, found)
        elif len(known) < len(operands) or equation.effects:
            results = [None] * len(equation.outvars)
        else:
            result = primitive.bind(*(k.value for k in known), **primitive.get_bind_params(equation.params))
            from_rows = any(k.from_rows for k in known)
            results = [Known(v, from_rows) for v in (result if primitive.multiple_results else [result])]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
