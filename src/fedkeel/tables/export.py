"""Tables as CSV that a spreadsheet opens without running any of it."""

from os import PathLike
from typing import IO, Any

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(frame: pd.DataFrame, target: str | PathLike[str] | IO[Any], index: bool = False) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    frame = frame.reset_index() if index else frame.copy()
    for place, kind in enumerate(frame.dtypes):
        if kind.kind == "O":
            column = frame.iloc[:, place]
            if any(_as_text(value) is not value for value in column.unique()):
                frame.isetitem(place, column.map(_as_text))
    frame.to_csv(target, index=False, header=[_as_text(name) for name in frame.columns], lineterminator="\n")


def _as_text(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(_FORMULA_STARTS)) or value in ("+", "-"):
        return value
    try:
        float(value.replace(",", "."))
    except ValueError:
        return "'" + value
    return value
