"""A baseline table as text, as a DataFrame and as numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import pandas as pd

from fedkeel.tables.describe.suppression import SMALL
from fedkeel.tables.export import write_csv
from fedkeel.tables.flow import Flow

OVERALL = "Overall"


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


@dataclass(frozen=True, repr=False)
class Baseline:
    """What `fk.describe` returns. It holds no suppressed figure in any form."""

    groups: tuple[str, ...]
    lines: tuple[Line, ...]
    suppress_below: int
    notes: tuple[str, ...]
    sites: tuple[Flow, ...]
    secure_sums: bool = False

    @property
    def table(self) -> pd.DataFrame:
        """As a paper would print it: mean (SD) for numbers, and count (% of the known) for levels."""
        index = [(line.variable, "mean (SD)" if line.kind == "mean" else line.level) for line in self.lines]
        cells = [[self._cell(line, group) for group in range(len(line.count))] for line in self.lines]
        names = pd.MultiIndex.from_tuples(index, names=["variable", "level"])
        return pd.DataFrame(cells, index=names, columns=[*self.groups, OVERALL])

    @property
    def numbers(self) -> pd.DataFrame:
        """One row per cell: variable, level, kind, group, count, percent, mean and sd; NaN if suppressed."""
        return pd.DataFrame(self.to_dict()["cells"]).astype(
            dict.fromkeys(["count", "percent", "mean", "sd"], float)
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for what is suppressed or does not apply."""
        cells = [
            {
                **{"variable": line.variable, "level": line.level, "kind": line.kind, "group": group},
                "count": line.count[index] if line.count[index] >= 0 else None,
                **{name: _item(getattr(line, name), index) for name in ("percent", "mean", "sd")},
                "suppressed": line.count[index] < 0,
            }
            for line in self.lines
            for index, group in enumerate([*self.groups, OVERALL])
        ]
        about = {
            "groups": list(self.groups),
            "suppress_below": self.suppress_below,
            "secure_sums": self.secure_sums,
            "notes": list(self.notes),
        }
        return {**about, "cells": cells}

    @property
    def footnotes(self) -> list[str]:
        """The key to the marks, where any is used, and then the notes."""
        marked = any(count < 0 for line in self.lines for count in line.count)
        key = (
            f"<{self.suppress_below}: from 1 to {self.suppress_below - 1} rows. "
            "*: hidden because it would give such a cell away, or is made of one."
        )
        return [key] * marked + list(self.notes)

    def _cell(self, line: Line, group: int) -> str:
        count = line.count[group]
        if count < 0 and _item(line.mean, group) is None:
            return f"<{self.suppress_below}" if count == SMALL and line.kind != "mean" else "*"
        if line.kind == "mean":
            # Enough decimals to show three digits of the spread over all rows.
            spread = next((abs(v) for v in (*line.sd[::-1], *line.mean[::-1]) if abs(v) > 0), 1.0)
            digits = min(max(2 - math.floor(math.log10(spread)), 1), 8)
            shown = f"{line.mean[group]:.{digits}f} ({line.sd[group]:.{digits}f})"
            return shown.replace(" (nan)", "") if count else "–"
        percent = _item(line.percent, group)
        return str(count) if percent is None else f"{count} ({percent:.1f}%)"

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
        return "\n\n".join(filter(None, [*map("\n".join, panels), "\n".join(self.footnotes)]))

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write `table` for a spreadsheet."""
        write_csv(self.table, path, index=True)

    def __repr__(self) -> str:
        return self.text()


def _item(values: Sequence[float], index: int) -> float | None:
    return None if not values or math.isnan(values[index]) else values[index]
