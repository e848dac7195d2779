"""A site's rows under public bounds. Each row is read by itself, and none can make the site fail.

An ordinary study finds types and spellings from all the rows, and stops at a bad cell. Either would show
that row. Here a cell that cannot be used is missing. Only a simulation, which has no secret, names it.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.tables.files import Reading
from fedkeel.tables.files.cells import MISSING_AMONG_NUMBERS, MISSING_MARKS, tidy, to_number
from fedkeel.tables.formula import syntax
from fedkeel.tables.private.bounds import Bound, Bounds
from fedkeel.tables.site.columns import Column, Levels, Numbers, as_typed
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.keys import key_of
from fedkeel.tables.site.source import TableStore
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import EVERY_COLUMN, Study

COVERED = ("formula", "family", "where", "rules", "rename", "accept", "event", "exclude_sites", "reading")
"""The parts of a study that treat each row by itself."""


def covered(study: Study) -> Study:
    return Study(**{name: getattr(study, name) for name in COVERED})


def not_covered(study: Study) -> list[str]:
    kept = covered(study)
    return [f.name for f in dataclasses.fields(study) if getattr(study, f.name) != getattr(kept, f.name)]


class BoundedTable(Table):
    def __init__(self, node: TableStore, study: Study, bounds: Bounds) -> None:
        # A real site's file is read as its operator said, since another way might fail on some row.
        sheet = node.table(Study(reading=Reading() if node.guarded else study.reading)).sheet
        super().__init__(sheet, covered(study), node.name, node.site_column, node.allowed)
        self.bounds, self.simulated = bounds, not node.guarded

    def _prepare(self, name: str, spelled: bool = False) -> Column:
        bound, position = self.bounds.find(name), self._position(name)
        labelled = self.sheet.labelled.get(self.sheet.frame.columns[position])
        cells = labelled.codes if labelled and bound.is_numeric else self.sheet.written(position)
        codes, distinct = pd.factorize(as_typed(cells))
        plain = distinct.dtype.kind in "biuf"
        keys: list[Any] = distinct.astype(float).tolist() if plain else list(map(self._key, distinct))
        codes = np.where(codes < 0, len(keys), codes)
        keys.append(None)
        read, count = codes.copy(), len(keys)
        for rule in self.study.rules:
            if rule.column == EVERY_COLUMN or position in self._find(rule.column):
                old = _key(rule.old)
                met = np.array([key == old for key in keys[:count]])[read]
                codes[met if rule.site is None else met & self.at_sites([rule.site])] = len(keys)
                keys.append(None if rule.new is None else _key(rule.new))
        values, unusable = _placed(keys, bound)
        if self.simulated and unusable[codes].any():
            row = int(unusable[codes].argmax())
            cure = "Add it there (a range is a tuple, or LOW:HIGH), --recode it, or declare it --missing"
            fault = f"is not among its public levels. {cure}" if bound.levels else "is not a number"
            raise self.sheet.bad_cell(row, cells.iloc[row], f"in column {name} {fault}")
        if bound.is_numeric:
            return Numbers(values[codes])
        return Levels(np.nan_to_num(values, nan=-1).astype(np.intp)[codes], list(bound.levels))

    def _key(self, cell: Any) -> float | str | None:
        text = tidy(cell)
        number = to_number(text, self.sheet.decimal_of([text]))
        if not math.isnan(number):
            return number
        return None if text in MISSING_MARKS else _key(text) if math.isnan(to_number(text)) else text


def _key(text: str) -> float | str:
    number = to_number(key := key_of(text))
    return key if math.isnan(number) else number


def _placed(keys: list[Any], bound: Bound) -> tuple[np.ndarray, np.ndarray]:
    """For each key its number or its level's place, and whether it has neither though it is not missing."""
    if bound.levels:
        known = zip(
            bound.levels, bound.numbers if bound.is_numeric else range(len(bound.levels)), strict=True
        )
        places = {_key(level): value for level, value in known}
        values = np.array([places.get(key, math.nan) for key in keys], float)
    else:
        values = np.array([key if isinstance(key, float) else math.nan for key in keys])
        values = np.clip(values, bound.low, bound.high)
    unusable = np.isnan(values)
    unusable[unusable] = [keys[i] not in (None, *MISSING_AMONG_NUMBERS) for i in np.flatnonzero(unusable)]
    return values, unusable


@dataclass(frozen=True, eq=False)
class BoundedRows(Rows):
    """All rows of a table. Those on which an expression has no value are noted, and not refused."""

    table: BoundedTable
    faults: list[tuple[np.ndarray, str, str]] = field(default_factory=list)

    @classmethod
    def of_node(cls, node: TableStore, study: Study, bounds: Bounds) -> "BoundedRows":
        table = BoundedTable(node, study, bounds)
        return cls(table, np.arange(len(table.sheet.frame)))

    def require(self, good: np.ndarray, code: str, fault: str) -> None:
        self.faults.append((~good, code, fault))

    def numbers(self, code: str) -> np.ndarray:
        return np.nan_to_num(super().numbers(code), posinf=0, neginf=0)

    @staticmethod
    def mostly_numbers(column: Levels) -> bool:
        return False

    def usable(self) -> np.ndarray:
        """The rows that the study chooses, and on which all that has been computed has a value."""
        table, where = self.table, self.table.study.where
        chosen = (table.site_codes >= 0) & ~table.at_sites(table.study.exclude_sites)
        if where is not None:
            test = self.value(where)
            chosen &= isinstance(test, Numbers) and test.values == 1
        for bad, code, fault in self.faults:
            missing = np.any([table.column(name).missing() for name in syntax.columns_in(code)], axis=0)
            if table.simulated:
                super().require(~(bad & chosen & ~missing), code, fault)
            chosen &= ~bad
        return chosen
