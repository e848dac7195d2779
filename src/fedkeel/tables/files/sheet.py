"""A table as it was read, which can say where each of its cells came from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.files.cells import PROOFS, decimal_mark, is_ambiguous
from fedkeel.values import check_count


class SiteError(InputError):
    """A fault in one site's table.

    The message may quote a cell, for whoever holds the file. `public` says the same with no cell, line or
    path, and is the only form that may leave a remote site.
    """

    def __init__(self, message: str, public: str = "the site's table cannot be read") -> None:
        super().__init__(message)
        self.public = public


class RequestError(SiteError):
    """A fault in the analyst's own words. It quotes nothing else, so a site may send it whole."""

    def __init__(self, message: str) -> None:
        super().__init__(message, message)


@dataclass(frozen=True)
class Reading:
    """How to read a file. Whatever is left as None is worked out from the file itself."""

    columns: tuple[str, ...] = ()  # names for a file without a header
    sheet: str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_line: int | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'--decimal is "." or ",", not "{self.decimal}"')
        if self.separator is not None and len(self.separator) != 1:
            raise InputError(f'--separator is one character or the word tab, not "{self.separator}"')
        check_count("--header-line", self.header_line, optional=True)


class Labelled(NamedTuple):
    """A column of Stata, SPSS or SAS whose codes have labels."""

    codes: pd.Series
    labels: dict[float | str, str]  # in the order of the codes


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows of one file or DataFrame."""

    frame: pd.DataFrame
    label: str
    unit: str = "row"  # what the frame's index counts
    decimal: str | None = None  # the mark that the user stated
    usual_decimal: str | None = None  # the mark that goes with the file's separator
    typed: bool = False  # the format stores numbers as numbers, so a text column proves no mark
    notes: tuple[str, ...] = ()
    labelled: Mapping[str, Labelled] = field(default_factory=dict)
    read_text: Callable[[int], pd.Series] | None = None  # reads one column of a text file again, as text

    def written(self, position: int) -> pd.Series:
        """A column's cells as the file spells them: `071`, where the frame has the number 71."""
        cells = self.frame.iloc[:, position]
        if self.read_text is None or pd.api.types.infer_dtype(cells) == "string":
            return cells
        text = self.read_text(position)
        return text if text.index.equals(cells.index) else text.loc[cells.index]

    def decimal_of(self, texts: Sequence[str]) -> str | None:
        """The decimal mark of one column with these texts, or None if `1,234` in it could be either."""
        if self.typed:
            return self.decimal or "."
        if self.decimal and any(map(is_ambiguous, texts)):
            return self.decimal
        if any(re.fullmatch(r"\d\d?(,\d\d?){2,}", text) for text in texts[:PROOFS]):
            return "."  # beside the ticked boxes 1,2,4, the cell 1,2 is no number
        if proved := decimal_mark(texts):
            return proved
        marks = {text[-4] for text in texts if is_ambiguous(text)}
        return self.usual_decimal if marks == {self.usual_decimal} else None

    def place(self, position: int) -> str:
        """Where a user finds the row at this position, such as `hungary.csv, line 41`."""
        number = self.frame.index[position]
        if self.unit == "line":  # a quoted cell may hold line breaks
            earlier = self.frame.iloc[:position].select_dtypes(exclude=["number", "bool"])
            number += sum(cell.count("\n") for cell in earlier.to_numpy().flat if isinstance(cell, str))
        return f"{self.label}, {self.unit} {number}"

    def bad_cell(self, position: int, value: object, fault: str) -> SiteError:
        """The error for one cell. `fault` continues the sentence that the value begins."""
        shown = f"{value:.15g}" if isinstance(value, float) else str(value)[:60]
        return SiteError(f'{self.place(position)}: "{shown}" {fault}', f"a value {fault}")

    def fault(self, message: str) -> SiteError:
        """The error for a fault whose description quotes no cell."""
        return SiteError(f"{self.label}: {message}", message)
