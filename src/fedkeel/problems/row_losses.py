"""A row's loss as a function of its linear predictor, under any link."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fedkeel.vector import namespace


def softplus(value: Any) -> Any:
    """log(1 + exp(value)), without overflow."""
    xp = namespace(value)
    return xp.log1p(xp.exp(-xp.abs(value))) + xp.maximum(value, 0)


@dataclass(frozen=True)
class RowLoss:
    name: ClassVar[str]
    outcomes: ClassVar[str] = "a number"
    """What it allows, in words."""
    curvature_range: ClassVar[tuple[float, float] | None] = None
    threshold: ClassVar[float | None] = None
    """The mean above which a row is predicted to be an event."""

    def allows(self, y: np.ndarray) -> np.ndarray:
        return np.ones(y.shape, bool)

    def mean(self, predictor: Any) -> Any:
        """The inverse of the link."""
        raise NotImplementedError

    def loss(self, predictor: Any, y: Any) -> Any:
        """Minus the log-likelihood, less what does not depend on the predictor."""
        raise NotImplementedError

    def slope(self, predictor: Any, y: Any) -> Any:
        """The loss's derivative in the predictor. This one is that under a canonical link."""
        return self.mean(predictor) - y

    def curvature(self, predictor: Any, y: Any) -> Any:
        """The loss's second derivative in the predictor."""
        raise NotImplementedError

    def third(self, predictor: Any, y: Any) -> Any:
        """The third derivative, which random effects and Firth's correction need."""
        raise NotImplementedError

    def fourth(self, predictor: Any, y: Any) -> Any:
        """The fourth derivative, which Firth's correction needs."""
        raise NotImplementedError

    def given(self, shape: np.ndarray) -> Self:
        """This loss at those values of its own parameters, if it has any."""
        return self


class Squared(RowLoss):
    name, curvature_range = "gaussian", (1.0, 1.0)

    def mean(self, predictor: Any) -> Any:
        return predictor

    def loss(self, predictor: Any, y: Any) -> Any:
        return (predictor - y) ** 2 / 2

    def curvature(self, predictor: Any, y: Any) -> Any:
        return 0 * predictor + 1  # a Fraction where the predictor is one


class Logistic(RowLoss):
    name, outcomes, curvature_range, threshold = "binomial", "0 or 1 (recode −1/+1 or 1/2)", (0.0, 0.25), 0.5

    def allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y <= 1)

    def mean(self, predictor: Any) -> Any:
        # Clipped so that neither exp nor its derivative overflows; the result is then below 1e-130.
        xp = namespace(predictor)
        return 1 / (1 + xp.exp(-xp.maximum(predictor, -300)))

    def loss(self, predictor: Any, y: Any) -> Any:
        xp = namespace(predictor, y)
        return xp.log1p(xp.exp(-xp.abs(predictor))) + (xp.maximum(predictor, 0) - y * predictor)

    def curvature(self, predictor: Any, y: Any) -> Any:
        return self.mean(predictor) * self.mean(-predictor)

    def third(self, predictor: Any, y: Any) -> Any:
        mean = self.mean(predictor)
        return mean * (1 - mean) * (1 - 2 * mean)

    def fourth(self, predictor: Any, y: Any) -> Any:
        variance = self.curvature(predictor, y)
        return variance * (1 - 6 * variance)


class LogLinear(RowLoss):
    name, outcomes = "poisson", "a count of at least 0"

    def allows(self, y: np.ndarray) -> np.ndarray:
        return y >= 0

    def mean(self, predictor: Any) -> Any:
        return namespace(predictor).exp(predictor)

    def loss(self, predictor: Any, y: Any) -> Any:
        return self.mean(predictor) - y * predictor

    def curvature(self, predictor: Any, y: Any) -> Any:
        return self.mean(predictor)

    def third(self, predictor: Any, y: Any) -> Any:
        return self.mean(predictor)

    def fourth(self, predictor: Any, y: Any) -> Any:
        return self.mean(predictor)


SQUARED, LOGISTIC, LOG_LINEAR = Squared(), Logistic(), LogLinear()
