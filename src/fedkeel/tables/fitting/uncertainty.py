"""Errors and tests of linear functions of some estimates, also of those pooled over imputations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fedkeel.tables.fitting import rank

LEAST_LOST = 1e-4
"""Keeps the degrees of freedom finite where the imputations agree, as in R's mice."""
MOST_DEGREES = 1e9
"""Those of an estimate whose error a mixed model's variances do not touch."""


class Uncertainty(NamedTuple):
    covariance: np.ndarray
    df: float | None = None
    """Those of t that complete rows would have, or None where the normal distribution would serve."""
    imputations: int = 0
    between: np.ndarray | None = None
    """The part of the covariance that is due to missing values: (1 + 1/m) times that of the m estimates."""
    changes: np.ndarray | None = None
    """For a mixed model, how the covariance changes with a standard error of each of its variances."""

    @classmethod
    def pooled(cls, estimates: np.ndarray, each: Sequence[Uncertainty]) -> Uncertainty:
        """Rubin's rules, from a line of estimates for each imputation."""
        count = len(estimates)
        between = (1 + 1 / count) * np.atleast_2d(np.cov(estimates, rowvar=False))
        within = np.mean([one.covariance for one in each], axis=0)
        return cls(within + between, each[0].df, count, between, each[0].changes)

    def errors(self, mixes: np.ndarray) -> np.ndarray:
        """Of each line of `mixes` times the estimates."""
        return np.sqrt(np.maximum(_variances(mixes, self.covariance), 0))

    def lost(self, mixes: np.ndarray) -> np.ndarray:
        """The share of each variance that is due to missing values."""
        assert self.between is not None
        with np.errstate(all="ignore"):
            return np.nan_to_num(_variances(mixes, self.between) / _variances(mixes, self.covariance))

    def degrees(self, mixes: np.ndarray) -> np.ndarray | float | None:
        """Of t. After imputation they are those of Barnard and Rubin (1999)."""
        if self.between is None:
            return self._complete(mixes)
        lost = np.clip(self.lost(mixes), LEAST_LOST, 1 - LEAST_LOST)
        return _capped((self.imputations - 1) / lost**2, lost, self._complete(mixes))

    @np.errstate(all="ignore")
    def _complete(self, mixes: np.ndarray) -> np.ndarray | float | None:
        """The degrees of freedom with no missing values. For a mixed model they are Satterthwaite's."""
        if self.changes is None:
            return self.df
        variances = _variances(mixes, self.covariance - (0 if self.between is None else self.between))
        degrees = 2 * variances**2 / np.square([_variances(mixes, each) for each in self.changes]).sum(axis=0)
        return np.clip(np.nan_to_num(degrees, nan=MOST_DEGREES), 1, MOST_DEGREES)

    def test(self, estimates: np.ndarray, chosen: np.ndarray) -> tuple[float, float]:
        """Wald's χ² for the `chosen` all being zero, and its p, by F wherever single tests use t.

        After imputation it is the test D₁ of Li, Raghunathan and Rubin (1991).
        """
        values, block, size = estimates[chosen], np.ix_(chosen, chosen), len(chosen)
        covariance, mixes = self.covariance[block], np.eye(len(estimates))[chosen]
        under = self.degrees(mixes)
        if not (np.diag(covariance) > 0).all():
            return np.nan, np.nan
        if self.between is not None and size > 1:
            within = covariance - self.between[block]
            rise = max(np.trace(self.between[block] @ rank.inverse(within)) / size, LEAST_LOST)
            covariance, t = within * (1 + rise), size * (self.imputations - 1)
            many = 4 + (t - 4) * (1 + (1 - 2 / t) / rise) ** 2
            plain = many if t > 4 else t * (1 + 1 / size) * (1 + 1 / rise) ** 2 / 2
            under = _capped(plain, rise / (1 + rise), self._complete(mixes))
        try:
            statistic = float(values @ rank.inverse(covariance) @ values)
        except np.linalg.LinAlgError:
            return np.nan, np.nan
        p = (
            special.chdtrc(size, statistic)
            if under is None
            else special.fdtrc(size, np.min(under), statistic / size)
        )
        return statistic, float(np.ravel(p)[0])


def _capped(
    degrees: np.ndarray | float, lost: np.ndarray | float, complete: np.ndarray | float | None
) -> np.ndarray | float:
    if complete is None:
        return degrees
    return 1 / (1 / degrees + (complete + 3) / ((complete + 1) * complete * (1 - lost)))


def _variances(mixes: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", mixes @ covariance, mixes)
