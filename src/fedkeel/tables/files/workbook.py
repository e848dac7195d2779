"""One sheet of an Excel or OpenDocument workbook."""

import io

import pandas as pd
from python_calamine import CalamineWorkbook, SheetVisibleEnum

from fedkeel.tables.files.cells import decimal_mark, matching, tidy
from fedkeel.tables.files.layout import HEAD, find_layout, trim
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError


def read_workbook(content: bytes, label: str, reading: Reading) -> Sheet:
    """Read the chosen sheet, by name or by number from 1, or else the only one that holds a table."""
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    name = _choose(book, label, reading.sheet)
    if len(book.sheet_names) > 1:
        label = f"{label}, sheet {name}"
    rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
    head = [[tidy(cell) for cell in row] for row in rows[: HEAD + (reading.header_line or 0)]]
    layout = find_layout(head, reading, label)
    body = [[None if cell == "" else cell for cell in row] for row in rows[layout.start :]]
    frame = pd.DataFrame(body, columns=range(len(rows[0])), index=range(layout.start + 1, len(rows) + 1))
    typed = (tidy(cell) for row in body[:HEAD] for cell in row if isinstance(cell, str))
    return trim(Sheet(frame, label, "row", reading.decimal or decimal_mark(typed)), layout)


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
    grids = (
        (name, book.get_sheet_by_name(name, load_merged_cells=False)) for name in visible if len(visible) > 1
    )
    tables = [name for name, grid in grids if grid.height > 1 and grid.width > 1]
    if len(tables) > 1:
        fault = "has several sheets with tables. Choose one with --sheet"
        raise SiteError(f"{label} {fault}: {', '.join(tables)}", f"the workbook {fault}")
    return (tables or visible or names)[0]
