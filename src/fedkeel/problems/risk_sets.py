"""Risk sets and Efron's handling of ties: the arithmetic of the Cox partial likelihood.

Rows are sorted once. After that every sum over risk sets is a cumulative sum, so the cost is linear in
the rows. The sums at each event time are all that couples rows: a site adds them up itself when the
model is stratified by site, and the coordinator adds those of all sites when the baseline is shared.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

REACH = 200.0
"""How far below its unit the greatest log risk in a risk set may lie."""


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

    def accumulate(self, values: np.ndarray, units: np.ndarray, backwards: bool = False) -> np.ndarray:
        """Running sums over the event times of each stratum, each in the units of its own time.

        Risks, which add up backwards, come in multiples of exp(units), and hazards in those of exp(−units).
        """
        way = -1 if backwards else 1
        values, strata, units = values[::way], self.strata[::way], units[::way]
        sums = np.empty(values.shape)
        # One stratum at a time: subtracting from a single running sum would drown a stratum of low risk.
        for first, end in _runs((np.diff(strata) != 0) | (np.diff(units) != 0)):
            np.cumsum(values[first:end], axis=0, out=sums[first:end])
            if first and strata[first] == strata[first - 1]:
                sums[first:end] += sums[first - 1] * np.exp(-abs(units[first] - units[first - 1]))
        return sums[::way]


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
        self._rows, self._last, self._units = rows, last[rows], np.zeros(count)
        self._leaving = self._incidence(last, rows, count)
        self._tied = self._incidence(last, np.flatnonzero(self.event), count)

    def rescaled(self, predictor: np.ndarray, weight: np.ndarray) -> tuple["RiskSets", np.ndarray]:
        """These sets with a unit of risk at each event time, and each row's log risk in that of its last.

        The likelihood depends only on ratios within a risk set. In a single unit, one far outlier would
        round every other row's risk to zero.
        """
        predictor = predictor - predictor.max(initial=-np.inf)
        if not predictor.min(initial=0) < -REACH:
            return self, predictor
        counted = weight[self._rows] > 0
        rows, last = self._rows[counted], self._last[counted]
        greatest = np.full(len(self._units), -np.inf)
        np.maximum.at(greatest, last, predictor[rows])
        for first, end in _runs(np.diff(self.events.strata) != 0):
            greatest[first:end] = np.maximum.accumulate(greatest[first:end][::-1])[::-1]
        sets, shifted = copy.copy(self), np.zeros(len(predictor))
        sets._units = np.ceil(greatest / REACH) * REACH
        shifted[rows] = predictor[rows] - sets._units[last]
        return sets, shifted

    @staticmethod
    def _incidence(last: np.ndarray, rows: np.ndarray, count: int) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(rows)), (last[rows], rows)), shape=(count, len(last)))

    def tied(self, values: np.ndarray) -> np.ndarray:
        """Per-row values summed over the events at each event time."""
        return _dense(self._tied @ values)

    def sums(self, values: np.ndarray) -> Sums:
        """Per-row values summed at each event time."""
        at_risk = self.events.accumulate(_dense(self._leaving @ values), self._units, backwards=True)
        return Sums(at_risk, self.tied(values))

    def at_event(self, values: np.ndarray) -> np.ndarray:
        """For each row, the value at the time of its event; zero if it was censored."""
        return self._tied.T @ values

    def integrate(self, increments: Sums) -> np.ndarray:
        """For each row, the increments added up over its time at risk, less Efron's discount for ties."""
        so_far = self.events.accumulate(increments.at_risk, self._units)
        return self._leaving.T @ so_far - self.at_event(increments.tied)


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


def _runs(changes: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and end of each run of items, given which differ from the next."""
    return pairwise([0, *np.flatnonzero(changes) + 1, len(changes) + 1])


def _dense(values: np.ndarray | sparse.sparray) -> np.ndarray:
    return values.toarray() if sparse.issparse(values) else values  # type: ignore[union-attr]
