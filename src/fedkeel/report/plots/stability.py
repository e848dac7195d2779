"""Plots of a verdict and of a stability map."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colors, patches, ticker

from fedkeel.errors import InputError
from fedkeel.report.plots import style
from fedkeel.report.plots.style import (
    BLUE,
    GREY,
    INK,
    RED,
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

    from fedkeel.analysis.finding import Finding
    from fedkeel.analysis.stability_map import StabilityMap
    from fedkeel.analysis.verdict import Verdict

MOST_MODES = 400
MOST_BARS = 15


def _edges(centres: np.ndarray) -> np.ndarray:
    """The borders of cells on a logarithmic axis."""
    logs = np.log(centres)
    first, last = (logs[1] - logs[0], logs[-1] - logs[-2]) if len(logs) > 1 else (0.7, 0.7)
    return np.exp([logs[0] - first / 2, *(logs[1:] + logs[:-1]) / 2, logs[-1] + last / 2])


@styled
def plot_stability_map(
    map: StabilityMap, mark: tuple[float, int] | None = None, exchange_cost: float = 100
) -> Figure:
    """Where the round is stable and how fast, with the guaranteed region inside.

    A dot marks the pair `mark`, (η, K), and a star `map.best(exchange_cost)`.
    """
    figure, [axes] = panels(1, height=4.4)
    across, up = _edges(map.steps), _edges(map.local_steps)
    rounds = np.where(map.stable, np.clip(map.rounds_per_tenfold, 0.5, 1e4), np.nan)
    known = rounds[np.isfinite(rounds)] if map.stable.any() else np.ones(1)
    scale = colors.LogNorm(known.min(), max(known.max(), 2 * known.min()))
    mesh = axes.pcolormesh(
        across, up, rounds, cmap=SHADES.with_extremes(bad=UNSTABLE), norm=scale, antialiased=False
    )
    if map.stable.any():
        style.colour_bar(figure, mesh, axes, "rounds per tenfold gain", logarithmic=True)

    entries: list[tuple[object, str]] = [
        (patches.Patch(color=SHADES(0.5)), "stable"),
        (patches.Patch(color=UNSTABLE), "unstable"),
    ]
    if map.guaranteed_steps is not None:
        limits = np.repeat(np.clip(map.guaranteed_steps, across[0], across[-1]), 2)
        look = {"facecolor": "none", "edgecolor": INK, "hatch": "//", "linewidth": 0.9}
        entries.append((axes.fill_betweenx(np.repeat(up, 2)[1:-1], across[0], limits, **look), "guaranteed"))
    if (best := map.best(exchange_cost)) is not None:
        [star] = axes.plot(best.step, best.local_steps, "*", color="white", mec=INK, ms=14)
        entries.append((star, f"cheapest, if an exchange costs {exchange_cost:g} gradients"))
    if mark is not None:
        entries.append((axes.plot(*mark, "o", color=RED, mec="white", ms=9)[0], "this setting"))
    axes.set(xlabel="step η", ylabel="local steps K", title=plain(map.method, 80))
    axes.grid(False)
    for which, edges, marked in zip("xy", (across, up), mark or (np.nan, np.nan), strict=True):
        axes.set(**{f"{which}lim": (np.fmin(edges[0], marked / 1.3), np.fmax(edges[-1], marked * 1.3))})
        style.log_scale(axes, which)
    beyond = [mark[1]] if mark is not None and not up[0] <= mark[1] <= up[-1] else []
    axes.yaxis.set_major_locator(ticker.FixedLocator(sorted([*map.local_steps, *beyond]), nbins=12))
    style.legend_below(figure, entries, 5)
    return figure


@styled
def plot_floor(verdict: Verdict) -> Figure:
    """A trial run from the start with its noise floor, and the same for the step that the verdict advises."""
    if verdict.approach is None:
        raise InputError("this verdict has no trial run to draw: that needs a simulation with a minimiser")
    figure, [axes] = panels(1, height=3.4)
    findings: list[Finding] = [verdict]
    if (advised := verdict.advice or verdict.quieter) is not None:
        findings.append(verdict.with_local_work(step=advised.step))
    entries = []
    for finding, colour in zip(findings, (RED, BLUE) if advised else (BLUE,), strict=True):
        if (trial := finding.approach) is not None:
            step = finding.plan.work.fixed_step
            label = "this setting" if step is None else f"step {float(step):.4g}"
            entries.append(
                (axes.plot(trial.rounds, style.positive(trial.excess), color=colour, lw=1)[0], label)
            )
        if floor := finding.noise_floor:
            entries.append(
                (axes.axhline(floor, color=colour, linestyle="--", lw=1.2), f"its floor, {floor:.2g}")
            )
    axes.set(xlabel="round", title="Loss above the minimum")
    style.log_scale(axes)
    style.legend_below(figure, entries)
    return figure


@styled
def plot_modes(verdict: Verdict) -> Figure:
    """The eigenvalues of a round. One outside the unit circle grows; one off the positive axis swings."""
    figure, [axes] = panels(1, height=3.9, width=4.2)
    modes = verdict.modes[np.abs(verdict.modes) < style.LARGEST][:MOST_MODES]
    axes.add_patch(patches.Circle((0, 0), 1, facecolor="#eef5fb", edgecolor=GREY, zorder=0))
    axes.scatter(
        modes.real, modes.imag, c=[RED if abs(mode) > 1 else BLUE for mode in modes], s=22, lw=0, zorder=3
    )
    reach = 1.12 * np.abs(modes).max(initial=1)
    axes.set(
        xlim=(-reach, reach), ylim=(-reach, reach), aspect=1, xlabel="real part", ylabel="imaginary part"
    )
    axes.set_title("Modes of one round")
    return figure


@styled
def plot_contraction(verdict: Verdict) -> Figure:
    """The sites with the largest shares of δ², and by how much a local step contracts at each."""
    sites = verdict.sites.head(MOST_BARS)
    columns = {
        "dissimilarity_share": "Share of δ²",
        "smoothness": "Curvature L",
        "contraction": "Contraction of a step",
    }
    columns = {name: title for name, title in columns.items() if sites[name].notna().any()}
    figure, axes = panels(len(columns), 3, 0.9 + 0.22 * len(sites), sharey=True)
    places = np.arange(len(sites))
    for panel, (name, title) in zip(axes, columns.items(), strict=True):
        values = np.nan_to_num(finite(sites[name]))
        expands = (values > 1 + 1e-9) & (name == "contraction")
        panel.barh(places, values, 0.62, color=np.where(expands, RED, BLUE))
        panel.set(title=title, xlim=(0, 1.05 * max(values.max(), name == "contraction") or 1))
        panel.locator_params(axis="x", nbins=5)
        panel.grid(False, axis="y")
        if name == "contraction":
            panel.axvline(1, color=INK, linewidth=0.9, linestyle="--")
    axes[0].xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes[0].set_yticks(places, labels(sites.index))
    axes[0].set_ylim(len(sites) - 0.5, -0.5)
    return figure
