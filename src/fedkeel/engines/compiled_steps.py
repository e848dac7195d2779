"""An eager site's local steps on batches of one size, many to a compiled call."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.engines.compiler import Tuning, compiled
from fedkeel.engines.rewrites import first_layer_flip, for_device
from fedkeel.engines.store import aligned_room
from fedkeel.methods.descent import LocalOptimizer, LoopState
from fedkeel.problems.objective import Objective
from fedkeel.vector import Array, Batch, Key, Scalar, Tree, on_host, scalar_for

MOST_STEPS = 128
MOST_BYTES = 2**21  # of the rows of one call


class LocalStep(NamedTuple):
    rows: np.ndarray | None
    """The indices of its batch, or None for all rows."""
    key: Key
    scale: float | None = None
    """The factor on its gradient, where rows count unequally."""


def scaled(value: Tree, scale: Scalar | None) -> Tree:
    return value if scale is None else jax.tree.map(lambda leaf: leaf * scalar_for(leaf, scale), value)


def compiled_steps(
    objective: Objective,
    optimizer: LocalOptimizer,
    state: LoopState,
    buffers: Tree,
    data: Any,
    steps: list[LocalStep],
    alone: bool,
) -> tuple[LoopState, Any]:
    """The state and the buffers after these steps, whose number causes no compilation.

    A client that is `alone`, as a real site is, may use every core.
    """
    call = compiled(_steps, Tuning.USUAL if alone else Tuning.ONE_CORE, donate="carry")
    lines, keys, scales = zip(*steps, strict=True)
    width = len(lines[0])
    batch_bytes = sum(column[:width].nbytes for column in jax.tree.leaves(data))
    capacity = min(max(MOST_BYTES // batch_bytes, 1), MOST_STEPS)
    # Each call updates this in place, so it must not be an array of JAX's that the method still holds.
    carry = jax.device_put(on_host((state, buffers)))
    for start in range(0, len(lines), capacity):
        rows = np.concatenate(lines[start : start + capacity])
        block, count = aligned_room([data], capacity * width), len(rows) // width
        for column, room in zip(jax.tree.leaves(data), jax.tree.leaves(block), strict=True):
            # `take` saves a pass in a mode other than "raise", but would first copy a strided column whole.
            if room.dtype == column.dtype and column.flags.c_contiguous:
                column.take(rows, axis=0, out=room[: len(rows)], mode="clip")
            else:
                room[: len(rows)] = column[rows]
        block_keys = np.resize(np.array(keys[start : start + capacity], np.uint32), capacity)
        block_scales = None if scales[0] is None else np.resize(scales[start : start + capacity], capacity)
        carry = call(objective, optimizer, carry, block, block_keys, block_scales, count)
    state, after = on_host(carry)
    return state, jax.tree.map(lambda new, old: new.astype(old.dtype), after, buffers)


def _steps(
    objective: Objective,
    optimizer: LocalOptimizer,
    carry: Any,
    block: Batch,
    keys: Array,
    scales: Array,
    count: Any,
) -> Any:
    batches = jax.tree.map(lambda column: column.reshape(len(keys), -1, *column.shape[1:]), block)
    flip = first_layer_flip(carry[0].model, block, len(keys))
    optimizer = flip(optimizer)

    def train(model: Any, buffers: Tree, key: Key, batch: Batch) -> Any:
        gradient, after = objective.given(buffers, key).train(flip(model), batch, None)
        return flip(gradient), after

    def step(number: Scalar, carry: Any) -> Any:
        (state, buffers), batch = carry, jax.tree.map(lambda column: column[number], batches)
        gradient, after = for_device(train, objective)(state.model, buffers, keys[number], batch)
        after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, buffers)
        gradient = scaled(gradient, None if scales is None else scales[number])
        return optimizer.advance(state, gradient, objective.unused), after

    return flip(jax.lax.fori_loop(0, count, step, flip(carry)))
