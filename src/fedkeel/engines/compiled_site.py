"""A site inside a JAX trace, where its index and its number of rows are values and not shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.engines.batches import draw
from fedkeel.engines.rewrites import first_layer_flip, for_device
from fedkeel.engines.schedule import Shape
from fedkeel.engines.store import Store
from fedkeel.methods.descent import LocalOptimizer, LoopState
from fedkeel.methods.site import Batches, Carry, Site, Usage
from fedkeel.randomness import fold
from fedkeel.vector import Key, Scalar, Vector

Compute = Callable[[Any, Any], Any]
"""A function of (batch, weights)."""

MOST_DRAWN_AHEAD = 2**20


class CompiledSite(Site):
    """Padding repeats the site's own rows with weight zero, so it brings no NaN and no other site's data."""

    def __init__(self, store: Store, shape: Shape, index: Scalar, key: Key) -> None:
        self.store, self.shape, self.objective = store, shape, store.objective
        self.index, self.weight, self.key = index, store.weights[index], fold(key, index)
        self.rows = store.most if store.fewest == store.most else store.rows[index]
        self._start = store.starts[index]
        # Gathered here, outside the local loop. The compiler drops it where only minibatches are used.
        self._whole = self._chunk(0) if shape.single_chunk else None

    def loop(self, go_on: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        def counted(both: tuple[Carry, Usage]) -> tuple[Carry, Usage]:
            carry, self.usage = both
            return body(carry), self.counts()

        carry, self.usage = jax.lax.while_loop(lambda both: go_on(both[0]), counted, (carry, self.counts()))
        return carry

    def counts(self) -> Usage:
        return Usage(*(jnp.asarray(count, int) for count in self.usage))

    def _take(self, rows: Any) -> Any:
        at = self._start + rows
        return jax.tree.map(lambda block: block.at[at].get(mode="promise_in_bounds"), self.store.blocks)

    def _weights(self, counted: Any, total: Any) -> Any:
        dtype = self.store.weights.dtype
        return counted.astype(dtype) / jnp.asarray(total, dtype)

    def _chunk(self, number: Scalar) -> tuple[Any, Any]:
        at = number * self.shape.chunk + jnp.arange(self.shape.chunk)
        unpadded = self.store.fewest == self.store.most == self.shape.chunk
        return self._take(jnp.minimum(at, self.rows - 1)), None if unpadded else self._weights(
            at < self.rows, self.rows
        )

    def _on_all_rows(self, compute: Compute) -> Any:
        if self._whole is not None:
            return compute(*self._whole)
        part = jax.jit(lambda number: compute(*self._chunk(number)))
        return jax.lax.fori_loop(
            0,
            -(-self.rows // self.shape.chunk),
            lambda number, total: jax.tree.map(operator.add, total, part(number)),
            jax.tree.map(jnp.zeros_like, part.eval_shape(0)),
        )

    def _on_batches(self, batches: Batches) -> Callable[[Any, Compute], Any]:
        """A function that computes on the batch of a given step."""
        width, store = batches.size, self.store
        if width is None or width >= store.most:
            return lambda _, compute: self._on_all_rows(compute)
        always_full = store.divisor % width == 0 if batches.by_epoch else store.fewest >= width
        ahead = isinstance(batches.steps, int | np.integer) and 0 < batches.steps * width <= MOST_DRAWN_AHEAD
        table = draw(self, self.key, batches, jnp.arange(batches.steps), width) if ahead else None

        def on_batch(step: Scalar, compute: Compute) -> Any:
            lines, line = (
                (table, step) if table else (draw(self, self.key, batches, jnp.asarray([step]), width), 0)
            )
            rows, length = (jax.lax.dynamic_index_in_dim(part, line, keepdims=False) for part in lines)
            return compute(
                self._take(rows), None if always_full else self._weights(jnp.arange(width) < length, length)
            )

        return on_batch

    def _function(self, quantity: str) -> Callable[..., Any]:
        return for_device(getattr(self.objective, quantity), self.objective)

    def _over_rows(self, quantity: str, vectors: tuple[Vector, ...], batch_size: int | None) -> Any:
        if batch_size is None and (known := self.objective.without_rows(quantity, self.index, *vectors)):
            return known
        function = self._function(quantity)
        return self._on_batches(Batches(1, batch_size))(0, lambda *batch: function(*vectors, *batch))

    def _local_loop(self, optimizer: LocalOptimizer, state: LoopState, batches: Batches) -> LoopState:
        on_batch = self._on_batches(batches)
        flip = first_layer_flip(state.model, self.store.blocks, batches.steps)
        optimizer = flip(optimizer)

        def step(number: Scalar, state: LoopState) -> LoopState:
            model = flip(state.model)
            gradient = on_batch(number, lambda *batch: self._function("gradient")(model, *batch))
            return optimizer.advance(state, flip(gradient), self.objective.unused)

        return flip(jax.lax.fori_loop(0, batches.steps, step, flip(state)))
