"""Flat coordinates on the state of a method."""

import math
from typing import Any

import jax
import numpy as np

from fedkeel.analysis.frozen import System
from fedkeel.vector import Vector


class Layout:
    """A system's leaves in parts, each a whole vector or one array, and flat coordinates on chosen parts."""

    def __init__(self, system: System) -> None:
        def whole(node: Any) -> bool:
            return isinstance(node, Vector) or jax.tree.structure(node) == system.model.structure

        self.leaves, self.structure = jax.tree.flatten(system)
        self._server_leaves = len(self.leaves) - len(jax.tree.leaves(system.memory))
        self.parts: list[list[int]] = []
        start = 0
        for part in jax.tree.leaves(system, is_leaf=whole):
            stop = start + len(jax.tree.leaves(part))
            if real := [i for i in range(start, stop) if np.asarray(self.leaves[i]).dtype.kind == "f"]:
                self.parts.append(real)
            start = stop
        self.scales = {0: 1.0}
        """The chosen parts, the model first, each with the length that counts as 1 in it."""

    def size_of(self, part: int) -> int:
        return sum(np.size(self.leaves[i]) for i in self.parts[part])

    @property
    def size(self) -> int:
        return sum(map(self.size_of, self.scales))

    def shifted(self, system: System, by: np.ndarray, scales: dict[int, float] | None = None) -> System:
        """Several lines of `by` give several systems, stacked on a leading axis."""
        leaves, start, lines = jax.tree.leaves(system), 0, by.shape[:-1]
        shapes = list(map(np.shape, leaves))
        if lines:
            leaves = [np.broadcast_to(leaf, lines + np.shape(leaf)) for leaf in leaves]
        for part, scale in (scales or self.scales).items():
            for i in self.parts[part]:
                stop = start + math.prod(shapes[i])
                leaves[i] = leaves[i] + scale * by[..., start:stop].reshape(lines + shapes[i])
                start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def flat(self, system: System, scales: dict[int, float] | None = None) -> np.ndarray:
        leaves, scales = jax.tree.leaves(system), scales or self.scales
        lines = np.shape(leaves[0])[: np.ndim(leaves[0]) - np.ndim(self.leaves[0])]
        parts = [
            np.reshape(leaves[i], (*lines, -1)) / scales[part] for part in scales for i in self.parts[part]
        ]
        return np.concatenate(parts, axis=-1)

    def in_memory(self, part: int) -> bool:
        """Whether a part is the clients' and not the server's."""
        return self.parts[part][0] >= self._server_leaves

    @property
    def remembers(self) -> bool:
        """Whether some of the clients' memory is among the chosen parts."""
        return any(map(self.in_memory, self.scales))

    def vectors(self, clients: int) -> list[np.ndarray]:
        """The flat places of each chosen part that is shaped like the model, with a row for each holder."""
        found, start = [], 0
        for part in self.scales:
            holders, blocks = clients if self.in_memory(part) else 1, []
            for i in self.parts[part]:
                blocks.append(start + np.arange(np.size(self.leaves[i])).reshape(holders, -1))
                start += blocks[-1].size
            if self.size_of(part) == holders * self.size_of(0):
                found.append(np.hstack(blocks))
        return found
