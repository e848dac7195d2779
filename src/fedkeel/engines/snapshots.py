"""The two layouts in which simulated clients' memory is saved. Each engine reads both."""

import jax
import numpy as np

from fedkeel.vector import Tree

Listed = list[tuple[int, Tree]]
"""(client, memory) pairs."""
Stacked = tuple[np.ndarray, Tree]
"""The clients, and one memory with a leading axis over them."""


def listed(snapshot: Listed | Stacked) -> Listed:
    if isinstance(snapshot, list):
        return snapshot
    holders, memory = snapshot
    return [(int(index), jax.tree.map(lambda v, i=i: v[i], memory)) for i, index in enumerate(holders)]


def stacked(snapshot: Listed | Stacked) -> Stacked:
    if isinstance(snapshot, tuple):
        return snapshot
    holders, memories = np.array([index for index, _ in snapshot], np.intp), [own for _, own in snapshot]
    return holders, jax.tree.map(lambda *lines: np.stack(lines), *memories) if memories else None
