"""A site's part of a baseline table: counts and moments by group, with its small cells already hidden."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedkeel.engines.federation import SourceTask
from fedkeel.tables.agree.agreement import NodeRecord
from fedkeel.tables.agree.spikes import Spikes
from fedkeel.tables.describe.suppression import HIDDEN, suppress
from fedkeel.tables.files import SiteError
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.flow import Flow
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.record import Record
from fedkeel.tables.site.columns import Levels, Numbers
from fedkeel.tables.site.disclosure import Disclosure
from fedkeel.tables.site.evaluate import SITE, Rows
from fedkeel.tables.site.keys import key_of
from fedkeel.tables.site.source import Node, Source
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import Study

MAX_LEVELS = 40
MAX_GROUPS = 1_000
MAX_CODES = 6  # whole numbers from −1 to 9 are counted as levels, if there are no more than these
NO_VALUE = "(missing)"


@dataclass(frozen=True)
class Variable:
    """Each tuple has an item for every group of the node, and a last for all its rows."""

    missing: tuple[int, ...] = ()
    levels: dict[str, tuple[int, ...]] | None = None
    moments: tuple[Moments | None, ...] | None = None
    unnamed: bool = False  # some level is too rare here for its name to be sent
    places: dict[str, float] | None = None  # of the named levels, in an order that the table declares
    apart: tuple[str, ...] = ()  # the numbers whose spellings are different levels here
    spikes: Spikes | None = None
    fault: str = ""  # why it cannot be summarised


@dataclass(frozen=True)
class Tally(Record):
    node: str
    flows: tuple[Flow, ...]
    groups: tuple[str, ...] = ()
    sizes: tuple[int, ...] = (0,)
    unnamed: bool = False  # some group is too small here for its name to be sent
    variables: dict[str, Variable] = field(default_factory=dict)
    places: dict[str, float] | None = None  # of the groups, in an order that the table declares


@dataclass(frozen=True)
class AskTally(SourceTask):
    study: str
    by: str | None
    variables: tuple[str, ...]
    least: int

    def disclosure(self) -> Disclosure:
        return Disclosure(Study.from_json(self.study))

    def client(self, source: Source) -> NodeRecord:
        if not source.answers_for_node:
            return NodeRecord("")
        node = source.node
        table = node.table(Study.from_json(self.study))
        tally = Grouping(table, self.by, self.least, node).tally(self.variables)
        return NodeRecord(tally.json)


class Grouping:
    """A table's chosen rows in groups, counted with every cell under `least` hidden."""

    def __init__(self, table: Table, by: str | None, least: int, node: Node) -> None:
        guarded, self.min_cell = node.guarded, node.min_cell
        # Whoever reads an unguarded table holds it anyway, and its exact counts make the totals exact.
        least = max(least, node.min_cell) * guarded
        self.table, self.by, self.least, self.guarded, self.rows = table, by, least, guarded, table.chosen
        groups = self.rows.category(syntax.quoted(by or SITE))
        self.places = groups.declared_places() if by else None
        labels, self.codes = np.unique(groups.codes, return_inverse=True)
        self.groups = [NO_VALUE if code < 0 else tidy(groups.labels[code]) for code in labels]
        if by and len(labels) > MAX_GROUPS:
            raise table.sheet.fault(f"--by {by} makes more than {MAX_GROUPS:,} groups, which is the limit")
        self.sizes = self._count(np.zeros_like(self.codes), 1)[0]
        self.shown = suppress(self.sizes[None], least)[0]
        self.closed = (self.sizes > 0) & (self.sizes < least)
        self.sent = np.flatnonzero(np.append(~self.closed[:-1] | (by is None), True))

    def _count(self, codes: np.ndarray, levels: int) -> np.ndarray:
        """Rows by level and group, with a last column of totals."""
        present, width = codes >= 0, len(self.groups)
        cells = np.bincount(codes[present] * width + self.codes[present], minlength=levels * width)
        cells = cells.reshape(levels, width)
        return np.column_stack([cells, cells.sum(axis=1)])

    def _sent(self, counts: np.ndarray) -> tuple[int, ...]:
        return tuple(counts[self.sent].tolist())

    def tally(self, wanted: tuple[str, ...]) -> Tally:
        table = self.table
        if not len(self.rows):
            return Tally(table.name, table.flows())
        others = (name for name in table.available if name != table.spelling(self.by))
        variables = {}
        for name in filter(table.has, wanted or others):
            try:
                variables[name] = self._variable(name)
            except SiteError as error:
                if wanted:
                    raise
                variables[name] = Variable(fault=error.public if self.guarded else str(error))
        groups = tuple(self.groups[index] for index in self.sent[:-1])
        unnamed = len(groups) < len(self.groups)
        places = self.places and {group: place for group, place in self.places.items() if group in groups}
        return Tally(table.name, table.flows(), groups, self._sent(self.shown), unnamed, variables, places)

    def _variable(self, name: str) -> Variable:
        code = syntax.quoted(name)
        column = self.rows.value(code)
        absent = column.missing()
        known = Rows(self.table, self.rows.positions[~absent])
        missing = self._sent(np.where(self.closed, HIDDEN, self._count(absent - 1, 1)[0]))
        if not len(known):
            return Variable(missing)
        if isinstance(column, Numbers) or (not column.declared and Rows.mostly_numbers(column)):
            values = known.numbers(code)
            distinct = pd.unique(values)
            are_small = len(distinct) <= MAX_CODES and np.isin(distinct, range(-1, 10)).all()
            if not are_small and not (len(distinct) < MAX_LEVELS / 2 and known.category(code).apart):
                sites, sizes = self.table.site_codes[known.positions], self.table.per_site(known.positions)
                spikes = None if self.guarded else Spikes.of(values, sites, sizes)
                return Variable(missing, moments=self._moments(values, absent), spikes=spikes)
        levels = self.rows.category(code)
        count = np.count_nonzero(levels.counts())
        if count > MAX_LEVELS or count == len(known) > 8:
            raise self.table.sheet.fault(f"column {name} has too many different texts to list")
        return self._levels(levels, missing)

    def _levels(self, column: Levels, missing: tuple[int, ...]) -> Variable:
        present = np.flatnonzero(column.counts())
        counts = self._count(column.codes, len(column.labels))[present]
        shown = suppress(counts, self.least, closed=self.shown < 0)
        named = np.flatnonzero(counts[:, -1] >= self.least)
        levels = {tidy(column.labels[present[row]]): self._sent(shown[row]) for row in named}
        places = column.declared_places()
        return Variable(
            missing,
            levels,
            unnamed=len(named) < len(present),
            places=places and {level: places[level] for level in levels},
            apart=tuple(sorted(column.apart.intersection(map(key_of, levels)))),
        )

    def _moments(self, values: np.ndarray, absent: np.ndarray) -> tuple[Moments | None, ...]:
        counts = self._count(-absent.astype(np.intp), 1)
        shown = suppress(counts, self.least, closed=self.shown < 0)[0]
        groups = np.split(values[np.argsort(self.codes[~absent], kind="stable")], np.cumsum(counts[0, :-2]))
        groups.append(values)
        if self.guarded:  # where nearly all rows are alike, the mean gives the values of the others
            odd = [
                0
                < int((group != np.median(group)).sum() if len(group) else 0)
                < min(self.min_cell, len(group) / 2)
                for group in groups
            ]
            shown = suppress(np.where(odd, HIDDEN, shown)[None], self.least)[0]
        return tuple(Moments.of(groups[index]) if shown[index] >= 0 else None for index in self.sent)
