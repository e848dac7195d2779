"""The weighted cross-product XᵀWX, of which every Hessian of a linear model is made."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

CELLS_IN_CACHE = 2**17

NARROW = 200
"""Up to so many columns, a thread per block beats BLAS's own threads on one block."""

_SETTING_THREADS = threading.Lock()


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
    return _in_blocks(design, np.sqrt(weights), block)


def _in_blocks(design: np.ndarray, roots: np.ndarray, block: int) -> np.ndarray:
    """A block's weighted copy stays in the processor's cache, and BLAS does half the work for AᵀA."""

    def product(start: int) -> np.ndarray:
        with np.errstate(all="ignore"):  # which belongs to a thread; callers look at the result
            part = design[start : start + block] * roots[start : start + block, None]
            return part.T @ part

    starts = range(0, len(design), block)
    if design.shape[1] > NARROW or len(starts) < 4:
        return functools.reduce(np.add, map(product, starts))
    with _SETTING_THREADS:
        threads = min((library["num_threads"] for library in _blas().info()), default=1)
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            return functools.reduce(np.add, pool.map(product, starts))


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _of_few_rows(design: Any, weights: np.ndarray) -> np.ndarray:
    """A small site uses few of the columns, and a dense product of those costs less than SciPy's set-up."""
    used = np.unique(design.indices)
    dense, matrix = design.toarray()[:, used], np.zeros((design.shape[1],) * 2)
    matrix[np.ix_(used, used)] = gram(dense, weights)
    return matrix
