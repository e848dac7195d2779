"""Each row's leverage among columns whose rows lie at several sites.

A released figure is a sum Σ v_i z_i over some column v. A patient's own z can be worked out from such sums
exactly if some mix of the columns is zero for everyone else, which is when the patient's leverage is 1.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fedkeel.privacy.pool import Pool, Pooling

EXPOSED = 0.95
"""Above this leverage, other patients blur a value by under a quarter of its standard deviation."""
FLOOR = 1e-13
"""The eigenvalue below which the cross-products of unit columns are rounding."""
FAINT = 1e-12
"""The same after whitening. Two passes see any mix over 3e-13 of its columns, as the analyst could."""

Part = tuple[np.ndarray, np.ndarray]
"""Some rows, and the columns that have been summed over them alone."""


class Leverage(NamedTuple):
    common: np.ndarray
    """Of each row, in the columns against which everything has been summed."""
    blocks: dict[str, np.ndarray]
    """The same with each block's columns added."""
    blame: np.ndarray
    """For each common column, its part in the mixes that expose rows here."""


def own_leverage(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of rows that are all in hand, and an orthonormal basis of their columns."""
    sizes = np.abs(columns).max(axis=0, initial=0)
    vectors, values, _ = np.linalg.svd(columns[:, sizes > 0] / sizes[sizes > 0], full_matrices=False)
    basis = vectors[:, values > np.sqrt(FLOOR * FAINT) * values.max(initial=0)]
    return _squares(basis), basis


def whitening(gram: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """T such that V·T is orthonormal but for directions under the floor.

    It is the symmetric root, which every site finds alike whatever eigenvectors its library picks.
    """
    lengths = np.sqrt(np.where(squares > 0, squares, 1))
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    return (vectors / np.sqrt(np.maximum(values, FLOOR))) @ vectors.T / lengths[:, None]


def leverage(
    pool: Pool, columns: np.ndarray, parts: Sequence[Part], blocks: Mapping[str, np.ndarray]
) -> Pooling[Leverage]:
    """`blocks` hold further columns, against each of which only one variable has been summed."""
    sizes, of_blocks = yield from pool.total((_sizes(columns), {n: _sizes(b) for n, b in blocks.items()}))
    columns, blocks = _scaled(columns, sizes), {n: _scaled(b, of_blocks[n]) for n, b in blocks.items()}
    squares, apart = _squares(columns.T), np.zeros(len(columns))
    lengths = {name: _squares(block.T) for name, block in blocks.items()}
    for rows, summed in parts:  # their own columns touch no other rows, so they are projected out here
        apart[rows], basis = own_leverage(columns[np.ix_(rows, summed)])
        for matrix in (columns, *blocks.values()):
            matrix[rows] -= basis @ (basis.T @ matrix[rows])

    grams = {name: (block.T @ block, lengths[name]) for name, block in blocks.items()}
    gram, squares, grams = yield from pool.total((columns.T @ columns, squares, grams))
    blocks = {name: block @ whitening(*grams[name]) for name, block in blocks.items()}
    first = whitening(gram, squares)
    white = columns @ first
    products = {name: (white.T @ block, block.T @ block) for name, block in blocks.items()}
    gram, products = yield from pool.total((white.T @ white, products))
    second = _inverse_root(gram, FAINT)
    basis = white @ second
    common = apart + _squares(basis)

    def with_block(name: str) -> np.ndarray:
        known, own = second @ products[name][0], products[name][1]
        return common + _squares((blocks[name] - basis @ known) @ _inverse_root(own - known.T @ known, FAINT))

    mixes = basis[common > EXPOSED] @ (first @ second).T * np.sqrt(squares)
    blame = (np.abs(mixes) / np.abs(mixes).max(axis=1, initial=FLOOR, keepdims=True)).sum(axis=0)
    return Leverage(common, {name: with_block(name) for name in blocks}, blame)


def _sizes(columns: np.ndarray) -> np.ndarray:
    return np.array(list(map(Fraction, np.abs(columns).sum(axis=0, dtype=float))), object)


def _scaled(columns: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return columns / np.array([float(size) or 1 for size in sizes])


def _inverse_root(gram: np.ndarray, least: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    kept = values > least
    return (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T


def _squares(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", matrix, matrix)
