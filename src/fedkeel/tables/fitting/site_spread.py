"""Whether the sites differ in level by more than a model without site effects allows.

A site's residuals sum to r, which under the model has the variance w. The test is on Σ r²/(w + 1): Cochran's
Q among large sites, in which a small site's rare event cannot pass for a difference.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.row_losses import RowLoss

LEAST_ROWS = 5
"""A smaller site adds nothing, since its r is close to a patient's own residual."""
PLAIN, NOTABLE_SD = 1e-3, 0.1
"""The p-value, and the standard deviation between sites in the predictor, or in residual deviations."""


class SiteSpread(NamedTuple):
    statistic: float = 0.0
    mean: float = 0.0
    variance: float = 0.0
    slope: float = 0.0
    """Of the mean, in the variance between sites."""
    squares: float = 0.0
    """Of the rows' own residuals."""
    expected_squares: float = 0.0

    @classmethod
    def of(cls, loss: RowLoss, rows: LinearRows, params: np.ndarray, weight: np.ndarray) -> "SiteSpread":
        predictor = rows.design @ params[: rows.design.shape[1]] + (0 if rows.offset is None else rows.offset)
        residuals, w = (
            weight * loss.slope(predictor, rows.outcome),
            weight @ loss.curvature(predictor, rows.outcome),
        )
        # For counts the fourth cumulant of r is at most w.
        sums = residuals.sum() ** 2 / (w + 1), w / (w + 1), (2 * w**2 + w) / (w + 1) ** 2, w**2 / (w + 1)
        return cls(*map(float, (*sums, residuals @ residuals, w)))

    def plain_sd(self, own_scale: bool) -> tuple[float, float] | None:
        """A rough standard deviation between the sites, and its p-value, if they plainly differ.

        With `own_scale` the rows' residuals give the variance. Otherwise they may only raise it.
        """
        if not (self.squares > 0 and self.variance > 0):
            return None
        dispersion = max(self.squares / self.expected_squares, 0 if own_scale else 1)
        scale = self.variance / (2 * self.mean)  # Satterthwaite's χ²
        p_value = special.chdtrc(self.mean / scale, self.statistic / dispersion / scale)
        variance = max(self.statistic - dispersion * self.mean, 0) / self.slope
        plain = p_value < PLAIN and variance > NOTABLE_SD**2 * (dispersion if own_scale else 1)
        return (float(np.sqrt(variance)), float(p_value)) if plain else None
