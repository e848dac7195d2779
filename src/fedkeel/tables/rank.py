"""Which coefficients the data determine: collinear columns, and those that have no finite estimate."""

import numpy as np

COLLINEAR = 1e-11
"""The share of a column's square that the columns before it must leave unexplained."""

INVOLVED = 1e-3
"""The share of the largest component above which a coefficient takes part in a direction."""


def independent(gram: np.ndarray, unit: float, order: np.ndarray | None = None) -> np.ndarray:
    """A mask of the columns that are no combination of those before them, as R keeps them.

    `unit` is the diagonal entry of a standardised column. It tells a column that is empty but for
    rounding from one that is merely small.
    """
    size = len(gram)
    kept = np.zeros(size, dtype=bool)
    factor = np.zeros((size, size))  # rows of a Cholesky factor, filled as columns are kept
    for done, j in enumerate(range(size) if order is None else order):
        left = gram[j] - factor[:done, j] @ factor[:done]
        if left[j] > COLLINEAR * max(gram[j, j], unit):
            kept[j] = True
            factor[done] = left / np.sqrt(left[j])
    return kept


def entangled(gram: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A mask of the dropped columns and of the kept ones whose meaning changes with them."""
    mixed = ~kept
    if mixed.any() and kept.any():
        combination = np.linalg.solve(gram[np.ix_(kept, kept)], gram[np.ix_(kept, ~kept)])
        mixed[kept] = np.abs(combination).max(axis=1) > 1e-6
    return mixed


def flat_directions(hessian: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
