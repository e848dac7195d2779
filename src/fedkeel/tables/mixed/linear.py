"""A gaussian mixed model, whose likelihood follows exactly from a few sums (Harville, 1977).

A group's rows have the covariance σ²V, with V = W⁻¹ + ZΣZᵀ. By Woodbury's identity all that is needed of V⁻¹
comes from the group's S = ZᵀWZ and C = ZᵀW[X y].
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.exchange.reduce import TOTAL
from fedkeel.problems.gram import gram
from fedkeel.tables.fitting import rank
from fedkeel.tables.mixed.groups import Groups
from fedkeel.tables.mixed.layout import Layout


class Whitened(NamedTuple):
    """For each group."""

    own: np.ndarray
    """ZᵀV⁻¹Z."""
    cross: np.ndarray
    """ZᵀV⁻¹ times the columns."""

    @classmethod
    def of(cls, squares: np.ndarray, cross: np.ndarray, factor: np.ndarray) -> Whitened:
        shrinking = np.linalg.inv(np.eye(len(factor)) + squares @ factor @ factor.T)
        return cls(shrinking @ squares, shrinking @ cross)

    def change(self, changes: np.ndarray) -> np.ndarray:
        """The derivative of the columns' products under V⁻¹, along each of some changes of Σ."""
        count, effects, width = self.cross.shape
        flat = self.cross.reshape(count, -1)
        products = (flat.T @ flat).reshape(effects, width, effects, width)
        return -np.tensordot(changes, products, ([-2, -1], [0, 2]))


class Products(NamedTuple):
    """Each is a value, its derivatives in the parameters of Σ, and its second derivatives."""

    columns: Annotated[tuple[np.ndarray, np.ndarray, np.ndarray], TOTAL]
    """[X y]ᵀV⁻¹[X y]."""
    log_determinant: Annotated[tuple[float, np.ndarray, np.ndarray], TOTAL]

    @classmethod
    def zeros(cls, width: int, size: int) -> Products:
        square = (width + 1,) * 2
        return cls(
            (np.zeros(square), np.zeros((size, *square)), np.zeros((size, size, *square))),
            (0.0, np.zeros(size), np.zeros((size, size))),
        )


def _whitened(groups: Groups, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray, Whitened]:
    weighted, squares = groups.Z * groups.weight, groups.squares(groups.weight)
    cross = np.concatenate([groups.crossed(weighted), groups.sums(weighted * groups.y)[..., None]], -1)
    return squares, cross, Whitened.of(squares, cross, factor)


def products(groups: Groups, layout: Layout, params: np.ndarray) -> tuple[Products, Whitened]:
    factor, (first, second) = layout.factor(params), layout.derivatives(params)
    squares, _, white = _whitened(groups, factor)
    # As a sum of squares this loses nothing where the groups differ far more than their rows do.
    effects = factor.T @ white.cross
    left = np.column_stack([groups.X, groups.y])
    for column, fitted in zip(groups.Z, (factor @ effects).swapaxes(0, 1), strict=True):
        left -= column[:, None] * np.repeat(fitted, groups.sizes, axis=0)
    value = gram(left, groups.weight) + np.tensordot(effects, effects, ([0, 1], [0, 1]))
    moved, turned = first[:, None] @ white.cross, first[:, None] @ white.own
    twice = np.tensordot(moved, white.own @ moved, ([1, 2], [1, 2])).swapaxes(1, 2)
    own = white.own.sum(axis=0)
    determinant = np.linalg.slogdet(np.eye(len(factor)) + factor.T @ squares @ factor)[1].sum()
    return Products(
        (value, white.change(first), white.change(second) + twice + twice.swapaxes(0, 1)),
        (
            float(determinant - np.log(groups.weight).sum()),
            np.tensordot(first, own),
            np.tensordot(second, own) - np.einsum("agij,bgji->ab", turned, turned),
        ),
    ), white


def effects(groups: Groups, layout: Layout, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's expected u, and its covariance in units of σ²."""
    factor = layout.factor(params)
    squares, _, white = _whitened(groups, factor)
    expected = white.cross @ np.append(-params[: groups.X.shape[1]], 1) @ factor
    return expected, np.linalg.inv(np.eye(len(factor)) + factor.T @ squares @ factor)


class Criterion(NamedTuple):
    """Minus the log-likelihood at the best σ², with its derivatives in the coefficients and then Σ."""

    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    variance: float
    """σ²."""
    variance_slopes: np.ndarray
    """Of log σ², in the parameters of Σ."""


def criterion(sums: Products, coefficients: np.ndarray, degrees: int, restricted: bool) -> Criterion:
    """`degrees` are the rows, less the coefficients if the likelihood is `restricted`."""
    (value, first, second), width = sums.columns, len(coefficients)
    mix = np.append(-coefficients, 1)
    squares, cross = mix @ value @ mix, -2 * (first @ mix)[:, :width]
    slopes = np.append(-2 * (value @ mix)[:width], first @ mix @ mix) / squares
    bends = np.block([[2 * value[:width, :width], cross.T], [cross, second @ mix @ mix]]) / squares
    loss = degrees * (1 + np.log(2 * np.pi * squares / degrees)) + sums.log_determinant[0]
    gradient, hessian = degrees * slopes, degrees * (bends - np.outer(slopes, slopes))
    gradient[width:] += sums.log_determinant[1]
    hessian[width:, width:] += sums.log_determinant[2]
    if restricted:
        inverse = rank.inverse(value[:width, :width])
        relative = inverse @ first[:, :width, :width]
        loss += np.linalg.slogdet(value[:width, :width])[1]
        gradient[width:] += np.einsum("aii->a", relative)
        hessian[width:, width:] += np.tensordot(second[..., :width, :width], inverse)
        hessian[width:, width:] -= np.einsum("aij,bji->ab", relative, relative)
    return Criterion(loss / 2, gradient / 2, hessian / 2, squares / degrees, slopes[width:])
