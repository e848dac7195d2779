"""One table under one study: its columns by the study's names, and the rows that the study keeps."""

import functools
from collections.abc import Iterable

import numpy as np

from fedkeel.tables.files import RequestError, Sheet, SiteError
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.flow import Flow
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import Formula, parse_formula
from fedkeel.tables.site.columns import Column, Levels, apply_rules, in_order, key_of, parse, settle
from fedkeel.tables.site.evaluate import SITE, Rows
from fedkeel.tables.study import EVERY_COLUMN, Rule, Study


class Table:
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
        self.changed: dict[Rule, np.ndarray] = {}  # the rows that each rule has changed
        self.site_codes, self.sites = np.zeros(len(sheet.frame), np.intp), [name]
        if site_column is not None:
            self._divide(self._position(site_column) if divider is None else divider)

    def _divide(self, position: int) -> None:
        self.site_column = self.names[position]
        levels = settle(parse(self.sheet.frame.iloc[:, position], self.sheet.decimal, False)).as_levels()
        self.sites = in_order(levels.labels)
        rank = {site: index for index, site in enumerate(self.sites)}
        self.site_codes = levels.per_row(np.array([rank[label] for label in levels.labels], np.intp), -1)

    def _find(self, name: str) -> list[int]:
        near = self._index.get(name_key(name), [])
        return [position for position in near if self.names[position] == name] or near

    def has(self, name: str) -> bool:
        return bool(self._find(name))

    def spelling(self, name: str | None) -> str | None:
        """This table's own name for a column."""
        found = self._find(name or "")
        return self.names[found[0]] if found else name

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

    def _prepare(self, name: str) -> Column:
        if name == SITE or (name == "site" and not self.has(name)):
            return Levels(self.site_codes, self.sites, declared=True)
        position = self._position(name)
        column = parse(self.sheet.frame.iloc[:, position], self.sheet.decimal, self.study.keeps_case(name))
        rules = [r for r in self.study.rules if r.column == EVERY_COLUMN or position in self._find(r.column)]
        if rules:
            scoped = [(rule.old, rule.new, rule.site is None or self.at_sites([rule.site])) for rule in rules]
            column, changed = apply_rules(column, scoped)
            for rule, rows in zip(rules, changed, strict=True):
                self.changed[rule] = rows | self.changed.get(rule, False)
        return settle(column)

    def at_sites(self, names: Iterable[str]) -> np.ndarray:
        """Which rows belong to one of these sites."""
        keys = set(map(key_of, names))
        return np.array([key_of(site) in keys for site in self.sites] + [False])[self.site_codes]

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

    @functools.cached_property
    def eligible(self) -> Rows:
        """The rows of the sites that take part, in the order of the sites."""
        positions = np.flatnonzero((self.site_codes >= 0) & ~self.at_sites(self.study.exclude_sites))
        codes = self.site_codes[positions].astype(np.min_scalar_type(len(self.sites)))  # sorted by radix
        return Rows(self, positions[np.argsort(codes, kind="stable")])

    @functools.cached_property
    def chosen(self) -> Rows:
        """The eligible rows for which the study's filter is known to hold."""
        if self.study.where is None or not len(self.eligible):
            return self.eligible
        if syntax.scaled_in(self.study.where):
            raise RequestError("--where cannot use scale or center, which depend on the rows that it chooses")
        test = self.eligible.value(self.study.where)
        if isinstance(test, Levels) or not np.isin(test.values[~test.missing()], (0, 1)).all():
            raise RequestError(f'--where "{self.study.where}" is not a condition, such as "age >= 18"')
        return Rows(self, self.eligible.positions[test.values == 1])

    @functools.cached_property
    def _gaps(self) -> dict[str, np.ndarray]:
        """For each needed column with a missing value, the chosen rows that lack it."""
        lacking = ((name, self.column(name).missing()) for name in self.needed if len(self.eligible))
        gaps = ((name, mask[self.chosen.positions]) for name, mask in lacking if mask.any())
        return {name: self.chosen.positions[mask] for name, mask in gaps}

    @functools.cached_property
    def complete(self) -> Rows:
        """The chosen rows that have every needed value."""
        keep = np.ones(len(self.site_codes), bool)
        for positions in self._gaps.values():
            keep[positions] = False
        return Rows(self, self.chosen.positions[keep[self.chosen.positions]])

    def per_site(self, positions: np.ndarray) -> list[int]:
        """How many of these rows each site has."""
        return np.bincount(self.site_codes[positions] + 1, minlength=len(self.sites) + 1)[1:].tolist()

    def flows(self) -> tuple[Flow, ...]:
        read = self.per_site(np.arange(len(self.site_codes)))
        eligible, chosen, used = (
            self.per_site(r.positions) for r in (self.eligible, self.chosen, self.complete)
        )
        gaps = {name: self.per_site(positions) for name, positions in self._gaps.items()}
        return tuple(
            Flow(
                site=site,
                read=read[i],
                filtered=eligible[i] - chosen[i],
                missing=chosen[i] - used[i],
                used=used[i],
                missing_by={name: counts[i] for name, counts in gaps.items() if counts[i]},
                set_aside="" if eligible[i] else "it was excluded by name",
            )
            for i, site in enumerate(self.sites)
        )


def _index(names: list[str]) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if name:
            index.setdefault(name_key(name), []).append(position)
    return index
