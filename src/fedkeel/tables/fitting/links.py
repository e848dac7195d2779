"""The scale on which a mean's interval is symmetric, so that its ends are values that a mean can have."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from fedkeel.tables.design import Design


class Link(NamedTuple):
    forward: Callable[[np.ndarray], np.ndarray]
    back: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]


def _logit_slope(risks: np.ndarray) -> np.ndarray:
    return 1 / (risks * (1 - risks))


IDENTITY = Link(np.asarray, np.asarray, np.ones_like)
LOG = Link(np.log, np.exp, np.reciprocal)
LOGIT = Link(special.logit, special.expit, _logit_slope)


def link_of(design: Design) -> Link:
    if design.family.least_squares:
        return IDENTITY
    return LOG if design.outcome.kind in ("number", "survival") else LOGIT
