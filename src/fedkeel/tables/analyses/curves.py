"""Kaplan–Meier curves: exact on files, and from counts between stated times at real sites."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.problems.arrays import numeric
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.analyses.life_table import FATES, LifeTable
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.inference import ERRORS
from fedkeel.tables.fitting.likelihood import Total
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.site.disclosure import Disclosure
from fedkeel.tables.site.source import Source, open_sites
from fedkeel.tables.study import Study
from fedkeel.tables.times import merge_ties, slack
from fedkeel.values import check_choice

MOST_CELLS = 10**7

Groups = str | Sequence[str] | None


class TimeCounts(NamedTuple):
    rows: Annotated[Counter[tuple[float, bool]], TOTAL]
    """By time, and whether it is an event's."""


@dataclass(frozen=True)
class CountTimes(SourceTask):
    design: str

    def disclosure(self) -> Disclosure:
        design = Design.from_json(self.design)
        return Disclosure(design.study, design, shows_rows="exact survival curves send every row's time")

    def client(self, source: Source) -> TimeCounts:
        if not source.answers_for_node:
            return TimeCounts(Counter())
        design = Design.from_json(self.design)
        _, event, _, weights, _, time = design.responses(design.used_rows(source.node))
        assert time is not None
        counted = slice(None) if weights is None else weights > 0
        return TimeCounts(Counter(zip(time[counted].tolist(), (event[counted] > 0).tolist(), strict=True)))


class IntervalCounts(NamedTuple):
    weights: Annotated[np.ndarray, TOTAL]
    """By group, interval and fate."""
    squares: Annotated[np.ndarray, TOTAL]
    """Of the weights, likewise."""
    fractional: Annotated[int, TOTAL]
    """Above zero if some weight is no whole number."""
    sites: Annotated[int, TOTAL]


@dataclass(frozen=True)
class CountIntervals(SourceTask):
    design: str
    exact: bool = False
    """Whether the events at an interval's very end are counted apart, which makes smaller cells."""

    def disclosure(self, *message: Any) -> Disclosure:
        design = Design.from_json(self.design)
        return Disclosure(design.study, design)

    def _cells(self, source: Source, grid: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
        """The shape of the counts, and lines with each row's cell, weight and site."""
        design = Design.from_json(self.design)
        shape = (len(design.strata) or 1, len(grid) + 1, len(FATES))
        if not source.answers_for_node:
            return shape, np.zeros((3, 0))
        rows = design.used_rows(source.node)
        _, event, _, weights, strata, time = design.responses(rows)
        assert time is not None
        near = slack(grid, grid)
        interval = np.searchsorted(grid + near, time)
        at_end = (time >= np.append(grid - near, np.inf)[interval]) & (self.exact | (event == 0))
        fate = (2 * at_end + (event == 0)) * (interval < len(grid))  # in the order of FATES
        group = np.zeros(len(time), int) if strata is None else strata
        cell = np.ravel_multi_index((group, interval, fate), shape)
        weights = np.ones(len(cell)) if weights is None else weights
        return shape, np.array([cell, weights, rows.table.site_codes[rows.positions]])

    def client(self, source: Source, grid: np.ndarray) -> IntervalCounts:
        shape, (cell, weight, site) = self._cells(source, grid)
        weights, squares = (_tally(shape, cell, weight**power) for power in (1, 2))
        return IntervalCounts(weights, squares, int((weight % 1).any()), len(np.unique(site)))

    def client_clusters(self, source: Source, grid: np.ndarray, pooled: np.ndarray) -> Total:
        """By group and time, the squares of each site's influence on the curves of the `pooled` counts."""
        shape, (cell, weight, site) = self._cells(source, grid)
        squares = np.zeros((len(pooled), len(grid)))
        tables = [LifeTable(counts) for counts in pooled] if len(site) else []
        for own in (site == code for code in np.unique(site)):
            counts = _tally(shape, cell[own], weight[own])
            squares += np.square(list(map(LifeTable.influence, tables, counts)))
        return Total(squares)


def _tally(shape: tuple[int, ...], cell: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(cell.astype(int), values, int(np.prod(shape))).reshape(shape).astype(float)


def kaplan_meier(
    survival: str,
    data: Any,
    times: Sequence[float],
    by: Groups = None,
    site: str | None = None,
    *,
    errors: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Survival at each of `times`, with 95% intervals, over all sites.

    At real sites the times are grouped, and the columns `at_least` and `at_most` bound the exact estimate.

    Args:
        survival: such as "Surv(time, event)".
        data, site, errors, options: as in `fk.fit`.
        by: a column, or several, whose levels each get a curve.
    """
    if "~" in survival:
        raise InputError('give only the outcome, such as "Surv(time, event)", and the groups with by=')
    study = Study.of(_formula(survival, by), **options)
    return _curves(open_sites(data, site=site, study=study), study, times, errors)


def curves_for(model: Model, times: Sequence[float], by: Groups, errors: str | None) -> pd.DataFrame:
    """The curves of the rows that a Cox model uses."""
    study = model.design.study
    formula = _formula(study.formula.partition("~")[0], by)
    study = dataclasses.replace(study, formula=formula, common_with=(study.formula, *study.common_with))
    return _curves(model.likelihood.federation, study, times, errors)


def _formula(survival: str, by: Groups) -> str:
    columns = [by] if isinstance(by, str) else by or []
    return f"{survival} ~ " + (f"strata({', '.join(f'`{name}`' for name in columns)})" if columns else "1")


def _curves(federation: Federation, study: Study, times: Sequence[float], errors: str | None) -> pd.DataFrame:
    check_choice("errors", errors or "classical", ERRORS)
    grid = asked = np.unique(numeric(times, "the times of the curves").astype(float))
    if not asked.size or asked[0] < 0:
        raise InputError("survival curves need one or more times, none of them negative")
    design = agree(federation, study)
    if design.outcome.kind != "survival":
        raise InputError("survival curves need an outcome written Surv(time, event)")
    if exact := federation.engine is None:
        # Events need no time of their own: between two censorings their factors multiply to one ratio.
        seen = federation.ask(CountTimes(design.for_sites.json).client).rows
        censored = [time for time, event in seen if not event and time < asked[-1]]
        grid = np.unique(merge_ties(np.append(asked, censored)))
    if len(grid) * len(design.strata or "1") > MOST_CELLS:
        raise InputError(f"the curves would have over {MOST_CELLS:,} points; take fewer groups")
    task = CountIntervals(design.for_sites.json, exact)
    counts = federation.ask(task.client, grid)
    tables = [LifeTable(own) for own in counts.weights]
    variances, quantile = _variances(federation, task, grid, counts, tables, errors)
    shown = np.searchsorted(grid, asked, "right") - 1
    curves = pd.concat(
        table.curve(variance, quantile, shown).assign(group=name, time=asked)
        for name, table, variance in zip(design.strata or ["all"], tables, variances, strict=True)
        if table.counts.any()
    ).reset_index(drop=True)
    columns = ["group", "time", "at_risk", "events", "survival", "lower", "upper"]
    return (
        curves[columns] if exact else curves[[*columns, "at_least", "at_most"]].assign(note="grouped times")
    )


def _variances(
    federation: Federation,
    task: CountIntervals,
    grid: np.ndarray,
    counts: IntervalCounts,
    tables: list[LifeTable],
    errors: str | None,
) -> tuple[list[np.ndarray], float]:
    """Of each curve's log survival, and the quantile of a 95% interval."""
    if errors == "cluster":
        if (sites := counts.sites) < 2:
            raise InputError("errors clustered by site need at least two sites")
        squares = federation.ask(task.client_clusters, grid, counts.weights).value
        return list(squares * sites / (sites - 1)), special.stdtrit(sites - 1, 0.975)
    robust = errors == "robust" or (errors is None and counts.fractional)
    pairs = zip(tables, counts.squares, strict=True)
    return [table.influence(own, 2) if robust else table.greenwood for table, own in pairs], special.ndtri(
        0.975
    )
