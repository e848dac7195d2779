"""The second exchange of a baseline table: counts and power sums by group, hidden on their pooled totals."""

import copy
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.agree.names import table_of
from fedkeel.tables.counts import Counts, joined, parted
from fedkeel.tables.describe.groups import Grouped, grouped, line_codes
from fedkeel.tables.describe.plan import Plan, Variable
from fedkeel.tables.describe.suppression import HIDDEN, blurred, one_row_carries, suppress
from fedkeel.tables.disclosure import WITHIN, Disclosure
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.source import Source, TableStore
from fedkeel.tables.site.spikes import count_spikes, find_spike


class Weighted(NamedTuple):
    counts: np.ndarray
    sums: np.ndarray
    fractional: np.ndarray  # above zero if some weight is no whole number


class Tally(NamedTuple):
    counts: Annotated[np.ndarray, TOTAL]  # lines × groups
    sums: Annotated[np.ndarray, TOTAL]  # variables × groups × powers
    spikes: Annotated[Counts, TOTAL]
    spike_sums: Annotated[np.ndarray, TOTAL]
    weighted: Annotated[Weighted | None, TOTAL]


class Shown(NamedTuple):
    """A tally with a last group for all rows, and zeros in place of what is hidden."""

    counts: Annotated[np.ndarray, TOTAL]
    reasons: Annotated[np.ndarray, TOTAL]  # for each count, 0 or the negative reason why it is hidden
    sums: Annotated[np.ndarray, TOTAL]
    no_mean: Annotated[np.ndarray, TOTAL]  # variables × groups
    spikes: Annotated[Counts, TOTAL]  # the advice on each
    exposing: Annotated[np.ndarray, TOTAL]  # the variables that the guard has hidden
    weights: Annotated[np.ndarray, TOTAL]  # of the rows in `counts`. With weights, `sums` are weighted too
    fractional: Annotated[int, TOTAL]


def lines_of(plan: Plan) -> Iterator[tuple[int, Variable, slice]]:
    """Each variable with its lines: its levels or known values, and then the missing. Line 0 is all rows."""
    sizes = (2 if variable.levels is None else len(variable.levels) + 1 for variable in plan.variables)
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=1))
    return zip(itertools.count(), plan.variables, itertools.starmap(slice, ends))


@dataclass(frozen=True)
class AskTally(SourceTask):
    agreed: str

    @property
    def plan(self) -> Plan:
        return Plan.from_json(self.agreed)

    def disclosure(self) -> Disclosure:
        return Disclosure(self.plan.study, summaries=self, apart="all" if self.plan.by == "site" else None)

    def client(self, source: Source) -> Tally:
        plan, node, width = self.plan, source.node, len(self.plan.groups)
        order = 4 if node.guarded else 2  # the fourth power shows whether one row carries a deviation
        height = 1 + sum(2 if each.levels is None else len(each.levels) + 1 for each in plan.variables)
        counts, sums = (
            np.zeros((height, width), int),
            np.zeros((len(plan.variables), width, order + 1), object),
        )
        spikes, spike_sums = {}, np.zeros((len(plan.variables), 3), object)
        weighted = Weighted(0.0 * counts, sums[..., :3].copy(), np.zeros(1)) if plan.study.weights else None
        if (table := table_of(source, plan.study)) is None or not len(table.chosen):
            return Tally(counts, sums, Counter(), spike_sums, weighted)
        rows, groups, weights = grouped(plan, table)
        if not plan.by and any(node.shown_as(site) != site and site in plan.groups for site in table.sites):
            raise table.sheet.fault("the site's own figures are added to the others'")
        counts[0], sites = np.bincount(groups, minlength=width), table.site_codes[rows.positions]
        if weighted and weights is not None:
            weighted.counts[0], weighted.fractional[0] = (
                np.bincount(groups, weights, width),
                (weights % 1).any(),
            )
        for index, variable, lines in lines_of(plan):
            codes = line_codes(rows, variable)
            cells, size = codes * width + groups, (lines.stop - lines.start) * width
            counts[lines] = np.bincount(cells, minlength=size).reshape(-1, width)
            if weighted:
                weighted.counts[lines] = np.bincount(cells, weights, size).reshape(-1, width)
            if variable.levels is None and (sizes := counts[lines.start]).any():
                known = Rows(table, rows.positions[codes == 0]) if codes.any() else rows
                values, ends = known.numbers(syntax.quoted(variable.name)), np.cumsum(sizes)
                for group in np.flatnonzero(sizes):
                    part = slice(ends[group] - sizes[group], ends[group])
                    sums[index, group] = Moments.of(values[part], order).power_sums()
                    if weighted and weights is not None:
                        weighted.sums[index, group] = _weighted_sums(values[part], weights[codes == 0][part])
                own = sites[codes == 0] if codes.any() else sites
                spikes[index], spike_sums[index] = count_spikes(values, "", own, np.bincount(own).tolist())
        return Tally(counts, sums, joined(spikes), spike_sums, weighted)

    def released(self, total: Tally, min_cell: int) -> Shown:
        plan, guarded, spikes = self.plan, min_cell > 1, parted(total.spikes)
        least, floor = max(plan.least, min_cell), min_cell * guarded
        counts, sums = _with_all(total.counts), _with_all(total.sums)
        weights, given = map(_with_all, (total.weighted or total)[:2])
        shown, no_mean, advice = counts.copy(), np.zeros(sums.shape[:2], bool), Counter[str]()
        shown[:1] = suppress(counts[:1], least, floor=floor)
        closed = shown[0] < 0
        for index, variable, lines in lines_of(plan):
            # Whoever reads files holds them anyway. At real sites, missingness is a level like any other.
            shown[lines.stop - 1, closed] = HIDDEN
            if (hidden := slice(lines.start, lines.stop - (not guarded))).stop > hidden.start:
                shown[hidden] = suppress(counts[hidden], least, closed=closed, floor=floor)
            if variable.levels is not None:
                continue
            known = counts[lines.start]
            no_mean[index] = shown[lines.start] < 0
            if guarded:
                moments = list(map(Moments.from_power_sums, sums[index]))
                carried = np.where(list(map(one_row_carries, moments)), HIDDEN, known)
                no_mean[index] = suppress(carried[None], least, closed=closed)[0] < 0
                for group in np.flatnonzero((shown[lines.start] < 0) & ~no_mean[index] & (known > 0)):
                    exact = Moments.from_power_sums(given[index, group])
                    given[index, group, :3] = blurred(
                        exact, int(counts[0, group]), weights[0, group].item()
                    ).power_sums()
            if not no_mean[index, -1]:
                rest = total.spike_sums[index]
                advice[
                    find_spike(variable.name, spikes[index], rest, plan.study, not guarded, counts=False)
                ] = 1
        given[no_mean], weights[shown < 0] = 0, 0
        del advice[""]
        parts = np.maximum(shown, 0), np.minimum(shown, 0), given[..., :3], no_mean * 1, advice
        fractional = int(total.weighted.fractional[0] > 0) if total.weighted else 0
        return Shown(*parts, np.zeros(len(plan.variables), int), weights, fractional)

    def summed_over(self, store: TableStore, released: Shown) -> dict[str, np.ndarray]:
        plan, sets = self.plan, {}
        own = grouped(plan, store.table(plan.study))
        for index, variable, lines in lines_of(plan):
            shown = released.counts[lines] > 0
            if variable.levels is None:
                shown[0] |= released.sums[index, :, 0] > 0
            sets[variable.name] = own.sets(plan, line_codes(own.rows, variable), *np.nonzero(shown))
        whole = np.flatnonzero(released.counts[0])
        groups = own.sets(plan, 0 * own.groups, 0 * whole, whole)
        further = [(plan.by, groups)] if plan.by and released.counts[0, :-1].any() else []
        if plan.study.weights:  # which were themselves summed over every cell
            cells = [each[:, : each.shape[1] // 2] for each in (groups, *sets.values())]
            further.append((plan.study.weights, np.hstack(cells)))
        # Two tables of the same rows can still differ in one value, by a --recode or a corrected file.
        for index, variable, _ in lines_of(plan):
            if variable.levels is None and (released.sums[index, :, 0] > 0).any():
                further.append((variable.name, _values(own, variable, released.sums[index, :, 0] > 0)))
        for _, variable, lines in lines_of(plan) if plan.by else ():
            # A level's counts by group are also sums of the grouping column over that level.
            split = np.flatnonzero((released.counts[lines][:, :-1] > 0).any(axis=1))
            if variable.levels is not None and len(split):
                overall = np.full(len(split), released.counts.shape[1] - 1)
                levels = own.sets(plan, line_codes(own.rows, variable), split, overall)
                further.append((f"{plan.by}{WITHIN}{variable.name}", levels))
        for name, columns in further:
            sets[name] = np.hstack([sets[name], columns]) if name in sets else columns
        return sets

    def without(self, released: Shown, columns: Collection[str]) -> Shown:
        kept, by = copy.deepcopy(released), self.plan.by in columns
        everything = by or self.plan.study.weights in columns
        kept.weights[0] *= not everything
        if by:  # the sizes of the groups would tell the patient's
            kept.counts[0, :-1], kept.reasons[0, :-1] = 0, HIDDEN
        for index, variable, lines in lines_of(self.plan):
            if everything or {variable.name, f"{self.plan.by}{WITHIN}{variable.name}"} & set(columns):
                kept.counts[lines], kept.weights[lines], kept.reasons[lines] = 0, 0, HIDDEN
                kept.sums[index], kept.no_mean[index], kept.exposing[index] = 0, 1, 1
        return kept


def _values(own: Grouped, variable: Variable, has_mean: np.ndarray) -> np.ndarray:
    """The table's rows × 1: each value that is part of a released mean."""
    used = (line_codes(own.rows, variable) == 0) & (has_mean[own.groups] | has_mean[-1])
    rows, values = Rows(own.rows.table, own.rows.positions[used]), np.zeros(len(own.rows.table.site_codes))
    if len(rows):
        values[rows.positions] = rows.numbers(syntax.quoted(variable.name))
    return values[:, None]


def _with_all(by_group: np.ndarray) -> np.ndarray:
    return np.concatenate([by_group, by_group.sum(axis=1, keepdims=True)], axis=1)


def _weighted_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = values[0] + np.average(values - values[0], weights=weights)
    return Moments(float(weights.sum()), float(mean), (float(weights @ (values - mean) ** 2),)).power_sums()
