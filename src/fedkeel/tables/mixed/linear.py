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
from fedkeel.tables.random_effects import Layout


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
    """Minus the log-likelihood at the best coefficients and σ², with derivatives in the parameters of Σ."""

    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    coefficients: np.ndarray
    coefficient_slopes: np.ndarray
    variance: float
    """σ²."""
    variance_slopes: np.ndarray
    """Of log σ²."""

    def tethered(self, coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """As a loss in the coefficients too, by adding half their squared distance from the best.

        The likelihood itself is so far from quadratic in them that Newton's steps would go astray.
        """
        away = coefficients - self.coefficients
        slopes = np.hstack([np.eye(len(away)), -self.coefficient_slopes])
        gradient = away @ slopes + np.pad(self.gradient, (len(away), 0))
        return self.loss + away @ away / 2, gradient, slopes.T @ slopes + np.pad(self.hessian, (len(away), 0))


def criterion(sums: Products, degrees: int, restricted: bool) -> Criterion:
    """`degrees` are the rows, less the coefficients if the likelihood is `restricted`."""
    (value, first, second), (determinant, gradient, hessian) = sums
    inverse = rank.inverse(value[:-1, :-1])
    mix = np.append(-inverse @ value[:-1, -1], 1)
    squares, cross = mix @ value @ mix, (first @ mix)[:, :-1]
    slopes, bends = (
        first @ mix @ mix / squares,
        (second @ mix @ mix - 2 * cross @ inverse @ cross.T) / squares,
    )
    loss = determinant + degrees * (1 + np.log(2 * np.pi * squares / degrees))
    gradient, hessian = gradient + degrees * slopes, hessian + degrees * (bends - np.outer(slopes, slopes))
    if restricted:
        relative = inverse @ first[:, :-1, :-1]
        loss += np.linalg.slogdet(value[:-1, :-1])[1]
        gradient += np.einsum("aii->a", relative)
        hessian += np.tensordot(second[..., :-1, :-1], inverse) - np.einsum("aij,bji->ab", relative, relative)
    return Criterion(
        loss / 2, gradient / 2, hessian / 2, -mix[:-1], inverse @ cross.T, squares / degrees, slopes
    )
