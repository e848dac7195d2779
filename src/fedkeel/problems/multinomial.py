"""Multinomial logistic regression, with class 0 as the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.problems.gram import gram
from fedkeel.problems.linear import Linear, LinearRows
from fedkeel.problems.row_losses import RowLoss
from fedkeel.vector import Vector, namespace


@dataclass(frozen=True)
class Softmax(Linear):
    """The outcome is a class number. The model is flat: class 1's coefficients, then class 2's, and so on.

    Per-row values have a line for each class but the reference, and the rows along their last axis.
    """

    def _predictor(self, x: Vector, rows: LinearRows) -> Any:
        return (rows.design @ x.tree.reshape(-1, rows.design.shape[1]).T).T

    def hessian_product(self, x: Vector, direction: Vector, batch: LinearRows, weights: Any) -> Vector:
        chances, along = probabilities(self._predictor(x, batch)), self._predictor(direction, batch)
        return self._collect(chances * (along - (chances * along).sum(axis=0)), direction, batch, weights)

    def hessian(self, x: Vector, batch: LinearRows, weights: Any) -> Any:
        bend = self._curvatures(x, batch)
        count = x.size // batch.design.shape[1]
        matrix = _blocks(batch.design, count, lambda k, j: self._weighted(bend(k, j), batch, weights))
        return self._ridged(matrix, weights)

    def score_products(self, x: Vector, batch: LinearRows) -> np.ndarray:
        residuals = self._row_scores(x, batch)
        return _blocks(batch.design, len(residuals), lambda k, j: residuals[k] * residuals[j])


def probabilities(scores: Any) -> Any:
    """The probability of each class but the reference, from a line of scores for each."""
    return namespace(scores).exp(scores - _log_total(scores))


def all_probabilities(scores: Any) -> Any:
    """A column for each class, the reference first."""
    xp = namespace(scores)
    return xp.vstack([xp.exp(-_log_total(scores)), probabilities(scores)]).T


def indicators(outcome: Any, count: int) -> Any:
    """A line for each of the classes 1 to `count`, true at its rows."""
    return outcome == np.arange(1, count + 1)[:, None]


def _log_total(scores: Any) -> Any:
    xp = namespace(scores)
    top = xp.maximum(scores.max(axis=0), 0)
    return top + xp.log(xp.exp(-top) + xp.exp(scores - top).sum(axis=0))


def _blocks(design: Any, count: int, weights: Callable[[int, int], Any]) -> Any:
    """The symmetric matrix whose block (k, j) is the cross-product under `weights(k, j)`."""
    classes = range(count)
    lower = {(k, j): gram(design, weights(k, j)) for k in classes for j in range(k + 1)}
    return namespace(lower[0, 0]).block([[lower[max(k, j), min(k, j)] for j in classes] for k in classes])


class CrossEntropy(RowLoss):
    name, outcomes = "multinomial", "a class number: 0, 1, 2 and so on"

    def allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y % 1 == 0)

    def mean(self, predictor: Any) -> Any:
        return all_probabilities(predictor)

    def loss(self, predictor: Any, y: Any) -> Any:
        return _log_total(predictor) - (predictor * indicators(y, len(predictor))).sum(axis=0)

    def slope(self, predictor: Any, y: Any) -> Any:
        return probabilities(predictor) - indicators(y, len(predictor))

    def curvature(self, predictor: Any, y: Any) -> Callable[[int, int], Any]:
        """For a pair of classes at a time."""
        chances = probabilities(predictor)
        return lambda k, j: chances[k] * ((k == j) - chances[j])


CROSS_ENTROPY = CrossEntropy()
