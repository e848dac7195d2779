"""The page of a comparison."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fedkeel.analysis.compare import wording
from fedkeel.report.pages.page import Page, cell, worded
from fedkeel.report.pages.run import size
from fedkeel.report.plots.comparison import grids, plot_comparison, plot_grid

if TYPE_CHECKING:
    from fedkeel.analysis.compare.standings import Standings


def comparison_report(
    comparison: Standings, path: str | PathLike[str], subject: str | None = None, notes: Iterable[str] = ()
) -> Path:
    """Write the page of a comparison. `subject` says what the problem is."""
    return comparison_page(comparison, subject, notes).write(path)


def comparison_page(comparison: Standings, subject: str | None = None, notes: Iterable[str] = ()) -> Page:
    table, goal = comparison.table, comparison.goal
    seeds, sound = table["seed"].nunique(), (table["status"] != "diverged").any()
    subject = subject or ", ".join(table["method"].unique())
    page = Page("Comparison of methods", subject, wording.verdict(comparison), "neutral" if sound else "bad")
    counts = {"Methods": table["method"].nunique(), "Settings": len(comparison.methods), "Seeds": seeds}
    page.facts(
        {**counts, "Tuned on": goal.tuned_on.replace("_", " "), "Reported": goal.reported.replace("_", " ")}
    )
    page.notes([*notes, *wording.notes(comparison)])

    page.heading(
        "At equal budgets", "Each method is tuned anew for each budget, over all its settings together."
    )
    spread = " Lines are means over the seeds, and bands their range." if seeds > 1 else ""
    page.figure(plot_comparison(comparison), f"Each method's best setting. A marker ends its line.{spread}")
    for (measure, amount), rows in comparison.summary.groupby(["equal", "budget"], sort=False):
        budget = size(amount) if measure == "bytes" else f"{amount:,} {measure.replace('_', ' ')}"
        page.table(
            _ranking(comparison, rows), f"At {budget}{', as mean ± sd over paired seeds' * (seeds > 1)}"
        )
    if grids(comparison):
        page.heading("Tuning")
        caption = "At equal exchanges; darker is better. A star is a method's best, and a cross diverged."
        page.figure(plot_grid(comparison), caption)
    if comparison.alone is not None:
        lead = (
            "Each site takes the local steps of the best fixed-step setting, with no server. "
            "Its model is then scored on all sites' rows; a dash means that its steps diverged."
        )
        page.heading("Each site alone", lead)
        page.table(worded(comparison.alone))
    page.heading("All runs")
    diverged = table[table["status"] == "diverged"]
    if len(diverged):
        page.table(
            diverged[["method", "setting", "seed", "message"]], f"The {len(diverged):,} that diverged", True
        )
    columns = ["method", "setting", "seed", "status", "rounds", *comparison.scores, *comparison.budgets]
    page.table(worded(table[columns]), f"All {len(table):,} runs, at their ends", folded=True)
    return page


def _ranking(comparison: Standings, rows: pd.DataFrame) -> pd.DataFrame:
    def with_spread(name: str, digits: int) -> list[str]:
        pairs = zip(rows[name], rows[f"{name}_sd"], strict=True)
        return [cell(mean, digits) + ("" if pd.isna(sd) else f"\xa0±\xa0{cell(sd, 2)}") for mean, sd in pairs]

    goal = comparison.goal
    shown = pd.DataFrame({"method": rows["method"], "best setting": rows["setting"]})
    for name in dict.fromkeys([goal.tuned_on, goal.reported]):
        shown[name] = with_spread(name, 4 if rows["seeds"].max() > 1 else 6)
    shown["difference from the first"] = with_spread("difference", 2)
    shown["spent to get there"] = rows["spent"].round()
    if rows["diverged"].any():
        shown["seeds diverged"] = rows["diverged"]
    return worded(shown)
