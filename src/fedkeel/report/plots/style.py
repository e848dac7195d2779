"""What all plots share: their look, their axes, and labels that stay text."""

from __future__ import annotations

import functools
import io
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

P = ParamSpec("P")

WIDTH = 9.6  # inches: the width of a page's column
INK, GREY, FAINT = "#1c2430", "#6b7480", "#e6e9ed"
# Okabe and Ito's colours, which stay apart under colour blindness, and three more.
BLUE, RED, GREEN, ORANGE = "#0072b2", "#d55e00", "#009e73", "#e69f00"
COLOURS = (BLUE, RED, GREEN, "#cc79a7", ORANGE, "#56b4e9", "#5d3a9b", "#8c6d31", "#a50f15", "#7f9a1e")
UNSTABLE = "#f6d5c0"
SHADES = LinearSegmentedColormap.from_list("", ["#1f78b4", "#8fc1e3", "#eef5fb"])  # the darkest is the best
LARGEST = 1e60  # matplotlib's ticks overflow well before a float does
MOST_NAMED = 40  # sites that get a line and a name each

STYLE: Any = {
    "font.size": 9,
    "text.color": INK,
    "text.usetex": False,
    "text.parse_math": True,  # `plain` relies on it
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLOURS),
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.06,
    "grid.color": FAINT,
    "grid.linewidth": 0.7,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    **{
        f"{axis}tick.{name}": value for axis in "xy" for name, value in [("color", GREY), ("labelcolor", INK)]
    },
    **{f"{axis}tick.labelsize": 8.5 for axis in "xy"},
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Plot(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draw in this style, and leave the user's own as it was."""

    @functools.wraps(draw)
    def in_style(*arguments: P.args, **keywords: P.kwargs) -> Figure:
        with matplotlib.rc_context(STYLE), np.errstate(all="ignore"):
            return draw(*arguments, **keywords)

    return in_style


def panels(
    count: int, columns: int = 3, height: float = 2.9, width: float = WIDTH, **shared: Any
) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes in rows of `height` inches."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = Plot(figsize=(width, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def plain(name: Any, most: int = 32) -> str:
    """A user's name as a label: on one line, not too long, and never read as mathematics."""
    return labels([name], most)[0]


def labels(names: Iterable[Any], most: int = 32) -> list[str]:
    """`plain` for names that stand together. A long one keeps the part that tells it from the others."""
    texts = [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(name)) for name in names]
    short = [_shortened(text, [other for other in texts if other != text], most) for text in texts]
    return [
        (f"{label} #{number}" if short.count(label) > 1 else label).replace("$", r"\$")
        for number, label in enumerate(short, 1)
    ]


def _shortened(text: str, others: list[str], most: int) -> str:
    if len(text) <= most:
        return text
    shared = max((len(os.path.commonprefix([text, other])) for other in others), default=0)  # noqa: RUF071
    if shared < most // 2:
        return f"{text[: most - 1 - most // 3]}…{text[-(most // 3) :]}"
    head, room = text[: most // 3], most - most // 3 - 1
    word = re.search(r"[^\W_]{,8}$", text[:shared])  # back to the start of the word that differs
    rest = text[min(word.start() if word else shared, len(text) - room) :]
    return f"{head}…{rest if len(rest) <= room else rest[: room - 1] + '…'}"


def legend_below(figure: Figure, entries: Iterable[tuple[Any, str]], columns: int = 4) -> None:
    handles, texts = zip(*entries, strict=True)
    # The space keeps a name that starts with an underscore, which some versions of matplotlib would hide.
    figure.legend(handles, [f" {text}" for text in texts], loc="outside lower center", ncols=columns)


def finite(values: Any) -> np.ndarray:
    """The values as floats, with gaps for those that cannot be drawn."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) <= LARGEST, values, np.nan)


def positive(values: Any) -> np.ndarray:
    values = finite(values)
    return np.where(values >= 1 / LARGEST, values, np.nan)


def log_scale(axes: Any, which: str = "y") -> None:
    """A logarithmic axis for what has been drawn, with labels that need no typesetting."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = sorted(axis.get_view_interval())
    if high < 4 * low:
        axis.set_major_locator(ticker.MaxNLocator(4, min_n_ticks=3))
    else:
        subs = (1, 2, 5) if high < 120 * low else (1, 3) if high < 1000 * low else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=7 if len(subs) == 1 else 12))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _power(value, wide=high > 1e5 * low)))
    axis.set_minor_locator(ticker.NullLocator())


def log_scale_if_wide(axes: Any, values: Any) -> None:
    values = finite(values)
    values = values[np.isfinite(values)]
    if values.size and values.min() > 0 and values.max() > 30 * values.min():
        log_scale(axes)


def colour_bar(figure: Figure, drawn: Any, axes: Any, label: str, logarithmic: bool = False) -> None:
    bar = figure.colorbar(drawn, ax=axes, label=label, aspect=26, pad=0.015)
    bar.outline.set_visible(False)
    if logarithmic:
        log_scale(bar.ax)


def _power(value: float, wide: bool) -> str:
    if value <= 0 or (1e-3 <= value <= 1e4 and not wide):
        return f"{value:.6g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return power if float(mantissa) == 1 else f"{float(mantissa):g}×{power}"


def count_axis(axes: Any, measure: str) -> None:
    """An x axis in rounds or in one of the ledger's measures."""
    axes.set_xlabel(measure.replace("_", " "))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 2.5, 5, 10]))
    if measure not in ("round", "exchanges"):
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
