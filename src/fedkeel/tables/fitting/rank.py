"""Which coefficients the data determine: collinear columns, and those that have no finite estimate."""

import numpy as np

COLLINEAR, NEARLY_COLLINEAR = 1e-12, 1e-6
"""Shares of a column's square that the columns before it leave unexplained."""

ROUNDING = 1e-14
"""What rounding may leave of squares that cancel."""

INVOLVED = 1e-3
"""The share of the largest component above which a coefficient takes part in a direction."""


def independent(gram: np.ndarray, unit: float, order: np.ndarray | None = None) -> np.ndarray:
    """A mask of the columns that are no combination of those before them, as R keeps them.

    `unit` is the diagonal entry of a standardised column. It tells a column that is empty but for
    rounding from one that is merely small.
    """
    sizes = np.maximum(np.diag(gram), unit)
    basis = np.zeros(gram.shape)  # row j: what is new in column j, at length 1, as a mix of the columns
    for j in range(len(gram)) if order is None else order:
        along = basis @ gram[j]
        left, mix = gram[j, j] - along @ along, -along @ basis
        mix[j] = 1
        if left > max(COLLINEAR * sizes[j], ROUNDING * mix**2 @ sizes):
            basis[j] = mix / np.sqrt(left)
    return np.diag(basis) > 0


def orthogonalised(gram: np.ndarray) -> np.ndarray:
    """The identity, but that each nearly collinear column has the mix that leaves only what is new in it."""
    factor, change = np.linalg.cholesky(gram), np.eye(len(gram))
    weak = np.diag(factor) ** 2 < NEARLY_COLLINEAR * np.diag(gram)
    change[:, weak] = np.linalg.solve(factor.T, change[:, weak])
    return change


def entangled(gram: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A mask of the dropped columns and of the kept ones whose meaning changes with them."""
    mixed = ~kept
    if mixed.any() and kept.any():
        combination = np.linalg.solve(gram[np.ix_(kept, kept)], gram[np.ix_(kept, ~kept)])
        mixed[kept] = np.abs(combination).max(axis=1) > 1e-6
    return mixed


def relative_curvature(hessian: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of the `reference` curvature that remain, smallest first, and their directions."""
    whiten = np.linalg.inv(np.linalg.cholesky(reference))
    shares, vectors = np.linalg.eigh(whiten @ hessian @ whiten.T)
    return shares, whiten.T @ vectors


def involved(directions: np.ndarray) -> np.ndarray:
    """A mask of the coefficients that move along some of the directions."""
    reach = np.linalg.norm(np.linalg.qr(directions)[0], axis=1)
    return reach > INVOLVED * reach.max()


def inverse(hessian: np.ndarray) -> np.ndarray:
    """The inverse of a symmetric matrix, equilibrated so that its columns' scales cost no accuracy."""
    scale = np.sqrt(np.outer(np.diag(hessian), np.diag(hessian)))
    return np.linalg.inv(hessian / scale) / scale
