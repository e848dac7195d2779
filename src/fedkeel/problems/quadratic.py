"""Quadratic clients, on which every claim has a closed form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedkeel.errors import InputError
from fedkeel.problems.arrays import numeric
from fedkeel.problems.objective import Objective, row_mean
from fedkeel.problems.problem import Problem
from fedkeel.vector import Array, Batch, Scalar, Vector


@dataclass(frozen=True)
class Quadratic(Objective):
    """½xᵀHx + bᵀx, where a row is the pair (H, b)."""

    rational: ClassVar[bool] = True

    def loss(self, x: Vector, batch: Batch, weights: Array | None) -> Scalar:
        hessians, linear = batch
        return row_mean((hessians @ x.tree / 2 + linear) @ x.tree, weights)

    def gradient(self, x: Vector, batch: Batch, weights: Array | None) -> Vector:
        hessians, linear = batch
        return Vector.of(row_mean(hessians @ x.tree + linear, weights))

    def hessian_product(self, x: Vector, direction: Vector, batch: Batch, weights: Array | None) -> Vector:
        return Vector.of(row_mean(batch[0] @ direction.tree, weights))

    def hessian(self, x: Vector, batch: Batch, weights: Array | None) -> Array:
        return row_mean(batch[0], weights)

    def curvature_bounds(self, data: Batch) -> tuple[Any, Any]:
        hessian = data[0][0].astype(float)
        return hessian, hessian


def quadratic(hessians: Scalar, linear: Any = None, weights: Sequence[Any] | None = None) -> Problem:
    """Client i has the loss ½xᵀH_i x + b_iᵀx. The start is zero.

    Args:
        hessians: the symmetric H_i, of shape (clients, d, d).
        linear: the b_i, of shape (clients, d); zero by default.
        weights: equal by default.

    Given `Fraction`s, step and start included, a run is exact.
    """
    hessians = numeric(hessians, "hessians")
    if hessians.ndim != 3 or hessians.shape[1] != hessians.shape[2]:
        raise InputError(f"hessians must have the shape (clients, d, d), not {hessians.shape}")
    linear = np.zeros(hessians.shape[:2], int) if linear is None else numeric(linear, "linear")
    if linear.shape != hessians.shape[:2]:
        raise InputError(
            f"linear must have the shape {hessians.shape[:2]} of the hessians, not {linear.shape}"
        )
    for client, hessian in enumerate(hessians.astype(float)):
        if np.abs(hessian - hessian.T).max(initial=0) > 1e-6 * np.abs(hessian).max(initial=0):
            raise InputError(f"the Hessian of client {client} is not symmetric")
    clients = [(h[None].copy(), b[None].copy()) for h, b in zip(hessians, linear, strict=True)]
    return Problem(Quadratic(), clients, np.zeros(hessians.shape[1]), weights)
