"""The clients' memory for the compiled engine, with room only for those who took part.

`get` and `put` pass arrays with a leading axis over the given clients.
"""

import operator
from typing import Any

import jax
import numpy as np

from fedkeel.vector import Array, Tree


class StackedMemory:
    """One array for all, from which many small clients are gathered at once."""

    def __init__(self, first: Any, clients: int) -> None:
        self.slots = np.zeros(clients, np.intp)  # slot 0 holds the memory that every client starts with
        self.used = 1
        self.arrays = _one_line(first)

    def get(self, indices: np.ndarray) -> Any:
        slots = self.slots[indices]
        return jax.tree.map(lambda array: array[slots], self.arrays)

    def put(self, indices: np.ndarray, values: Any) -> None:
        """Store the first `len(indices)` lines of `values`."""
        if not jax.tree.leaves(values):
            return
        new = indices[self.slots[indices] == 0]
        self.slots[new] = self.used + np.arange(len(new))
        self.arrays = jax.tree.map(lambda array: self._with_room(array, self.used + len(new)), self.arrays)
        self.used += len(new)
        for array, lines in zip(jax.tree.leaves(self.arrays), jax.tree.leaves(values), strict=True):
            array[self.slots[indices]] = np.asarray(lines)[: len(indices)]

    def _with_room(self, array: np.ndarray, needed: int) -> np.ndarray:
        if needed <= len(array):
            return array
        # Pages that are never written take no memory.
        grown = np.empty((min(max(4 * needed, 128), len(self.slots) + 1), *array.shape[1:]), array.dtype)
        grown[: self.used] = array[: self.used]
        return grown

    def holders(self) -> np.ndarray:
        return np.flatnonzero(self.slots)


class SeparateMemory:
    """Arrays of each client's own, which a large model's calls take and return without a copy."""

    def __init__(self, first: Any) -> None:
        self.first = _one_line(first)
        self.own: dict[int, Any] = {}

    def get(self, indices: np.ndarray) -> Any:
        lines = [self.own.get(index, self.first) for index in indices.tolist()]
        if len(lines) == 1:
            return lines[0]
        return jax.tree.map(lambda first, *all_: np.concatenate([first[:0], *all_]), self.first, *lines)

    def put(self, indices: np.ndarray, values: Any) -> None:
        for line, index in enumerate(indices.tolist()):
            self.own[index] = jax.tree.map(operator.itemgetter(slice(line, line + 1)), values)

    def holders(self) -> np.ndarray:
        return np.array(sorted(self.own), np.intp)


def _one_line(memory: Tree) -> Any:
    def line(leaf: Array) -> np.ndarray:
        return np.array(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))[None]

    return jax.tree.map(line, memory)
