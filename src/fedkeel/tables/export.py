"""Results for other programs: JSON, and CSV that a spreadsheet opens without running any of it."""

import csv
import io
import math
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from fedkeel import storage
from fedkeel.tables.files.packed import COMPRESSIONS

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_EMPTY = np.array("", object)


def plain(value: Any) -> Any:
    """`value` in JSON's own types, which have no NaN or infinity."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(frame: pd.DataFrame, target: str | PathLike[str] | BinaryIO, index: bool = False) -> None:
    """Write a file whole or not at all. Text that would pass for a formula gets a leading apostrophe."""
    if isinstance(target, str | PathLike):
        path = Path(target).expanduser()
        with storage.replacing(path) as file:
            if path.suffix not in COMPRESSIONS:
                return write_csv(frame, file, index)
            packed = io.BytesIO()  # has no name, which gzip would record
            with COMPRESSIONS[path.suffix](packed, "wb") as stream:
                write_csv(frame, stream, index)
            file.write(packed.getvalue())
        return None
    frame = frame.reset_index() if index else frame
    # pandas' to_csv uses this writer too, and takes twice as long on text.
    text = io.StringIO(newline="")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, frame.columns))
    writer.writerows(zip(*(_cells(column) for _, column in frame.items()), strict=True))
    target.write(text.getvalue().encode())
    target.flush()


def _cells(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "mM":
        column = column.astype(str).where(column.notna())
    cells = column.to_numpy(None if isinstance(column.dtype, np.dtype) else object)
    if cells.dtype != object:
        return np.where(column.isna(), _EMPTY, cells) if column.hasnans else cells
    distinct = pd.unique(cells)
    if any(_as_text(value) is not value for value in distinct):
        cells = np.frompyfunc(_as_text, 1, 1)(cells)
    return np.where(pd.isna(cells), _EMPTY, cells) if pd.isna(distinct).any() else cells


def _as_text(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(_FORMULA_STARTS)) or value in ("+", "-"):
        return value
    try:
        float(value.replace(",", "."))
    except ValueError:
        return "'" + value
    return value
