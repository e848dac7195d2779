"""The weighted cross-product XᵀWX, of which every Hessian of a linear model is made."""

import contextlib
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
    with _OWN_THREADS as threads, ThreadPoolExecutor(threads) as pool:
        return functools.reduce(np.add, pool.map(product, starts))


class _OwnThreads:
    """Holds BLAS to one thread while any caller is inside, and gives the number that it had."""

    def __init__(self) -> None:
        self._lock, self._callers = threading.Lock(), 0

    @functools.cached_property
    def _blas(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> int:
        with self._lock:
            if not self._callers:
                self._threads = min((library["num_threads"] for library in self._blas.info()), default=1)
                self._limit = self._blas.limit(limits=1)
            self._callers += 1
            return self._threads

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limit.restore_original_limits()


_OWN_THREADS = _OwnThreads()


def threads_for(rows: int, columns: int) -> contextlib.AbstractContextManager[Any]:
    """A context for work that is mostly `gram` of such a matrix.

    After any other product BLAS's own threads would spin on the cores that the blocks need.
    """
    return (
        _OWN_THREADS
        if columns <= NARROW and rows * columns > 3 * CELLS_IN_CACHE
        else contextlib.nullcontext()
    )


def _of_few_rows(design: Any, weights: np.ndarray) -> np.ndarray:
    """A small site uses few of the columns, and a dense product of those costs less than SciPy's set-up."""
    used = np.unique(design.indices)
    dense, matrix = design.toarray()[:, used], np.zeros((design.shape[1],) * 2)
    matrix[np.ix_(used, used)] = gram(dense, weights)
    return matrix
