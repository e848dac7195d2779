"""The clients' memory for the compiled engine: stacked arrays, with room only for those who took part."""

from typing import Any

import jax
import numpy as np


class StackedMemory:
    def __init__(self, first: Any, clients: int) -> None:
        self.empty = not jax.tree.leaves(first)
        self.slots = np.zeros(clients, np.intp)  # slot 0 holds the memory that every client starts with
        self.used = 1
        self.arrays = jax.tree.map(lambda leaf: np.array(leaf, _device_type(leaf))[None], first)

    def get(self, indices: np.ndarray) -> Any:
        slots = self.slots[indices]
        return jax.tree.map(lambda array: array[slots], self.arrays)

    def put(self, indices: np.ndarray, values: Any) -> None:
        """Store the first `len(indices)` lines of `values`."""
        if self.empty:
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


def _device_type(leaf: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.result_type(leaf))
