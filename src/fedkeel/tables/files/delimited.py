"""CSV, TSV and their relatives."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import charset_normalizer
import numpy as np
import pandas as pd

from fedkeel.tables.files.cells import MISSING_MARKS, decimal_mark, is_ambiguous, tidy
from fedkeel.tables.files.layout import HEAD, Layout, find_layout, trim
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

# The comma comes late because it also serves as a decimal mark inside the others.
SEPARATORS = "\t;|, "
USUALLY_SHORT = 3  # so many short lines may be a program's way of writing empty cells


def read_delimited(content: bytes, label: str, reading: Reading, verbatim: bool) -> Sheet:
    """Read delimited text. With `verbatim`, every cell stays the text that the file holds."""
    text = _decode(content, label, reading.encoding)
    lines = list(islice(io.StringIO(text[:4_000_000], newline=None), HEAD + (reading.header_line or 0)))
    separator = reading.separator or _separator(lines)
    head = [[tidy(cell) for cell in row] for row in _split(lines, separator)]
    layout = _with_row_names(find_layout(head, reading, label), head)
    body = head[layout.start :]
    cells = {cell for row in body for cell in row[:500]}
    decimal = reading.decimal or decimal_mark(cells)
    # Where semicolons are usual, 1.234 may be a thousand: leave it as text, to be refused if it is used.
    doubtful = decimal is None and separator == ";" and any(map(is_ambiguous, cells))
    if not (decimal or doubtful) and {cell[-4] for cell in cells if is_ambiguous(cell)} == {"."}:
        decimal = "."  # as pandas reads it, so that cells kept as text mean the same
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are parsed when used
            frame = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=separator,
                header=None,
                names=range(max(map(len, [layout.names, *body]))),
                skiprows=layout.start,
                skip_blank_lines=False,  # so that the index counts lines
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""] if verbatim else list(MISSING_MARKS),
                dtype=object if verbatim else None,
                decimal="," if doubtful else decimal or ".",
            )
    except pd.errors.ParserError as error:
        raise _malformed(label, str(error)) from None
    frame.index += layout.start + 1
    sheet = trim(Sheet(frame, label, "line", decimal), layout)
    return _check_short_lines(sheet, text, separator, layout)


def _check_short_lines(sheet: Sheet, text: str, separator: str, layout: Layout) -> Sheet:
    """A line that has lost a cell has the rest in the wrong columns, and pandas pads it without a word."""
    lacking = np.flatnonzero(sheet.frame.iloc[:, -1].isna())
    if not len(lacking):
        return sheet
    width = max(column + 1 for column, name in enumerate(layout.names) if name)
    lengths = np.fromiter(map(len, _split(io.StringIO(text, newline=None), separator)), int)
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
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    # The threshold is lifted because a table of codes looks like noise beside prose.
    text = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=100).best()
    if text is None:
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise SiteError(
            f"{label} is not text in {expected}. Give its --encoding, or the extension of its format"
        )
    return str(text).replace("\0", "")  # fixed-width exports pad with NUL


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(lines: list[str]) -> str:
    """The separator that gives the most lines the same number of cells."""
    lines = [line for line in lines if line.strip()]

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
