"""The forest plot: each site's own estimate beside the pooled one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.report.plots import style
from fedkeel.report.plots.estimates import as_drawn, counted, text_columns, written
from fedkeel.report.plots.style import BLUE, GREY, MOST_NAMED, RED, labels, panels, styled
from fedkeel.tables.results.contrasts import blocks_of
from fedkeel.tables.results.terms import curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedkeel.tables.results.result import Fit

MOST_PANELS = 12
ALWAYS_SHOWN = 8


def shown_sites(by_site: pd.DataFrame) -> pd.Index:
    """All of a few sites; of many, those that estimate some term."""
    estimates = by_site.groupby("site", sort=False)["estimate"].count()
    return estimates.index if len(estimates) <= ALWAYS_SHOWN else estimates.index[estimates > 0]


def shown_terms(fit: Fit) -> list[str]:
    """An effect's come first. A spline's columns mean nothing singly, and come only if no other does."""
    assert fit.heterogeneity is not None
    design, known = fit.design, list(fit.heterogeneity.index)

    def names(terms: Collection[str]) -> list[str]:
        pairs = zip(design.columns, design.terms_of_columns, strict=True)
        return design.coefficient_names([column for column, term in pairs if term in terms])

    first = names(
        [b.term for b in blocks_of(design, [fit.standardised.compared.column] if fit.standardised else [])]
    )
    bent = names([term for curve in curves(fit) for term in curve.terms])
    return sorted([name for name in known if name not in bent] or known, key=lambda name: name not in first)


@styled
def plot_forest(fit: Fit, terms: Sequence[str] | None = None) -> Figure:
    """A panel for each of `terms`, by default the first 12. Past 40 sites they are ranked, and not named."""
    if fit.by_site is None or fit.heterogeneity is None or fit.by_site.empty:
        raise InputError("this fit has no estimates by site; give fk.fit by_site=True and a term to estimate")
    known = list(fit.heterogeneity.index)
    terms = [terms] if isinstance(terms, str) else list(terms or shown_terms(fit)[:MOST_PANELS])
    if unknown := [term for term in terms if term not in known]:
        raise InputError(f"there is no term {unknown[0]!r}; choose from {', '.join(known[:MOST_NAMED])}")
    pooled, sites = fit.table(), shown_sites(fit.by_site)
    shown, named = fit.by_site[fit.by_site["site"].isin(sites)], len(sites) <= MOST_NAMED
    # Panels in a row, and letters in a title.
    columns, room = (1, 60) if named and len(terms) == 1 else (2, 26) if named else (3, 22)
    figure, axes = panels(len(terms), columns, 0.95 + 0.185 * (len(sites) + 2) if named else 2.3)
    for panel, term, title in zip(axes, terms, labels(terms, room), strict=True):
        own, whole = shown[shown["term"] == term], pooled.loc[term]
        estimating = own.dropna(subset="estimate")
        if named:
            _by_name(panel, fit, own, whole, columns == 1 or not panel.get_subplotspec().is_first_col())
        else:
            _by_rank(panel, fit, estimating, whole)
        panel.axvline(as_drawn(fit, 0), color=GREY, linewidth=0.8, linestyle="--", zorder=1)
        panel.axvline(as_drawn(fit, whole["estimate"]), color=RED, linewidth=0.9, zorder=1 if named else 4)
        panel.set_xlim(as_drawn(fit, _limits(estimating, whole)))
        if fit.ratio_name:
            style.log_scale(panel, "x")
        else:
            panel.locator_params(axis="x", nbins=4)
        panel.grid(False, axis="y")
        panel.set_title(title)
        if not np.isnan(share := fit.heterogeneity["i_squared"][term]):
            panel.set_title(f"I² {share:.0%}", loc="right", fontweight="normal", fontsize=8.5, color=GREY)
    label = fit.ratio_name or "coefficient"
    if named and (absent := len(fit.sites) - len(sites)):
        label += f" (not shown: the {absent:,} of {len(fit.sites):,} sites that can estimate no term)"
    figure.supxlabel(label, fontsize=9)
    return figure


def _limits(own: pd.DataFrame, whole: pd.Series) -> np.ndarray:
    """Wide enough for the pooled interval and the usual site's; one site's vast interval is cut off."""
    ends = [0, *whole.reindex(["estimate", "lower", "upper"]).dropna()]
    if len(own):
        usual = (own["upper"] - own["lower"]).median() / 2
        low, high = own["estimate"].quantile([0, 1] if len(own) <= MOST_NAMED else [0.025, 0.975])
        ends += [
            low,
            high,
            np.fmax(own["lower"].min(), low - usual),
            np.fmin(own["upper"].max(), high + usual),
        ]
    low, high = np.nanmin(ends), np.nanmax(ends)
    return np.array([low, high]) + np.array([-0.05, 0.05]) * (high - low or 1)


def _by_name(panel: Any, fit: Fit, own: pd.DataFrame, whole: pd.Series, with_counts: bool) -> None:
    places, last = np.arange(len(own)), len(own) + 0.2
    panel.hlines(places, as_drawn(fit, own["lower"]), as_drawn(fit, own["upper"]), color=BLUE, linewidth=1.1)
    areas = 8 + 30 * own["rows"] / own["rows"].max()
    panel.scatter(
        as_drawn(fit, own["estimate"]), places, s=areas, marker="s", color=BLUE, linewidth=0, zorder=3
    )
    for place in places[own["estimate"].isna()]:
        look = {"fontsize": 7.5, "color": GREY, "style": "italic", "va": "center", "in_layout": False}
        box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.85}
        panel.text(
            0.02, place, own["note"].iloc[place], transform=panel.get_yaxis_transform(), bbox=box, **look
        )
    lower, centre, upper = as_drawn(
        fit, whole.reindex(["lower", "estimate", "upper"]).fillna(whole["estimate"])
    )
    panel.fill([lower, centre, upper, centre], last + np.array([0, 0.36, 0, -0.36]), color=RED, zorder=3)
    panel.set_ylim(last + 0.7, -1.6)
    texts = {"Estimate (95% CI)": [written(fit, line) for line in [*own.itertuples(), whole]]}
    if with_counts:  # which are the same for every term
        events, total = own.get("events", own["rows"] * np.nan), np.nan
        if events.notna().any() and fit.tallies is not None:
            total = fit.tallies["events"].iloc[0]
        counts = [*map(counted, events, own["rows"]), counted(total, fit.rows)]
        texts["Events/rows" if events.notna().any() else "Rows"] = counts
    text_columns(panel, [*places, last], texts)
    panel.set_yticks([])
    if panel.get_subplotspec().is_first_col():
        panel.set_yticks([*places, last], [*labels(own["site"], 26), "Pooled"])
        panel.tick_params(axis="y", length=0)
        panel.get_yticklabels()[-1].set(color=RED, fontweight="bold")


def _by_rank(panel: Any, fit: Fit, own: pd.DataFrame, whole: pd.Series) -> None:
    own, places = own.sort_values("estimate"), np.arange(len(own))
    if "lower" in whole:
        panel.axvspan(*as_drawn(fit, whole[["lower", "upper"]]), color=RED, alpha=0.25, linewidth=0, zorder=3)
    # One broken line for all intervals keeps a page with hundreds of sites small.
    ends = as_drawn(fit, np.c_[own["lower"], own["upper"], np.full(len(own), np.nan)]).ravel()
    panel.plot(
        ends, np.repeat(places, 3), color="#9cc7e4", linewidth=min(1.1, 90 / max(len(own), 1)), snap=False
    )
    panel.plot(
        as_drawn(fit, own["estimate"]), places, color=BLUE, linewidth=1.4, marker="." * (len(own) < 50)
    )
    panel.set(yticks=[], ylabel=f"{len(own):,} of {len(fit.sites):,} sites")
