"""Moments that sites compute apart and that pool exactly."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    """Sums are taken about the mean, so that a column such as a timestamp loses no digits."""

    count: int
    mean: float
    sums: tuple[float, ...]  # Σ (x − mean)^k for k = 2, 3, …

    @classmethod
    def of(cls, values: np.ndarray, order: int = 2) -> "Moments":
        if not len(values):
            return cls(0, 0.0, (0.0,) * (order - 1))
        mean = float(values.mean())
        away = values - mean
        higher = (float((away**power).sum()) for power in range(3, order + 1))
        return cls(len(values), mean, (float(np.einsum("i,i", away, away)), *higher))

    @classmethod
    def pool(cls, parts: Iterable["Moments"]) -> "Moments":
        parts = list(parts)
        count = sum(part.count for part in parts)
        mean = math.fsum(part.count * part.mean for part in parts) / max(count, 1)
        orders = range(2, len(parts[0].sums) + 2)
        return cls(
            count, mean, tuple(math.fsum(part.about(mean, order) for part in parts) for order in orders)
        )

    def about(self, point: float, order: int) -> float:
        """Σ (x − point)^order, by the binomial theorem."""
        sums = (self.count, 0.0, *self.sums)
        return sum(
            math.comb(order, k) * sums[k] * (self.mean - point) ** (order - k) for k in range(order + 1)
        )

    def deviation(self, ddof: float = 1) -> float:
        return math.sqrt(self.sums[0] / (self.count - ddof)) if self.count > ddof else 0.0
