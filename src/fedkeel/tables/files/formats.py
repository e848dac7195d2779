"""From a path or a DataFrame to a Sheet, by the file's extension."""

import os
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TypeAlias

import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.files.delimited import read_delimited
from fedkeel.tables.files.packed import COMPRESSIONS, unpack
from fedkeel.tables.files.sheet import Labelled, Reading, Sheet, SiteError
from fedkeel.tables.files.typed import PARQUET, PYREADSTAT, read_labelled, read_parquet

Data: TypeAlias = str | os.PathLike[str] | pd.DataFrame

WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


def read_table(
    data: Data, reading: Reading | None = None, *, label: str = "", verbatim: bool = False
) -> Sheet:
    """Read a file, or wrap a DataFrame. `label` names it in messages.

    With `verbatim`, the cells of a text file stay as written, so that they can be written out again.
    """
    reading = reading or Reading()
    if isinstance(data, pd.DataFrame):
        return _wrap(data, label or "the DataFrame", reading)
    check_table(data)
    label = label or str(data)
    labelled: dict[str, Labelled] = {}
    try:
        file = unpack(Path(data))
        if file.suffix in WORKBOOKS:
            from fedkeel.tables.files.workbook import read_workbook

            return read_workbook(file, label, reading)
        if file.suffix in PARQUET:
            frame = read_parquet(file)
        elif file.suffix in PYREADSTAT:
            frame, labelled = read_labelled(file, reading.encoding)
        else:
            return read_delimited(file.content, label, reading, verbatim)
    except (InputError, MemoryError):
        raise
    except ImportError as error:
        message = f"needs a reader that is not installed: pip install 'fedkeel[formats]' ({error})"
        raise SiteError(f"{label} {message}", f"the site's file {message}") from None
    except Exception as error:  # each format's library has its own errors for a damaged file
        raise SiteError(f"{label} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return replace(_wrap(frame, label, reading), labelled=labelled)


def check_table(data: object) -> None:
    if not isinstance(data, str | os.PathLike | pd.DataFrame):
        raise InputError(f"a table is a path or a pandas DataFrame, not a {type(data).__name__}")


def table_name(path: str | os.PathLike[str]) -> str:
    """A file's name without folder or extensions: `va` for `heart/va.csv.gz`."""
    name = PurePath(path)
    return PurePath(name.stem).stem if name.suffix.lower() in {*COMPRESSIONS, ".zip"} else name.stem


def _wrap(frame: pd.DataFrame, label: str, reading: Reading) -> Sheet:
    unnamed = list(frame.columns) == list(range(len(reading.columns)))
    renamed = frame.copy(deep=False)
    renamed.columns = pd.Index(reading.columns if unnamed else [tidy(name) for name in frame.columns])
    return Sheet(renamed, label, decimal=reading.decimal, typed=True)
