"""Survival from counts on any grid of times.

Counts have a line for each interval (t_{k−1}, t_k], then one for the rows that outlast the grid, and a
column for each fate. Where no row is censored within an interval, the estimate is Kaplan and Meier's and
its bounds meet.
"""

import numpy as np
import pandas as pd

EVENT_WITHIN, CENSORED_WITHIN, EVENT_AT_END, CENSORED_AT_END = FATES = range(4)
IS_EVENT = np.isin(FATES, (EVENT_WITHIN, EVENT_AT_END))


def _outlasting(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts.sum(axis=1)[::-1])[::-1][1:]


class LifeTable:
    def __init__(self, counts: np.ndarray, stay: float = 0.5) -> None:
        """A row censored within an interval is taken to be at risk for the share `stay` of its events."""
        self.counts, self.exposure = counts, np.where(np.equal(FATES, CENSORED_WITHIN), stay, 1)
        self.events = counts[:-1] @ IS_EVENT
        spared = _outlasting(counts) + counts[:-1] @ (self.exposure * ~IS_EVENT)
        self.hazard = self.events / np.where(self.events > 0, self.events + spared, 1)
        self._per_spared = 1 / np.where(spared > 0, spared, np.inf)

    @property
    def survival(self) -> np.ndarray:
        """Unknown once no row is left, unless all had their event."""
        survival = np.cumprod(1 - self.hazard)
        left = _outlasting(self.counts) + self.counts[:-1].sum(axis=1) > 0
        return np.where(left | (survival == 0), survival, np.nan)

    @property
    def greenwood(self) -> np.ndarray:
        """The classical variance of log survival."""
        return np.cumsum(self.hazard * self._per_spared)

    def influence(self, counts: np.ndarray, power: int = 1) -> np.ndarray:
        """Over the rows in `counts`, the sum of a power of the slope of −log survival in a row's weight."""
        spared = -self.greenwood
        last = (IS_EVENT - np.outer(self.hazard, self.exposure)) * self._per_spared[:, None]
        leaving = np.append(0, spared[:-1])[:, None] + last
        return np.cumsum((counts[:-1] * leaving**power).sum(axis=1)) + _outlasting(counts) * spared**power

    def curve(self, variance: np.ndarray, quantile: float, shown: np.ndarray) -> pd.DataFrame:
        """At the places `shown`. The interval is symmetric on the log(−log) scale, and spans the bounds."""
        # The estimate is least if the censored rows left before an interval's events, and most if after.
        survival, least, most = (LifeTable(self.counts, stay).survival for stay in (0.5, 0, 1))
        with np.errstate(all="ignore"):
            reach = np.exp(quantile * np.sqrt(variance) / -np.log(survival))
            lower, upper = least**reach, most ** (1 / reach)
        columns = {
            "at_risk": _outlasting(self.counts) + self.counts[:-1, EVENT_AT_END:].sum(axis=1),
            "survival": survival,
            "lower": lower,
            "upper": upper,
            "at_least": least,
            "at_most": most,
        }
        curve = pd.DataFrame(columns).iloc[shown]
        curve.insert(1, "events", np.diff(np.cumsum(self.events)[shown], prepend=0))
        return curve
