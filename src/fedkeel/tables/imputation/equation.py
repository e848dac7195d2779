"""One column's model in one imputation: normal for a number, and multinomial logistic for levels.

Its parameters are drawn by the Bayesian bootstrap: each site gives its rows secret random weights, and the
model takes Newton's step under them. Those weights also blur every sum that the sites pool.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkeel.problems.gram import gram
from fedkeel.problems.multinomial import all_probabilities, probabilities

RIDGE = 1e-6
"""As a share of each column's square. It settles columns that are collinear among the rows with a value."""
PRIOR = 2.5
"""The standard deviation of a standardised log odds ratio, which keeps it finite under separation."""
LONGEST_STEP = 2.0
LEAST_SITE_VARIANCE = 1e-3


class Sums(NamedTuple):
    """Over the rows that have a value."""

    hessian: np.ndarray
    score: np.ndarray
    scalars: np.ndarray
    """The rows, their weight and their squared residuals; the hospitals, and their squared intercepts."""


@dataclass
class Equation:
    predictors: np.ndarray
    """A mask of the columns, of which the first holds ones."""
    coefficients: np.ndarray
    """A line for a number, or for each level after the first."""
    numeric: bool
    intercepts: np.ndarray | None
    """The same lines for each hospital here, where the analysis compares patients within hospitals."""
    variance: float = 1.0
    site_variance: float = 0.25

    def scores(self, X: np.ndarray, hospitals: np.ndarray) -> np.ndarray:
        scores = self.coefficients @ X.T
        return scores if self.intercepts is None else scores + self.intercepts[:, hospitals]

    def sums(self, X: np.ndarray, hospitals: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Sums:
        """`values` has the lines of `coefficients`. Rows that lack one have no weight."""
        scores, kept, lines = self.scores(X, hospitals), np.ix_(*[self.predictors] * 2), range(len(values))
        means = scores if self.numeric else probabilities(scores)
        lower = {
            (k, j): gram(X, weights if self.numeric else weights * means[k] * ((k == j) - means[j]))[kept]
            for k in lines
            for j in range(k + 1)
        }
        hessian = np.block([[lower[max(k, j), min(k, j)] for j in lines] for k in lines])
        residuals, sites = values - means, np.zeros((1, 0))
        if self.intercepts is not None:
            sites = self.intercepts[:, np.bincount(hospitals, weights, self.intercepts.shape[1]) > 0]
        scalars = (
            np.count_nonzero(weights),
            weights.sum(),
            residuals[0] ** 2 @ weights,
            sites.size,
            (sites**2).sum(),
        )
        return Sums(
            hessian, ((residuals * weights) @ X)[:, self.predictors].ravel(), np.array(scalars, float)
        )

    def advance(self, total: Sums) -> None:
        rows, weight, squares, hospitals, site_squares = total.scalars
        current = self.coefficients[:, self.predictors]
        ridge = np.full(current.shape, RIDGE * weight + (0 if self.numeric else PRIOR**-2))
        ridge[:, 0] = RIDGE
        score = total.score - (ridge * current).ravel()
        step = np.linalg.solve(total.hessian + np.diag(ridge.ravel()), score)
        if self.numeric:
            # Fitting costs a degree of freedom for each coefficient, and fitting to random weights another.
            left = squares - 2 * step @ total.score + step @ total.hessian @ step
            self.variance = max(left / weight * rows / max(rows - 2 * len(step), rows / 3), 1e-12)
        else:
            step /= max(np.abs(step).max() / LONGEST_STEP, 1)
        self.coefficients[:, self.predictors] = current + step.reshape(current.shape)
        if site_squares:
            self.site_variance = max(site_squares / hospitals, LEAST_SITE_VARIANCE)

    def draw_intercepts(
        self,
        X: np.ndarray,
        hospitals: np.ndarray,
        values: np.ndarray,
        known: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        """From their normal posteriors, which for levels are Laplace's approximation. Nothing is pooled."""
        if self.intercepts is None:
            return
        scores, count = self.scores(X, hospitals), self.intercepts.shape[1]
        means = scores if self.numeric else probabilities(scores)
        spreads = np.ones(means.shape) if self.numeric else means * (1 - means)
        for own, residual, spread in zip(self.intercepts, values - means, spreads, strict=True):
            slope, curvature = (
                np.bincount(hospitals, v * known / self.variance, count) for v in (residual, spread)
            )
            precision = curvature + 1 / self.site_variance
            step = (slope - own / self.site_variance) / precision
            own += np.clip(step, -LONGEST_STEP, LONGEST_STEP) + random.normal(size=count) / np.sqrt(precision)

    def levels(self, X: np.ndarray, hospitals: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        below = all_probabilities(self.scores(X, hospitals)).cumsum(axis=1)[:, :-1]
        return (uniform[:, None] > below).sum(axis=1)
