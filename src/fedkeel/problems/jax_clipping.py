"""A JAX loss's clipped gradients. The factors of a weight's gradient are read from its traced program."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from fedkeel.problems.clipping import (
    Clipped,
    Drawn,
    RowGradients,
    chunk_rows,
    chunks,
    ghost_pays,
    ghost_square,
    gram,
)
from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.randomness import fold
from fedkeel.vector import Array, Batch, Key, Vector

LEAST_ROWS = 16  # of a compiled chunk


class Product(NamedTuple):
    """A gradient that is a product of two factors, with these axes contracted, and then transposed."""

    contracted: tuple[tuple[int, ...], tuple[int, ...]]
    shape: tuple[int, ...]
    transposes: list[tuple[int, ...]]

    def factors(self, first: Array, second: Array) -> list[Array]:
        """Each as (rows, positions, values)."""
        factors = []
        for factor, axes in zip((first, second), self.contracted, strict=True):
            moved = jnp.moveaxis(factor, [axis + 1 for axis in axes], range(1, len(axes) + 1))
            factors.append(moved.reshape(len(moved), math.prod(moved.shape[1 : len(axes) + 1]), -1))
        return factors

    def total(self, first: Array, second: Array) -> Array:
        flat = jnp.einsum("rti,rtj->ij", first, second, precision="highest")
        return functools.reduce(jnp.transpose, self.transposes, flat.reshape(self.shape))


class JaxRowGradients(RowGradients):
    def __init__(self, objective: JaxLoss) -> None:
        self.objective, self.rows = objective, 0

    def clipped(self, x: Vector, drawn: Drawn, clip: float, key: int) -> Iterator[Clipped]:
        if not (total := sum(len(rows) for _, rows in drawn)):
            return
        objective, (*others, (last, rows)) = self.objective, drawn
        self.rows = self.rows or chunk_rows(_values_per_row(objective, x, last))
        size = _compiled_size(math.ceil(total / math.ceil(total / self.rows)), self.rows)
        padded = [*others, (last, np.concatenate([rows, np.zeros(-total % size, int)]))]
        parts = [objective.take(*pair) for pair in padded]
        for number, chunk in enumerate(chunks(objective.join(parts) if others else parts[0], size)):
            count = min(total - number * size, size)
            sums, lengths = _clipped(objective, x, chunk, count, clip, np.uint32(key), number)
            yield Clipped(list(map(np.asarray, sums)), np.asarray(lengths)[:count])


def _compiled_size(rows: int, most: int) -> int:
    """Each size is compiled once, so there are few: padding adds an eighth at most."""
    step = max(2 ** rows.bit_length() // 16, LEAST_ROWS)
    return min(math.ceil(rows / step) * step, most)


def _program(objective: Any, x: Vector, batch: Batch) -> tuple[ClosedJaxpr, list[Product | None]]:
    """One row's gradients, with its two factors in place of each that is a product."""

    def gradient(x: Vector, row: Batch, key: Key) -> Vector:
        alone = jax.tree.map(lambda value: value[None], row)
        return jax.grad(objective.given(None, key).mean)(x, alone)

    traced = jax.make_jaxpr(gradient)(x, jax.tree.map(lambda column: column[0], batch), np.uint32(0))
    makers = {made: equation for equation in traced.jaxpr.eqns for made in equation.outvars}
    outputs, products = [], list[Product | None]()
    for output in traced.jaxpr.outvars:
        maker, transposes = None if isinstance(output, Literal) else makers.get(output), list[Any]()
        while maker is not None and maker.primitive.name == "transpose":
            transposes.insert(0, maker.params["permutation"])
            maker = makers.get(maker.invars[0])
        if maker is not None and _pays(maker):
            outputs += maker.invars
            shape = maker.outvars[0].aval.shape
            products.append(Product(maker.params["dimension_numbers"][0], shape, transposes))
        else:
            outputs.append(output)
            products.append(None)
    unnamed = traced.jaxpr.debug_info._replace(result_paths=None)
    return ClosedJaxpr(traced.jaxpr.replace(outvars=outputs, debug_info=unnamed), traced.consts), products


def _pays(equation: Any) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    first, second = (factor.aval for factor in equation.invars)
    positions = math.prod(first.shape[axis] for axis in contracted)
    plain = not batched and first.dtype == second.dtype == equation.outvars[0].aval.dtype
    return plain and ghost_pays(positions, first.size // positions, second.size // positions)


def _values_per_row(objective: JaxLoss, x: Vector, batch: Batch) -> int:
    return 2 * sum(value.size for value in _program(objective, x, batch)[0].out_avals)


@jax.jit
def _clipped(
    objective: JaxLoss, x: Vector, batch: Batch, count: int, clip: float, key: Key, chunk: int
) -> Any:
    """The rows from `count` on are padding."""
    (program, products), columns = _program(objective, x, batch), jax.tree.leaves(batch)
    places = jnp.arange(len(columns[0]))
    values = iter(
        jax.vmap(lambda row, own: jaxpr_as_fun(program)(*x.leaves, *row, own))(
            columns, fold(fold(key, chunk), places)
        )
    )
    parts = [
        product.factors(next(values), next(values)) if product else [next(values)] for product in products
    ]
    with jax.default_matmul_precision("highest"):
        squares = [
            ghost_square(*map(gram, part))
            if len(part) > 1
            else jnp.square(part[0]).reshape(len(places), -1).sum(1)
            for part in parts
        ]
    lengths = jnp.sqrt(sum(squares))
    kept = jnp.isfinite(lengths) & (places < count)

    def scaled(rows: Array, scales: Array) -> Array:  # a scale of zero would not remove a NaN
        along = (slice(None), *[None] * (rows.ndim - 1))
        return jnp.where(kept[along], rows * scales[along].astype(rows.dtype), 0)

    scales = 1 / jnp.maximum(lengths, clip)
    sums = [
        product.total(scaled(part[0], scales), scaled(part[1], kept))
        if product
        else scaled(part[0], scales).sum(0)
        for product, part in zip(products, parts, strict=True)
    ]
    return sums, lengths
