"""One column's cells as numbers or as levels, after the analyst's missing codes and recodings."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.tables.files.cells import (
    MISSING_AMONG_NUMBERS,
    MISSING_MARKS,
    TRUTH,
    number_label,
    tidy,
    to_number,
)
from fedkeel.tables.site.dates import days_of
from fedkeel.tables.site.keys import key_of, plain_label, told_apart

MAX_LEVELS = 10_000
# Ends a label that is not a number with its own column's decimal mark. `tidy` takes it off again.
DOUBTFUL = "\u200b"
_PADDED = re.compile(r"0\d")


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
    apart: frozenset[str] = frozenset()  # the numbers whose spellings are different levels
    places: list[float] | None = None  # each label's place in the declared order, if not its position
    coded: "Column | None" = None  # what the file holds behind the labels

    def take(self, rows: Any) -> "Levels":
        return replace(self, codes=self.codes[rows], coded=self.coded and self.coded.take(rows))

    def missing(self) -> np.ndarray:
        return self.codes < 0

    def as_levels(self) -> "Levels":
        return self

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number that each label spells, or NaN."""
        return np.array([to_number(label) for label in self.labels], float)

    @cached_property
    def days(self) -> np.ndarray:
        """The date that each label spells, or NaN."""
        return days_of(self.labels)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:]

    def per_row(self, per_label: Any, missing: Any = math.nan) -> np.ndarray:
        return np.append(per_label, missing)[self.codes]

    def declared_places(self) -> dict[str, float] | None:
        """The place of each level that some row has, if the table declares an order."""
        places, present = self.places or range(len(self.labels)), np.flatnonzero(self.counts())
        return {tidy(self.labels[index]): places[index] for index in present} if self.declared else None

    def among(self, levels: Iterable[str]) -> np.ndarray:
        """Which labels mean one of these levels."""
        spelled: dict[str, set[str]] = {}
        for level in levels:
            # A column with decimal commas has points in its labels.
            pointed = level.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", level) else level
            for text in (level, pointed) if math.isnan(to_number(level)) else (level,):
                spelled.setdefault(key_of(text, self.exact, self.apart), set()).add(text)

        def is_meant(label: str) -> bool:
            texts = spelled.get(key_of(label, self.exact, self.apart), set())
            # A spreadsheet drops leading zeros, but nothing turns 071 into 0071.
            return label in texts or any(not (_PADDED.match(text) and _PADDED.match(label)) for text in texts)

        return np.array(list(map(is_meant, self.labels)), bool)


Column = Numbers | Levels
Rules = Sequence[tuple[str, str | None, Any]]  # the old value, the new one or None, and the rows in scope
DecimalOf = Callable[[Sequence[str]], str | None]


def parse(cells: pd.Series, decimal_of: DecimalOf, exact: bool) -> Column:
    """A column as its table holds it. Levels that all spell numbers are left for `settle`."""
    if cells.dtype.kind in "biuf":
        cells = as_typed(cells)
        values = cells.to_numpy() if cells.dtype == np.float64 else cells.to_numpy(float, na_value=np.nan)
        return Numbers(values, truth=cells.dtype.kind == "b")
    return parse_levels(cells, decimal_of, exact, numbers=True)


def parse_levels(cells: pd.Series, decimal_of: DecimalOf, exact: bool, numbers: bool = False) -> Column:
    """A column as levels in its own spelling, unless `numbers` allows it to be plain numbers."""
    declared = isinstance(cells.dtype, pd.CategoricalDtype)
    if cells.dtype == object and pd.api.types.infer_dtype(cells) == "mixed":  # lists cannot be factorised
        cells = cells.map(lambda cell: cell if pd.api.types.is_hashable(cell) else str(cell))
    codes, values = (
        (cells.cat.codes.to_numpy(np.intp), cells.cat.categories) if declared else pd.factorize(cells)
    )
    decimal = decimal_of([value.strip() for value in values if isinstance(value, str)])
    if numbers and not declared and (plain := _plain_numbers(values, decimal)) is not None:
        return Numbers(np.append(plain, math.nan)[codes])
    labels = [_label(value, decimal) for value in as_typed(pd.Series(values))]
    # Programs write a whole number with or without .0, so that alone tells no codes apart.
    apart = told_apart(labels)
    if apart and not told_apart(label.removesuffix(".0") for label in labels):
        apart = frozenset()
    return Levels(codes, labels, declared, exact, apart=apart)


def as_typed(cells: pd.Series) -> pd.Series:
    """Numbers of single precision as the shortest decimals that give them: 6.1, and not 6.0999999."""
    if cells.dtype.kind != "f" or cells.dtype.itemsize >= 8:
        return cells
    values = cells.to_numpy(f"f{cells.dtype.itemsize}", na_value=np.nan)
    distinct, codes = np.unique(values, return_inverse=True)
    whole = distinct == np.rint(distinct)  # an identifier past 2²⁴ keeps the digits that were stored
    return pd.Series(np.where(whole, distinct, distinct.astype(str).astype(float))[codes])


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
    pointed = text.replace(",", ".")
    return (
        pointed
        if to_number(pointed) == number and re.fullmatch(r"-?[\d.eE]+", pointed)
        else plain_label(repr(number))
    )


def apply_rules(column: Column, rules: Rules) -> tuple[Column, list[np.ndarray]]:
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
    by_value = replace(levels, apart=frozenset())
    changed = [
        levels.per_row((by_value if is_missing_number(old, new) else levels).among([old]), False) & rows
        for old, new, rows in rules
    ]
    codes, labels = levels.codes.copy(), list(levels.labels)
    for (_, new, _), hit in zip(rules, changed, strict=True):
        codes[hit] = -1 if new is None else len(labels)
        labels += [] if new is None else [new]
    if len(labels) > len(levels.labels):
        levels = replace(levels, declared=False, places=None)
    return replace(levels, codes=codes, labels=labels), changed


def is_missing_number(old: str, new: str | None) -> bool:
    """Whether a rule declares a missing code such as 999, which holds however that number is spelled."""
    return new is None and bool(re.fullmatch(r"0|-?[1-9]\d{0,14}", old))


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
    return merge_spellings(column)


def merge_spellings(column: Levels) -> Levels:
    """One level for all the spellings that mean it, and none for a missing mark."""
    counts = column.counts()
    present = np.array([label not in MISSING_MARKS for label in column.labels], bool) & (counts > 0)
    groups: dict[str, list[int]] = {}
    for index in np.flatnonzero(present).tolist():
        groups.setdefault(key_of(column.labels[index], column.exact, column.apart), []).append(index)
    target = np.full(len(column.labels), -1)
    for code, members in enumerate(groups.values()):
        target[members] = code
    labels = [column.labels[max(members, key=counts.__getitem__)] for members in groups.values()]
    spellings = (
        sorted({plain_label(column.labels[index]) for index in members}) for members in groups.values()
    )
    merged = [group for group in spellings if len(group) > 1]
    places = [column.places[members[0]] if column.places else members[0] for members in groups.values()]
    return replace(column, codes=column.per_row(target, -1), labels=labels, merged=merged, places=places)
