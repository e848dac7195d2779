"""A fit's estimates as a paper draws them: a forest of its terms, its curves, and its weights' balance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedkeel.errors import InputError
from fedkeel.report.plots import style
from fedkeel.report.plots.style import BLUE, COLOURS, GREY, INK, RED, finite, labels, panels, plain, styled
from fedkeel.tables.analyses.propensity import IMBALANCED
from fedkeel.tables.results.result import Fit
from fedkeel.tables.results.terms import curves, term_lines

MOST_TERMS, MOST_CURVES = 60, 9
LARGEST_LOG = 30
LETTER = 5.6
"""Points, of the widest digits in a plot's text."""


def as_drawn(fit: Fit, coefficients: Any) -> np.ndarray:
    """Coefficients on the scale of the plots: as ratios, where the family has them."""
    values = finite(coefficients)
    return np.exp(np.clip(values, -LARGEST_LOG, LARGEST_LOG)) if fit.ratio_name else values


def with_interval(
    estimate: float, lower: float, upper: float, ratio: bool, width: float | None = None
) -> str:
    """To two digits of the interval's width. A ratio has two decimals at least, and two digits."""
    if not math.isfinite(estimate):
        return ""
    unit = upper - lower if width is None else width
    if not 0 < unit < math.inf:
        unit = abs(estimate - ratio) / 10 or 1
    unit = min(unit, abs(estimate) or 1, 0.1) if ratio else unit
    decimals = max(1 - math.floor(math.log10(unit)), 0)
    texts = [
        f"{v:,.{decimals}f}" if decimals < 12 and abs(v) < 1e7 else f"{v:.3g}"
        for v in (estimate, lower, upper)
    ]
    return (texts[0] if math.isnan(lower) else "{} ({} to {})".format(*texts)).replace("-", "−")


def written(fit: Fit, line: Any) -> str:
    """A line's estimate and interval, as a ratio where the family has them."""
    ends = as_drawn(fit, [getattr(line, name, np.nan) for name in ("estimate", "lower", "upper")])
    return with_interval(ends[0], ends[1], ends[2], bool(fit.ratio_name))


def counted(events: float, rows: float) -> str:
    return "" if pd.isna(rows) else f"{rows:,.0f}" if pd.isna(events) else f"{events:,.0f}/{rows:,.0f}"


def count_title(fit: Fit, events: bool) -> str:
    title = f"Events/{'trials' if fit.design.outcome.kind == 'proportion' else 'rows'}" if events else "Rows"
    return title + ", weighted" * bool(fit.propensity or fit.design.study.weights)


def text_columns(panel: Any, places: Sequence[float], columns: dict[str, list[str]]) -> None:
    """Columns of text to the right of a panel, each under its title. The layout makes room for them."""
    offset = 0.0
    for title, texts in columns.items():
        offset += 14 + LETTER * max(map(len, [title, *texts]))
        axis = panel.secondary_yaxis("right")
        axis.set_yticks([-1, *places], [title, *texts], ha="right")
        axis.tick_params(length=0, pad=offset)
        axis.spines["right"].set_visible(False)
        axis.get_yticklabels()[0].set_fontweight("bold")


@styled
def plot_coefficients(fit: Fit) -> Figure:
    """The first 60 lines of the terms, curves aside, with events, totals, estimates and 95% intervals."""
    lines = term_lines(fit).query("kind != 'curve'").head(MOST_TERMS)
    if lines.empty:
        raise InputError("the model has only intercepts and curves, so there is nothing to plot")
    figure, [axes] = panels(1, height=0.85 + 0.215 * len(lines))
    places, reference = np.arange(len(lines)), (lines["kind"] == "reference").to_numpy()
    axes.axvline(as_drawn(fit, 0), color=GREY, linewidth=0.9, linestyle="--")
    axes.hlines(places, as_drawn(fit, lines["lower"]), as_drawn(fit, lines["upper"]), color=BLUE)
    axes.plot(as_drawn(fit, lines["estimate"]), places, "s", color=BLUE, ms=5)
    axes.plot(as_drawn(fit, 0 * places[reference]), places[reference], "s", color=GREY, mfc="white", ms=4.5)
    indented = lines["kind"].isin(["level", "reference"])
    names = [
        "\u2003" * inside + plain(label, 40) for label, inside in zip(lines["label"], indented, strict=True)
    ]
    axes.set_yticks(places, names, ha="left")
    axes.tick_params(axis="y", length=0, pad=12 + LETTER * max(map(len, names)))
    for label, inside in zip(axes.get_yticklabels(), indented, strict=True):
        label.set_fontweight("normal" if inside else "bold")
    name = fit.ratio_name or "coefficient"
    axes.set(ylim=(len(lines) - 0.4, -1.5), xlabel=name)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
    if fit.ratio_name:
        style.log_scale(axes, "x")
    counts = list(map(counted, lines["events"], lines["rows"]))
    texts = ["reference" if line.kind == "reference" else written(fit, line) for line in lines.itertuples()]
    columns = {count_title(fit, lines["events"].notna().any()): counts} if any(counts) else {}
    text_columns(
        axes,
        places.tolist(),
        columns | {name.capitalize() + " (95% CI)" * (fit.covariance is not None): texts},
    )
    return figure


@styled
def plot_curves(fit: Fit) -> Figure:
    """Each spline or polynomial against a reference value, with a pointwise 95% band."""
    if not (found := curves(fit)[:MOST_CURVES]):
        raise InputError("the model has no spline or polynomial with standard errors, so there is no curve")
    figure, axes = panels(len(found), 3, 3.1, style.WIDTH if len(found) > 1 else 6.4)
    for panel, curve in zip(axes, found, strict=True):
        panel.axhline(as_drawn(fit, 0), color=GREY, linewidth=0.9, linestyle="--")
        for number, (group, line) in enumerate(curve.table.groupby("group", sort=False)):
            estimate, lower, upper = (as_drawn(fit, line[name]) for name in ("estimate", "lower", "upper"))
            colour = COLOURS[number % len(COLOURS)]
            panel.fill_between(line["value"], lower, upper, color=colour, alpha=0.16, linewidth=0)
            panel.plot(line["value"], estimate, color=colour, label=f" {plain(group)}")
        panel.plot(curve.reference, as_drawn(fit, 0), "o", color=INK, ms=4.5)
        # Where few rows lie the band is vast, and would flatten the curve.
        table = curve.table
        reach = 2 * (table["upper"] - table["lower"]).median()
        low = max(table["lower"].min(), table["estimate"].min() - reach)
        high = min(table["upper"].max(), table["estimate"].max() + reach)
        panel.set_ylim(as_drawn(fit, np.array([low, high]) + np.array([-0.04, 0.04]) * (high - low or 1)))
        panel.set(
            xlabel=plain(curve.variable),
            ylabel=f"{fit.ratio_name or 'difference'} against {curve.reference:g}",
        )
        panel.margins(x=0)
        if fit.ratio_name:
            style.log_scale(panel)
        if table["group"].nunique() > 1:
            panel.legend()
    return figure


@styled
def plot_balance(fit: Fit) -> Figure:
    """The standardised differences between the arms, before and after propensity weights."""
    if fit.balance is None:
        raise InputError('this fit has no weights to judge; give fk.fit propensity="arm ~ age + sex"')
    table = fit.balance.head(MOST_TERMS)
    figure, [axes] = panels(1, height=1.15 + 0.23 * len(table), width=7.2)
    places = np.arange(len(table))
    axes.axvspan(-IMBALANCED, IMBALANCED, color=BLUE, alpha=0.08, linewidth=0)
    axes.axvline(0, color=GREY, linewidth=0.9, linestyle="--")
    [before] = axes.plot(finite(table["difference"]), places, "o", color=RED, mfc="white", ms=5.5)
    [after] = axes.plot(finite(table["weighted_difference"]), places, "o", color=BLUE, ms=5.5)
    axes.set_yticks(places, labels(table.index, 40))
    axes.set(ylim=(len(table) - 0.4, -0.6), xlabel="standardised difference")
    style.legend_below(figure, [(before, "before weighting"), (after, "after weighting")])
    return figure
