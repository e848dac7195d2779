"""Risk sets and Efron's handling of ties: the arithmetic of the Cox partial likelihood.

Rows are sorted once. After that every sum over risk sets is a cumulative sum, so the cost is linear in
the rows. The sums at each event time are all that couples rows: a site adds them up itself when the
model is stratified by site, and the coordinator adds those of all sites when the baseline is shared.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse


class EventTimes(NamedTuple):
    """The distinct (stratum, time) pairs at which something happened, in that order."""

    strata: np.ndarray
    times: np.ndarray

    @classmethod
    def distinct(cls, strata: np.ndarray, times: np.ndarray) -> "EventTimes":
        order = np.lexsort((times, strata))
        strata, times = strata[order], times[order]
        first = np.ones(len(times), dtype=bool)
        first[1:] = (strata[1:] != strata[:-1]) | (times[1:] != times[:-1])
        return cls(strata[first], times[first])

    def accumulate(self, values: np.ndarray, backwards: bool = False) -> np.ndarray:
        """Running sums over the event times of each stratum."""
        # One stratum at a time: subtracting from a single running sum would drown a stratum of low risk.
        bounds = [0, *np.flatnonzero(np.diff(self.strata)) + 1, len(self.strata)]
        way = -1 if backwards else 1
        sums = np.empty(values.shape)
        for first, end in pairwise(bounds):
            np.cumsum(values[first:end][::way], axis=0, out=sums[first:end][::way])
        return sums


class Sums(NamedTuple):
    """At each event time, a quantity summed over the rows at risk and over those with an event."""

    at_risk: np.ndarray
    tied: np.ndarray


class RiskSets:
    """Which rows are at risk at which event times: their own, unless others are given."""

    def __init__(
        self, time: np.ndarray, event: np.ndarray, strata: np.ndarray, events: EventTimes | None = None
    ) -> None:
        self.event = event > 0
        self.events = events or EventTimes.distinct(strata[self.event], time[self.event])
        count = len(self.events.times)
        # Event times sort before rows of the same time, which are still at risk then.
        order = np.lexsort((np.append(self.events.times, time), np.append(self.events.strata, strata)))
        passed = np.empty(len(order), dtype=np.int64)
        passed[order] = np.cumsum(order < count)
        last = passed[count:] - 1
        rows = np.flatnonzero(last >= 0)
        rows = rows[self.events.strata[last[rows]] == strata[rows]]
        self._leaving = self._incidence(last, rows, count)
        self._tied = self._incidence(last, np.flatnonzero(self.event), count)

    @staticmethod
    def _incidence(last: np.ndarray, rows: np.ndarray, count: int) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(rows)), (last[rows], rows)), shape=(count, len(last)))

    def tied(self, values: np.ndarray) -> np.ndarray:
        """Per-row values summed over the events at each event time."""
        return _dense(self._tied @ values)

    def sums(self, values: np.ndarray) -> Sums:
        """Per-row values summed at each event time."""
        at_risk = self.events.accumulate(_dense(self._leaving @ values), backwards=True)
        return Sums(at_risk, self.tied(values))

    def at_event(self, values: np.ndarray) -> np.ndarray:
        """For each row, the value at the time of its event; zero if it was censored."""
        return self._tied.T @ values

    def integrate(self, increments: Sums) -> np.ndarray:
        """For each row, the increments added up over its time at risk, less Efron's discount for ties."""
        return self._leaving.T @ self.events.accumulate(increments.at_risk) - self.at_event(increments.tied)


class Efron:
    """One term of the partial likelihood for each event.

    The j-th of m tied events sees the risk set less j/m of the tied rows, and has their mean weight.
    """

    def __init__(self, counts: np.ndarray, weights: np.ndarray, risk: Sums) -> None:
        """`counts` and `weights` are those of the events at each event time."""
        self._counts = np.rint(counts).astype(np.int64)
        self._first = np.cumsum(self._counts) - self._counts
        self.time = np.repeat(np.arange(len(counts)), self._counts)
        self._gone = (np.arange(len(self.time)) - self._first[self.time]) / self._counts[self.time]
        self.weight = (weights / self._counts)[self.time]
        self._risk = risk.at_risk[self.time] - self._gone * risk.tied[self.time]

    def log_risk(self) -> float:
        return float(self.weight @ np.log(self._risk))

    def means(self, sums: Sums) -> np.ndarray:
        """For each term, the mean over its risk set of the columns whose risk-weighted sums are given."""
        return (sums.at_risk[self.time] - self._gone[:, None] * sums.tied[self.time]) / self._risk[:, None]

    def average(self, values: np.ndarray) -> np.ndarray:
        """Per-term columns averaged over the ties at each event time."""
        return np.add.reduceat(values, self._first) / self._counts[:, None]

    def hazard(self, times: np.ndarray | float = 1.0) -> Sums:
        """The baseline hazard's increments, each term multiplied by `times`: a number or a row per term."""
        step = self.weight / self._risk * np.transpose(times)
        return Sums(np.add.reduceat(step.T, self._first), np.add.reduceat((step * self._gone).T, self._first))


def _dense(values: np.ndarray | sparse.sparray) -> np.ndarray:
    return values.toarray() if sparse.issparse(values) else values  # type: ignore[union-attr]
