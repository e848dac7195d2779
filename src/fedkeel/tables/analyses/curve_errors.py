"""Robust variances of survival curves: the squares of each row's, cluster's or site's influence on them."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
from scipy import special

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.analyses.life_table import ENTERED, FATES, Cells, LifeTable
from fedkeel.tables.analyses.time_counts import CountTimes
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.site.source import Source

MOST_WORK, FEWEST_POINTS = 2 * 10**7, 32
"""Each point is a pass over the rows. Between them the ratio to the classical variance is interpolated."""


class Squares(NamedTuple):
    sums: Annotated[list[np.ndarray], TOTAL]
    """For each group, at each of its points."""
    sites: Annotated[int, TOTAL]


@dataclass(frozen=True)
class SquareInfluences(SourceTask):
    counting: CountTimes
    by_site: bool

    def disclosure(self, *message: object) -> Disclosure:
        return replace(self.counting.disclosure(), clustered=self.by_site)

    def client(self, source: Source, pooled: Cells, times: np.ndarray, points: list[np.ndarray]) -> Squares:
        design, sums = self.counting.design, [np.zeros(len(each)) for each in points]
        if not source.answers_for_node or not len(rows := design.used_rows(source.node)):
            return Squares(sums, 0)
        cells, sites = self.counting.own_cells(rows), rows.table.site_codes[rows.positions]
        units = (
            sites if self.by_site else design.clusters(rows) if design.cluster_code else np.arange(len(rows))
        )
        units = np.resize(units, len(cells.fate))  # a row's entry goes with it
        for place, (group, of_group) in enumerate(pooled.by_group().items()):
            if (own := (cells.group == group) & (cells.weight > 0)).any():
                table, held = LifeTable(of_group, times).at_middles, cells.take(own)
                moments = table.moments(held.high if self.counting.exact else _middles(held, of_group))
                codes = np.unique(units[own], return_inverse=True)[1]
                for index, point in enumerate(points[place].tolist()):
                    influences = np.bincount(codes, held.weight * table.influence(point)[held.fate, moments])
                    sums[place][index] = influences @ influences
        return Squares(sums, len(np.unique(sites)))


def _middles(own: Cells, pooled: Cells) -> np.ndarray:
    """That of each row's cell, so that the reply tells no more of a row's time than the cells did."""
    middles = own.high.copy()
    for fate in FATES:
        if (chosen := own.fate == fate).any():
            cells, times = pooled.take(pooled.fate == fate), own.high[chosen] * (1 - 1e-9)
            found = np.full(len(times), cells.high.max())
            for place in np.argsort(cells.low - cells.high):  # the narrowest comes last, and holds
                low, high = cells.low[place], cells.high[place]
                found[(times <= high) & (times >= (low * (1 - 2e-9) if low == high else low))] = (
                    low + high
                ) / 2
            middles[chosen] = found
    return middles


def robust_variances(
    federation: Federation, task: SquareInfluences, cells: Cells, times: np.ndarray, tables: list[LifeTable]
) -> tuple[list[np.ndarray], float]:
    """Of each curve at every moment, and the quantile of a 95% interval.

    Their ratio to the classical variance is found with each cell at its middle.
    """
    most, points = max(MOST_WORK // len(cells.fate), FEWEST_POINTS), []
    for table in (each.at_middles for each in tables):
        changes = np.flatnonzero(np.diff(table.variance, prepend=0)) | 1
        points.append(np.union1d(changes[:: len(changes) // most + 1], table.moments(times)))
    squares = federation.ask(task.client, cells, times, points)
    factor, quantile = 1.0, special.ndtri(0.975)
    if task.by_site:
        if (sites := squares.sites) < 2:
            raise InputError("errors clustered by site need at least two sites")
        factor, quantile = sites / (sites - 1), special.stdtrit(sites - 1, 0.975)
    variances = []
    for table, at, sums in zip(tables, points, squares.sums, strict=True):
        classical = table.at_middles.variance
        ratios = np.divide(sums, classical[at], out=np.ones(len(at)), where=classical[at] > 0)
        steps = np.cumsum(np.diff(classical, prepend=0) != 0)
        at_knots = np.interp(steps[table.at_middles.moments(table.knots)], steps[at], ratios)
        in_stretches = np.where(table.counts[:ENTERED, ::2].any(axis=0), at_knots, np.roll(at_knots, 1))
        variances.append(factor * table.variance * np.column_stack([in_stretches, at_knots]).ravel())
    return variances, quantile
