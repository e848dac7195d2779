"""The few rows on which a loss is tried before any work."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

SPACED = 8
MOST_CLASSES = 10


def spaced(rows: int, most: int = SPACED) -> np.ndarray:
    return np.linspace(0, rows - 1, min(rows, most)).astype(int)


def split(rows: int, most: int) -> list[np.ndarray]:
    """The rows' indices in the fewest pieces of at most `most`, of like lengths."""
    return np.array_split(np.arange(rows), -(-rows // most))


def telling_places(clients: Sequence[Any]) -> list[tuple[int, int]]:
    """(client, row) pairs that differ as much as rows do: evenly spaced ones, extremes and one of each class.

    A loss with masks or class weights looks like a mean over rows on rows that are alike in those, as all
    of one client's may be.
    """
    columns = list(zip(*map(jax.tree.leaves, clients), strict=True))
    starts = np.cumsum([0, *map(len, columns[0])])
    places = set(spaced(starts[-1]).tolist())
    for parts in columns:
        whole = all(part.dtype.kind in "biu" for part in parts)
        if not parts[0].size:
            continue
        for reduce in (np.sum, np.min, np.max) if whole and parts[0].ndim > 1 else (np.sum,):
            values = np.concatenate([reduce(part, axis=tuple(range(1, part.ndim))) for part in parts])
            places |= {values.argmin(), values.argmax()}
        if whole and parts[0].ndim == 1:
            first = np.unique(values, return_index=True)[1]
            places |= set(first[spaced(len(first), MOST_CLASSES)])
    owners = np.searchsorted(starts, ordered := sorted(places), side="right") - 1
    return [(int(owner), int(place - starts[owner])) for owner, place in zip(owners, ordered, strict=True)]


def telling_rows(clients: Sequence[Any]) -> Any:
    """The rows at `telling_places` as one batch, of clients that have one form."""
    return batch_at(clients, telling_places(clients))


def batch_at(clients: Sequence[Any], places: Sequence[tuple[int, int]]) -> Any:
    def gathered(*parts: np.ndarray) -> np.ndarray:
        return np.stack([part[row] for part, (_, row) in zip(parts, places, strict=True)])

    return jax.tree.map(gathered, *(clients[owner] for owner, _ in places))
