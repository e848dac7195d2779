"""A table with some columns replaced: held at one value, or with their missing cells filled in."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from fedkeel.tables.files import RequestError
from fedkeel.tables.files.cells import name_key, tidy
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.columns import Column, Levels, Numbers, merge_spellings, settle
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.keys import in_order
from fedkeel.tables.site.prepared import PreparedSheet
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import Gap

MISSING = "missing"


class Altered(Table):
    """The filter has chosen its rows by the values as they were read, and so have `table`'s other choices."""

    def __init__(self, table: Table, columns: Mapping[str, Column]) -> None:
        vars(self).update(vars(table), chosen=table.chosen)
        for name, value in list(vars(self).items()):
            if isinstance(value, Rows):
                setattr(self, name, replace(value, table=self))
        self._original = table
        self._given = {table.spelling(name): column for name, column in columns.items()}
        self._settled = {name: settle(column) for name, column in self._given.items()}

    def column(self, name: str) -> Column:
        return self._settled.get(self.spelling(name)) or self._original.column(name)

    def category(self, name: str) -> Levels:
        given = self._given.get(self.spelling(name))
        return self._original.category(name) if given is None else given.as_levels()

    @functools.cached_property
    def needed(self) -> tuple[str, ...]:
        waiting = {name_key(gap.column) for gap in self.study.imputed if gap.stand_in is None}
        return tuple(name for name in self._original.needed if name_key(name) not in waiting)


def holding(rows: Rows, values: Iterable[tuple[str, str]]) -> Rows:
    """The rows as they would be if each of these columns had that value in all of them."""
    assert isinstance(rows.table, Table)
    everyone = np.zeros(len(rows.table.site_codes), np.intp)
    columns = {name: Levels(everyone, [value]) for name, value in values}
    for name in columns:
        _check_labels(rows.table, name)
    return replace(rows, table=Altered(rows.table, columns)) if columns else rows


def filled(table: Table) -> Table:
    """The table with a stand-in for each value that its study imputes, and with "missing" as a level."""
    table = with_missing_levels(table)
    gaps = {gap.column: _standing_in(table, gap) for gap in table.study.imputed}
    return Altered(table, gaps) if gaps else table


def with_missing_levels(table: Table) -> Table:
    columns = {name: _missing_last(table.category(name)) for name in table.study.missing_as_level}
    return Altered(table, columns) if columns else table


def _missing_last(levels: Levels) -> Levels:
    """Its order is declared, so that the new level is never the reference."""
    order = {label: place for place, label in enumerate(in_order(levels.labels))}
    places = (
        levels.places or range(len(levels.labels))
        if levels.declared
        else map(order.__getitem__, levels.labels)
    )
    codes = np.where(levels.missing(), len(levels.labels), levels.codes)
    labels, last = [*levels.labels, MISSING], [*places, 1e9]
    return merge_spellings(
        replace(levels, codes=codes, labels=labels, declared=True, places=last, coded=None)
    )


def _standing_in(table: Table, gap: Gap) -> Column:
    size, name = len(table.site_codes), gap.column
    if not gap.stand_in:
        return table.column(name) if table.has(name) else Numbers(np.full(size, np.nan))
    lacking = lacking_rows(table, name)
    if not gap.levels:
        column = Numbers(np.zeros(size)) if lacking.all() else table.column(name)
        values = column.values if isinstance(column, Numbers) else column.per_row(column.numbers)
        return Numbers(np.where(lacking, float(gap.stand_in), values))
    codes = np.where(lacking, gap.levels.index(gap.stand_in), -1)
    if not lacking.all():
        _check_labels(table, name)
        known = table.category(name)
        for place, level in enumerate(gap.levels):
            codes[known.per_row(known.among([level]), False)] = place
    return Levels(codes, list(gap.levels), declared=gap.category, exact=table.study.keeps_case(name))


def lacking_rows(table: PreparedSheet, name: str) -> np.ndarray:
    """Which rows have no value in a column as it was read. A table may lack the column wholly."""
    while isinstance(table, Altered):
        table = table._original
    return table.column(name).missing() if table.has(name) else np.ones(len(table.site_codes), bool)


def _check_labels(table: PreparedSheet, name: str) -> None:
    """A level that is set by its label has no code, which a comparison with a number would ask for."""
    column = table.column(name)
    if isinstance(column, Levels) and column.coded is not None:
        for factor in table.formula.factors:
            read = map(table.spelling, syntax.columns_in(factor.code))
            if (factor.basis or factor.column is None) and table.spelling(name) in read:
                raise RequestError(
                    f"{tidy(name)} has value labels, so its values cannot be set inside {factor.name}; "
                    "use it as a term of its own, and merge levels with --recode"
                )
