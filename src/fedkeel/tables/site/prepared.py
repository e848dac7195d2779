"""A sheet under one study: its columns by the study's names and rules, and each row's site."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedkeel.tables.files import Sheet, SiteError
from fedkeel.tables.files.cells import decimal_mark, name_key, tidy, to_number
from fedkeel.tables.files.layout import HEAD
from fedkeel.tables.formula.terms import Formula, parse_formula
from fedkeel.tables.site.columns import (
    MAX_LEVELS,
    Column,
    Levels,
    Numbers,
    apply_rules,
    is_missing_number,
    merge_spellings,
    parse,
    parse_levels,
    settle,
)
from fedkeel.tables.site.keys import in_order, key_of, plain_label, told_apart
from fedkeel.tables.site.labelled import has_words, prepare_labelled
from fedkeel.tables.study import EVERY_COLUMN, Rule, Study

SITE = "__site__"  # each row's site, whatever the table's own columns are called


class PreparedSheet:
    """`name` is the one site that the rows belong to, unless `site_column` divides them among several."""

    def __init__(
        self,
        sheet: Sheet,
        study: Study,
        name: str,
        site_column: str | None,
        allowed: Iterable[str] | None = None,
    ) -> None:
        self.sheet, self.study, self.name, self.site_column = sheet, study, name, site_column
        self.names = list(sheet.frame.columns)
        self._index = _index(self.names)
        if allowed is not None:
            shown = {found for name in (*allowed, site_column or "") for found in self._find(name)}
            self.names = [name if position in shown else "" for position, name in enumerate(self.names)]
            self._index = _index(self.names)
        # The site column is found before renaming, which could otherwise make "sites" of any column's values.
        divider = self._position(site_column) if site_column and self.has(site_column) else None
        for position, new in [(found, new) for old, new in study.rename for found in self._find(old)]:
            self.names[position] = new
        self._index = _index(self.names)
        self._columns: dict[str, Column] = {}
        self._categories: dict[str, Levels] = {}
        self.changed: dict[Rule, np.ndarray] = {}  # the rows that each rule has changed
        self.site_codes, self.sites = np.zeros(len(sheet.frame), np.intp), [name]
        if site_column is not None:
            self._divide(self._position(site_column) if divider is None else divider)

    def _divide(self, position: int) -> None:
        self.site_column = self.names[position]
        levels = _as_category(self._parse(position, False, spelled=True))
        names = [_site_name(label, levels.apart) for label in levels.labels]
        self.sites = in_order(names)
        rank = {site: index for index, site in enumerate(self.sites)}
        self.site_codes = levels.per_row(np.array([rank[name] for name in names], np.intp), -1)

    def _find(self, name: str) -> list[int]:
        near = self._index.get(name_key(name), [])
        return [position for position in near if self.names[position] == name] or near

    def has(self, name: str) -> bool:
        return bool(self._find(name))

    def spelling(self, name: str | None) -> str | None:
        """This table's own name for a column."""
        found = self._find(name or "")
        return self.names[found[0]] if found else name

    def others_like(self, names: Iterable[str]) -> list[str]:
        """This table's other columns whose names differ from one of these only in case and separators."""
        near = ((name, self.names[at]) for name in names for at in self._index.get(name_key(name), []))
        return [other for name, other in near if other != self.spelling(name)]

    def _position(self, name: str) -> int:
        found = self._find(name)
        if len(found) > 1:
            raise self.sheet.fault(f"{len(found)} columns are called {name}; give each its own name")
        if not found:
            names = list(filter(None, self.names))
            listed = ", ".join(names[:40]) + (", …" if len(names) > 40 else "")
            cure = "If it has another name there, use --rename OLD=NEW"
            raise SiteError(
                f"{self.sheet.label} has no column {name}. Its columns are: {listed}. {cure}",
                f"the table has no column {name}, or does not allow its use. {cure}",
            )
        return found[0]

    def column(self, name: str) -> Column:
        """A whole column, after the study's missing codes and recodings."""
        if name not in self._columns:
            self._columns[name] = self._prepare(name)
        return self._columns[name]

    def category(self, name: str) -> Levels:
        """The column as levels. Unlike its numbers, they keep apart the codes `071` and `0071`."""
        if name not in self._categories:
            column = self.column(name)
            if isinstance(column, Numbers) and not column.truth:
                column = self._prepare(name, spelled=True)
            self._categories[name] = column.as_levels()
        return self._categories[name]

    def _prepare(self, name: str, spelled: bool = False) -> Column:
        if name == SITE or (name == "site" and not self.has(name)):
            return Levels(self.site_codes, self.sites, declared=True, apart=told_apart(self.sites))
        position, exact = self._position(name), self.study.keeps_case(name)
        rules = [r for r in self.study.rules if r.column == EVERY_COLUMN or position in self._find(r.column)]
        scoped = [(rule.old, rule.new, rule.site is None or self.at_sites([rule.site])) for rule in rules]
        labelled = self.sheet.labelled.get(self.sheet.frame.columns[position])
        if labelled and has_words(labelled) and not self.study.format_1:
            column, changed = prepare_labelled(labelled, scoped, exact)
        else:
            column, changed = self._parse(position, exact, spelled), []
            # A rule for one spelling of a number needs the spellings.
            olds = [to_number(rule.old) for rule in rules if not is_missing_number(rule.old, rule.new)]
            if olds and _may_be_codes(column, olds):
                column = self._parse(position, exact, spelled=True)
            if rules:
                column, changed = apply_rules(column, scoped)
            column = _as_category(column) if spelled else settle(column)
        for rule, rows in zip(rules, changed, strict=True):
            self.changed[rule] = rows | self.changed.get(rule, False)
        return column

    def _parse(self, position: int, exact: bool, spelled: bool) -> Column:
        cells = self.sheet.frame.iloc[:, position]
        if self.study.format_1:  # one decimal mark, numbers as they were stored, and no spellings
            column = parse(
                cells.astype(float) if cells.dtype.kind == "f" else cells, self._file_decimal, exact
            )
            if isinstance(column, Numbers):
                return column
            return replace(column, labels=list(map(plain_label, column.labels)), apart=frozenset())
        if spelled and cells.dtype.kind != "b":
            return parse_levels(self.sheet.written(position), self.sheet.decimal_of, exact)
        is_number = cells.dtype.kind in "biuf"
        return parse(cells if is_number else self.sheet.written(position), self.sheet.decimal_of, exact)

    def _file_decimal(self, texts: Sequence[str]) -> str | None:
        sheet = self.sheet
        cells = {
            tidy(cell) for cell in sheet.frame.iloc[:HEAD, :500].to_numpy().flat if isinstance(cell, str)
        }
        return sheet.decimal or (None if sheet.typed else decimal_mark(cells)) or sheet.decimal_of(texts)

    def at_sites(self, names: Iterable[str]) -> np.ndarray:
        """Which rows belong to one of these sites."""
        names = map(plain_label, names) if self.study.format_1 else names
        return np.append(sites_among(self.sites, names), False)[self.site_codes]

    @functools.cached_property
    def available(self) -> tuple[str, ...]:
        """The columns that `.` may stand for."""
        taken = {
            found for name in (self.site_column, self.study.weights) if name for found in self._find(name)
        }
        named = (name for position, name in enumerate(self.names) if name and position not in taken)
        return tuple(name for name in named if not name.startswith("Unnamed: "))

    @functools.cached_property
    def formula(self) -> Formula:
        return parse_formula(self.study.formula, self.available)

    @functools.cached_property
    def needed(self) -> tuple[str, ...]:
        """The columns that a row must have a value in."""
        texts = filter(None, (self.study.formula, *self.study.common_with))
        names = [name for text in texts for name in parse_formula(text, self.available).columns]
        return tuple(dict.fromkeys([*names, *filter(None, [self.study.weights])]))

    def per_site(self, positions: np.ndarray) -> list[int]:
        """How many of these rows each site has."""
        return np.bincount(self.site_codes[positions] + 1, minlength=len(self.sites) + 1)[1:].tolist()


def _may_be_codes(column: Column, olds: Sequence[float]) -> bool:
    """Whether the column has one of these numbers, and few enough others to be a category."""
    if not isinstance(column, Numbers) or column.truth:
        return False
    distinct = pd.unique(column.values)
    return len(distinct) <= MAX_LEVELS and bool(np.isin(olds, distinct).any())


def _as_category(column: Column) -> Levels:
    """The column's levels, less those that only mark a missing number."""
    levels, settled = column.as_levels(), settle(column)
    if isinstance(settled, Levels) or settled.truth:
        return settled.as_levels()
    return merge_spellings(replace(levels, codes=np.where(settled.missing(), -1, levels.codes)))


def sites_among(sites: Sequence[str], names: Iterable[str]) -> np.ndarray:
    """Which of the sites go by one of these names."""
    apart = told_apart(sites) | {key_of(site) for site in sites if to_number(site) % 1 > 0}
    return Levels(np.arange(len(sites)), list(sites), apart=apart).among(names)


def _site_name(label: str, apart: frozenset[str]) -> str:
    """Site `01` is site `1`, but ward `1.10` is not ward `1.1`, even in another file."""
    return plain_label(label, apart) if to_number(label).is_integer() else label


def _index(names: list[str]) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if name:
            index.setdefault(name_key(name), []).append(position)
    return index
