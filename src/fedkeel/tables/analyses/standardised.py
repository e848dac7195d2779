"""Standardised means as a result: their differences and ratios, with intervals and tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedkeel.tables.fitting import inference
from fedkeel.tables.fitting.links import IDENTITY, LOG, Link
from fedkeel.tables.fitting.uncertainty import Uncertainty


class Compared(NamedTuple):
    column: str
    levels: tuple[str, ...]
    """The reference comes first."""


class Standardised(NamedTuple):
    compared: Compared
    classes: tuple[str, ...]
    """Those of an outcome with several, each of which has a probability."""
    means: np.ndarray
    """By class, then by level."""
    uncertainty: Uncertainty
    link: Link

    @np.errstate(all="ignore")
    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        """Each level's mean, then its difference from the reference and its ratio to it."""
        levels, units = self.compared.levels, np.eye(len(self.means))
        of, parts = [f" for {level}" * (len(levels) > 2) for level in levels[1:]], []
        for place, outcome in enumerate(self.classes or [""]):
            own = slice(place * len(levels), (place + 1) * len(levels))
            means, mixes = self.means[own], units[own]
            ratios = means[1:] / means[0]
            slopes = (mixes[1:] - np.outer(ratios, mixes[0])) / means[0]
            lines = [
                self._lines(levels, means, mixes, self.link, alpha).assign(p_value=np.nan),
                self._lines(
                    [f"difference{text}" for text in of],
                    means[1:] - means[0],
                    mixes[1:] - mixes[0],
                    IDENTITY,
                    alpha,
                ),
                self._lines([f"ratio{text}" for text in of], ratios, slopes, LOG, alpha),
            ]
            parts.append(pd.concat(lines).rename(index=(f"{outcome}: " * bool(outcome)).__add__))
        return pd.concat(parts).rename_axis(self.compared.column)

    def _lines(
        self, names: Sequence[str], values: np.ndarray, slopes: np.ndarray, link: Link, alpha: float
    ) -> pd.DataFrame:
        """The test and the interval are made on the link's scale. A ratio of unlike signs has neither."""
        errors = self.uncertainty.errors(slopes)
        linked = (
            pd.Series(each, list(names)) for each in (link.forward(values), errors * link.slope(values))
        )
        table = inference.wald(next(linked), next(linked), self.uncertainty.degrees(slopes), alpha)
        ends = {name: link.back(table[name].to_numpy()) for name in ("lower", "upper")}
        return table.drop(columns="statistic").assign(estimate=values, std_error=errors, **ends)
