"""The plot of a split among simulated clients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import ticker

from fedkeel.problems.partition import label_counts
from fedkeel.report.plots import style
from fedkeel.report.plots.style import COLOURS, panels, styled

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@styled
def plot_partition(labels: Any, parts: Sequence[Any]) -> Figure:
    """Each client's rows by label, for the `parts` of `fk.partition`: bars, or a heat map for many labels."""
    counts = label_counts(labels, parts)
    figure, [axes] = panels(1, height=3.6)
    if counts.shape[1] > len(COLOURS):
        image = axes.imshow(counts.to_numpy().T, aspect="auto", cmap="Blues", origin="lower", vmin=0)
        style.colour_bar(figure, image, axes, "rows")
        shown = np.arange(0, counts.shape[1], -(-counts.shape[1] // 20))
        axes.set_yticks(shown, style.labels(counts.columns[shown]))
        axes.set_ylabel("label")
        axes.grid(False)
    else:
        # One outline a label, not one bar a client and label, so that thousands of clients stay quick.
        half = 0.4 if len(counts) <= 50 else 0.5
        sides = (np.arange(len(counts))[:, None] + [-half, -half, half, half]).ravel()
        tops = np.c_[np.zeros(len(counts)), counts.cumsum(axis=1)]
        outlines = np.kron(tops, [[0], [1], [1], [0]]).T
        bands = [
            axes.fill_between(sides, low, high, color=colour, linewidth=0)
            for low, high, colour in zip(outlines, outlines[1:], COLOURS, strict=False)
        ]
        names = style.labels(counts.columns, 24)
        style.legend_below(figure, zip(bands, names, strict=True), 10 if max(map(len, names)) < 6 else 4)
        axes.set(ylabel="rows", ylim=(0, None), xlim=(-0.6, len(counts) - 0.4))
        axes.grid(False, axis="x")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(20, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.set(xlabel="client", title=f"{counts.to_numpy().sum():,} rows, by client and label")
    return figure
