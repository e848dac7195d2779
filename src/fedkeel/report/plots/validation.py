"""Plots of a validation: each site's scores, and the calibration of the predicted risks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.report.plots.style import BLUE, GREY, INK, MOST_NAMED, RED, finite, labels, panels, styled
from fedkeel.tables.analyses.validation_result import Validation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedkeel.tables.results.result import Fit

TITLES = {"auc": "AUC", "c_index": "C-index", "rmse": "RMSE", "accuracy": "Accuracy"}
TITLES |= {"calibration_slope": "Calibration slope", "calibration_intercept": "Calibration intercept"}
IDEAL = {"calibration_slope": 1, "calibration_intercept": 0}
DASHED: dict[str, Any] = {"color": GREY, "linewidth": 0.9, "linestyle": "--"}


def _validation(given: Fit | Validation) -> Validation:
    if (validation := given if isinstance(given, Validation) else given.validation) is None:
        raise InputError("this fit was not validated; give fk.fit validate=True")
    return validation


@styled
def plot_validation(fit: Fit | Validation) -> Figure:
    """Each site's scores with 95% intervals, above their summary and its range for a new site."""
    validation = _validation(fit)
    scores, across = [name for name in TITLES if name in validation.by_site], validation.across_sites
    sites = validation.by_site.dropna(subset=scores, how="all")
    named, summed = len(sites) <= MOST_NAMED, across is not None
    figure, axes = panels(len(scores), 3, max(3.0, 0.9 + 0.19 * (len(sites) + 2) * named))
    for panel, name in zip(axes, scores, strict=True):
        values, places = finite(sites[name]), np.arange(len(sites))
        # This is of the same pairs as the dots.
        overall = finite(validation.overall.get(f"{name}_within_sites", validation.overall[name]))
        pairs = " within sites" * (name in ("auc", "c_index"))
        panel.set_title(
            f"{TITLES[name]}: {overall:{'.3g' if name == 'rmse' else '.2f'}}{pairs}".replace(": -", ": −")
        )
        if not named:
            panel.axhline(IDEAL.get(name, overall), **DASHED)
            panel.scatter(sites["rows"], values, s=12, color=BLUE, alpha=0.55, linewidth=0)
            panel.set_xlabel("rows at the site")
            continue
        panel.axvline(IDEAL.get(name, overall), **DASHED)
        panel.plot(values, places, "o", color=BLUE, ms=4.5)
        if f"{name}_se" in sites:
            panel.hlines(places, *_ends(sites, name), color=BLUE, linewidth=1)
        if across is not None and name in across.index:
            line, place = across.loc[name], len(sites) + 0.5
            panel.hlines(place, line["prediction_lower"], line["prediction_upper"], color=RED, linewidth=1)
            panel.fill(
                line[["lower", "estimate", "upper", "estimate"]],
                place + np.array([0, 0.4, 0, -0.4]),
                color=RED,
            )
        names = [*labels(sites.index, 26), *["Summary"] * summed]
        panel.set_yticks([*places, *[len(sites) + 0.5] * summed], names if panel is axes[0] else [])
        panel.set_ylim(max(len(sites), 1) - 0.5 + 1.8 * summed, -0.7)
        panel.locator_params(axis="x", nbins=5)
    return figure


def _ends(sites: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "auc":
        return finite(sites["auc_lower"]), finite(sites["auc_upper"])
    return finite(sites[name] - 1.96 * sites[f"{name}_se"]), finite(sites[name] + 1.96 * sites[f"{name}_se"])


@styled
def plot_calibration(fit: Fit | Validation) -> Figure:
    """The observed against the predicted risk in each tenth of the rows, with 95% intervals."""
    validation = _validation(fit)
    if (groups := validation.calibration) is None:
        raise InputError("only the validation of a binomial model has a calibration by tenths of risk")
    figure, [axes] = panels(1, height=4.4, width=4.8)
    top = min(1.08 * groups[["predicted", "observed_upper"]].to_numpy().max(), 1.02)
    axes.plot([0, 1], [0, 1], **DASHED)
    axes.vlines(
        groups["predicted"], groups["observed_lower"], groups["observed_upper"], color=BLUE, linewidth=1
    )
    axes.plot(groups["predicted"], groups["observed"], "o", color=BLUE, ms=5, clip_on=False)
    axes.set(xlabel="predicted risk", ylabel="observed share", xlim=(0, top), ylim=(0, top), aspect=1)
    known = validation.overall.filter(["calibration_intercept", "calibration_slope", "auc"]).dropna()
    text = "\n".join(f"{TITLES[name]} {value:.2f}".replace("-", "−") for name, value in known.items())
    axes.text(0.03, 0.97, text, transform=axes.transAxes, va="top", color=INK, linespacing=1.5)
    return figure
