"""Rounding the arrays of a code to whole numbers. Each array has a reach: the size of its largest one."""

from typing import NamedTuple

import jax
import numpy as np

from fedkeel.exchange.integers import Integers
from fedkeel.vector import Array, Tree, Vector, namespace

DOWN_BITS = 8
POWER = 4
"""Sums cannot carry the largest of n clients' sizes. Their 4-norm is above it, by at most n to the 1/4."""
WIDEST_RATIO = 1e6  # so that its power stays within float32 and a secure sum
SHORT = 31  # a secure sum adds arrays of this length exactly
FINEST = 1e-30


def sizes(code: Tree) -> Array:
    """The largest magnitude in each array; NaN if it holds one."""
    arrays = jax.tree.leaves(code)
    xp = namespace(*arrays)
    return xp.stack([xp.max(abs(array), initial=0) for array in arrays])


def rounded(code: Tree, reach: Array, bits: int) -> Integers:
    """Values beyond their reach are clipped."""
    most, xp = 2 ** (bits - 1) - 1, namespace(reach, *jax.tree.leaves(code))
    scaled = [xp.ravel(array) / xp.maximum(reach[i], FINEST) for i, array in enumerate(jax.tree.leaves(code))]
    return Integers(xp.rint(most * xp.concatenate(scaled).clip(-1, 1)).astype(np.int32), bits)


def restored(integers: Integers, reach: Array, like: Tree) -> Tree:
    """The inverse of `rounded`, also for a sum of its results."""
    most, arrays = 2 ** (integers.bits - 1) - 1, Vector.of(like).like(integers.values)
    leaves = [array * (reach[i] / most).astype(array.dtype) for i, array in enumerate(arrays.leaves)]
    return Vector(leaves, arrays.structure).tree


def reported(code: Tree, reach: Array, bits: int) -> list[Array]:
    """A client's part of the sum from which the server finds the next reach.

    On a coarse grid the largest values are clipped, so that a typical one is not rounded to nothing.
    """
    largest, arrays = sizes(code), jax.tree.leaves(code)
    xp = namespace(largest)
    typical = xp.stack(
        [xp.mean((array / xp.maximum(largest[i], FINEST)) ** 2) for i, array in enumerate(arrays)]
    )
    ratio = largest * xp.minimum(2 ** (bits - 1) * typical**0.5, 1) / reach
    powers = (ratio.clip(1 / WIDEST_RATIO, WIDEST_RATIO) * (ratio != 0) + 0 * ratio) ** POWER
    powers = xp.concatenate([xp.ones(1, powers.dtype), powers])  # the first sum counts the clients
    return [powers[start : start + SHORT] for start in range(0, len(powers), SHORT)]


def next_reach(total: list[Array], reach: Array | None, bits: int) -> np.ndarray:
    """It rises at once and falls slowly, since clipping delays an update and rounding costs little."""
    norms = np.concatenate(total).astype(float) ** (1 / POWER)
    # A coarse grid cannot spare the norm's whole excess, which would round every client's values to zero.
    ratio = norms[1:] / max(norms[0] / (2 ** (bits - 1) - 1) ** 0.5, 1)
    # Coarse steps, so that the order in which the sizes were added does not change the grid.
    ratio = 2 ** (np.ceil(4 * np.log2(np.where(ratio > 0, ratio, 1)) - 0.01) / 4)
    following = ratio if reach is None else reach * np.maximum(ratio, ratio**0.5)
    return np.maximum(following, FINEST).astype(np.float32)


class Rounded(NamedTuple):
    """An array on a grid of its own."""

    integers: Integers
    reach: Array


def apart(code: Tree, bits: int | None) -> Tree:
    """A code that is added to no other, with each array rounded."""

    def one(array: Array) -> Rounded:
        assert bits is not None
        reach = sizes(array)
        return Rounded(Integers(rounded(array, reach, bits).values.reshape(array.shape), bits), reach)

    return code if bits is None else jax.tree.map(one, code)


def from_apart(code: Tree) -> Tree:
    def one(node: Rounded | Array) -> Array:
        if not isinstance(node, Rounded):
            return node
        most = 2 ** (node.integers.bits - 1) - 1
        return node.integers.values.astype(node.reach.dtype) * (node.reach[0] / most)

    return jax.tree.map(one, code, is_leaf=lambda node: isinstance(node, Rounded))
