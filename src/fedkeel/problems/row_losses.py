"""A row's loss as a function of its linear predictor, under any link."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedkeel.vector import namespace


class RowLoss(NamedTuple):
    name: str
    allows: Callable[[np.ndarray], np.ndarray]
    outcomes: str
    """What it allows, in words."""
    mean: Callable[[Any], Any]
    """The inverse of the link."""
    loss: Callable[[Any, Any], Any]
    """Minus the log-likelihood of (predictor, y), less what does not depend on the predictor."""
    slope: Callable[[Any, Any], Any]
    curvature: Callable[[Any, Any], Any]
    """With `slope`, the loss's derivatives in the predictor."""
    curvature_range: tuple[float, float] | None = None
    threshold: float | None = None
    """The mean above which a row is predicted to be an event."""


def _exp(predictor: Any) -> Any:
    return namespace(predictor).exp(predictor)


def _logistic(predictor: Any) -> Any:
    # Clipped so that neither exp nor its derivative overflows; the result is then below 1e-130.
    return 1 / (1 + _exp(-namespace(predictor).maximum(predictor, -300)))


def _logistic_loss(predictor: Any, y: Any) -> Any:
    xp = namespace(predictor, y)
    return xp.log1p(xp.exp(-xp.abs(predictor))) + (xp.maximum(predictor, 0) - y * predictor)


SQUARED = RowLoss(
    name="gaussian",
    allows=lambda y: np.ones(y.shape, bool),
    outcomes="a number",
    mean=lambda predictor: predictor,
    loss=lambda predictor, y: (predictor - y) ** 2 / 2,
    slope=lambda predictor, y: predictor - y,
    curvature=lambda predictor, y: 0 * predictor + 1,  # a Fraction where the predictor is one
    curvature_range=(1.0, 1.0),
)
LOGISTIC = RowLoss(
    name="binomial",
    allows=lambda y: (y >= 0) & (y <= 1),
    outcomes="0 or 1 (recode −1/+1 or 1/2)",
    mean=_logistic,
    loss=_logistic_loss,
    slope=lambda predictor, y: _logistic(predictor) - y,
    curvature=lambda predictor, y: _logistic(predictor) * _logistic(-predictor),
    curvature_range=(0.0, 0.25),
    threshold=0.5,
)
LOG_LINEAR = RowLoss(
    name="poisson",
    allows=lambda y: y >= 0,
    outcomes="a count of at least 0",
    mean=_exp,
    loss=lambda predictor, y: _exp(predictor) - y * predictor,
    slope=lambda predictor, y: _exp(predictor) - y,
    curvature=lambda predictor, y: _exp(predictor),
)
