"""Where the table lies in a grid of cells: under a title, above footnotes, between empty rows."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedkeel.tables.files.cells import MISSING_MARKS, name_key, tidy, to_number
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

HEAD = 200  # rows that are looked at to find the layout
HEAD_CELLS = 200_000  # of a very wide table, fewer rows are
COMMENT_MARKS = ("#", "//")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|insgesamt|totaal|totale)\b", re.IGNORECASE)


class Layout(NamedTuple):
    names: list[str]  # one per column of the grid, empty where it has none
    start: int  # index of the first row of data
    notes: tuple[str, ...] = ()


def head_of(rows: Iterable[Sequence[object]], reading: Reading) -> list[list[str]]:
    """Enough of a grid's first rows to find its layout, as tidy text."""
    head: list[list[str]] = []
    seen = cells = 0
    for row in rows:
        head.append([tidy(cell) for cell in row])
        preamble = not seen and len(head) < 50 * HEAD and (_is_comment(head[-1]) or not any(head[-1]))
        if not preamble and len(head) > (reading.header_line or 0):
            seen, cells = seen + 1, cells + len(row)
        if seen >= HEAD or (seen >= 10 and cells > HEAD_CELLS):
            break
    return head


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith(COMMENT_MARKS)


def _without_comments(head: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """Empty the comment lines above the table. The last stays if no other line can be the header."""
    said = [index for index, row in enumerate(head) if any(row)]
    rest = [index for index in said if not _is_comment(head[index])]
    comments = [index for index in said if rest and index < rest[0]]
    if not comments or len(rest) < len(said[len(comments) :]) / 2:
        return head
    first_data = _first_row_of_numbers(head, rest)
    headless = first_data == rest[0] or (first_data is None and len(comments) == 1)
    start = comments[-1] if headless else rest[0]
    # numpy writes a space between the mark and the names.
    marked = head[start][0] in COMMENT_MARKS and len(head[start]) > len(head[rest[0]])
    return [*[[]] * start, head[start][marked:], *head[start + 1 :]]


def find_layout(head: Sequence[Sequence[str]], reading: Reading, label: str) -> Layout:
    """Find the header among a grid's first rows, whose cells are tidy text."""
    if not any(map(any, head)):
        raise SiteError(f"{label} is empty", "the site's table is empty")
    if reading.header_line is not None:
        if reading.header_line > len(head) or not any(head[reading.header_line - 1]):
            raise SiteError(f"{label}: --header-line {reading.header_line} is not a line with names on it")
        return Layout(list(head[reading.header_line - 1]), reading.header_line)

    head = _without_comments(head)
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
        start = header + 1
        for index in range(start, first_data or 0):
            if any(head[index]):
                if not _describes(head[index], [row for row in head[first_data:] if any(row)]):
                    break
                start = index + 1
        lines = sum(map(any, head[header + 1 : start]))
        note = f"{lines} line(s) of units or description below the header were left out"
        return Layout(list(head[header]), start, (note,) if lines else ())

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


def _describes(row: Sequence[str], data: Sequence[Sequence[str]]) -> bool:
    """Whether the row has only words that its columns never hold, where they have numbers or few levels."""
    out_of_place = said = 0
    for column, cell in enumerate(row):
        if cell in MISSING_MARKS:
            continue
        below = [line[column] for line in data if column < len(line) and line[column] not in MISSING_MARKS]
        is_value = re.match(r"[-+.,<>≤≥= ]*\d", cell) and not re.search(r"[^\W\d]{3}|\^", cell)
        if is_value or cell in below:
            return False
        numbers = sum(map(_is_number, below)) > len(below) / 2
        out_of_place += numbers or len(set(below)) <= len(below) / 4 > 0
        said += 1
    # One word among numbers may be a patient's answer, unless the row holds nothing else.
    return out_of_place >= min(2, said)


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
    end = len(rows) - (_strays(counts[rows], frame.index[rows]) if sum(map(bool, names)) > 1 else 0)
    end -= _footnotes(frame, counts, rows[:end])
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


def _strays(counts: np.ndarray, lines: pd.Index) -> int:
    """How many of the last rows are lone cells that empty rows part from the table."""
    full = np.flatnonzero(counts > 1)
    if len(full) < 2:
        return 0
    gaps = np.diff(lines)
    parted = np.flatnonzero(gaps[full[-1] :] > np.median(gaps[: full[-1]]))
    return len(gaps) - full[-1] - parted[0] if len(parted) else 0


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
