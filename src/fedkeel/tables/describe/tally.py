"""The second exchange of a baseline table: counts and power sums by group, hidden on their pooled totals."""

import copy
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.agree.names import table_of
from fedkeel.tables.counts import ALL_SITES, Counts, joined, parted
from fedkeel.tables.describe.plan import NO_VALUE, RARE, Plan, Variable
from fedkeel.tables.describe.suppression import HIDDEN, blurred, one_row_carries, suppress
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.disclosure import Disclosure
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.keys import key_of, told_apart
from fedkeel.tables.site.source import Source
from fedkeel.tables.site.spikes import count_spikes, find_spike
from fedkeel.tables.site.table import Table


class Tally(NamedTuple):
    counts: Annotated[np.ndarray, TOTAL]  # lines × groups
    sums: Annotated[np.ndarray, TOTAL]  # variables × groups × powers
    spikes: Annotated[Counts, TOTAL]
    spike_sums: Annotated[np.ndarray, TOTAL]


class Shown(NamedTuple):
    """A tally with a last group for all rows, and zeros in place of what is hidden."""

    counts: Annotated[np.ndarray, TOTAL]
    reasons: Annotated[np.ndarray, TOTAL]  # for each count, 0 or the negative reason why it is hidden
    sums: Annotated[np.ndarray, TOTAL]
    no_mean: Annotated[np.ndarray, TOTAL]  # variables × groups
    spikes: Annotated[Counts, TOTAL]  # the advice on each
    exposing: Annotated[np.ndarray, TOTAL]  # the variables that the guard has hidden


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
        if (table := table_of(source, plan.study)) is None or not len(table.chosen):
            return Tally(counts, sums, Counter(), spike_sums)
        rows, groups = self._grouped(table)
        if not plan.by and any(node.shown_as(site) != site and site in plan.groups for site in table.sites):
            raise table.sheet.fault("the site's own figures are added to the others'")
        counts[0], sites = np.bincount(groups, minlength=width), table.site_codes[rows.positions]
        for index, variable, lines in lines_of(plan):
            codes = _codes(rows, variable)
            cells = np.bincount(codes * width + groups, minlength=(lines.stop - lines.start) * width)
            counts[lines] = cells.reshape(-1, width)
            if variable.levels is None and (sizes := counts[lines.start]).any():
                known = Rows(table, rows.positions[codes == 0]) if codes.any() else rows
                values, ends = known.numbers(syntax.quoted(variable.name)), np.cumsum(sizes)
                for group in np.flatnonzero(sizes):
                    sums[index, group] = Moments.of(
                        values[ends[group] - sizes[group] : ends[group]], order
                    ).power_sums()
                own = sites[codes == 0] if codes.any() else sites
                spikes[index], spike_sums[index] = count_spikes(values, "", own, np.bincount(own).tolist())
        return Tally(counts, sums, joined(spikes), spike_sums)

    def _grouped(self, table: Table) -> tuple[Rows, np.ndarray]:
        """The chosen rows in the order of their groups, and the group of each."""
        plan, rows = self.plan, table.chosen
        if plan.by:
            groups = _places(rows, plan.by, plan.groups, NO_VALUE)
        else:
            place = {group: index for index, group in enumerate(plan.groups)}
            pooled = place.get(table.name, place.get(ALL_SITES, 0))
            groups = np.array([place.get(site, pooled) for site in table.sites])
            groups = groups[table.site_codes[rows.positions]]
        order = np.argsort(groups.astype(np.uint16 if plan.by else int), kind="stable")
        return Rows(table, rows.positions[order]), groups[order]

    def released(self, total: Tally, min_cell: int) -> Shown:
        plan, guarded, spikes = self.plan, min_cell > 1, parted(total.spikes)
        least, floor = max(plan.least, min_cell), min_cell * guarded
        counts = np.column_stack([total.counts, total.counts.sum(axis=1)])
        sums = np.concatenate([total.sums, total.sums.sum(axis=1, keepdims=True)], axis=1)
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
                    sums[index, group, :3] = blurred(moments[group], int(counts[0, group])).power_sums()
            if not no_mean[index, -1]:
                rest = total.spike_sums[index]
                advice[
                    find_spike(variable.name, spikes[index], rest, plan.study, not guarded, counts=False)
                ] = 1
        sums[no_mean] = 0
        del advice[""]
        exposing = np.zeros(len(plan.variables), int)
        return Shown(np.maximum(shown, 0), np.minimum(shown, 0), sums[..., :3], no_mean * 1, advice, exposing)

    def summed_over(self, table: Table, released: Shown) -> dict[str, np.ndarray]:
        plan, sets = self.plan, {}
        rows, groups = self._grouped(table) if len(table.chosen) else (table.chosen, np.zeros(0, int))
        members = np.column_stack([groups[:, None] == np.arange(len(plan.groups)), np.ones(len(rows), bool)])
        for index, variable, lines in lines_of(plan):
            shown = released.counts[lines] > 0
            if variable.levels is None:
                shown[0] |= released.sums[index, :, 0] > 0
            line, group = np.nonzero(shown)
            sets[variable.name] = np.zeros((len(table.site_codes), len(line)), bool)
            sets[variable.name][rows.positions] = (_codes(rows, variable)[:, None] == line) & members[
                :, group
            ]
        return sets

    def without(self, released: Shown, columns: Collection[str]) -> Shown:
        counts, reasons, sums, no_mean, _, exposing = kept = copy.deepcopy(released)
        for index, variable, lines in lines_of(self.plan):
            if variable.name in columns:
                counts[lines], reasons[lines], sums[index], no_mean[index], exposing[index] = (
                    0,
                    HIDDEN,
                    0,
                    1,
                    1,
                )
        return kept


def _codes(rows: Rows, variable: Variable) -> np.ndarray:
    """Each row's line among the variable's. A table without the column has no value of it in any row."""
    table, name, levels = rows.table, variable.name, variable.levels
    if not len(rows) or not table.has(name) or (variable.strict and table.spelling(name) != name):
        return np.full(len(rows), 1 if levels is None else len(levels))
    if levels is None:
        return rows.value(syntax.quoted(name)).missing().astype(np.intp)
    return _places(rows, name, (*levels, ""), "")


def _places(rows: Rows, name: str, labels: Sequence[str], missing: str) -> np.ndarray:
    column, apart = rows.category(syntax.quoted(name)), told_apart(labels)
    place = {key_of(label, column.exact, apart): index for index, label in enumerate(labels)}
    other = labels.index(RARE) if RARE in labels else len(labels) - 1
    known = [place.get(key_of(tidy(label), column.exact, apart), other) for label in column.labels]
    return column.per_row(np.array(known, np.intp), labels.index(missing) if missing in labels else other)
