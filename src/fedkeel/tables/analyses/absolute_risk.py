"""A Cox model's cumulative baseline hazard at stated times, from which a patient's absolute risk follows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.tables.analyses.life_table import CENSORED, ENTERED, EVENT, Cells, LifeTable
from fedkeel.tables.analyses.time_counts import CountTimes
from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.design import Design, NewRows
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.solve import Solution
from fedkeel.tables.grid import Cell
from fedkeel.tables.site.source import Source

ROWS_PER_PARAMETER = 3
"""The sums of fewer rows' hazards, under a few models, could be solved for those rows."""


@dataclass(frozen=True, kw_only=True)
class SumHazards(CountTimes):
    recipe: TableRecipe
    params: tuple[float, ...] = ()
    by_site: bool = False
    """Whether each site that may be shown apart has groups of its own, after those of the others."""
    sites: tuple[str, ...] = ()

    def disclosure(self) -> Disclosure:
        models = (np.array(self.params),) if self.params else ()
        return replace(
            super().disclosure(), recipe=self.recipe, models=models, apart="some" if self.by_site else None
        )

    def _safe(self, bins: list[Cell], min_cell: int, longest: float) -> list[Cell]:
        """Neighbouring cells share their mean hazard. That of too few rows in all stays at the sites."""
        cells, least = super()._safe(bins, min_cell, longest), ROWS_PER_PARAMETER * self.recipe.size
        left, run = sum(cell.amounts[0] for cell in cells), []
        for cell in cells if min_cell > 1 else ():
            run.append(cell.amounts)
            (rows, weight, risk), left = np.sum(run, axis=0), left - cell.amounts[0]
            if not left or min(rows, left) >= least:
                for amounts in run:
                    amounts[2] = amounts[1] * risk / weight * (rows >= max(least, min_cell))
                run = []
        return cells

    def _cells(self, source: Source) -> Cells:
        rows = self.recipe.rows(source)
        weight = rows.weight * self.recipe.mean_weight
        apart = self.by_site and self.recipe.shows(source)
        group = rows.strata + (self.sites.index(source.name) + 1 if apart else 0) * len(
            self.design.strata or "1"
        )
        risk = weight * np.exp(rows.predictor(np.array(self.params)))
        fate = np.where(rows.event > 0, EVENT, CENSORED)
        cells = Cells(group, fate, rows.time, rows.time, 1.0 * (weight > 0), weight, risk)
        return cells.with_entries(rows.entry)


def baseline_hazard(model: Model, solution: Solution, times: np.ndarray, by_site: bool) -> pd.DataFrame:
    """By stratum, of all sites together; and on files or with `by_site`, of each site that has its own."""
    federation, design, recipe = model.likelihood.federation, model.design, solution.end.model.recipe
    by_site = (
        (by_site or not federation.engine) and not model.shared_baseline and bool(model.totals.sites > 1)
    )
    params, sites = tuple(solution.end.params.tolist()), tuple(federation.names if by_site else ())
    task = SumHazards(recipe.agreed, recipe=recipe, params=params, by_site=by_site, sites=sites)
    cells, strata = task.suited(federation).ask(federation), design.strata or ("",)
    parts = {
        (ALL_SITES, k): own for k, own in cells._replace(group=cells.group % len(strata)).by_group().items()
    }
    for group, own in cells.by_group().items():
        if group >= len(strata):
            parts[sites[group // len(strata) - 1], group % len(strata)] = own
    frames = (
        pd.DataFrame({"site": site, "stratum": strata[k], "time": times, "hazard": _cumulative(own, times)})
        for (site, k), own in parts.items()
    )
    return pd.concat(frames, ignore_index=True)


def _cumulative(cells: Cells, times: np.ndarray) -> np.ndarray:
    """Efron's, as in the fit: the j-th of m tied events sees the risk set less j/m of the tied rows' risk."""
    table, given = LifeTable(cells, times), cells.risk > 0
    usual = cells.risk.sum() / cells.weight[given].sum() if given.any() else 1  # for a cell of a few rows
    risks = table.spread(np.where(given, cells.risk, usual * cells.weight))
    at = np.flatnonzero(risks[EVENT])
    tied, count, increments = risks[EVENT, at], table.spread(cells.rows)[EVENT, at], np.zeros(risks.shape[1])
    # Σ_j 1 / (R − jT/m) in closed form. The digamma function loses its digits where R is far above T.
    ratio = table.exposed(risks)[at] * count / tied
    sums = special.digamma(ratio + 1) - special.digamma(ratio - count + 1)
    increments[at] = (
        table.counts[EVENT, at]
        / tied
        * np.where(ratio > 1e5 * count, count / (ratio - (count - 1) / 2), sums)
    )
    followed = np.cumsum(table.counts[:ENTERED].sum(axis=0)[::-1])[::-1] > 0
    return np.where(followed, np.cumsum(increments), np.nan)[table.moments(times)]


def absolute_risks(
    baseline: pd.DataFrame, design: Design, rows: NewRows, relative: np.ndarray
) -> pd.DataFrame:
    """Of the complete rows, by time. Where a site has no baseline of its own, that of all sites serves."""
    hazards = baseline.pivot(index=["site", "stratum"], columns="time", values="hazard")
    strata = np.array(design.strata)[rows.strata] if design.strata else np.full(len(relative), "")
    own = hazards.index.get_indexer(pd.MultiIndex.from_arrays([rows.sites, strata]))
    pooled = hazards.index.get_indexer(pd.MultiIndex.from_product([[ALL_SITES], strata]))
    found = np.vstack([hazards.to_numpy(), np.full(hazards.shape[1], np.nan)])[np.where(own < 0, pooled, own)]
    return pd.DataFrame(-np.expm1(-found * relative[:, None]), columns=hazards.columns)
