"""Risk sets and Efron's handling of ties: the arithmetic of the Cox partial likelihood.

Rows are sorted once. After that every sum over risk sets is a cumulative sum, so the cost is linear in
the rows. The sums at each event time are all that couples rows: a site adds them up itself when the
model is stratified by site, and the coordinator adds those of all sites when the baseline is shared.
"""

import copy
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fedkeel.problems.spans import Spans

REACH = 200.0
"""How far from its unit the greatest log risk in a risk set may lie."""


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


class Sums(NamedTuple):
    """At each event time, a quantity summed over the rows at risk and over those with an event."""

    at_risk: np.ndarray
    tied: np.ndarray


class Placed:
    """Some of a site's rows, each placed at one event time."""

    def __init__(self, times: np.ndarray, chosen: np.ndarray, count: int) -> None:
        self.rows, self.times, self._shape = np.flatnonzero(chosen), times[chosen], (count, len(times))

    def sum(self, values: Any) -> np.ndarray:
        """Per-row values summed at each event time."""
        if values.ndim == 1:  # at a small site SciPy's set-up would cost more than the sum
            return np.bincount(self.times, values[self.rows], self._shape[0])
        sums = self._matrix @ values
        return sums.toarray() if sparse.issparse(sums) else sums

    def look_up(self, values: np.ndarray) -> np.ndarray:
        """For each row the value at its time, or zero if it has none."""
        found = np.zeros((self._shape[1], *values.shape[1:]))
        found[self.rows] = values[self.times]
        return found

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(self.rows)), (self.times, self.rows)), shape=self._shape)


class RiskSets:
    """Which rows are at risk at which event times: their own, unless others are given."""

    def __init__(
        self, time: np.ndarray, event: np.ndarray, strata: np.ndarray, events: EventTimes | None = None
    ) -> None:
        self.event = event > 0
        self.events = events or EventTimes.distinct(strata[self.event], time[self.event])
        count = len(self.events.times)
        last = self._latest(time, strata)
        # A row whose last event time is that of an earlier stratum is never at risk.
        at_risk = last >= 0
        at_risk[at_risk] = self.events.strata[last[at_risk]] == strata[at_risk]
        self._leaving, self._tied = Placed(last, at_risk, count), Placed(last, self.event, count)
        self._units, self._runs = np.zeros(count), _runs(np.diff(self.events.strata) != 0)

    def _latest(self, time: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """For each row, the last event time that is not after its own, in its stratum or an earlier one."""
        order = np.lexsort((np.append(self.events.times, time), np.append(self.events.strata, strata)))
        passed = np.empty(len(order), dtype=np.int64)
        passed[order] = np.cumsum(order < len(self.events.times))
        return passed[len(self.events.times) :] - 1

    def rescaled(self, predictor: np.ndarray, weight: np.ndarray) -> tuple["RiskSets", np.ndarray]:
        """`in_units`, with units that suit these rows.

        The likelihood depends only on ratios within a risk set. In a single unit, one far outlier would
        round every other row's risk to zero.
        """
        predictor = predictor - predictor.max(initial=-np.inf)
        if not predictor.min(initial=0) < -REACH:
            return self, predictor
        return self.in_units(self.units(predictor, weight), predictor, weight)

    def units(self, predictor: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """At each event time, about the greatest log risk of the rows at risk: 0 unless that is far away."""
        rows, last = self._counted(weight)
        greatest = np.full(len(self._units), np.finfo(float).min / 2)
        np.maximum.at(greatest, last, predictor[rows])
        for first, end in _runs(np.diff(self.events.strata) != 0):
            greatest[first:end] = np.maximum.accumulate(greatest[first:end][::-1])[::-1]
        return np.trunc(greatest / REACH) * REACH

    def in_units(
        self, units: np.ndarray, predictor: np.ndarray, weight: np.ndarray
    ) -> tuple["RiskSets", np.ndarray]:
        """These sets with a unit of log risk at each event time, and each row's in that of its last."""
        rows, last = self._counted(weight)
        sets, shifted = copy.copy(self), np.zeros(len(predictor))
        sets._units, sets._runs = units, _runs((np.diff(self.events.strata) != 0) | (np.diff(units) != 0))
        shifted[rows] = predictor[rows] - units[last]
        return sets, shifted

    def _counted(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that add to some risk set, and the last event time of each."""
        counted = weight[self._leaving.rows] > 0
        return self._leaving.rows[counted], self._leaving.times[counted]

    def tied(self, values: np.ndarray) -> np.ndarray:
        """Per-row values summed over the events at each event time."""
        return self._tied.sum(values)

    def sums(self, values: np.ndarray) -> Sums:
        """Per-row values summed at each event time."""
        return Sums(self._accumulate(self._leaving.sum(values), backwards=True), self.tied(values))

    def at_event(self, values: np.ndarray) -> np.ndarray:
        """For each row, the value at the time of its event; zero if it was censored."""
        return self._tied.look_up(values)

    def integrate(self, increments: Sums) -> np.ndarray:
        """For each row, the increments added up over its time at risk, less Efron's discount for ties."""
        return self._leaving.look_up(self._accumulate(increments.at_risk)) - self.at_event(increments.tied)

    def _accumulate(self, values: np.ndarray, backwards: bool = False) -> np.ndarray:
        """Running sums over the event times of each stratum, each in the units of its own time.

        Risks, which add up backwards, come in multiples of exp(units), and hazards in those of exp(−units).
        """
        strata, units, way = self.events.strata, self._units, -1 if backwards else 1
        sums = np.empty(values.shape)
        # One stratum at a time: subtracting from a single running sum would drown a stratum of low risk.
        for first, end in self._runs[::way]:
            values[first:end][::way].cumsum(axis=0, out=sums[first:end][::way])
            before = end if backwards else first - 1
            if 0 <= before < len(strata) and strata[before] == strata[first]:
                sums[first:end] += sums[before] * np.exp(-abs(units[first] - units[before]))
        return sums


class DelayedRiskSets(RiskSets):
    """A row is at risk after its `entry`, and up to its time. All risks are in one unit."""

    def __init__(
        self,
        entry: np.ndarray,
        time: np.ndarray,
        event: np.ndarray,
        strata: np.ndarray,
        events: EventTimes | None = None,
    ) -> None:
        super().__init__(time, event, strata, events)
        self.spans = Spans(self._latest(entry, strata) + 1, self._latest(time, strata), len(self._units))

    def units(self, predictor: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.zeros(len(self._units))

    def sums(self, values: np.ndarray) -> Sums:
        return Sums(self.spans.sum(values), self.tied(values))

    def integrate(self, increments: Sums) -> np.ndarray:
        return self.spans.integrate(increments.at_risk) - self.at_event(increments.tied)

    def far_loss(self, ties: "Ties", predictor: np.ndarray, weight: np.ndarray) -> float:
        """Minus the log partial likelihood, with each risk set in the unit of its own total."""
        with np.errstate(divide="ignore"):
            totals = self.spans.log_sum(predictor + np.log(weight))
        relative = np.where(self.event, predictor - self.at_event(totals), 0)
        shares = Sums(np.ones(len(totals)), self.tied(weight * np.exp(relative)))
        return Efron(ties, shares).log_risk() - weight @ relative


class Ties:
    """The events in order of time. The j-th of m tied events sees the risk set less j/m of the tied rows."""

    def __init__(self, counts: np.ndarray, weights: np.ndarray) -> None:
        """`counts` and `weights` are those of the events at each event time."""
        self.counts = np.rint(counts).astype(np.int64)
        self.first = np.cumsum(self.counts) - self.counts
        self.time = np.repeat(np.arange(len(counts)), self.counts)
        self.gone = (np.arange(len(self.time)) - self.first[self.time]) / self.counts[self.time]
        self.weight = (weights / self.counts)[self.time]


class Efron:
    """One term of the partial likelihood for each event. Tied events have their mean weight."""

    def __init__(self, ties: Ties, risk: Sums) -> None:
        self.ties, self.time, self.weight = ties, ties.time, ties.weight
        self._risk = risk.at_risk[ties.time] - ties.gone * risk.tied[ties.time]

    def log_risk(self) -> float:
        return float(self.weight @ np.log(self._risk))

    def means(self, sums: Sums) -> np.ndarray:
        """For each term, the mean over its risk set of the columns whose risk-weighted sums are given."""
        return (sums.at_risk[self.time] - self.ties.gone[:, None] * sums.tied[self.time]) / self._risk[
            :, None
        ]

    def average(self, values: np.ndarray) -> np.ndarray:
        """Per-term columns averaged over the ties at each event time."""
        return np.add.reduceat(values, self.ties.first) / self.ties.counts[:, None]

    def hazard(self, times: np.ndarray | float = 1.0) -> Sums:
        """The baseline hazard's increments, each term multiplied by `times`: a number or a row per term."""
        step = self.weight / self._risk * np.transpose(times)
        return Sums(
            np.add.reduceat(step.T, self.ties.first),
            np.add.reduceat((step * self.ties.gone).T, self.ties.first),
        )


def _runs(changes: np.ndarray) -> list[tuple[int, int]]:
    """The start and end of each run of items, given which differ from the next."""
    return list(pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(changes) + 1]))
