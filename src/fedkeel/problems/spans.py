"""Sums over rows that each span a range of times, as rows with delayed entry do.

Running sums of those who leave less those who enter would cancel, and lose the small risks beside a large
one. So each span is cut in two at its roundest place, and each half runs to the edge of a block of 2^k
times. All sums are then of like signs, and cost rows + times × log(times).
"""

from typing import Any

import numpy as np
from scipy import sparse


class Spans:
    """Row i covers the times from `first[i]` to `last[i]`, of `count`; none, if those are out of order."""

    def __init__(self, first: np.ndarray, last: np.ndarray, count: int) -> None:
        self.rows, self.count, self.padded = len(first), count, 1 << count.bit_length()
        levels = np.where(first <= last, np.frexp(first ^ last)[1], -1)
        self.halves: list[tuple[np.ndarray, np.ndarray, int, int]] = []
        """Rows, the time at which their half ends, the size of its block, and the way to the block's edge."""
        for level in np.unique(levels[levels >= 0]).tolist():
            rows = np.flatnonzero(levels == level)
            self.halves.append((rows, first[rows], 1 << max(level - 1, 0), 1))
            self.halves += [(rows, last[rows], 1 << level - 1, -1)] if level else []

    def _within_blocks(self, values: np.ndarray, size: int, way: int, add: np.ufunc = np.add) -> np.ndarray:
        blocks = values.reshape(self.padded // size, size, *values.shape[1:])
        return add.accumulate(blocks[:, ::way], axis=1)[:, ::way].reshape(values.shape)

    def sum(self, values: Any) -> np.ndarray:
        """At each time, the sum of the values of the rows that span it."""
        total = np.zeros((self.padded, *values.shape[1:]))
        for rows, ends, size, way in self.halves:
            if values.ndim == 1:
                placed: Any = np.bincount(ends, values[rows], self.padded)
            else:
                placed = (
                    sparse.csr_array((np.ones(len(rows)), (ends, rows)), (self.padded, self.rows)) @ values
                )
            total += self._within_blocks(placed.toarray() if sparse.issparse(placed) else placed, size, way)
        return total[: self.count]

    def log_sum(self, logs: np.ndarray) -> np.ndarray:
        """`sum` on logarithms, for values too far apart for one unit."""
        total = np.full(self.padded, -np.inf)
        for rows, ends, size, way in self.halves:
            placed = np.full(self.padded, -np.inf)
            np.logaddexp.at(placed, ends, logs[rows])
            total = np.logaddexp(total, self._within_blocks(placed, size, way, np.logaddexp))
        return total[: self.count]

    def integrate(self, increments: np.ndarray) -> np.ndarray:
        """For each row, the sum of the increments at the times that it spans."""
        padded, total = (np.zeros((length, *increments.shape[1:])) for length in (self.padded, self.rows))
        padded[: self.count] = increments
        for rows, ends, size, way in self.halves:
            total[rows] += self._within_blocks(padded, size, -way)[ends]
        return total
