"""Hiding small counts, and enough others that no single subtraction gives one back."""

import numpy as np

# A count that is not shown is replaced by its reason.
SMALL = -1
HIDDEN = -2


def suppress(counts: np.ndarray, least: int, *, closed: np.ndarray | None = None) -> np.ndarray:
    """Hide counts from 1 to `least` − 1 in a table of levels by groups, whose last column is the total.

    Each column's sum is taken to be known, unless there is one row. Columns in `closed` are hidden whole.
    """
    small = (counts > 0) & (counts < least)
    hidden = small | (counts < 0) | (False if closed is None else closed)
    # The cheapest cell to give up is a small one; a zero protects little, and a total is worth most.
    cost = np.where(counts > 0, counts, counts.max(initial=0) + 1.0)
    cost[:, -1] += 2 * cost.max(initial=0)
    while True:
        before = hidden.sum()
        for lines, costs in ((hidden.T, cost.T), (hidden, cost)):
            alone = np.flatnonzero(lines.sum(axis=1) == 1)
            lines[alone, np.where(lines[alone], np.inf, costs[alone]).argmin(axis=1)] = True
        if hidden.sum() == before:
            reason = np.where(small | (counts == SMALL), SMALL, HIDDEN)
            return np.where(hidden, reason if closed is None else np.where(closed, HIDDEN, reason), counts)


def add(parts: list[int]) -> int:
    """The sum of counts, which is unknown if one of them is."""
    parts = [part for part in parts if part]
    return sum(parts) if len(parts) == 1 or min(parts, default=0) >= 0 else HIDDEN
