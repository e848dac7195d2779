"""One sheet of an Excel or OpenDocument workbook."""

import io
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from fedkeel.tables.files.cells import matching
from fedkeel.tables.files.layout import find_layout, head_of, trim
from fedkeel.tables.files.packed import Unpacked
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

Merge = tuple[tuple[int, int], tuple[int, int]]  # the row and column of its first and last cells
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(file: Unpacked, label: str, reading: Reading) -> Sheet:
    """Read the chosen sheet, by name or by number from 1, or else the only one that holds a table."""
    parts = []
    if file.content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
            parts = archive.namelist()
            file.limit.check(sum(item.file_size for item in archive.infolist()))
            if damaged := archive.testzip():  # also where a part is longer than it says
                raise SiteError(f"{label} cannot be read: its part {damaged} is damaged")
    book = CalamineWorkbook.from_filelike(io.BytesIO(file.content))
    name = _choose(book, label, reading.sheet)
    if len(book.sheet_names) > 1:
        label = f"{label}, sheet {name}"
    is_ods = "mimetype" in parts
    grid = _grid(book, name, label, merges=not is_ods)
    margin = [""] * (grid.start or (0, 0))[1]
    # Only rows with something in them are held, since a stray cell may lie a million rows down.
    rows = {
        index: margin + row
        for index, row in enumerate(grid.iter_rows() if grid.start else ())
        if row.count("") < len(row)
    }
    for merge in _ods_merges(file.content, name) if is_ods else grid.merged_cell_ranges:
        _spread(rows, merge)
    head = head_of((rows.get(index, []) for index in range(max(rows, default=0) + 1)), reading)
    layout = find_layout(head, reading, label)
    body = {
        index + 1: [None if cell == "" else cell for cell in row]
        for index, row in rows.items()
        if index >= layout.start
    }
    frame = pd.DataFrame(list(body.values()), index=list(body), columns=range(len(margin) + grid.width))
    return trim(Sheet(frame, label, "row", reading.decimal), layout)


def _grid(book: CalamineWorkbook, name: str, label: str, merges: bool = False) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=merges)
    except CalamineError as error:
        if "Cell limit" not in str(error):
            raise
        fault = "spans more cells than the limit of 100 million. If Ctrl+End leads to a stray cell, delete it"
        raise SiteError(f"{label}: sheet {name} {fault}", f"the sheet {fault}") from None


def _spread(rows: dict[int, list], merge: Merge) -> None:
    """Give a merged cell's value to all its cells. A title, a note or a name keeps to its first column."""
    (top, left), (bottom, right) = merge
    first = rows.get(top, [])
    if left >= len(first):
        return
    among_numbers = any(isinstance(cell, float | int) for cell in first)
    width = len(first[left : right + 1]) if among_numbers else 1
    for index in range(top, bottom + 1):
        if row := rows.get(index):
            if row[left] not in ("", first[left]):  # pandas overstates the span in an OpenDocument file
                break
            row[left : left + width] = [first[left]] * width


def _ods_merges(content: bytes, sheet: str) -> Iterator[Merge]:
    """The merged cells of an OpenDocument sheet, which calamine does not report."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        xml = archive.read("content.xml")
    if b"-spanned=" not in xml:
        return

    def count(element: ElementTree.Element, what: str) -> int:
        return max(int(element.get(f"{_ODS}number-{what}", 1)), 1)  # pandas writes a span of 0

    tables = ElementTree.fromstring(xml).iter(f"{_ODS}table")
    top = 0
    for row in next(table for table in tables if table.get(f"{_ODS}name") == sheet).iter(f"{_ODS}table-row"):
        left = 0
        for cell in row:
            height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if height * width > 1:
                yield (top, left), (top + height - 1, left + width - 1)
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")


def _choose(book: CalamineWorkbook, label: str, wanted: str | None) -> str:
    names = book.sheet_names
    if wanted is not None:
        if found := matching(wanted, names):
            return found[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return names[int(wanted) - 1]
        raise SiteError(
            f"{label} has no sheet {wanted}. Its sheets are: {', '.join(names)}",
            f"the workbook has no sheet {wanted}",
        )
    visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    grids = ((name, _grid(book, name, label)) for name in visible if len(visible) > 1)
    tables = [name for name, grid in grids if grid.height > 1 and grid.width > 1]
    if len(tables) > 1:
        fault = "has several sheets with tables. Choose one with --sheet"
        raise SiteError(f"{label} {fault}: {', '.join(tables)}", f"the workbook {fault}")
    return (tables or visible or names)[0]
