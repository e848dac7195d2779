"""The share of pairs that a risk puts in the right order: the AUC and the C-index."""

import numpy as np


def by_risk(risk: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of the events, and of the others, at each distinct risk in rising order."""
    ranks = np.unique(risk, return_inverse=True)[1]
    return np.bincount(ranks, weight * y), np.bincount(ranks, weight * (1 - y))


def auc_pairs(events: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`concordance` from the result of `by_risk`."""
    return np.array([events @ (np.cumsum(others) - others / 2), events.sum() * others.sum()])


def auc_and_error(events: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """With DeLong's standard error, in which a weight counts as that many rows."""
    if not (right := auc_pairs(events, others))[1]:
        return np.nan, np.nan
    auc, variance = float(right[0] / right[1]), 0.0
    for own, rivals, mean in ((events, others, auc), (others, events, 1 - auc)):
        beaten, size = (np.cumsum(rivals) - rivals / 2) / rivals.sum(), own.sum()
        variance += own @ (beaten - mean) ** 2 / (size * (size - 1)) if size > 1 else np.nan
    return auc, variance**0.5


def concordance(risk: np.ndarray, time: np.ndarray, event: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weight of the pairs that `risk` puts in the right order, ties counting half, and of all pairs.

    A pair is an event and a row that outlasts it, or is censored at the same time. It takes
    O(n log² n): the rows that outlast an event are a prefix, which is a few sorted blocks of 2^k rows.
    """
    order = np.lexsort((event, -time))
    time, event, weight = time[order], event[order], weight[order]
    ranks = np.unique(risk[order], return_inverse=True)[1]
    place, count = np.arange(len(time)), len(time)
    changes = np.append(True, (np.diff(time) != 0) | (np.diff(event) != 0))
    events = np.flatnonzero(event)
    prefix = np.maximum.accumulate(place * changes)[events]
    lower = np.zeros(len(events))
    for level in range(count.bit_length()):
        keys = (place >> level) * count + ranks
        by_key = np.argsort(keys, kind="stable")
        keys, passed = keys[by_key], np.append(0, np.cumsum(weight[by_key]))
        asks = np.flatnonzero((prefix >> level) & 1)
        block = (prefix[asks] >> level) - 1
        key = block * count + ranks[events[asks]]
        below, up_to = (passed[np.searchsorted(keys, key, side)] for side in ("left", "right"))
        lower[asks] += (below + up_to) / 2 - passed[block << level]
    return np.array([weight[events] @ lower, weight[events] @ np.append(0, np.cumsum(weight))[prefix]])
