"""Where the table lies in a grid of cells: under a title, above footnotes, between empty rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedkeel.tables.files.cells import MISSING_MARKS, name_key, tidy, to_number
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

HEAD = 200  # rows that are looked at to find the layout
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|insgesamt|totaal|totale)\b", re.IGNORECASE)


class Layout(NamedTuple):
    names: list[str]  # one per column of the grid, empty where it has none
    start: int  # index of the first row of data
    notes: tuple[str, ...] = ()


def find_layout(head: Sequence[Sequence[str]], reading: Reading, label: str) -> Layout:
    """Find the header among a grid's first rows, whose cells are tidy text."""
    if not any(map(any, head)):
        raise SiteError(f"{label} is empty", "the site's table is empty")
    if reading.header_line is not None:
        if reading.header_line > len(head) or not any(head[reading.header_line - 1]):
            raise SiteError(f"{label}: --header-line {reading.header_line} is not a line with names on it")
        return Layout(list(head[reading.header_line - 1]), reading.header_line)

    filled = [sum(map(bool, row)) for row in head]
    wide = [index for index, count in enumerate(filled) if count > max(filled) / 2]
    first_data = _first_row_of_numbers(head, wide)
    above = wide[:1] if first_data is None else [index for index in wide if index < first_data]
    header = max(above, key=filled.__getitem__, default=None)
    if header is not None and first_data is None and reading.columns:
        # Among texts alone a header shows only by being the names that were given.
        given = set(map(name_key, reading.columns))
        header = header if given & set(map(name_key, head[header])) else None
    if header is not None:
        if first_data is not None and _is_units(head[header + 1], head[first_data]):
            return Layout(list(head[header]), header + 2, ("A line of units below the header was left out",))
        return Layout(list(head[header]), header + 1)

    start = next(index for index, count in enumerate(filled) if count > 1 or index == wide[0])
    width = max(column + 1 for index in wide for column, cell in enumerate(head[index]) if cell)
    if not reading.columns:
        fault = (
            f"has no header. Name its {width} columns in order with --columns a,b,c, "
            "or point to the header with --header-line"
        )
        begins = ", ".join(head[start][:3])
        raise SiteError(
            f"{label}, line {start + 1} holds data ({begins}, …), so the file {fault}", f"the table {fault}"
        )
    if not width <= len(reading.columns) <= max(map(len, head)):
        fault = f"has {width} columns, but --columns names {len(reading.columns)}"
        raise SiteError(f"{label} {fault}", f"the table {fault}")
    return Layout(list(reading.columns), start)


def _is_number(cell: str) -> bool:
    return not (math.isnan(to_number(cell, ".")) and math.isnan(to_number(cell, ",")))


def _is_units(row: Sequence[str], data: Sequence[str]) -> bool:
    """Whether the row has no number, and has words mostly where a row of data has numbers."""
    said = [(cell, below) for cell, below in zip(row, data, strict=False) if cell not in MISSING_MARKS]
    if any(re.match(r"[-+.,]?\d", cell) for cell, _ in said) or sum(map(_is_number, data)) < 2:
        return False
    return sum(_is_number(below) for _, below in said) > len(said) / 2


def _first_row_of_numbers(head: Sequence[Sequence[str]], wide: list[int]) -> int | None:
    """The first row that has numbers where the rows below have them."""
    below = [head[index] for index in wide[1:][-20:] or wide]
    numeric = []
    for column in range(max(map(len, below))):
        cells = [row[column] for row in below if column < len(row) and row[column] not in MISSING_MARKS]
        if cells and sum(map(_is_number, cells)) >= len(cells) / 2:
            numeric.append(column)
    for index in wide:
        row = head[index]
        cells = [row[column] for column in numeric if column < len(row) and row[column] not in MISSING_MARKS]
        if cells and sum(map(_is_number, cells)) > len(cells) / 2:
            return index
    return None


def trim(sheet: Sheet, layout: Layout) -> Sheet:
    """Name the columns of the rows below a header, and remove what is not data."""
    frame, names, notes = sheet.frame, layout.names, list(layout.notes)
    names = names[: frame.shape[1]] + [""] * (frame.shape[1] - len(names))
    present = frame.notna().to_numpy().copy()
    counts = present.sum(axis=1)
    for position in np.flatnonzero(counts == 1):  # a line of spaces is an empty row
        counts[position] = bool(tidy(frame.iat[position, present[position].argmax()]))
    keep = counts > 0
    rows = np.flatnonzero(keep)
    end = len(rows) - _footnotes(frame, counts, rows)
    if end > 2 and _is_total(frame.iloc[rows[end - 1]], frame, rows[: end - 1]):
        end -= 1
    if end < len(rows):
        keep[rows[end:]] = False
        notes.append(f"{len(rows) - end} line(s) of totals or notes below the table were left out")

    last = max(column for column, name in enumerate(names) if name)
    stray = np.flatnonzero(keep & present[:, last + 1 :].any(axis=1))
    if len(stray):
        cells = frame.iloc[stray[0], last + 1 :].dropna()
        if tidy(cells.iloc[0]):
            fault = (
                "lies beyond the last named column. Name its column, or quote cells that hold the separator"
            )
            raise sheet.bad_cell(stray[0], cells.iloc[0], fault)
    named = [column for column, name in enumerate(names) if name]
    if not keep.all() or len(named) < len(names):
        frame = frame.iloc[np.flatnonzero(keep), named]
    frame.columns = pd.Index([names[column] for column in named])
    return replace(sheet, frame=frame, notes=tuple(notes))


def _footnotes(frame: pd.DataFrame, counts: np.ndarray, rows: np.ndarray) -> int:
    """How many of the last rows are a lone piece of prose in the first column."""
    if frame.shape[1] < 2:
        return 0
    found = 0
    for position in rows[::-1]:
        cell = frame.iat[position, 0]
        if (
            counts[position] > 1
            or not isinstance(cell, str)
            or not re.search(r"[^\W\d].*\s|\s.*[^\W\d]|^#|^\W+$", cell)
        ):
            break
        found += 1
    return found


def _is_total(row: pd.Series, frame: pd.DataFrame, above: np.ndarray) -> bool:
    """Whether the row calls itself a total, and holds the sum of a column."""
    if not any(isinstance(cell, str) and _TOTAL.match(cell.strip()) for cell in row):
        return False
    sums = frame.iloc[above].apply(pd.to_numeric, errors="coerce").sum().to_numpy(float)
    stated = pd.to_numeric(row, errors="coerce").to_numpy(float)
    return bool((np.isclose(sums, stated) & (sums != 0)).any())
