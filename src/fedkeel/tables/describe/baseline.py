"""A baseline table as text, as a DataFrame and as numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import pandas as pd

from fedkeel.display import Displayed
from fedkeel.tables.describe.suppression import SMALL
from fedkeel.tables.export import plain, write_csv
from fedkeel.tables.flow import Flow

OVERALL = "Overall"
FIGURES = ("percent", "mean", "sd", "median", "q1", "q3", "weight", "at_least", "at_most")


@dataclass(frozen=True)
class Line:
    """One row of the table, with an item for each group and a last for all rows."""

    variable: str
    level: str
    kind: str  # rows, mean, level or missing
    count: Sequence[int]  # negative where it is suppressed
    percent: Sequence[float] = ()
    mean: Sequence[float] = ()
    sd: Sequence[float] = ()
    median: Sequence[float] = ()
    q1: Sequence[float] = ()
    q3: Sequence[float] = ()
    weight: Sequence[float] = ()
    at_least: Sequence[float] = ()  # with the next, the range of a large count that is hidden
    at_most: Sequence[float] = ()

    def from_group(self, first: int) -> "Line":
        return (
            replace(self, **{name: getattr(self, name)[first:] for name in ("count", *FIGURES)})
            if first
            else self
        )


@dataclass(frozen=True, repr=False)
class Baseline(Displayed):
    """What `fk.describe` returns. It holds no suppressed figure in any form."""

    groups: tuple[str, ...]
    lines: tuple[Line, ...]
    suppress_below: int
    notes: tuple[str, ...]
    sites: tuple[Flow, ...]
    secure_sums: bool = False
    standardised_differences: dict[str, float] = field(default_factory=dict)
    """By variable, between the groups of `by`. NaN where a cell that it needs is hidden."""
    privacy: dict[str, Any] | None = None
    """As in a fit."""

    @property
    def table(self) -> pd.DataFrame:
        """As papers print it: mean (SD) and median [IQR] of numbers, and count (% of known) of levels."""
        index, cells, differences = [], [], dict(self.standardised_differences)
        for line in self.lines:
            groups = range(len(line.count))
            difference = differences.pop(line.variable, math.nan) if line.kind != "rows" else math.nan
            last = ["" if math.isnan(difference) else f"{difference:.3f}"] * bool(
                self.standardised_differences
            )
            index.append((line.variable, "mean (SD)" if line.kind == "mean" else line.level))
            cells.append([*(self._cell(line, group) for group in groups), *last])
            if not all(map(math.isnan, line.median)):
                index.append((line.variable, "median [IQR]"))
                cells.append([*(_quartiles(line, group) for group in groups), *[""] * len(last)])
        names = pd.MultiIndex.from_tuples(index, names=["variable", "level"])
        return pd.DataFrame(
            cells, names, [*self.groups, OVERALL, *["SMD"] * bool(self.standardised_differences)]
        )

    @property
    def numbers(self) -> pd.DataFrame:
        """One row per cell: its count, percent, mean, sd, median, q1, q3 and weight; NaN if suppressed."""
        return pd.DataFrame(self.to_dict()["cells"]).astype(dict.fromkeys(["count", *FIGURES], float))

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for what is suppressed or does not apply."""
        cells = [
            {
                **{"variable": line.variable, "level": line.level, "kind": line.kind, "group": group},
                "count": line.count[index] if line.count[index] >= 0 else None,
                **{name: _item(getattr(line, name), index) for name in FIGURES},
                "suppressed": line.count[index] < 0,
            }
            for line in self.lines
            for index, group in enumerate([*self.groups, OVERALL])
        ]
        about = {
            "groups": list(self.groups),
            "suppress_below": self.suppress_below,
            "secure_sums": self.secure_sums,
            "standardised_differences": plain(self.standardised_differences),
            "privacy": self.privacy,
            "notes": list(self.notes),
        }
        return {**about, "cells": cells}

    @property
    def footnotes(self) -> list[str]:
        """The key to the marks, where any is used, and then the notes."""
        marked = any(count < 0 for line in self.lines for count in line.count)
        key = (
            f"<{self.suppress_below}: from 1 to {self.suppress_below - 1} rows. "
            "* or a range: hidden because it would give such a cell away, or is made of one."
        )
        return [key] * marked + list(self.notes)

    def _cell(self, line: Line, group: int) -> str:
        count, percent = line.count[group], _item(line.percent, group)
        if (low := _item(line.at_least, group)) is not None:
            return f"{low:.0f}–{line.at_most[group]:.0f}" + ("" if percent is None else f" ({percent:.0f}%)")
        if count < 0 and _item(line.mean, group) is None:
            return f"<{self.suppress_below}" if count == SMALL and line.kind != "mean" else "*"
        if line.kind == "mean":
            digits = _decimals(line)
            shown = f"{line.mean[group]:.{digits}f} ({line.sd[group]:.{digits}f})"
            return shown.replace(" (nan)", "") if count else "–"
        weight = line.weight[group] if line.weight else count
        shown = "*" if math.isnan(weight) else f"{weight:.1f}".removesuffix(".0")
        return shown if percent is None else f"{shown} ({percent:.1f}%)"

    def text(self, width: int = 120) -> str:
        """The table in panels of at most `width` characters, then its footnotes."""
        table = self.table
        stubs, previous, longest = [""], None, max(len(line.variable) for line in self.lines)
        for variable, level in table.index:
            stubs.append(f"{variable if variable != previous else '':<{longest}}  {level}")
            previous = variable
        longest = max(map(len, stubs))
        stub = [cell.ljust(longest) for cell in stubs]
        panels = [stub]
        for position, group in enumerate(table.columns):
            cells = [group, *table.iloc[:, position]]
            size = max(map(len, cells)) + 2
            if panels[-1] is not stub and len(panels[-1][0]) + size > width:
                panels.append(stub)
            panels[-1] = [row + cell.rjust(size) for row, cell in zip(panels[-1], cells, strict=True)]
        return "\n\n".join(
            filter(None, [*("\n".join(map(str.rstrip, rows)) for rows in panels), "\n".join(self.footnotes)])
        )

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write `table` for a spreadsheet."""
        write_csv(self.table, path, index=True)

    def __repr__(self) -> str:
        return self.text()


def _decimals(line: Line) -> int:
    """Enough to show three digits of the spread over all rows."""
    spread = next((abs(v) for v in (*line.sd[::-1], *line.mean[::-1]) if abs(v) > 0), 1.0)
    return min(max(2 - math.floor(math.log10(spread)), 1), 8)


def _quartiles(line: Line, group: int) -> str:
    if math.isnan(line.median[group]):
        return "*" if line.count[group] else "–"
    digits = _decimals(line)
    median, q1, q3 = (
        f"{each[group]:.{digits}f}".rstrip("0").rstrip(".") for each in (line.median, line.q1, line.q3)
    )
    return f"{median} [{q1}, {q3}]"


def _item(values: Sequence[float], index: int) -> float | None:
    return None if not values or math.isnan(values[index]) else values[index]
