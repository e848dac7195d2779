"""A real site's Gaussian noise, on whole numbers, since a float's last bits would show what it hides."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from fedkeel.exchange.reduce import TOTAL
from fedkeel.privacy.accounting import library
from fedkeel.privacy.budget import Charge

GRID = 2.0**-28
"""Noise spans so many of these steps that discrete and continuous Gaussians differ by far less than δ."""
MARGIN = 1e-4
"""Added to a unit's length of 1, for the rounding of sums and of up to 10⁸ values to the grid."""


class Bounded(NamedTuple):
    """Sums to which one unit adds a vector of length 1 at most, whatever the request."""

    sums: Annotated[np.ndarray, TOTAL]
    variance: Annotated[float, TOTAL] = 0.0
    """Of the noise in each."""


@dataclass(frozen=True)
class Private:
    """The disclosure of a task whose reply is `Bounded`, and which no cell of a table can make fail."""

    charge: Charge
    rate: float = 1
    """The chance with which the task really takes each unit, by the site's secret."""


def noised(reply: Bounded, charge: Charge, sites: int) -> Bounded:
    """With this site's share of the noise, in a sum over `sites` that is read only as a whole."""
    deviation = charge.noise * (1 + MARGIN) / math.sqrt(sites)
    whole = np.rint(reply.sums / GRID).astype(np.int64)
    return Bounded(np.array(_sampler(deviation / GRID)(whole.tolist())) * GRID, deviation**2)


@functools.lru_cache(16)
def _sampler(scale: float) -> Callable[[list[int]], Any]:
    """OpenDP's exact discrete Gaussian, which draws on the system's entropy and takes no seed."""
    dp = library("opendp.prelude")
    dp.enable_features("contrib")
    return dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64"), scale)
