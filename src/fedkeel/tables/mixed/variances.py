"""What a mixed model found of its random effects. It is saved with the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedkeel.tables.flow import listing
from fedkeel.tables.record import Record

RESIDUAL = "Residual"

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Variances(Record):
    grouping: str
    groups: int
    names: tuple[str, ...]
    covariance: Matrix
    """Of a group's effects, on the user's columns."""
    residual: float | None
    """A gaussian model's standard deviation within groups."""
    singular: bool
    """Whether some mix of the effects has no variance."""
    changes: tuple[Matrix, ...]
    """Of the coefficients' covariance, for one standard error of each independent mix of the variances."""

    @property
    def sd(self) -> pd.Series:
        spreads = dict(zip(self.names, np.sqrt(np.diag(self.covariance)), strict=True))
        return pd.Series(spreads | ({} if self.residual is None else {RESIDUAL: self.residual}), dtype=float)

    @property
    def correlation(self) -> pd.DataFrame:
        """NaN for an effect that has no variance."""
        sd = np.sqrt(np.diag(self.covariance))
        with np.errstate(all="ignore"):
            return pd.DataFrame(np.clip(self.covariance / np.outer(sd, sd), -1, 1), self.names, self.names)

    def table(self) -> pd.DataFrame:
        """A line for each effect: its standard deviation, and its correlations with those before it."""
        earlier = self.correlation.where(np.tri(len(self.names), k=-1, dtype=bool)).iloc[:, :-1]
        parts = self.sd.to_frame("sd"), earlier.add_prefix("correlation with ")
        return pd.concat(parts, axis=1).rename_axis("term")

    @property
    def notes(self) -> list[str]:
        """Of variances that are zero."""
        if zero := [term for term in self.names if not self.sd[term]]:
            return [
                f"The variance of {listing(zero)} between the groups is estimated as zero: they differ no "
                "more than chance explains, and the fit is that without this random effect."
            ]
        return [
            "The random effects are perfectly correlated (a singular fit): some mix of them has a variance "
            "of zero, so the data support fewer random effects than the formula has."
        ] * self.singular

    @classmethod
    def averaged(cls, each: Sequence[Variances]) -> Variances:
        """Over imputations."""
        squares = [one.residual**2 for one in each if one.residual is not None]
        return replace(
            each[0],
            covariance=nested(np.mean([one.covariance for one in each], axis=0)),
            residual=float(np.mean(squares) ** 0.5) if squares else None,
            singular=all(one.singular for one in each),
        )


def nested(matrix: np.ndarray) -> Matrix:
    return tuple(map(tuple, matrix.tolist()))
