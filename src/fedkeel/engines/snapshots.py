"""The two layouts in which simulated clients' memory is saved. Each engine reads both."""

from collections.abc import Iterable

import jax
import numpy as np

from fedkeel.vector import Tree

Listed = Iterable[tuple[int, Tree]]
"""(client, memory) pairs."""
Stacked = tuple[np.ndarray, Tree]
"""The clients, and one memory with a leading axis over them."""


def listed(snapshot: Listed | Stacked) -> Listed:
    if not isinstance(snapshot, tuple):
        return snapshot
    holders, memory = snapshot
    return [(int(index), jax.tree.map(lambda v, i=i: v[i], memory)) for i, index in enumerate(holders)]


def stacked(snapshot: Listed | Stacked) -> Stacked:
    if isinstance(snapshot, tuple):
        return snapshot
    by_client = dict(snapshot)
    memory = jax.tree.map(lambda *lines: np.stack(lines), *by_client.values()) if by_client else None
    return np.array(list(by_client), np.intp), memory
