"""Measures of prediction, each as a numerator and a denominator that add up over sites."""

from typing import Any

import numpy as np

_ERRORS = ("rmse", "observed", "predicted")
METRICS = {
    "gaussian": _ERRORS,
    "poisson": _ERRORS,
    "binomial": ("auc", "brier", "observed", "predicted"),
    "multinomial": ("brier", "accuracy"),
    "cox": ("c_index",),
}


def sums(family: str, predicted: np.ndarray, rows: Any, weight: np.ndarray) -> dict[str, np.ndarray]:
    def mean(values: np.ndarray) -> np.ndarray:
        return np.array([weight @ values, weight.sum()])

    y = rows.y
    if family == "cox":
        strata = np.zeros(len(y)) if rows.strata is None else rows.strata
        order = np.argsort(strata, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
        return {
            "c_index": np.sum([concordance(predicted[g], rows.time[g], y[g], weight[g]) for g in groups], 0)
        }
    if family == "multinomial":
        errors = predicted - (y[:, None] == np.arange(predicted.shape[1]))
        return {"brier": mean((errors**2).sum(axis=1)), "accuracy": mean(predicted.argmax(axis=1) == y)}
    squares, means = mean((predicted - y) ** 2), {"observed": mean(y), "predicted": mean(predicted)}
    if family == "binomial":
        return {"auc": concordance(predicted, np.zeros(len(y)), y, weight), "brier": squares, **means}
    return {"rmse": squares, **means}


def finish(totals: dict[str, np.ndarray]) -> dict[str, float]:
    ratios = {name: float(top / bottom) if bottom else np.nan for name, (top, bottom) in totals.items()}
    return {name: value**0.5 if name == "rmse" else value for name, value in ratios.items()}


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
