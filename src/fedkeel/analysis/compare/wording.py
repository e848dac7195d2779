"""A comparison in words."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from fedkeel.analysis.compare.standings import Standings
from fedkeel.analysis.compare.trials import CENTRALISED, fixed_step


def verdict(comparison: Standings) -> str:
    table = comparison.table
    statuses = table["status"][table["method"] != CENTRALISED]  # whose largest step is meant to fail
    diverged = (statuses == "diverged").sum()
    count = f"{diverged} of {len(statuses)} federated runs" if diverged else "No federated run"
    count += " diverged"
    # A short run may end before its instability is beyond doubt.
    first = comparison.history["loss"].iloc[0]
    rose = table["loss"][statuses.index] > first + comparison.precision * abs(first)
    if worse := (rose & (statuses != "diverged")).sum():
        count += f", and {worse} more" if diverged else f", but {worse}"
        count += " ended above the starting loss"
    leaders: dict[str, list[str]] = {}
    for row in comparison.summary.groupby("equal", sort=False).head(1).itertuples():
        if not row.diverged:
            leaders.setdefault(row.method, []).append(_spaced(row.equal))
    if not leaders:
        return f"No setting ran without diverging. {count}."
    leads = [f"{name} leads at equal {_listed(measures)}" for name, measures in leaders.items()]
    return f"By {_spaced(comparison.goal.tuned_on)}, {'; '.join(leads)}. {count}."


def notes(comparison: Standings) -> list[str]:
    table, found = comparison.table, []
    if close := _close_leads(comparison):
        score = _spaced(comparison.goal.reported)
        found.append(
            f"At equal {_listed(close)}, the lead in {score} is under two standard errors over the seeds."
        )
    if edges := [name for name in comparison.best if _at_an_end(comparison, name)]:
        found.append(f"The best step of {_listed(edges)} is at an end of its grid: one beyond may do better.")
    idle = comparison.summary[comparison.summary["spent"] == 0]
    for measure, rows in idle.groupby("equal", sort=False):
        if len(rows) < len(comparison.best):
            names = _listed(rows["method"])
            found.append(f"At equal {_spaced(measure)}, the budget does not take {names} past the start.")
    if users := list(table["method"][table["hessian_evaluations"] > 0].unique()):
        found.append(f"Hessians, which {_listed(users)} computed, are not counted among the gradients.")
    if CENTRALISED in comparison.best:
        found.append(f"{CENTRALISED} takes exact gradients of all rows, and is billed one exchange a step.")
    return found


def _close_leads(comparison: Standings) -> list[str]:
    seeds, sign = comparison.table["seed"].nunique(), comparison.goal.sign
    return [
        _spaced(row.equal)
        for row in comparison.summary.groupby("equal", sort=False).nth(1).itertuples()
        if row.difference_sd > 0 and sign * row.difference < 2 * row.difference_sd / math.sqrt(seeds)
    ]


def _at_an_end(comparison: Standings, name: str) -> bool:
    if name == CENTRALISED or "step" not in comparison.table:
        return False
    steps = comparison.table["step"][comparison.table["method"] == name]
    return steps.nunique() > 2 and fixed_step(comparison.best[name]) in (steps.min(), steps.max())


def text(comparison: Standings) -> str:
    summary, score = comparison.summary, comparison.goal.reported
    spread = [f"{score}_sd"] * (comparison.table["seed"].nunique() > 1)
    columns = [
        "setting",
        score,
        *spread,
        "difference",
        "spent",
        *["diverged"] * bool(summary["diverged"].any()),
    ]
    formats: Any = {"difference": "{:.2g}".format, "spent": "{:,.0f}".format}
    parts = [verdict(comparison)]
    for (measure, amount), rows in summary.groupby(["equal", "budget"], sort=False):
        table = rows.set_index("method").rename_axis(None)[columns].to_string(formatters=formats, na_rep="-")
        parts.append(f"At {amount:,} {_spaced(measure)}:\n{table}")
    return "\n\n".join([*parts, "\n".join(notes(comparison))]).rstrip()


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last
