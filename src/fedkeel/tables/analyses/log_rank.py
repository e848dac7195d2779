"""The log-rank test of whether groups have the same hazard."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.agree.names import Counted
from fedkeel.tables.analyses.life_table import EVENT, Cells, LifeTable
from fedkeel.tables.analyses.time_counts import CountTimes, SafeCells
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.grid import bins_from
from fedkeel.tables.site.source import Source

MOST_GROUPS = 50
POOLED, BY_SITE = "none", "site"


class Excess(NamedTuple):
    events: Annotated[np.ndarray, TOTAL]
    """Each group's, less those expected."""
    covariance: Annotated[np.ndarray, TOTAL]


def excess(cells: Cells, groups: list[int]) -> Excess:
    """In one stratum."""
    table = LifeTable(cells, np.zeros(1))
    moments = np.flatnonzero(table.counts[EVENT])
    events, at_risk = np.zeros((2, len(groups), len(moments)))
    for place, group in enumerate(groups):
        own = table.spread(cells.weight * (cells.group == group))
        events[place], at_risk[place] = own[EVENT, moments], table.exposed(own)[moments]
    total, everyone = events.sum(axis=0), at_risk.sum(axis=0)
    shares = at_risk / everyone
    variance = total * np.minimum((everyone - total) / np.maximum(everyone - 1, 1), 1)
    return Excess(
        events.sum(axis=1) - shares @ total, np.diag(shares @ variance) - shares * variance @ shares.T
    )


@dataclass(frozen=True)
class WithinSites(SourceTask):
    counting: CountTimes
    groups: tuple[int, ...]

    def disclosure(self) -> Disclosure:
        return Disclosure(self.counting.design.study, self.counting.design)

    def client(self, source: Source) -> Excess:
        events, covariance = np.zeros(len(self.groups)), np.zeros((len(self.groups),) * 2)
        if source.answers_for_node:
            rows = self.counting.design.used_rows(source.node)
            cells = self.counting.own_cells(rows)
            sites = np.resize(rows.table.site_codes[rows.positions], len(cells.fate))
            for own in pd.Series(sites).groupby(sites).indices.values():
                found = excess(cells.take(own), list(self.groups))
                events, covariance = events + found.events, covariance + found.covariance
        return Excess(events, covariance)


@dataclass(frozen=True, kw_only=True)
class AcrossSites(CountTimes):
    """The sites of one secure sum work it out from their narrow bins, which the analyst does not see."""

    groups: tuple[int, ...]

    def released(self, total: Counted, min_cell: int) -> Excess:
        return excess(self.in_units(SafeCells.of(bins_from(total.counts))), list(self.groups))


def log_rank(federation: Federation, counting: CountTimes, cells: Cells) -> pd.DataFrame | None:
    """A line for the test over all rows, and one for that within sites. None for one group or very many."""
    groups = np.unique(cells.group).tolist()
    if not 1 < len(groups) <= MOST_GROUPS:
        return None
    task = AcrossSites(counting.agreed, competing=counting.competing, groups=tuple(groups))
    tests = {POOLED: federation.ask(task.client) if federation.secure_sums else excess(cells, groups)}
    if len(federation.names) > 1:
        tests[BY_SITE] = federation.ask(WithinSites(counting, tuple(groups)).client)
    lines = {}
    for name, (events, covariance) in tests.items():
        values, vectors = np.linalg.eigh(covariance)
        known = values > 1e-10 * max(values[-1], 1)
        if df := int(known.sum()):
            statistic = ((events @ vectors[:, known]) ** 2 / values[known]).sum()
            lines[name] = statistic, df, special.chdtrc(df, statistic)
    columns = ["chi_square", "df", "p_value"]
    return pd.DataFrame.from_dict(lines, orient="index", columns=columns).rename_axis("stratified_by")
