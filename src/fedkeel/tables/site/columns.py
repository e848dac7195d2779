"""One column's cells as numbers or as levels, after the analyst's missing codes and recodings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.tables.files.cells import (
    MISSING_AMONG_NUMBERS,
    MISSING_MARKS,
    TRUTH,
    level_key,
    number_label,
    tidy,
    to_number,
)

# Ends a label that is not a number with its own file's decimal mark. `tidy` takes it off again.
DOUBTFUL = "\u200b"


@dataclass(frozen=True, eq=False)
class Numbers:
    values: np.ndarray  # float, NaN where missing
    truth: bool = False  # 1 and 0 stand for True and False

    def take(self, rows: Any) -> "Numbers":
        taken = np.ascontiguousarray(self.values[rows]) if isinstance(rows, slice) else self.values.take(rows)
        return replace(self, values=taken)

    def missing(self) -> np.ndarray:
        return np.isnan(self.values)

    def as_levels(self) -> "Levels":
        codes, values = pd.factorize(self.values, sort=True)
        return Levels(codes, [str(bool(value)) if self.truth else number_label(value) for value in values])


@dataclass(frozen=True, eq=False)
class Levels:
    codes: np.ndarray  # indices into labels, −1 where missing
    labels: list[str]
    declared: bool = False  # the table itself calls this a category, and orders its levels
    exact: bool = False  # case and spacing tell levels apart
    merged: list[list[str]] = field(default_factory=list)  # spellings that were read as one level

    def take(self, rows: Any) -> "Levels":
        return replace(self, codes=self.codes[rows])

    def missing(self) -> np.ndarray:
        return self.codes < 0

    def as_levels(self) -> "Levels":
        return self

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number that each label spells, or NaN."""
        return np.array([to_number(label) for label in self.labels], float)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:]

    def per_row(self, per_label: Any, missing: Any = math.nan) -> np.ndarray:
        return np.append(per_label, missing)[self.codes]

    def is_level(self, level: str) -> np.ndarray:
        """Which labels mean this level."""
        key = key_of(level, self.exact)
        return np.array([key_of(label, self.exact) == key for label in self.labels], bool)


Column = Numbers | Levels


def key_of(label: str, exact: bool = False) -> str:
    """What identifies a level at every site: `3.0` is `3`, `TRUE` is `1`, and ` Male` is `male`.

    Saved models match their levels, rules and sites by this key, so it cannot change within their format.
    """
    number = TRUTH.get(label.lower(), to_number(label))
    if math.isnan(number) or (label.isdigit() and len(label) > 15):  # a long code would lose digits
        return label if exact else level_key(label)
    return number_label(number)


def parse(cells: pd.Series, decimal: str | None, exact: bool) -> Column:
    """A column as its table holds it. Levels that all spell numbers are left for `settle`."""
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy() if cells.dtype == np.float64 else cells.to_numpy(float, na_value=np.nan)
        return Numbers(values, truth=cells.dtype.kind == "b")
    declared = isinstance(cells.dtype, pd.CategoricalDtype)
    if cells.dtype == object and pd.api.types.infer_dtype(cells) == "mixed":  # lists cannot be factorised
        cells = cells.map(lambda cell: cell if pd.api.types.is_hashable(cell) else str(cell))
    codes, values = (
        (cells.cat.codes.to_numpy(np.intp), cells.cat.categories) if declared else pd.factorize(cells)
    )
    if not declared and (numbers := _plain_numbers(values, decimal)) is not None:
        return Numbers(np.append(numbers, math.nan)[codes])
    return Levels(codes, [_label(value, decimal) for value in values], declared, exact)


def _plain_numbers(texts: pd.Index, decimal: str | None) -> np.ndarray | None:
    """The texts' values if each is a plain number or a missing mark, which spares reading them one by one."""
    if texts.inferred_type != "string":
        return None
    plain = (
        texts if decimal == "." else texts.str.translate({ord("."): "?", ord(","): "." if decimal else "?"})
    )
    numbers = np.asarray(pd.to_numeric(plain.astype(object), errors="coerce"), float)
    unread = ~(np.abs(numbers) < 1e15)  # a longer code would lose digits
    return numbers if not unread.all() and texts[unread].isin(MISSING_MARKS).all() else None


def _label(value: Any, decimal: str | None) -> str:
    text = tidy(value)
    if not isinstance(value, str):
        return text.removesuffix(" 00:00:00")
    number = to_number(text, decimal)
    if math.isnan(number):
        # Labels are later read with a decimal point, so one that failed here must not pass there.
        return text if math.isnan(to_number(text)) else text + DOUBTFUL
    return text if text.isdigit() and len(text) > 15 else number_label(number)


def apply_rules(
    column: Column, rules: Sequence[tuple[str, str | None, Any]]
) -> tuple[Column, list[np.ndarray]]:
    """Apply (old, new, rows) rules at once, so that 1=2 and 2=1 swap. Also gives the rows each changed."""
    if isinstance(column, Numbers) and all(
        new is None or not math.isnan(to_number(new)) for _, new, _ in rules
    ):
        changed = [(column.values == to_number(key_of(old))) & rows for old, _, rows in rules]
        values = column.values.copy()
        for (_, new, _), hit in zip(rules, changed, strict=True):
            values[hit] = math.nan if new is None else to_number(new)
        return Numbers(values, column.truth and all(new is None for _, new, _ in rules)), changed
    levels = column.as_levels()
    changed = [levels.per_row(levels.is_level(old), False) & rows for old, _, rows in rules]
    codes, labels = levels.codes.copy(), list(levels.labels)
    for (_, new, _), hit in zip(rules, changed, strict=True):
        codes[hit] = -1 if new is None else len(labels)
        labels += [] if new is None else [new]
    return Levels(codes, labels, levels.declared and len(labels) == len(levels.labels), levels.exact), changed


def settle(column: Column) -> Column:
    """Numbers if every cell spells one; otherwise levels, with the spellings of each merged."""
    if isinstance(column, Numbers):
        return column
    counts = column.counts()
    present = np.array([label not in MISSING_MARKS for label in column.labels], bool) & (counts > 0)
    words = {column.labels[index].lower() for index in np.flatnonzero(present & np.isnan(column.numbers))}
    spelled = present & ~np.isnan(column.numbers)
    if not column.declared:
        if words <= (MISSING_AMONG_NUMBERS if spelled.any() else set()):
            return Numbers(column.per_row(column.numbers))
        if words <= TRUTH.keys() and np.isin(column.numbers[spelled], (0, 1)).all():
            return Numbers(column.per_row([to_number(key_of(label)) for label in column.labels]), truth=True)
    groups: dict[str, list[int]] = {}
    for index in np.flatnonzero(present).tolist():
        groups.setdefault(key_of(column.labels[index], column.exact), []).append(index)
    target = np.full(len(column.labels), -1)
    for code, members in enumerate(groups.values()):
        target[members] = code
    labels = [column.labels[max(members, key=counts.__getitem__)] for members in groups.values()]
    spellings = (sorted({column.labels[index] for index in members}) for members in groups.values())
    merged = [group for group in spellings if len(group) > 1]
    return Levels(column.per_row(target, -1), labels, column.declared, column.exact, merged)


def in_order(labels: Sequence[str]) -> list[str]:
    """Levels as pandas would sort them: by value if all are numbers, and otherwise by their characters."""
    has_text = any(math.isnan(to_number(label)) for label in labels)
    return sorted(labels) if has_text else sorted(labels, key=to_number)
