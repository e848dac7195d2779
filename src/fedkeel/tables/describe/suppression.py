"""Hiding small counts, and enough others that no single subtraction gives one back."""

import math

import numpy as np

from fedkeel.tables.formula.moments import Moments

# A count that is not shown is replaced by its reason.
SMALL = -1
HIDDEN = -2
PASSES = 3
CARRIED = 0.9
"""The share of the greatest possible kurtosis from which one row is taken to carry a deviation."""


def suppress(
    counts: np.ndarray, least: int, *, closed: np.ndarray | None = None, floor: int = 0
) -> np.ndarray:
    """Hide counts from 1 to `least` − 1 in a table of levels by groups, whose last column is the total.

    Each column's sum is taken to be known, unless there is one row. Columns in `closed` are hidden whole.
    The hidden cells of a line, whose sum a subtraction gives, hold no rows or at least `floor`.
    """
    small = (counts > 0) & (counts < least)
    hidden = small | (counts < 0) | (False if closed is None else closed)
    if not hidden.any():
        return counts
    # The cheapest cell to give up is a small one; a zero protects little, and a total is worth most.
    cost = np.where(counts > 0, counts, counts.max(initial=0) + 1.0)
    cost[:, -1] += 2 * cost.max(initial=0)
    while True:
        before = hidden.sum()
        for lines, costs, rows in ((hidden.T, cost.T, counts.T), (hidden, cost, counts)):
            held = (lines * np.maximum(rows, 0)).sum(axis=1)
            alone = np.flatnonzero((lines.sum(axis=1) == 1) | ((held > 0) & (held < floor)))
            lines[alone, np.where(lines[alone], np.inf, costs[alone]).argmin(axis=1)] = True
        if hidden.sum() == before:
            reason = np.where(small | (counts == SMALL), SMALL, HIDDEN)
            return np.where(hidden, reason if closed is None else np.where(closed, HIDDEN, reason), counts)


def ranges(counts: np.ndarray, rows: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """What any reader can work out of each cell that `suppress` gave, from the columns' sums in `rows`."""
    table = np.vstack([counts, rows])
    low = np.where(table < 0, table == SMALL, table).astype(float)
    high = np.select([table == SMALL, table == HIDDEN], [least - 1, np.inf], table)
    for _ in range(PASSES):
        for least_of, most_of in ((low, high), (low.T, high.T)):  # the last line is the sum of the others
            others = 1 - np.eye(len(least_of) - 1, dtype=bool)[:, :, None]
            rest_most = np.where(others, most_of[:-1], 0).sum(axis=1)
            least_of[-1] = np.maximum(least_of[-1], least_of[:-1].sum(axis=0))
            most_of[-1] = np.minimum(most_of[-1], most_of[:-1].sum(axis=0))
            most_of[:-1] = np.minimum(most_of[:-1], most_of[-1] - least_of[:-1].sum(axis=0) + least_of[:-1])
            least_of[:-1] = np.maximum(least_of[:-1], least_of[-1] - rest_most)
    return low[:-1], high[:-1]


def one_row_carries(moments: Moments) -> bool:
    """Whether all rows but one are nearly alike, so that the mean and deviation give that one's value."""
    n, (second, _, fourth) = moments.count, moments.sums
    # Σ d⁴ / (Σ d²)² is greatest where one row differs from n − 1 equal ones.
    return n > 2 and second > 0 and fourth / second / second > CARRIED * (n * n - 3 * n + 3) / (n * (n - 1))


def blurred(moments: Moments, rows: int, weight: float) -> Moments:
    """The mean and deviation as if of all `rows`, too coarse to tell how many had a value."""
    if not 0 < (deviation := moments.deviation(0)) < math.inf:
        return Moments(weight, moments.mean, (0.0,))
    step = 2.0 ** math.ceil(math.log2(deviation / rows))
    return Moments(
        weight, round(moments.mean / step) * step, ((round(deviation / step) * step) ** 2 * weight,)
    )
