"""Survival times: those that differ only by rounding, as 63.4 − 63.1 and 0.3 do, are one time."""

from typing import NamedTuple

import numpy as np

TIED = np.finfo(float).eps ** 0.5
"""R's tolerance, which is relative to the mean of the distinct times where that is above 1."""

APART, ROUNDING = 1e-6, 1e-12
"""Times stay apart if they differ by the first share of themselves, and by the second at least. So a few
vast times, or a vast unit, do not tie all the early ones, as they would in R."""


def slack(times: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """How far from each of `times` another may lie and still be the same."""
    return np.minimum(TIED * max(distinct.sum() / max(len(distinct), 1), 1), APART * times + ROUNDING)


def merge_ties(times: np.ndarray) -> np.ndarray:
    """Each time as the earliest of those that it is tied with."""
    distinct, place = np.unique(times, return_inverse=True)
    first = np.diff(distinct, prepend=-np.inf) > slack(distinct, distinct)
    return distinct[first][np.cumsum(first) - 1][place]


class TimeScale(NamedTuple):
    """A function of time, by its values at some times."""

    times: np.ndarray
    values: np.ndarray


def on_scale(times: np.ndarray, scale: TimeScale | None) -> np.ndarray:
    return times if scale is None else np.interp(times, *scale)
