"""Multinomial logistic regression, with class 0 as the reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.problems.gram import gram
from fedkeel.problems.linear import Linear, Rows
from fedkeel.vector import Vector, namespace


@dataclass(frozen=True)
class Multinomial(Linear):
    """The outcome is a class number. The model is flat: class 1's coefficients, then class 2's, and so on."""

    def _scores(self, x: Vector, rows: Rows) -> Any:
        return rows.design @ x.tree.reshape(-1, rows.design.shape[1]).T

    def _collect(self, values: Any, rows: Rows, weights: Any) -> Any:
        return (self._shares(rows, weights) * values.T @ rows.design).reshape(-1)

    def _residuals(self, x: Vector, rows: Rows) -> Any:
        chances = probabilities(self._scores(x, rows))
        return chances - _indicators(rows.outcome, chances.shape[1])

    def loss(self, x: Vector, batch: Rows, weights: Any) -> Any:
        scores = self._scores(x, batch)
        losses = _log_total(scores) - (scores * _indicators(batch.outcome, scores.shape[1])).sum(axis=1)
        return self._shares(batch, weights) @ losses + self._penalty(x, weights)

    def gradient(self, x: Vector, batch: Rows, weights: Any) -> Vector:
        return Vector.of(
            self._collect(self._residuals(x, batch), batch, weights) + self._ridge(weights) * x.tree
        )

    def hessian_product(self, x: Vector, direction: Vector, batch: Rows, weights: Any) -> Vector:
        chances, along = probabilities(self._scores(x, batch)), self._scores(direction, batch)
        change = chances * (along - (chances * along).sum(axis=1, keepdims=True))
        return Vector.of(self._collect(change, batch, weights) + self._ridge(weights) * direction.tree)

    def hessian(self, x: Vector, batch: Rows, weights: Any) -> Any:
        chances = probabilities(self._scores(x, batch))
        shares = self._shares(batch, weights)
        return self._ridged(
            _blocks(batch.design, x.size, lambda k, j: shares * chances[:, k] * ((k == j) - chances[:, j])),
            self._ridge(weights),
        )

    def score_products(self, x: Vector, batch: Rows) -> np.ndarray:
        residuals = self._residuals(x, batch) * (self._shares(batch, None) * len(batch.outcome))[:, None]
        return _blocks(batch.design, x.size, lambda k, j: residuals[:, k] * residuals[:, j])

    def curvature_bounds(self, data: Rows) -> None:
        return None


def probabilities(scores: Any) -> Any:
    """The probability of each class but the reference, from a column of scores for each."""
    return namespace(scores).exp(scores - _log_total(scores)[:, None])


def _log_total(scores: Any) -> Any:
    xp = namespace(scores)
    top = xp.maximum(scores.max(axis=1), 0)
    return top + xp.log(xp.exp(-top) + xp.exp(scores - top[:, None]).sum(axis=1))


def _indicators(outcome: Any, count: int) -> Any:
    return outcome[:, None] == np.arange(1, count + 1)


def _blocks(design: Any, size: int, weights: Any) -> Any:
    """The symmetric matrix whose block (k, j) is the cross-product under `weights(k, j)`."""
    classes = range(size // design.shape[1])
    lower = {(k, j): gram(design, weights(k, j)) for k in classes for j in range(k + 1)}
    return namespace(lower[0, 0]).block([[lower[max(k, j), min(k, j)] for j in classes] for k in classes])
