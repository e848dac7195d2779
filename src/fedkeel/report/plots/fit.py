"""Plots of a fit: its coefficients and its validation."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fedkeel.errors import InputError
from fedkeel.report.plots.style import BLUE, GREY, INK, MOST_NAMED, finite, labels, panels, styled
from fedkeel.tables.analyses.validation import FEWEST_ROWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedkeel.tables.results.result import Fit

SCORE_TITLES = {
    "auc": "AUC",
    "c_index": "C-index",
    "brier": "Brier score",
    "rmse": "RMSE",
    "accuracy": "Accuracy",
}


@styled
def plot_validation(fit: Fit) -> Figure:
    """Each site's scores under the fit that left it out, and the calibration of those predictions."""
    if (validation := fit.validation) is None:
        raise InputError("this fit was not validated; give fk.fit validate=True")
    scores, calibration = (
        [name for name in SCORE_TITLES if name in validation.by_site],
        validation.calibration,
    )
    sites = validation.by_site.dropna(subset=scores, how="all")
    named = len(sites) <= MOST_NAMED
    height = max(3.0, 0.9 + 0.19 * len(sites) * named)
    figure, axes = panels(len(scores) + (calibration is not None), 3, height)
    for panel, name in zip(axes, scores, strict=False):
        # The line is of the same pairs as the dots.
        values, overall = (
            finite(sites[name]),
            validation.overall.get(f"{name}_within_sites", validation.overall[name]),
        )
        overall, which = finite(overall), "within sites" if name in ("auc", "c_index") else "overall"
        look = {"color": INK, "linewidth": 1, "linestyle": "--"}
        panel.set_title(f"{SCORE_TITLES[name]}: {overall:.3g} {which}")
        if named:
            panel.axvline(overall, **look)
            panel.plot(values, np.arange(len(sites)), "o", color=BLUE, ms=5)
            panel.set_yticks(np.arange(len(sites)), labels(sites.index, 26) if panel is axes[0] else [])
            panel.set_ylim(max(len(sites), 1) - 0.5, -0.5)
            panel.locator_params(axis="x", nbins=5)
        else:
            panel.axhline(overall, **look)
            panel.scatter(sites["rows"], values, s=12, color=BLUE, alpha=0.55, linewidth=0)
            panel.set_xlabel("rows at the site")
    if calibration is not None:
        calibration = calibration[calibration["rows"] >= FEWEST_ROWS]  # a dot of one row would be that row
        axes[-1].plot([0, 1], [0, 1], color=GREY, linewidth=0.9, linestyle="--")
        areas = 12 + 90 * calibration["rows"] / calibration["rows"].max()
        axes[-1].scatter(
            calibration["predicted"], calibration["observed"], s=areas, color=BLUE, zorder=3, lw=0
        )
        axes[-1].set(
            title="Calibration", xlabel="predicted risk", ylabel="observed share", aspect=1, anchor="N"
        )
    return figure
