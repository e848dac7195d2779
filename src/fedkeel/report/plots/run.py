"""Plots of one run's history."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.errors import InputError
from fedkeel.report.plots import style
from fedkeel.report.plots.style import BLUE, GREEN, GREY, RED, finite, panels, plain, positive, styled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fedkeel.driver.result import Result

SETS = {"train": GREY, "validation": BLUE, "test": GREEN}
DIAGNOSTICS = {
    "Lengths of moves": {"move": "server", "drift": "drift", "movement": "from control"},
    "Client disagreement": {"disagreement": "Σ pᵢ‖yᵢ − ȳ‖²"},
    "Server oscillation": {"move_cosine": "cosine of successive moves"},
    "Curvature, by secants": {"smoothness": "L", "dissimilarity": "δ"},
    "Step against curvature": {"eta_L": "ηL", "K_eta_delta": "Kηδ"},
}
MOST_MARKED = 30  # rounds that get a dot each


def _has(history: pd.DataFrame, name: str) -> bool:
    return name in history and bool(np.isfinite(finite(history[name])).any())


def shown_diagnostics(history: pd.DataFrame) -> dict[str, dict[str, str]]:
    """The part of `DIAGNOSTICS` for which this history has more than zeros."""
    return {
        title: present
        for title, columns in DIAGNOSTICS.items()
        if (present := {n: label for n, label in columns.items() if _has(history, n) and history[n].any()})
    }


def _line(axes: Any, x: Any, y: np.ndarray, **look: Any) -> Any:
    seen = np.isfinite(y)
    if seen.any():  # the axis spans the whole run, so that a line which leaves the scale is seen to end
        axes.update_datalim([(np.asarray(x)[-1], y[seen][0])])
    return axes.plot(np.asarray(x)[seen], y[seen], marker="o" if seen.sum() <= MOST_MARKED else "", **look)[0]


@styled
def plot_convergence(result: Result, lowest: float | None = None) -> Figure:
    """The pooled loss against exchanges and against gradient evaluations.

    Where the `lowest` loss is given, or the run converged, the excess over it is drawn.
    """
    history = result.history
    values, label = finite(history["loss"]), "pooled loss"
    if not _has(history, "loss"):
        values, label = positive(history.get("move", values)), "length of the server's move"
    elif lowest is not None or result.status == "converged":
        excess = positive(values - (np.nanmin(values) if lowest is None else lowest))
        if np.isfinite(excess).sum() > 1:
            values, label = excess, "loss above its lowest"
    figure, axes = panels(2, 2, 2.8, sharey=True)
    for panel, measure in zip(axes, ["exchanges", "gradient_evaluations"], strict=True):
        _line(panel, history[measure], values, color=RED if result.status == "diverged" else BLUE)
        style.count_axis(panel, measure)
    style.log_scale_if_wide(axes[0], values)
    axes[0].set_ylabel(label)
    return figure


@styled
def plot_diagnostics(result: Result) -> Figure:
    """Drift, disagreement, oscillation and curvature by round, as far as the method observed them."""
    history = result.history
    if not (shown := shown_diagnostics(history)):
        raise InputError("this run never moved, so it has no diagnostics to plot")
    figure, axes = panels(len(shown), 3, 2.6)
    for panel, (title, columns) in zip(axes, shown.items(), strict=True):
        signed = "move_cosine" in columns
        lines = [(finite if signed else positive)(history[name]) for name in columns]
        for values, label in zip(lines, columns.values(), strict=True):
            _line(panel, history["round"], values, label=label, linewidth=1.3, markersize=3)
        if signed:
            panel.set_ylim(-1.08, 1.08)
        else:
            style.log_scale_if_wide(panel, lines)
        panel.set_title(title, pad=17)
        # Above the lines, which may fill the panel.
        spacing = {"borderpad": 0, "borderaxespad": 0.35, "handlelength": 1, "handletextpad": 0.4}
        panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, columnspacing=0.9, **spacing)
        style.count_axis(panel, "round")
    return figure


def score_names(history: pd.DataFrame) -> list[str]:
    """The held-out scores in a history, such as "loss" and "accuracy"."""
    parts = [name.partition("_") for name in history if not name.endswith(("]", "_worst"))]
    return list(dict.fromkeys(score for rows, _, score in parts if rows in SETS))


@styled
def plot_scores(result: Result) -> Figure:
    """Each held-out score against exchanges, over all rows and for the worst client."""
    history = result.history
    if not (names := score_names(history)):
        raise InputError("this run has no held-out scores; give fk.run validation= or test=")
    names = [name for name in names if not name.startswith("fine_tuned_")]  # which only the last round has
    figure, axes = panels(len(names), 3, 3.1)
    entries = {}
    for panel, name in zip(axes, names, strict=True):
        drawn = []
        for rows, colour in SETS.items():
            for suffix, label, dashes in [("", rows, "-"), ("_worst", f"{rows}, worst client", ":")]:
                if (column := f"{rows}_{name}{suffix}") in history:
                    drawn.append(finite(history[column]))
                    entries[label] = _line(panel, history["exchanges"], drawn[-1], color=colour, ls=dashes)
        if name == "loss":
            style.log_scale_if_wide(panel, drawn)
        panel.set_title(plain(name[:1].upper() + name[1:]))
        style.count_axis(panel, "exchanges")
    style.legend_below(figure, [(line, label) for label, line in entries.items()])
    return figure
