"""The share of pairs that a risk puts in the right order: the AUC and the C-index."""

import numpy as np


def auc_pairs(risk: np.ndarray, events: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`concordance` where each row holds some weight of events and some of others, with no times."""
    ranks = np.unique(risk, return_inverse=True)[1]
    events, others = np.bincount(ranks, events), np.bincount(ranks, others)
    return np.array([events @ (np.cumsum(others) - others / 2), events.sum() * others.sum()])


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
