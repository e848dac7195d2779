"""Plots of a comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import colors

from fedkeel.analysis.compare.trials import CENTRALISED
from fedkeel.errors import InputError
from fedkeel.report.plots import style
from fedkeel.report.plots.style import (
    COLOURS,
    GREY,
    INK,
    SHADES,
    UNSTABLE,
    finite,
    labels,
    panels,
    plain,
    styled,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedkeel.analysis.compare.standings import Standings

MOST_GRIDS = 9
MARKERS = "osD^v<>ph"  # hollow and unlike, so that methods whose lines coincide can all be seen


def _scale(comparison: Standings, score: str) -> tuple[Callable[[Any], np.ndarray], str, bool]:
    """How a score is drawn, its label, and whether that needs a logarithmic axis.

    Methods that are solving a problem differ in digits that only the excess over the lowest loss shows.
    """
    label = plain(score.replace("_", " "), 40)
    if score not in ("loss", "average_loss"):
        return finite, label, False
    first, lowest = comparison.history["loss"].iloc[0], np.nanmin(finite(comparison.history["loss"]))
    best = comparison.table.sort_values("loss").index[0]
    losses = comparison.history["loss"][comparison.history["run"] == best].dropna()
    settled = losses.iloc[len(losses) * 3 // 4] - lowest < 1e-3 * (first - lowest)
    if not (settled or comparison.table["status"][best] == "converged") or first == lowest:
        return finite, label, False
    floor = comparison.precision * max(abs(lowest), first - lowest)
    return lambda values: np.maximum(finite(values) - lowest, floor), f"{label} above the lowest seen", True


@styled
def plot_comparison(comparison: Standings, score: str | None = None) -> Figure:
    """Each method's best setting at equal exchanges, gradient evaluations and bytes.

    Lines are means over seeds and bands their range. `score` is by default the reported one.
    """
    score = score or comparison.goal.reported
    if score not in comparison.scores:
        raise InputError(f"there is no score {score!r}; choose from {', '.join(comparison.scores)}")
    drawn, label, logarithmic = _scale(comparison, score)
    looks = {
        name: {
            "color": COLOURS[number % len(COLOURS)],
            "linestyle": ["-", "-.", ":"][number // len(COLOURS) % 3],
            "marker": MARKERS[number % len(MARKERS)],
        }
        for number, name in enumerate(comparison.table["method"].unique())
    } | {CENTRALISED: {"color": INK, "linestyle": "--", "marker": "x"}}
    end = {"markevery": [-1], "markersize": 7, "fillstyle": "none"}
    figure, axes = panels(3, 3, 3.9, sharey=True)
    settings = comparison.history[comparison.history["loss"].notna()].groupby(["method", "setting"])
    entries, sound = {}, []
    for panel, (measure, budget) in zip(axes, comparison.budgets.items(), strict=True):
        for row in comparison.summary[comparison.summary["equal"] == measure][::-1].itertuples():
            runs = settings.get_group((row.method, row.setting))
            by_seed = runs[runs[measure] <= budget].pivot(
                index="round", columns="seed", values=[measure, score]
            )
            # A run that has ended keeps its last score, so that the mean is always over all seeds.
            spent, values = by_seed[measure].mean(axis=1), drawn(by_seed[score].ffill())
            look = looks[row.method]
            [entries[row.method]] = panel.plot(spent, values.mean(axis=1), **end, **look)
            if values.shape[1] > 1:
                panel.fill_between(
                    spent, values.min(axis=1), values.max(axis=1), color=look["color"], alpha=0.15, lw=0
                )
            sound += [values[:1].ravel() if row.diverged else values.ravel()]
        if (
            comparison.alone is not None
            and score in comparison.alone
            and comparison.alone[score].notna().any()
        ):
            sound.append(drawn([comparison.alone[score].median()]))
            entries["The median site alone"] = panel.axhline(sound[-1][0], color=GREY, linestyle=":")
        panel.set(xlim=(-0.03 * budget, 1.04 * budget or 1), title=f"Equal {measure.replace('_', ' ')}")
        style.count_axis(panel, measure)
    _frame(axes[0], np.concatenate(sound), logarithmic)
    axes[0].set_ylabel(label)
    order = [name for name in looks | entries if name in entries]
    style.legend_below(figure, zip(map(entries.get, order), labels(order), strict=True))
    return figure


def _frame(axes: Any, values: np.ndarray, logarithmic: bool) -> None:
    """Fit the axis to the runs that did not diverge."""
    values = values[np.isfinite(values)]
    if not values.size or (low := values.min()) == (high := values.max()):
        return
    if logarithmic or (low > 0 and high > 30 * low):
        margin = (high / low) ** 0.04
        axes.set_ylim(low / margin, high * margin)
        style.log_scale(axes)
    else:
        axes.set_ylim(low - 0.04 * (high - low), high + 0.04 * (high - low))


def grids(comparison: Standings) -> dict[str, list[str]]:
    """For each method that was tuned over numbers, the first two fields that vary."""
    table = comparison.table[comparison.table["method"] != CENTRALISED]
    settings = table.columns[3 : table.columns.get_loc("status")]
    numbers = [name for name in settings if pd.api.types.is_numeric_dtype(table[name])]
    varying = {
        name: [f for f in numbers if runs[f].nunique() > 1][:2]
        for name, runs in table.groupby("method", sort=False)
    }
    return dict([(name, fields) for name, fields in varying.items() if fields][:MOST_GRIDS])


@styled
def plot_grid(comparison: Standings, measure: str = "exchanges") -> Figure:
    """The tuned score over each method's grid at the equal budget; a star is the best, a cross diverged."""
    if not (varying := grids(comparison)):
        raise InputError("no method of this comparison has several settings; give it an fk.grid")
    if measure not in comparison.budgets:
        raise InputError(f"measure must be one of {', '.join(comparison.budgets)}, not {measure!r}")
    drawn, label, logarithmic = _scale(comparison, comparison.goal.tuned_on)
    ranked = comparison.at(tuned=False, **{measure: comparison.budgets[measure]})
    ranked = ranked[ranked["method"].isin(varying)]
    ranked = ranked.assign(
        value=np.where(ranked["diverged"], np.nan, drawn(ranked[comparison.goal.tuned_on]))
    )
    known = ranked["value"].dropna() if ranked["value"].notna().any() else pd.Series([1.0])
    low, high = known.min(), known.max()
    if comparison.goal.sign > 0:  # one setting that is far worse than the start would take all the shades
        start = drawn(comparison.history[comparison.goal.tuned_on].iloc[0])
        high = start if low < start < high else high
    logarithmic = (logarithmic or high > 30 * low) and 0 < low < high
    scale = (colors.LogNorm if logarithmic else colors.Normalize)(low, high)
    shades = SHADES if comparison.goal.sign > 0 else SHADES.reversed()

    figure, axes = panels(len(varying), 3, 2.9, width=min(style.WIDTH, 1.6 + 3.6 * len(varying)))
    for panel, (name, fields), title in zip(axes, varying.items(), labels(varying), strict=True):
        given = comparison.table[comparison.table["method"] == name].drop_duplicates("setting")
        cells = ranked[ranked["method"] == name][["setting", "value"]].merge(given[["setting", *fields]])
        cells = cells.dropna(subset=fields).drop_duplicates(fields)  # the best over any further field
        (across, x), (up, y) = (
            np.unique(cells.get(f, [0] * len(cells)), return_inverse=True) for f in [*fields, None][:2]
        )
        values, failed = np.full((2, len(up), len(across)), np.nan)
        values[y, x], failed[y, x] = cells["value"], np.where(cells["value"].isna(), 1, np.nan)
        edges = np.arange(len(across) + 1) - 0.5, np.arange(len(up) + 1) - 0.5
        mesh = panel.pcolormesh(*edges, values, cmap=shades, norm=scale, edgecolor="white", linewidth=0.5)
        panel.pcolormesh(
            *edges, failed, cmap=colors.ListedColormap([UNSTABLE]), edgecolor="white", linewidth=0.5
        )
        panel.plot(*np.nonzero(failed.T == 1), "x", color=style.RED, ms=6)
        if cells["value"].notna().iloc[0]:
            panel.plot(x[0], y[0], "*", color="white", mec=INK, ms=13)
        for axis, field, ticks in zip((panel.xaxis, panel.yaxis), [*fields, ""], (across, up), strict=False):
            shown = np.arange(0, len(ticks) if field else 0, -(-len(ticks) // 7))
            axis.set_ticks(shown, [f"{float(f'{tick:.3g}'):g}" for tick in ticks[shown]])
            axis.set_label_text(plain(field.replace("_", " ")))
        panel.set_title(title)
        panel.grid(False)
    style.colour_bar(figure, mesh, axes, label, logarithmic)
    return figure
