"""The weighted cross-product XᵀWX, of which every Hessian of a linear model is made."""

from typing import Any

import numpy as np
from scipy import sparse

CELLS_IN_CACHE = 2**16


def gram(design: Any, weights: Any) -> Any:
    """Σ weights[r] · x_r x_rᵀ over the rows of a NumPy, JAX or SciPy sparse matrix, as a dense matrix."""
    if sparse.issparse(design):
        return (design.T @ design.multiply(weights[:, None])).toarray()
    rows, columns = design.shape
    block = max(CELLS_IN_CACHE // max(columns, 1), 4 * columns)
    if rows <= block or not isinstance(design, np.ndarray) or not isinstance(weights, np.ndarray):
        return design.T @ (design * weights[:, None])
    # In blocks, the weighted copy stays in the processor's cache.
    return sum(gram(design[r : r + block], weights[r : r + block]) for r in range(0, rows, block))
