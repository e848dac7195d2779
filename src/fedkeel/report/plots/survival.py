"""Survival or incidence as steps, above the numbers at risk."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.report.plots import style
from fedkeel.report.plots.style import BLUE, COLOURS, WIDTH, Plot, labels, styled
from fedkeel.tables.analyses.curves import Curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedkeel.tables.results.result import Fit

HEIGHT, LINE = 3.6, 0.2  # inches
CLOSEST = 0.055
"""The share of the axis that a number at risk needs."""


@styled
def plot_survival(fit: Fit | Curves | pd.DataFrame) -> Figure:
    """The curves of a fit or of `fk.survival_curves`, up to the last time asked for, with 95% intervals.

    The table of `fk.kaplan_meier` has only those times. Lines join them, as steps would mislead.
    """
    curves = fit if isinstance(fit, Curves | pd.DataFrame) else fit.survival_curves
    if curves is None:
        raise InputError("this fit has no survival curves; give fk.fit their times, as curves=[90, 180, 365]")
    table, drawn = (curves.table, curves.steps) if isinstance(curves, Curves) else (curves, curves)
    kind, names = "survival" if "survival" in table else "incidence", table["group"].unique()
    few, end = len(names) <= len(COLOURS), table["time"].max() or 1
    heights = [HEIGHT, LINE * (len(names) + 0.5)][: 1 + few]
    figure = Plot(figsize=(WIDTH, sum(heights) + 1), layout="constrained")
    axes, *below = figure.subplots(len(heights), height_ratios=heights, squeeze=False).flat

    lines, step, top = [], "post" if drawn is not table else None, 0.0
    for number, (_, curve) in enumerate(drawn.groupby("group", sort=False)):
        time = np.r_[0, curve["time"]]
        estimate, lower, upper = (np.r_[kind == "survival", curve[name]] for name in (kind, "lower", "upper"))
        look: dict[str, Any] = (
            {"color": COLOURS[number]} if few else {"color": BLUE, "alpha": 0.35, "lw": 0.9}
        )
        lines += axes.plot(time, estimate, drawstyle="steps-post" if step else "default", **look)
        top = np.nanmax([top, *np.fmax(estimate, upper)[time <= end]])
        if few:
            axes.fill_between(time, lower, upper, step=step, alpha=0.13, linewidth=0, **look)
    axes.set(xlabel="time", xlim=(0, end * 1.03), ylim=(0, 1.03 * top or 1))
    axes.set_ylabel("survival" if kind == "survival" else "cumulative incidence")
    if not few:
        axes.set_title(f"{len(names):,} groups, too many to name or to show with intervals")
        return figure
    counts = pd.concat([drawn[drawn["time"] == 0], table]).drop_duplicates(["group", "time"])
    _numbers_at_risk(axes, below[0], counts.pivot(index="group", columns="time", values="at_risk").loc[names])
    if len(names) > 1:
        style.legend_below(figure, zip(lines, labels(names), strict=True), 3)
    return figure


def _numbers_at_risk(above: Any, axes: Any, counts: pd.DataFrame) -> None:
    times: list[float] = []
    for time in counts.columns:
        if not times or time - times[-1] >= CLOSEST * counts.columns[-1]:
            times.append(time)
    if len(times) > 2:
        above.set_xticks(times, [f"{time:g}" for time in times])
    for line, (_, numbers) in enumerate(counts[times].iterrows()):
        for time, number in numbers.items():
            axes.text(time, line, f"{number:,.0f}", ha="center", va="center", color=COLOURS[line], size=8.5)
    axes.set(xlim=above.get_xlim(), ylim=(len(counts) - 0.5, -0.5), xticks=[], title="Number at risk")
    axes.set_yticks(range(len(counts)), labels(counts.index, 26))
    axes.tick_params(length=0, pad=24)
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)
