"""Numbers and tables as text to read."""

import math
from typing import Any

import pandas as pd

COUNTS = ("time", "at_risk", "events", "competing", "rows")
MOST_SITES = 20
"""The sites that a printed table lists; the saved tables and the record have them all."""


class Text(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def aligned(header: list[str], lines: list[list[str]], words: tuple[int, ...] = (0,)) -> str:
    """Aligned columns; those in `words` to the left."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    words = tuple(place % len(header) for place in words)

    def padded(line: list[str]) -> str:
        cells = (
            cell.ljust(widths[j]) if j in words else cell.rjust(widths[j]) for j, cell in enumerate(line)
        )
        return "  ".join(cells).rstrip()

    return "\n".join(map(padded, [header, *lines]))


def number(value: float, decimals: int = 6) -> str:
    if math.isnan(value):
        return "-"
    fixed = abs(value) < 1e7 and (decimals == 2 or not 0 < abs(value) < 1e-3)
    return f"{value:.{decimals}f}" if fixed else f"{value:.{max(decimals - 2, 1)}e}"


def p_value(value: float) -> str:
    return "-" if math.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def frame_text(frame: pd.DataFrame, index: bool = True) -> str:
    def cell(name: str, value: Any) -> str:
        if isinstance(value, float):
            return (
                p_value(value)
                if name == "p_value"
                else f"{value:.7g}"
                if name in COUNTS
                else number(value, 4)
            )
        return str(value)

    frame = frame.reset_index() if index else frame
    lines = [[cell(*pair) for pair in line.items()] for line in frame.to_dict("records")]
    words = tuple(place for place, kind in enumerate(frame.dtypes) if kind.kind == "O")
    return aligned([str(name).replace("_", " ") for name in frame.columns], lines, words)
