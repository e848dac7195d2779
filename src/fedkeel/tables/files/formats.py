"""From a path or a DataFrame to a Sheet, by the file's extension."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import TypeAlias

import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.files.delimited import read_delimited
from fedkeel.tables.files.sheet import Reading, Sheet, SiteError

Data: TypeAlias = str | os.PathLike[str] | pd.DataFrame

DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
PYREADSTAT = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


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
    try:
        content, suffix = unpack(Path(data))
        if suffix in WORKBOOKS:
            from fedkeel.tables.files.workbook import read_workbook

            return read_workbook(content, label, reading)
        frame = _read_typed(content, suffix)
        if frame is None:
            return read_delimited(content, label, reading, verbatim)
    except (InputError, MemoryError):
        raise
    except ImportError as error:
        message = f"needs a reader that is not installed: pip install 'fedkeel[formats]' ({error})"
        raise SiteError(f"{label} {message}", f"the site's file {message}") from None
    except Exception as error:  # each format's library has its own errors for a damaged file
        raise SiteError(f"{label} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return _wrap(frame, label, reading)


def check_table(data: object) -> None:
    if not isinstance(data, str | os.PathLike | pd.DataFrame):
        raise InputError(f"a table is a path or a pandas DataFrame, not a {type(data).__name__}")


def unpack(path: Path) -> tuple[bytes, str]:
    """A file's content without its compression, and the extension of what was inside."""
    content, suffix = path.expanduser().read_bytes(), path.suffix.lower()
    if suffix in DECOMPRESS:
        return DECOMPRESS[suffix](content), PurePath(path.stem).suffix.lower()
    if suffix != ".zip":
        return content, suffix
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = [item.filename for item in archive.infolist() if not item.is_dir()]
        files = [name for name in files if not PurePath(name).name.startswith(".")]
        if len(files) != 1:
            raise SiteError(f"{path} holds {len(files)} files. Unpack it and give the tables themselves")
        return archive.read(files[0]), PurePath(files[0]).suffix.lower()


def table_name(path: str | os.PathLike[str]) -> str:
    """A file's name without folder or extensions: `va` for `heart/va.csv.gz`."""
    name = PurePath(path)
    return PurePath(name.stem).stem if name.suffix.lower() in {*DECOMPRESS, ".zip"} else name.stem


def _read_typed(content: bytes, suffix: str) -> pd.DataFrame | None:
    """Read a format that stores its columns' names and types, or return None for any other."""
    if suffix in (".parquet", ".pq"):
        frame = pd.read_parquet(io.BytesIO(content))
        return frame.reset_index() if all(frame.index.names) else frame
    if suffix in PYREADSTAT:
        import pyreadstat

        frame, meta = getattr(pyreadstat, PYREADSTAT[suffix])(io.BytesIO(content))
        for name, labels in meta.variable_value_labels.items():
            # A label on a few values, such as 99 "not asked", does not make a measurement a category.
            if frame[name].dropna().isin(list(labels)).all():
                order = list(dict.fromkeys(labels[code] for code in sorted(labels)))
                frame[name] = pd.Categorical(frame[name].map(labels), categories=order)
        return frame
    return None


def _wrap(frame: pd.DataFrame, label: str, reading: Reading) -> Sheet:
    unnamed = list(frame.columns) == list(range(len(reading.columns)))
    renamed = frame.copy(deep=False)
    renamed.columns = pd.Index(reading.columns if unnamed else [tidy(name) for name in frame.columns])
    return Sheet(renamed, label, decimal=reading.decimal or ".")
