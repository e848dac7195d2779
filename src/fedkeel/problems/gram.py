"""The weighted cross-product XᵀWX, of which every Hessian of a linear model is made."""

from typing import Any

import numpy as np
from scipy import sparse

CELLS_IN_CACHE = 2**16


def gram(design: Any, weights: Any) -> Any:
    """Σ weights[r] · x_r x_rᵀ over the rows of a NumPy, JAX or SciPy sparse matrix, as a dense matrix."""
    rows, columns = design.shape
    if sparse.issparse(design):
        if rows * columns > CELLS_IN_CACHE:
            return (design.T @ design.multiply(weights[:, None])).toarray()
        return _of_few_rows(design.tocsr(), weights)
    block = max(CELLS_IN_CACHE // max(columns, 1), 4 * columns)
    plain = isinstance(design, np.ndarray) and isinstance(weights, np.ndarray) and weights.dtype.kind == "f"
    if rows <= block or not plain or weights.min() < 0:
        return design.T @ (design * weights[:, None])
    # In blocks the weighted copy stays in the processor's cache, and BLAS does half the work for AᵀA.
    parts = (design[r : r + block] * np.sqrt(weights[r : r + block, None]) for r in range(0, rows, block))
    return sum(part.T @ part for part in parts)


def _of_few_rows(design: Any, weights: np.ndarray) -> np.ndarray:
    """A small site uses few of the columns, and a dense product of those costs less than SciPy's set-up."""
    used = np.unique(design.indices)
    dense, matrix = design.toarray()[:, used], np.zeros((design.shape[1],) * 2)
    matrix[np.ix_(used, used)] = gram(dense, weights)
    return matrix
