"""The outer eigenvalues of a linear map that is known only by its products (Krylov–Schur).

ARPACK does the same, but it gives nothing when its budget runs out, and its test of convergence cannot
be told which eigenvalues to pass over.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]

BREAKDOWN = 1e-13


class Projection(NamedTuple):
    """The map on the rows V of `basis`: A Vᵀ = Vᵀ matrix + (a unit vector outside them) leak."""

    basis: np.ndarray
    matrix: np.ndarray
    leak: np.ndarray
    products: int

    @property
    def complete(self) -> bool:
        """Whether the map keeps to this subspace, so that its eigenvalues there are exact."""
        return not self.leak.any()


def projections(operator: Operator, start: np.ndarray, width: int, budget: int) -> Iterator[Projection]:
    """Ever better projections, each valid until the next is asked for. It holds `width` + 1 vectors."""
    width = min(width, start.size)
    basis, matrix = np.empty((width + 1, start.size)), np.zeros((width + 1, width))
    basis[0], used = start / np.linalg.norm(start), 0
    for products in range(1, budget + 1):
        image = np.array(operator(basis[used]), float)
        length, used = np.linalg.norm(image), used + 1
        for _ in range(2):  # once leaves too much of the basis in it
            along = basis[:used] @ image
            image -= along @ basis[:used]
            matrix[:used, used - 1] += along
        rest = np.linalg.norm(image)
        if complete := used == start.size or not rest > BREAKDOWN * length:
            matrix[used] = 0
        else:
            basis[used], matrix[used, used - 1] = image / rest, rest
        if complete or used == width or products == budget or used % (4 if used < 40 else 20) == 0:
            yield Projection(basis[:used], matrix[:used, :used], matrix[used, :used], products)
        if complete:
            return
        if used == width:
            used = _shrink(basis, matrix)


def _shrink(basis: np.ndarray, matrix: np.ndarray) -> int:
    """Keep the modes that are largest, and those farthest from 1. Returns how many vectors are left."""
    from scipy.linalg import schur

    width = matrix.shape[1]
    values = np.linalg.eigvals(matrix[:width])
    outer = np.abs(values) >= np.sort(np.abs(values))[-(width // 3)]
    outer |= np.abs(values - 1) >= np.sort(np.abs(values - 1))[-(width // 8)]

    def wanted(real: float, imaginary: float) -> bool:
        return bool(outer[np.abs(values - complex(real, imaginary)).argmin()])

    form, vectors, kept = schur(matrix[:width], sort=wanted)
    kept = min(kept, width - 3)
    kept += form[kept, kept - 1] != 0  # a complex pair stays together
    leak = matrix[width] @ vectors[:, :kept]
    for start in range(0, basis.shape[1], 2**14):  # in place, a cache's worth at a time
        block = basis[:, start : start + 2**14]
        block[:kept], block[kept] = vectors[:, :kept].T @ block[:width], block[width]
    matrix[:] = 0
    matrix[:kept, :kept], matrix[kept, :kept] = form[:kept, :kept], leak
    return int(kept)


class Extremes(NamedTuple):
    lowest: float
    highest: float
    softest: np.ndarray
    stiffest: np.ndarray


def extremes(operator: Operator, size: int, tolerance: float, steps: int, both: bool = False) -> Extremes:
    """Lanczos's inner estimates of a symmetric map's end eigenvalues, with their unit vectors.

    It stops after `steps` products, or when the highest (with `both`, also the lowest) has a residual
    below `tolerance` times the map's norm.
    """
    for projection in projections(operator, probe(size), steps, steps):
        values, vectors = np.linalg.eigh((projection.matrix + projection.matrix.T) / 2)
        residuals = np.abs(projection.leak @ vectors[:, [0, -1] if both else [-1]])
        if projection.products >= 8 and residuals.max() <= tolerance * np.abs(values).max():
            break
    softest, stiffest = vectors[:, [0, -1]].T @ projection.basis
    return Extremes(float(values[0]), float(values[-1]), softest, stiffest)


def probe(size: int, seed: int = 0) -> np.ndarray:
    """A unit vector in no special direction, the same in every call."""
    vector = np.random.default_rng(seed).normal(size=size)
    return vector / np.linalg.norm(vector)
