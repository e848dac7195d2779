"""The families of generalised linear models: a row's loss and its derivatives in the linear predictor."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fedkeel.vector import namespace


class Family(NamedTuple):
    """With the canonical link, the loss's slope in the predictor is `mean − y`."""

    loss: Callable[[Any, Any], Any]
    """Minus the log-likelihood of (predictor, y), less what does not depend on the predictor."""
    mean: Callable[[Any], Any]
    variance: Callable[[Any], Any]
    """The loss's second derivative in the predictor."""
    variance_range: tuple[float, float] | None


def _exp(predictor: Any) -> Any:
    return namespace(predictor).exp(predictor)


def _logistic(predictor: Any) -> Any:
    # Clipped so that neither exp nor its derivative overflows; the result is then below 1e-130.
    return 1 / (1 + _exp(-namespace(predictor).maximum(predictor, -300)))


def _logistic_loss(predictor: Any, y: Any) -> Any:
    xp = namespace(predictor, y)
    return xp.log1p(xp.exp(-xp.abs(predictor))) + (xp.maximum(predictor, 0) - y * predictor)


FAMILIES = {
    "gaussian": Family(
        loss=lambda predictor, y: (predictor - y) ** 2 / 2,
        mean=lambda predictor: predictor,
        variance=lambda predictor: 0 * predictor + 1,  # a Fraction where the predictor is one
        variance_range=(1.0, 1.0),
    ),
    "binomial": Family(
        loss=_logistic_loss,
        mean=_logistic,
        variance=lambda predictor: _logistic(predictor) * _logistic(-predictor),
        variance_range=(0.0, 0.25),
    ),
    "poisson": Family(
        loss=lambda predictor, y: _exp(predictor) - y * predictor,
        mean=_exp,
        variance=_exp,
        variance_range=None,
    ),
}
