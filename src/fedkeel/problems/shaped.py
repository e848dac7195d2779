"""Linear models whose rows' loss has parameters of its own, such as a dispersion or thresholds."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fedkeel.problems.gram import gram
from fedkeel.problems.linear import Linear, LinearRows
from fedkeel.problems.row_losses import RowLoss
from fedkeel.vector import Vector


class ByShape(NamedTuple):
    """Derivatives in the shape, with a line for each of its parameters and the rows along the last axis."""

    loss: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray


@dataclass(frozen=True)
class ShapedLoss(RowLoss):
    shape: tuple[float, ...] = ()

    def given(self, shape: np.ndarray) -> Self:
        return replace(self, shape=tuple(shape.tolist()))

    def by_shape(self, predictor: np.ndarray, y: np.ndarray) -> ByShape:
        raise NotImplementedError

    def shape_curvature(self, predictor: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The Hessian in the shape of the weighted sum of the rows' losses."""
        raise NotImplementedError

    def expected_curvature(self, predictor: np.ndarray) -> np.ndarray:
        """The curvature's mean over outcomes, if the shape is orthogonal to the coefficients."""
        raise NotImplementedError


@dataclass(frozen=True)
class Shaped(Linear):
    """The model is flat: the coefficients, then the shape."""

    row_loss: ShapedLoss

    has_outputs: ClassVar[bool] = False

    def engine(self, problem: Any) -> str:
        return "eager"

    def _predictor(self, x: Vector, rows: LinearRows) -> Any:
        return super()._predictor(Vector.of(x.tree[: rows.design.shape[1]]), rows)

    def _at(self, x: Vector, rows: LinearRows, weights: Any) -> tuple[ShapedLoss, np.ndarray, np.ndarray]:
        """The loss at this shape, the predictors, and each row's share of the mean."""
        shares = self._weighted(np.ones(len(rows.outcome)), rows, weights)
        return self.row_loss.given(x.tree[rows.design.shape[1] :]), self._predictor(x, rows), shares

    @np.errstate(all="ignore")
    def loss(self, x: Vector, batch: LinearRows, weights: Any) -> Any:
        loss, predictor, shares = self._at(x, batch, weights)
        return shares @ loss.loss(predictor, batch.outcome) + (self._ridge(weights) * x.tree**2).sum() / 2

    @np.errstate(all="ignore")
    def gradient(self, x: Vector, batch: LinearRows, weights: Any) -> Vector:
        (loss, predictor, shares), y = self._at(x, batch, weights), batch.outcome
        parts = (shares * loss.slope(predictor, y)) @ batch.design, loss.by_shape(predictor, y).loss @ shares
        return Vector.of(np.concatenate(parts) + self._ridge(weights) * x.tree)

    def loss_and_gradient(self, x: Vector, batch: LinearRows, weights: Any) -> tuple[Any, Vector]:
        return self.loss(x, batch, weights), self.gradient(x, batch, weights)

    @np.errstate(all="ignore")
    def hessian(self, x: Vector, batch: LinearRows, weights: Any) -> Any:
        (loss, predictor, shares), y = self._at(x, batch, weights), batch.outcome
        cross = (loss.by_shape(predictor, y).slope * shares) @ batch.design
        columns = gram(batch.design, shares * loss.curvature(predictor, y))
        matrix = np.block([[columns, cross.T], [cross, loss.shape_curvature(predictor, y, shares)]])
        return self._ridged(matrix, weights)

    @np.errstate(all="ignore")
    def hessian_product(self, x: Vector, direction: Vector, batch: LinearRows, weights: Any) -> Vector:
        (loss, predictor, shares), y = self._at(x, batch, weights), batch.outcome
        columns, shape = np.split(direction.tree, [batch.design.shape[1]])
        along, cross = batch.design @ columns, loss.by_shape(predictor, y).slope * shares
        parts = (
            (shares * loss.curvature(predictor, y) * along + shape @ cross) @ batch.design,
            cross @ along + loss.shape_curvature(predictor, y, shares) @ shape,
        )
        return Vector.of(np.concatenate(parts) + self._ridge(weights) * direction.tree)

    def score_products(self, x: Vector, batch: LinearRows) -> np.ndarray:
        (loss, predictor, weight), y = self._at(x, batch, 1), batch.outcome
        slopes, shape = weight * loss.slope(predictor, y), weight * loss.by_shape(predictor, y).loss
        cross = (shape * slopes) @ batch.design
        return np.block([[gram(batch.design, slopes**2), cross.T], [cross, shape @ shape.T]])

    def information(self, x: Vector, batch: LinearRows) -> np.ndarray:
        loss, predictor, shares = self._at(x, batch, None)
        columns = gram(batch.design, shares * loss.expected_curvature(predictor))
        shape = loss.shape_curvature(predictor, batch.outcome, shares)
        cross = np.zeros((len(shape), len(columns)))
        return np.block([[columns, cross.T], [cross, shape]])
