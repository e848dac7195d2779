"""Evening out the singular values of an update to a weight matrix, as Shampoo and Muon do."""

import numpy as np

from fedkeel.vector import Vector

MOST_GAIN = 200
BLOCK = 512
"""The side of the largest matrix that is decomposed, which keeps the cost linear in the model's size."""


def whiten(update: Vector) -> Vector:
    """Raise each matrix's singular values towards its largest, by at most `MOST_GAIN`. Vectors are kept.

    A gradient step moves a layer far along a few stiff directions and hardly at all along the rest.
    This moves it about as far along all of them, and along none further than the update did.
    """
    return update.map(_leaf)


def _leaf(leaf: np.ndarray) -> np.ndarray:
    if np.ndim(leaf) < 2 or not leaf.size:
        return leaf
    # A kernel has its outputs first in PyTorch and last in Flax; that is the side that unfolds more squarely.
    matrix = max(leaf.reshape(len(leaf), -1), leaf.reshape(-1, leaf.shape[-1]), key=lambda m: min(m.shape))
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = np.concatenate([_block(rows) for rows in np.array_split(wide, -(-len(wide) // BLOCK))])
    return (wide.T if tall else wide).reshape(leaf.shape).astype(leaf.dtype)


def _block(wide: np.ndarray) -> np.ndarray:
    size = np.abs(wide).max()
    if len(wide) == 1 or not 0 < size < np.inf:
        return wide
    unit = (wide / size).astype(np.promote_types(wide.dtype, np.float32))
    squares, directions = np.linalg.eigh(unit @ unit.T)
    gains = (squares.clip(0) / squares[-1] + MOST_GAIN**-2) ** -0.5
    return (directions * gains) @ directions.T @ wide
