"""Kaplan–Meier curves on an agreed grid of times, from the sites' counts in each interval."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.exchange.task import Task
from fedkeel.problems.arrays import numeric
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.likelihood import Total
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.site.disclosure import cell_sizes, disclose
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study

EVENT, CENSORED_WITHIN, CENSORED_AT_END = range(3)
MOST_CELLS = 10**7

Groups = str | Sequence[str] | None


@dataclass(frozen=True)
class CountIntervals(Task):
    design: str

    def client(self, source: Any, grid: np.ndarray) -> Total:
        """By group, interval and fate. The last interval holds the rows that outlast the grid."""
        design = Design.from_json(self.design)
        shape = (len(design.strata) or 1, len(grid) + 1, 3)
        if not source.answers_for_node:
            return Total(np.zeros(shape))
        rows = design.used_rows(source.node, "curves")
        _, event, _, weights, strata, time = design.responses(rows)
        assert time is not None
        interval = np.searchsorted(grid, time)
        fate = np.where(event, EVENT, np.where(np.isin(time, grid), CENSORED_AT_END, CENSORED_WITHIN))
        group = np.zeros(len(time), int) if strata is None else strata
        cell = np.ravel_multi_index((group, interval, fate * (interval < len(grid))), shape)
        counted = np.full(len(cell), True) if weights is None else weights > 0
        cells = {"an interval of the survival curves": cell_sizes([cell], counted)}
        source.node.check(lambda: dataclasses.replace(disclose("curves", rows, design=design), cells=cells))
        return Total(np.bincount(cell, weights, np.prod(shape)).reshape(shape).astype(float))


def kaplan_meier(
    survival: str,
    data: Any,
    times: Sequence[float],
    by: Groups = None,
    site: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Survival at each of `times`, with 95% intervals, over all sites.

    Args:
        survival: such as "Surv(time, event)".
        data, site, options: as in `fk.fit`.
        by: a column, or several, whose levels each get a curve.
    """
    if "~" in survival:
        raise InputError('give only the outcome, such as "Surv(time, event)", and the groups with by=')
    study = Study.of(_formula(survival, by), **options)
    return _curves(open_sites(data, site=site, study=study), study, times)


def curves_for(model: Model, times: Sequence[float], by: Groups) -> pd.DataFrame:
    """The curves of the rows that a Cox model uses."""
    study = model.design.study
    formula = _formula(study.formula.partition("~")[0], by)
    study = dataclasses.replace(study, formula=formula, common_with=(study.formula, *study.common_with))
    return _curves(model.likelihood.federation, study, times)


def _formula(survival: str, by: Groups) -> str:
    columns = [by] if isinstance(by, str) else by or []
    return f"{survival} ~ " + (f"strata({', '.join(f'`{name}`' for name in columns)})" if columns else "1")


def _curves(federation: Federation, study: Study, times: Sequence[float]) -> pd.DataFrame:
    grid = np.unique(numeric(times, "the times of the curves").astype(float))
    if not grid.size or grid[0] < 0:
        raise InputError("survival curves need one or more times, none of them negative")
    design = agree(federation, study)
    if design.outcome.kind != "survival":
        raise InputError("survival curves need an outcome written Surv(time, event)")
    if len(grid) * len(design.strata or "1") > MOST_CELLS:
        raise InputError(f"the curves would have over {MOST_CELLS:,} points; take fewer times or groups")
    counts = federation.ask(CountIntervals(design.json).client, grid).value
    groups = zip(design.strata or ["all"], counts, strict=True)
    return pd.concat([_curve(name, grid, own) for name, own in groups if own.any()], ignore_index=True)


def _curve(group: str, grid: np.ndarray, counts: np.ndarray) -> pd.DataFrame:
    """A row censored inside an interval is at risk for half of it. On a grid of all times, none is."""
    entering = np.cumsum(counts.sum(axis=1)[::-1])[::-1][:-1]
    events, exposed = counts[:-1, EVENT], entering - counts[:-1, CENSORED_WITHIN] / 2
    with np.errstate(all="ignore"):
        survival = np.cumprod(1 - events / exposed)  # unknown once no row is left, unless all had their event
        survival[np.logical_or.accumulate(survival == 0)] = 0
        greenwood = np.cumsum(events / (exposed * (exposed - events)))
        # The interval is symmetric on the log(−log) scale.
        reach = np.exp(special.ndtri(0.975) * np.sqrt(greenwood) / -np.log(survival))
        lower, upper = (np.where(survival == 0, 0, survival**power) for power in (reach, 1 / reach))
    curve = {"at_risk": entering, "events": events, "survival": survival, "lower": lower, "upper": upper}
    return pd.DataFrame({"group": group, "time": grid, **curve})
