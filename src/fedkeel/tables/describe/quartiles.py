"""A baseline table's medians and quartiles: exact on files and from counts at real sites."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.exchange.reduce import EACH, TOTAL
from fedkeel.tables.agree.names import Counted, table_of
from fedkeel.tables.counts import Counts
from fedkeel.tables.describe.baseline import Line
from fedkeel.tables.describe.groups import Grouped, grouped, line_codes
from fedkeel.tables.describe.plan import Plan
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.formula import syntax
from fedkeel.tables.grid import Cell, bins_from, bins_of, count_bins, rounded_out, safe_cells
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.source import Source, TableStore

QUARTILES = np.array([0.25, 0.5, 0.75])
SHARES = (np.arange(40) + 0.5) / 40
"""Sites that answer alone give these quantiles, from which those of all their rows are pieced together."""
MOST_CELLS, AT_ONCE = 120, 16
"""Numeric columns × groups that get quartiles at real sites, and in one sum. Each has up to 9,000 bins."""

Found = dict[tuple[int, int], np.ndarray]
"""The quartiles by variable and group, of which the last is all rows."""


class Values(NamedTuple):
    each: Annotated[list[tuple[np.ndarray, np.ndarray, np.ndarray | None]], EACH]
    """For each variable: its values, their groups and their weights."""


class Quantiles(NamedTuple):
    weights: Annotated[Counts, TOTAL]
    """By variable, group and the quantiles' values."""


class Window(NamedTuple):
    """Where a variable's quartiles must lie, and the powers of ten between which its bins' widths do."""

    variable: int
    low: float
    high: float
    finest: int
    coarsest: int
    groups: tuple[int, ...]


def _known(own: Grouped, plan: Plan, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    variable, (rows, groups, weights) = plan.variables[index], own
    if (missing := line_codes(rows, variable) > 0).any():
        rows, groups = Rows(rows.table, rows.positions[~missing]), groups[~missing]
        weights = None if weights is None else weights[~missing]
    return rows.numbers(syntax.quoted(variable.name)) if len(rows) else np.zeros(0), groups, weights


@dataclass(frozen=True)
class AskValues(SourceTask):
    agreed: str
    indices: tuple[int, ...]

    def disclosure(self) -> Disclosure:
        return Disclosure(Plan.from_json(self.agreed).study, shows_rows="it sends every row's values")

    def client(self, source: Source) -> Values:
        plan = Plan.from_json(self.agreed)
        if (table := table_of(source, plan.study)) is None:
            return Values([])
        own = grouped(plan, table)
        return Values([_known(own, plan, index) for index in self.indices])


@dataclass(frozen=True)
class AskBins(SourceTask):
    agreed: str
    windows: tuple[Window, ...]
    one_pool: bool

    @property
    def plan(self) -> Plan:
        return Plan.from_json(self.agreed)

    def disclosure(self) -> Disclosure:
        return Disclosure(self.plan.study, summaries=self, apart="all" if self.plan.by == "site" else None)

    def client(self, source: Source) -> Counted:
        counts: Counts = Counter()
        if (table := table_of(source, self.plan.study)) is not None:
            own = grouped(self.plan, table)
            for index, low, high, finest, coarsest, _ in self.windows:
                values, groups, weights = _known(own, self.plan, index)
                ends = bins_of(np.clip(values, low, high), finest, coarsest)
                counts.update(count_bins([np.full(len(values), index), groups], *ends, weights))
        return Counted(counts)

    def released(self, total: Counted, min_cell: int) -> Quantiles:
        plan, found, weights = self.plan, bins_from(total.counts), dict[tuple[float, ...], float]()
        least, shares = max(plan.least, min_cell), QUARTILES if self.one_pool else SHARES
        for index, low, high, finest, coarsest, groups in self.windows:
            for group in groups:
                parts = [group] if group < len(plan.groups) else range(len(plan.groups))
                bins = _added(found.get((index, part), []) for part in parts)
                if (rows := sum(each.amounts[0] for each in bins)) >= least:
                    ranks = (
                        None
                        if plan.study.weights
                        else _ranks(np.array([rows]), rows, shares)[0].ravel().tolist()
                    )
                    cells = safe_cells(bins, least, (low, high), ranks)
                    # Further digits of a value, or of its weight, could give a hidden count of missing ones.
                    values = _quantiles_of_cells(cells, shares)
                    below, above = bins_of(values, finest, coarsest)
                    values = np.where(values - below < above - values, below, above)
                    weight = sum(each.amounts[1] for each in bins)
                    weights[index, group, *values.tolist()] = 1 if self.one_pool else float(f"{weight:.2g}")
        return Quantiles(Counter(weights))

    def summed_over(self, store: TableStore, released: Quantiles) -> dict[str, np.ndarray]:
        plan, shown = self.plan, defaultdict[int, list[int]](list)
        for index, group, *_ in released.weights:
            shown[index].append(group)
        own = grouped(plan, store.table(plan.study))
        return {
            plan.variables[index].name: own.sets(
                plan, line_codes(own.rows, plan.variables[index]), [0] * len(groups), groups
            )
            for index, groups in shown.items()
        }

    def without(self, released: Quantiles, columns: Collection[str]) -> Quantiles:
        names = [variable.name for variable in self.plan.variables]
        return Quantiles(
            Counter({key: n for key, n in released.weights.items() if names[key[0]] not in columns})
        )


def _added(parts: Iterator[list[Cell]]) -> list[Cell]:
    bins: dict[tuple[float, float], Cell] = {}
    for each in itertools.chain.from_iterable(parts):
        same = bins.get(ends := (each.low, each.high))
        bins[ends] = each if same is None else Cell(*ends, same.amounts + each.amounts)
    return list(bins.values())


def _ranks(weights: np.ndarray, rows: float, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As in R's `quantile`: the weight up to the middle of the rows on either side, and the second's part.

    Whole weights count as that many rows, and others as shares of the rows that there are.
    """
    unit = weights.sum() / rows if (np.abs(weights - np.rint(weights)) > 1e-9).any() else 1
    place, part = np.divmod(shares * (weights.sum() / unit - 1), 1)
    return (np.array([place, place + (part > 0)]) + 0.5) * unit, part


def quantiles(values: np.ndarray, weights: np.ndarray | None, shares: np.ndarray) -> np.ndarray:
    if weights is None:
        return np.interp(shares * (len(values) - 1), np.arange(len(values)), np.sort(values))
    order, (ranks, part) = np.argsort(values), _ranks(weights, len(values), shares)
    below, above = values[order[np.searchsorted(np.cumsum(weights[order]), ranks).clip(max=len(order) - 1)]]
    return below + part * (above - below)


def _quantiles_of_cells(cells: list[Cell], shares: np.ndarray) -> np.ndarray:
    """Each cell's weight is spread evenly over it."""
    low, high, rows, weight = np.array([(cell.low, cell.high, *cell.amounts[:2]) for cell in cells]).T
    knots, wide = np.union1d(low, high), low < high
    spread = np.clip((knots[:, None] - low[wide]) / (high - low)[wide], 0, 1) @ weight[wide]
    single = np.bincount(np.searchsorted(knots, high[~wide]), weight[~wide], len(knots))
    passed = np.column_stack([spread + np.cumsum(single) - single, spread + np.cumsum(single)])
    ranks, part = _ranks(weight, rows.sum(), shares)
    below, above = np.interp(ranks, np.maximum.accumulate(passed.ravel()), np.repeat(knots, 2))
    return below + part * (above - below)


def ask_quartiles(federation: Federation, plan: Plan, means: dict[int, Line], notes: list[str]) -> Found:
    """For the variables at these places, in each group whose mean is shown."""
    shown = {index: np.flatnonzero(np.isfinite(line.mean)).tolist() for index, line in means.items()}
    shown = {index: groups for index, groups in shown.items() if groups}
    if federation.engine is None:
        return dict(_exact(federation, plan, shown)) if shown else {}
    most, step = MOST_CELLS // len(plan.groups), max(AT_ONCE // len(plan.groups), 1)
    if len(shown) > most:
        notes.append(
            f"Real sites give medians for up to {MOST_CELLS} columns × groups; choose with --variables."
        )
    windows = tuple(_window(index, means[index], shown[index]) for index in list(shown)[:most])
    one_pool = federation.secure_sums or len(federation.names) == 1
    pools = defaultdict[tuple[int, int], list[tuple[list[float], float]]](list)
    for start in range(0, len(windows), step):
        reply = federation.ask(AskBins(plan.json, windows[start : start + step], one_pool).client)
        for (index, group, *values), weight in reply.weights.items():
            pools[index, group].append((values, weight))
    if one_pool:
        return {key: np.array(each[0][0]) for key, each in pools.items()}
    return {key: _pieced(*map(np.array, zip(*each, strict=True))) for key, each in pools.items()}


def _pieced(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order, weights = np.argsort(values.ravel()), np.repeat(weights, len(SHARES))
    return np.interp(
        QUARTILES * weights.sum(), np.cumsum(weights[order]) - weights[order] / 2, values.ravel()[order]
    )


def _exact(
    federation: Federation, plan: Plan, shown: dict[int, list[int]]
) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    tables = list(filter(None, federation.ask(AskValues(plan.json, tuple(shown)).client).each))
    for (index, wanted), parts in zip(shown.items(), zip(*tables, strict=True), strict=True):
        values, groups = (np.concatenate([part[place] for part in parts]) for place in (0, 1))
        weights = np.concatenate([part[2] for part in parts]) if plan.study.weights else None
        order = np.argsort(groups, kind="stable")
        starts = np.searchsorted(groups[order], np.arange(len(plan.groups) + 1))
        for group in wanted:
            own = order[starts[group] : starts[group + 1]] if group < len(plan.groups) else slice(None)
            yield (index, group), quantiles(values[own], None if weights is None else weights[own], QUARTILES)


def _window(index: int, line: Line, groups: list[int]) -> Window:
    """By Cantelli's inequality a quartile is within √3 deviations of the mean."""
    means, deviations = np.array(line.mean)[groups], np.nan_to_num(np.array(line.sd)[groups])
    spread = deviations.max() or abs(means).max() or 1
    low, high = rounded_out((means - 2 * spread).min(), (means + 2 * spread).max())
    power = math.floor(math.log10(spread))
    return Window(index, low, high, power - 3, power - 1, tuple(groups))
