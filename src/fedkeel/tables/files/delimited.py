"""CSV, TSV and their relatives."""

import codecs
import csv
import functools
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from bs4.dammit import UnicodeDammit

from fedkeel.tables.files.cells import MISSING_MARKS, decimal_mark
from fedkeel.tables.files.layout import COMMENT_MARKS, Layout, find_layout, head_of, trim
from fedkeel.tables.files.screens import has_full_lines, may_pad_numbers
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

# The comma comes late because it also serves as a decimal mark inside the others.
SEPARATORS = "\t;|, "
USUALLY_SHORT = 3  # so many short lines may be a program's way of writing empty cells
FEW_VALUES = 100
MOST_PROVING = 200  # columns in which decimal commas are looked for
SAMPLE = 200  # lines that are tried with each separator


def read_delimited(content: bytes, label: str, reading: Reading, verbatim: bool) -> Sheet:
    """Read delimited text. With `verbatim`, every cell stays the text that the file holds."""
    content = _decode(content, label, reading.encoding).encode()
    csv.field_size_limit(max(csv.field_size_limit(), min(len(content), 2**31 - 1)))
    separator = reading.separator or _separator(content)
    head = head_of(_split(_lines(content), separator), reading)
    layout = _with_row_names(find_layout(head, reading, label), head)
    width = max(map(len, [layout.names, *head[layout.start :]]))
    # Semicolons separate cells where the comma is the decimal mark. A column with the other mark stays text.
    usual = "," if separator == ";" else "."
    # Other files have decimal commas too. Columns that prove it are read as numbers at once.
    sample = islice(zip_longest(*head[layout.start :], fillvalue=""), MOST_PROVING)
    unsure = usual == "." and not (reading.decimal or verbatim)
    marks = [decimal_mark(cells[:SAMPLE]) for cells in sample] if unsure else []
    proved = {column for column, mark in enumerate(marks) if mark == ","} if "." not in marks else set()
    decimal = "," if proved else reading.decimal or usual

    def read(**options: Any) -> pd.DataFrame:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are parsed when used
            frame = pd.read_csv(
                io.BytesIO(content),
                sep=separator,
                header=None,
                names=range(width),
                skiprows=layout.start,
                skip_blank_lines=False,  # so that the index counts lines
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""] if verbatim else list(MISSING_MARKS),
                decimal=decimal,
                **options,
            )
        frame.index += layout.start + 1
        return frame

    texts: dict[int, pd.Series] = {}
    named = [column for column, name in enumerate(layout.names) if name]

    def read_text(position: int) -> pd.Series:
        column = named[position]
        if kinds[column] == "i" and not is_padded():
            return frame[column]
        if column not in texts:
            # One more pass serves every column that may hold codes, however many of them are asked for.
            few = np.flatnonzero(first_rows.nunique() <= FEW_VALUES)
            columns = sorted({column, *few.tolist()} - texts.keys())
            texts.update(as_text(columns).items())
        return texts[column]

    def as_text(columns: list[int]) -> pd.DataFrame:
        try:
            return read(dtype=object, usecols=columns)
        except pd.errors.ParserError:  # pandas cannot pick columns where a run of lines all end early
            return read(dtype=dict.fromkeys(columns, object))[columns]

    try:
        frame = read(dtype=object if verbatim else None)
    except pd.errors.ParserError as error:
        raise _malformed(label, str(error)) from None
    # In a column that proves nothing, 1,234 may be a thousand.
    if proved and (
        others := [c for c, kind in enumerate(frame.dtypes) if kind.kind == "f" and c not in proved]
    ):
        frame[others] = as_text(others)
    first_rows = frame.iloc[: 10 * FEW_VALUES].copy()
    kinds = [dtype.kind for dtype in frame.dtypes]
    is_padded = functools.cache(lambda: may_pad_numbers(content, decimal, separator))
    sheet = trim(
        Sheet(frame.copy(deep=False), label, "line", reading.decimal, usual, read_text=read_text), layout
    )
    if frame[width - 1].hasnans and has_full_lines(content, separator, layout.start, len(frame), width):
        return sheet
    return _check_short_lines(sheet, content, separator, layout)


def _check_short_lines(sheet: Sheet, content: bytes, separator: str, layout: Layout) -> Sheet:
    """A line that has lost a cell has the rest in the wrong columns, and pandas pads it without a word."""
    lacking = np.flatnonzero(sheet.frame.iloc[:, -1].isna())
    if not len(lacking):
        return sheet
    width = max(column + 1 for column, name in enumerate(layout.names) if name)
    lengths = np.fromiter(map(len, _split(_lines(content), separator)), int)
    lengths = lengths[sheet.frame.index[lacking] - 1]
    short = np.flatnonzero(lengths < width)
    if not len(short):
        return sheet
    if len(short) >= max(USUALLY_SHORT, len(lacking) / 2):
        note = f"{len(short):,} lines end early, and were read as having missing values at their end"
        return replace(sheet, notes=(*sheet.notes, note))
    cure = "Put back the lost cell, or add separators at its end if the last values are missing"
    place, cells = sheet.place(lacking[short[0]]), lengths[short[0]]
    raise SiteError(
        f"{place} has {cells} cells where the others have {width}. {cure}",
        f"a line has too few cells. {cure}",
    )


def _decode(content: bytes, label: str, encoding: str | None) -> str:
    """A byte-order mark decides; otherwise valid UTF-8 is UTF-8, and anything else is in `encoding`."""
    if not content.removeprefix(codecs.BOM_UTF8):
        return ""
    other = codecs.lookup(encoding or "cp1252").name
    # Text in an encoding that is no superset of ASCII, as UTF-16 is, can pass for UTF-8.
    tried = ["utf-8", other] if "~".encode(other) == b"~" and "2022" not in other else [other]
    text = UnicodeDammit(content, user_encodings=tried)
    used = codecs.lookup(text.original_encoding or "ascii").name
    if text.contains_replacement_characters or not (used in tried or text.detector.sniffed_encoding):
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise SiteError(
            f"{label} is not text in {expected}. Give its --encoding, or the extension of its format"
        )
    return (text.unicode_markup or "").replace("\0", "")  # fixed-width exports pad with NUL


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=None)


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(content: bytes) -> str:
    """The separator that gives the most lines the same number of cells."""
    said = (line for line in _lines(content) if line.strip() and not line.startswith(COMMENT_MARKS))
    lines = list(islice(said, SAMPLE))
    if len(lines) < 2:  # every row begins with a code such as #17
        lines = list(islice(filter(str.strip, _lines(content)), SAMPLE))

    def agreement(separator: str) -> float:
        widths = Counter(len(row) for row in _split(lines, separator))
        width, rows = widths.most_common(1)[0] if widths else (1, 0)
        split = sum(count for cells, count in widths.items() if cells > 1)
        # Spaces also occur inside cells, so they separate only where nothing else does.
        return 0 if width == 1 else (split + rows / len(lines)) * (0.4 if separator == " " else 1)

    best = max(SEPARATORS, key=agreement)
    return best if agreement(best) else "\t"


def _with_row_names(layout: Layout, head: list[list[str]]) -> Layout:
    """R's write.table starts each row with a name, for which the header has no cell."""
    rows = [row for row in head[layout.start :] if any(row)]
    shifted = all(len(row) == len(layout.names) + 1 for row in rows) and any(row[-1] for row in rows)
    if shifted and len({row[0] for row in rows}) == len(rows) > 1:
        return layout._replace(names=["", *layout.names])
    return layout


def _malformed(label: str, reason: str) -> SiteError:
    if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", reason):
        expected, line, seen = found.groups()
        return SiteError(
            f"{label}, line {line} has {seen} cells where the others have {expected}. "
            "Put quotes round a cell that holds the separator"
        )
    if found := re.search(r"EOF inside string starting at row (\d+)", reason):
        return SiteError(f"{label}, line {int(found[1]) + 1} opens a quote that is never closed")
    return SiteError(f"{label} cannot be read as a table: {reason}")
