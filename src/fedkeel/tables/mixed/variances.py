"""What a mixed model found of its random effects. It is saved with the model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedkeel.tables.record import Record

RESIDUAL = "Residual"
MOST_DEGREES = 1e9
"""Those of t for an estimate whose error the variances do not touch."""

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

    def degrees(self, covariance: np.ndarray, mixes: np.ndarray) -> np.ndarray:
        """Satterthwaite's degrees of freedom for each line of `mixes` times the coefficients."""
        variance, *changes = (np.einsum("ij,ij->i", mixes @ m, mixes) for m in (covariance, *self.changes))
        with np.errstate(all="ignore"):
            degrees = 2 * variance**2 / np.square(changes).sum(axis=0)
        return np.clip(np.nan_to_num(degrees, nan=MOST_DEGREES), 1, MOST_DEGREES)
