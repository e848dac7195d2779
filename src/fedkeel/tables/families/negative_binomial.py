"""Negative binomial regression: counts with the variance μ + μ²/θ, as in R's `glm.nb`."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.row_losses import LogLinear, softplus
from fedkeel.problems.shaped import ByShape, Shaped, ShapedLoss
from fedkeel.tables.families.base import NO_SPREAD, Totals
from fedkeel.tables.families.poisson import Poisson

STIRLING = 1e3
"""The θ from which Stirling's series is closer than a difference of log-gamma functions."""
REACH = 200.0
"""Of log θ. Beyond it the loss is Poisson's to the last digit."""


class NegativeBinomialLoss(ShapedLoss, LogLinear):
    """The shape is log θ."""

    name = "negative_binomial"

    @property
    def log_theta(self) -> float:
        return min(max(self.shape[0], -REACH), REACH)

    @property
    def theta(self) -> float:
        return float(np.exp(self.log_theta))

    def _rising(self, y: np.ndarray, order: int) -> np.ndarray:
        """log Γ(y + θ) − log Γ(θ) − y log θ, or its first or second derivative in log θ."""
        counts, places = np.unique(y, return_inverse=True)
        theta, total = self.theta, counts + self.theta
        if theta < STIRLING:
            first = theta * (special.digamma(total) - special.digamma(theta))
            values = (
                special.gammaln(total) - special.gammaln(theta) - counts * self.log_theta,
                first - counts,
                first + theta**2 * (special.polygamma(1, total) - special.polygamma(1, theta)),
            )
        else:
            log, share = np.log1p(counts / theta), theta / total
            values = (
                (total - 0.5) * log - counts + (share - 1) / (12 * theta),
                theta * log - counts + counts / (2 * total) + (1 - share**2) / (12 * theta),
                theta * log
                - counts * share * (1 + 0.5 / total)
                + (2 * share**3 - share**2 - 1) / (12 * theta),
            )
        return values[order][places]

    def loss(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (y + self.theta) * softplus(predictor - self.log_theta) - y * predictor - self._rising(y, 0)

    def _share(self, predictor: np.ndarray) -> np.ndarray:
        """μ / (μ + θ)."""
        return special.expit(predictor - self.log_theta)

    def slope(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (y + self.theta) * self._share(predictor) - y

    def curvature(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (y + self.theta) * self._share(predictor) * special.expit(self.log_theta - predictor)

    def third(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.curvature(predictor, y) * (1 - 2 * self._share(predictor))

    def expected_curvature(self, predictor: np.ndarray) -> np.ndarray:
        return self.theta * self._share(predictor)

    def by_shape(self, predictor: np.ndarray, y: np.ndarray) -> ByShape:
        theta, share = self.theta, self._share(predictor)
        loss = theta * softplus(predictor - self.log_theta) - (y + theta) * share - self._rising(y, 1)
        slope = theta * share - self.curvature(predictor, y)
        return ByShape(
            loss[None], slope[None], (theta * share * (1 - share) - self.third(predictor, y))[None]
        )

    def shape_curvature(self, predictor: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        rows = self.theta * (softplus(predictor - self.log_theta) - 2 * self._share(predictor))
        return np.array([[weight @ (rows + self.curvature(predictor, y) - self._rising(y, 2))]])


class NegativeBinomial(Poisson):
    name, title = "negative_binomial", "Negative binomial regression"
    row_loss: NegativeBinomialLoss = NegativeBinomialLoss()
    about_outcome = "A count with the mean m has the variance m + m²/theta."
    unbounded_ancillary = (
        "The counts vary no more than Poisson counts do, so theta is infinite and this model is Poisson's. "
        "Use --family poisson."
    )
    expected_information = True
    canonical = False
    longest_step = 3.0

    def ancillary(self, levels: Sequence[str]) -> list[str]:
        return ["log(theta)"]

    def latent_variance(self, totals: Totals) -> float:
        return np.log1p(totals.weight / totals.outcome_sum + 1 / self.row_loss.theta)

    def objective(self, ridge: float | np.ndarray, sparse: bool) -> Shaped:
        return Shaped(self.row_loss, ridge, sparse)

    def spread(self, rows: LinearRows, params: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return NO_SPREAD

    def statistics(self, loss: float, totals: Totals) -> dict[str, float]:
        return {"log-likelihood": super().statistics(loss, totals)["log-likelihood"]}

    def measures(self, ancillary: np.ndarray) -> dict[str, float]:
        return {"theta": float(np.exp(ancillary[0]))}
