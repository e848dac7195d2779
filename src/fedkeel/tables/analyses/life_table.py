"""Survival and cumulative incidence from the weights that leave or enter in cells of time.

Time is cut at the cells' ends into moments: the stretch before each knot, and then the knot itself. A
cell's weight is spread evenly over it. Where every cell is one time, the estimates are exactly those of
Kaplan and Meier, and of Aalen and Johansen.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedkeel.tables.times import merge_ties, slack

EVENT, COMPETING, CENSORED, ENTERED = FATES = range(4)


class Cells(NamedTuple):
    """Times above `low` and up to `high`, or the one time where those are equal."""

    group: np.ndarray
    fate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray
    weight: np.ndarray
    risk: np.ndarray
    """The weight times the relative hazard, where a model gives one."""

    def take(self, chosen: np.ndarray) -> "Cells":
        return Cells(*(column[chosen] for column in self))

    def with_entries(self, entry: np.ndarray | None) -> "Cells":
        """The cells of rows, and then one for each row's entry."""
        if entry is None:
            return self
        entries = self._replace(fate=np.full(len(entry), ENTERED), low=entry, high=entry)
        return Cells(*map(np.concatenate, zip(self, entries, strict=True)))

    def by_group(self) -> dict[int, "Cells"]:
        order = np.argsort(self.group, kind="stable")
        groups, starts = np.unique(self.group[order], return_index=True)
        return dict(zip(groups.tolist(), map(self.take, np.split(order, starts[1:])), strict=False))


def _after(values: np.ndarray) -> np.ndarray:
    """The sum from each moment on."""
    return np.cumsum(values[::-1])[::-1]


class LifeTable:
    def __init__(self, cells: Cells, times: np.ndarray) -> None:
        """`times` are further knots, at which the estimates are to be read."""
        self.cells = cells
        self.knots = np.unique(merge_ties(np.unique(np.concatenate([cells.low, cells.high, times]))))
        self.counts = self.spread(cells.weight)

    def moments(self, times: np.ndarray) -> np.ndarray:
        """That of the knot at each time, or else of the stretch that holds it."""
        knot = np.searchsorted(self.knots, times + slack(times, self.knots), "right") - 1
        return 2 * knot + 1 + (times - self.knots[knot] > 2 * slack(times, self.knots))

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        first, last = (
            np.searchsorted(self.knots, end, "right") - 1 for end in (self.cells.low, self.cells.high)
        )
        return first, last

    def spread(self, amounts: np.ndarray) -> np.ndarray:
        """An amount of each cell, by fate and moment."""
        (first, last), fate, count = self._ends, self.cells.fate, len(self.knots)

        def placed(knots: np.ndarray, values: np.ndarray) -> np.ndarray:
            return np.bincount(fate * count + knots, values, len(FATES) * count).reshape(-1, count)

        wide, spread = first < last, np.zeros((len(FATES), 2 * count))
        spread[:, 1::2] = placed(last, amounts * ~wide)
        if wide.any():
            rates = wide * amounts / np.where(wide, self.knots[last] - self.knots[first], 1)
            rate, cells = (np.cumsum(placed(first, v) - placed(last, v), axis=1) for v in (rates, wide * 1.0))
            spread[:, 2::2] = (rate * (cells > 0))[:, :-1] * np.diff(self.knots)
        return spread

    @cached_property
    def _stay(self) -> np.ndarray:
        """A row censored in a stretch is at risk for half of its events, and one at a knot for all."""
        return np.tile([0.5, 1], len(self.knots))

    def exposed(self, spread: np.ndarray) -> np.ndarray:
        """What is at risk of the events of each moment."""
        leaving = _after(spread[:ENTERED].sum(axis=0))
        net = leaving - _after(spread[ENTERED]) + (1 - self._stay) * (spread[ENTERED] - spread[CENSORED])
        events = spread[EVENT] + spread[COMPETING]
        return np.where(net - events > 1e-12 * leaving, net, events)

    @cached_property
    def at_risk(self) -> np.ndarray:
        return self.exposed(self.counts)

    @cached_property
    def _hazards(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the event, and of it or any that competes."""
        events, at_risk = self.counts[EVENT], np.where(self.at_risk > 0, self.at_risk, 1)
        return events / at_risk, (events + self.counts[COMPETING]) / at_risk

    @cached_property
    def survival(self) -> np.ndarray:
        """Free of every kind of event, after each moment."""
        return np.cumprod(1 - self._hazards[1])

    @cached_property
    def incidence(self) -> np.ndarray:
        return np.cumsum(self._before * self._hazards[0])

    @cached_property
    def known(self) -> np.ndarray:
        """Nothing is known once no row is left, unless all had their event."""
        return (_after(self.counts[:ENTERED].sum(axis=0)) > 0) | (self.survival == 0)

    @cached_property
    def _before(self) -> np.ndarray:
        return np.append(1, self.survival[:-1])

    @cached_property
    def _per_row(self) -> tuple[np.ndarray, np.ndarray]:
        """The reciprocals of the weight at risk and of its share that is spared; zero where there is none."""
        spared = 1 - self._hazards[1]
        return 1 / np.where(self.at_risk > 0, self.at_risk, np.inf), 1 / np.where(spared > 0, spared, np.inf)

    @cached_property
    def variance(self) -> np.ndarray:
        """Of the incidence, by the delta method. With nothing competing it is Greenwood's."""
        (own, every), (per_row, per_spared), before = self._hazards, self._per_row, self._before
        growth = every * per_spared * per_row
        if not self.counts[COMPETING].any():
            return self.survival**2 * np.cumsum(growth)
        # Σ_k (F − F_k)² growth_k − 2 (F − F_k) shared_k + alone_k, with the powers of F taken outside.
        f, shared = self.incidence, before * own * per_row
        total = f**2 * np.cumsum(growth) - 2 * f * np.cumsum(f * growth + shared)
        return np.maximum(total + np.cumsum(f**2 * growth + 2 * f * shared + before * (1 - own) * shared), 0)

    def influence(self, moment: int) -> np.ndarray:
        """By fate and moment, the slope of the incidence at `moment` in a row's weight."""
        (own, every), (per_row, per_spared) = self._hazards, self._per_row
        per_row = per_row * (np.arange(len(own)) <= moment)
        competing = (self.incidence - self.incidence[moment]) * per_spared * per_row
        at_risk = -self._before * per_row * own - competing * every
        through = np.cumsum(at_risk)
        censored = through - (1 - self._stay) * at_risk
        return np.array(
            [through + competing + self._before * per_row, through + competing, censored, -censored]
        )

    def numbers(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight at risk at each time, and by fate what has left. A cell counts at its middle."""
        whole = self.at_middles
        moments = whole.moments(times)
        return whole.at_risk[moments], np.cumsum(whole.counts, axis=1)[:, moments]

    @cached_property
    def at_middles(self) -> "LifeTable":
        """The table with each cell at one time, and with all these knots."""
        if (self.cells.low == self.cells.high).all():
            return self
        middles = (self.cells.low + self.cells.high) / 2
        return LifeTable(self.cells._replace(low=middles, high=middles), self.knots)

    def bounds(self, time: float) -> tuple[float, float]:
        """On the survival that the rows' own times would give. It is least if the censored leave first."""
        _, fate, low, high, *_ = self.cells
        may, must = (low < time) | ((low == 0) & (time >= 0)), high <= time
        least = np.where(fate == EVENT, np.where(may, np.minimum(high, time), high), low)
        most = np.where((fate == EVENT) & must, low, high)
        tables = (LifeTable(self.cells._replace(low=at, high=at), np.array([time])) for at in (least, most))
        lower, upper = (float(table.survival[table.moments(np.array([time]))[0]]) for table in tables)
        return lower, upper

    def crossing(self, curve: np.ndarray, level: float) -> float:
        """When a curve first falls to `level`. As in R, the middle of any stretch at that level."""
        reached, passed = (np.flatnonzero(self.known & (curve <= level + way * 1e-9)) for way in (1, -1))
        if not len(reached):
            return np.nan
        first = int(reached[0])
        time = self.knots[first // 2]
        if first % 2 == 0 and first and (fall := curve[first - 1] - curve[first]) > 0:
            return float(time - (time - self.knots[first // 2 - 1]) * min((level - curve[first]) / fall, 1))
        return float((time + self.knots[passed[0] // 2]) / 2 if len(passed) and passed[0] % 2 else time)
