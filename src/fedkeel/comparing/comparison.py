"""What `fk.compare` returns."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fedkeel.analysis.compare import wording
from fedkeel.analysis.compare.standings import Standings
from fedkeel.display import Displayed

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(Standings, Displayed):
    """The runs of several methods on one problem, as the tables of `Standings`, in words and in plots."""

    @property
    def verdict(self) -> str:
        """The outcome in a sentence or two."""
        return wording.verdict(self)

    @property
    def notes(self) -> list[str]:
        """What a reader needs beside the tables."""
        return wording.notes(self)

    def plot(self) -> Figure:
        """Each method's best setting against exchanges, gradient evaluations and bytes."""
        from fedkeel import report

        return report.plot_comparison(self)

    def report(self, path: str | PathLike[str]) -> Path:
        """Write one self-contained HTML page."""
        from fedkeel import report

        return report.comparison_report(self, path)

    def __repr__(self) -> str:
        return wording.text(self)
