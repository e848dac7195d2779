"""What needs all sites' predicted risks in one order: the AUC over all pairs, and the tenths of risk.

On files the risks themselves are pooled. Real sites add counts in fixed narrow bins, in a sum that only they
read, and give the analyst the AUC and the tenths.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation
from fedkeel.exchange.reduce import EACH, TOTAL
from fedkeel.tables.analyses.scoring import EDGES, FEWEST_ROWS, Scoring
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.families.concordance import auc_and_error
from fedkeel.tables.fitting.likelihood import Total
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.source import Source, TableStore

GROUPS = 10
ROWS, WEIGHT, PREDICTED, OBSERVED = range(4)


class Risks(NamedTuple):
    risks: Annotated[np.ndarray, EACH]
    sums: Annotated[np.ndarray, EACH]


class Tenths(NamedTuple):
    groups: Annotated[np.ndarray, TOTAL]
    """Each group's sums, at its last bin."""
    auc: Annotated[np.ndarray, TOTAL]
    """With its standard error. They mean nothing if added over several pools of sites."""
    pools: Annotated[int, TOTAL]


@dataclass(frozen=True)
class EachRisk(Scoring):
    def disclosure(self, lines: np.ndarray | None = None) -> Disclosure:
        return replace(super().disclosure(), shows_rows="it sends every row's predicted risk")

    def client(self, source: Source) -> Risks:
        return _risks(self, source)


@dataclass(frozen=True)
class CountRisks(Scoring):
    def disclosure(self, lines: np.ndarray | None = None) -> Disclosure:
        return replace(super().disclosure(), summaries=self)

    def client(self, source: Source) -> Total:
        risks, sums = _risks(self, source)
        return Total(_tallied(np.searchsorted(EDGES, risks), sums, len(EDGES)))

    def released(self, total: Total, min_cell: int) -> Tenths:
        sums, groups = total.value, np.zeros(total.value.shape)
        if sums[ROWS].any():
            ends, grouped = _tenths(sums, max(min_cell, FEWEST_ROWS))
            groups[:, [*ends[:-1], -1]] = grouped  # the last bin would tell the highest risk
        return Tenths(groups, np.nan_to_num(_auc(sums), nan=-1), 1)

    def summed_over(self, store: TableStore, released: Tenths) -> dict[str, np.ndarray]:
        rows, ends = self.design.used_rows(store), np.flatnonzero(released.groups[ROWS])
        sets = np.zeros((len(rows.table.site_codes), len(ends)), bool)
        for source in store.sources(self.design.study).values():
            if len(ends) and len(risks := self.predicted(source).values):
                own = rows.positions[rows.table.site_codes[rows.positions] == source.index]
                sets[own, np.searchsorted(ends, np.searchsorted(EDGES, risks))] = True
        return dict.fromkeys(syntax.columns_in(self.design.outcome_code), sets)

    def without(self, released: Tenths, columns: Collection[str]) -> Tenths:
        return released._replace(groups=0 * released.groups)


def _risks(task: Scoring, source: Source) -> Risks:
    rows, weight, _, risks = task.predicted(source)
    return Risks(risks, np.array([weight > 0, weight, weight * risks, weight * rows.y]))


def _tallied(bins: np.ndarray, sums: np.ndarray, count: int) -> np.ndarray:
    return np.array([np.bincount(bins, each, count) for each in sums], float)


def _auc(sums: np.ndarray) -> tuple[float, float]:
    return auc_and_error(sums[OBSERVED], sums[WEIGHT] - sums[OBSERVED])


def _tenths(sums: np.ndarray, least: int) -> tuple[list[int], np.ndarray]:
    """The last bin of each group, and its sums. A bin stays whole, and no group has under `least` rows."""
    rows, weight = np.cumsum(sums[ROWS]), np.cumsum(sums[WEIGHT])
    count, ends = int(np.clip(rows[-1] // least, 1, GROUPS)), list[int]()
    for end in np.searchsorted(weight, weight[-1] * np.arange(1, count) / count * (1 - 1e-12)).tolist():
        if min(rows[end] - (rows[ends[-1]] if ends else 0), rows[-1] - rows[end]) >= least:
            ends.append(end)
    return [*ends, len(rows) - 1], np.add.reduceat(sums, [0, *(end + 1 for end in ends)], axis=1)


def by_risk_groups(federation: Federation, task: Scoring) -> tuple[float, float, pd.DataFrame | None]:
    """The AUC with its standard error, and the observed and predicted risk in each tenth."""
    if federation.engine is None:
        each = federation.ask(EachRisk(task.recipe, task.fits).client)
        edges, bins = np.unique(np.concatenate(each.risks), return_inverse=True)
        sums = _tallied(bins, np.hstack(each.sums), len(edges))
        auc, error = _auc(sums)
    else:
        grouped = federation.ask(CountRisks(task.recipe, task.fits).client)
        edges, sums = EDGES, grouped.groups
        auc, error = np.where((grouped.pools == 1) & (grouped.auc >= 0), grouped.auc, np.nan)
    if not sums[ROWS].any():
        return auc, error, None
    if federation.engine is None or grouped.pools > 1:
        ends, sums = _tenths(sums, FEWEST_ROWS)
    else:
        sums = sums[:, ends := np.flatnonzero(sums[ROWS]).tolist()]
    cuts, observed = [0, *edges[ends[:-1]], 1], sums[OBSERVED] / sums[WEIGHT]
    # Wilson's interval. Weights count as rows, but for no more than one each.
    size, z = (
        np.minimum(sums[ROWS], sums[WEIGHT]) if task.design.study.weights else sums[WEIGHT],
        special.ndtri(0.975),
    )
    middle, half = (
        observed + z**2 / 2 / size,
        z * np.sqrt(observed * (1 - observed) / size + (z / 2 / size) ** 2),
    )
    columns = {"lower": cuts[:-1], "upper": cuts[1:], "rows": sums[ROWS].astype(int)}
    columns |= {"predicted": sums[PREDICTED] / sums[WEIGHT], "observed": observed}
    columns |= {
        "observed_lower": (middle - half) / (1 + z**2 / size),
        "observed_upper": (middle + half) / (1 + z**2 / size),
    }
    return auc, error, pd.DataFrame(columns)
