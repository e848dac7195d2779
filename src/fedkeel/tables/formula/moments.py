"""Moments that sites compute apart and that pool exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

PowerSums = Sequence[Fraction] | np.ndarray
"""Σ x^k for k = 0, 1, 2, …. They add over sites, and as fractions they lose nothing to cancellation."""


@dataclass(frozen=True)
class Moments:
    """Sums are taken about the mean, so that a column such as a timestamp loses no digits."""

    count: float  # rows, or their weight
    mean: float
    sums: tuple[float, ...]  # Σ (x − mean)^k for k = 2, 3, …

    @classmethod
    def of(cls, values: np.ndarray, order: int = 2) -> "Moments":
        if not len(values):
            return cls(0, 0.0, (0.0,) * (order - 1))
        with np.errstate(all="ignore"):
            mean = float(values.sum() / len(values))
            away = values - mean
            higher = [float((away**power).sum()) for power in range(3, order + 1)]
            return cls(len(values), mean, (float(np.einsum("i,i", away, away)), *higher))

    @classmethod
    def from_power_sums(cls, sums: PowerSums) -> "Moments":
        if not sums[0]:
            return cls(0, 0.0, (0.0,) * (len(sums) - 2))
        count, mean = Fraction(sums[0]), Fraction(sums[1]) / sums[0]
        second, *higher = map(_to_float, _shifted(sums, -mean)[2:])
        return cls(
            int(count) if count.denominator == 1 else float(count), float(mean), (abs(second), *higher)
        )

    def power_sums(self) -> np.ndarray:
        """A sum that has overflowed is held as a fraction that is too large for a float."""
        central = [Fraction(s) if math.isfinite(s) else _BEYOND_FLOATS for s in (self.count, 0, *self.sums)]
        mean = Fraction(self.mean if math.isfinite(self.mean) else 0)
        return np.array(_shifted(central, mean), object)

    def about(self, point: float, order: int) -> float:
        """Σ (x − point)^order."""
        return _shifted((self.count, 0.0, *self.sums)[: order + 1], self.mean - point)[order]

    def deviation(self, ddof: float = 1) -> float:
        return math.sqrt(self.sums[0] / (self.count - ddof)) if self.count > ddof else 0.0


_BEYOND_FLOATS = Fraction(2**1030)


def _to_float(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf


def _shifted(sums: Sequence | np.ndarray, by: Fraction | float) -> list:
    """The power sums of x + `by` from those of x. Each pass builds one more row of Pascal's triangle."""
    shifted = list(sums)
    for done in range(1, len(shifted)):
        for k in range(len(shifted) - 1, done - 1, -1):
            shifted[k] += by * shifted[k - 1]
    return shifted
