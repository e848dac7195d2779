"""Evening out the singular values of an update to a weight matrix, as Shampoo and Muon do."""

import math

import numpy as np

from fedkeel.vector import Array, Vector

MOST_GAIN = 200
TRUST = 0.5
MOST_EXCESS = 4  # over the largest singular value
BLOCK = 512
"""The side of the largest matrix that is decomposed, which keeps the cost linear in the model's size."""


def whiten(update: Vector, model: Vector, share: float = 1.0) -> Vector:
    """Raise each matrix's small singular values to its largest, and the smallest beyond it. Vectors are kept.

    A gradient step moves a layer far along a few stiff directions and hardly at all along the rest, which
    are flat and so can bear a longer move than the stiff ones. No value is raised past `TRUST` times the
    layer's typical singular value, which would bury a small layer in noise. Beyond the largest, the
    limit is half of that. An update from a small `share` of the clients is too noisy to go far beyond.
    """
    return update.map(lambda leaf, weights: _leaf(leaf, weights, MOST_EXCESS**share), model)


def unfolded(leaf: Array) -> Array:
    """A kernel has its outputs first in PyTorch and last in Flax: the side that unfolds more squarely."""
    return max(leaf.reshape(len(leaf), -1), leaf.reshape(-1, leaf.shape[-1]), key=lambda m: min(m.shape))


def _leaf(leaf: np.ndarray, weights: np.ndarray, excess: float) -> np.ndarray:
    if np.ndim(leaf) < 2 or not leaf.size:
        return leaf
    matrix = unfolded(leaf)
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    limit = TRUST * math.sqrt(np.square(weights + leaf, dtype=float).sum() / len(wide))
    blocks = np.array_split(wide, -(-len(wide) // BLOCK))
    wide = np.concatenate([_block(rows, limit, excess) for rows in blocks])
    return (wide.T if tall else wide).reshape(leaf.shape).astype(leaf.dtype)


def _block(wide: np.ndarray, limit: float, excess: float) -> np.ndarray:
    size = np.abs(wide).max()
    if len(wide) == 1 or not 0 < size < np.inf:
        return wide
    unit = (wide / size).astype(np.promote_types(wide.dtype, np.float32))
    squares, directions = np.linalg.eigh(unit @ unit.T)
    values = np.sqrt(squares.clip(0) + squares[-1] / MOST_GAIN**2)
    largest, limit = math.sqrt(squares[-1]), limit / size
    beyond = np.minimum(largest * np.sqrt(largest / values).clip(1, excess), limit / 2)
    gains = np.maximum(np.maximum(min(largest, limit), beyond) / values, 1)
    return (directions * gains) @ directions.T @ wide
