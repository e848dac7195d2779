"""Sums of the rows' gradients, each scaled to a length of 1 at most.

Each row's loss is computed on that row alone, so that no layer or loss can carry one row into another's
gradient. A dense layer's gradient is Σ_t a_t b_tᵀ over a row's positions t, and its length follows from the
factors a and b without the gradient being formed ("ghost clipping": Li et al., 2022).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.vector import Array, Batch, Vector

MOST_ROWS = 512
"""In one sum in the model's own precision. The sums of such chunks are added in float64."""
MOST_VALUES = 2**23
"""That the rows of a chunk hold in gradients and factors."""
UNDERFLOW = 1e-30
"""More than the squares too small for float32 can add up to."""
CANCELLATION = 1e-5
"""The share of Σ‖a_t‖² Σ‖b_t‖² that rounding can hide where the positions' terms cancel."""

Drawn = Sequence[tuple[Batch, np.ndarray]]
"""Clients, each with the indices of some of its rows."""


class Clipped(NamedTuple):
    sums: list[Array]
    """Σ g / max(‖g‖, clip) for each of the model's arrays, over the rows whose length is finite."""
    lengths: Array
    """Each row's ‖g‖, or a little more."""


class RowGradients(ABC):
    @abstractmethod
    def clipped(self, x: Vector, drawn: Drawn, clip: float, key: int) -> Iterator[Clipped]:
        """One for each chunk of the rows. No value in a row can make it raise an error."""


class NotPrivate(InputError):
    """A model or a setting that the accounting does not cover. Its text holds nothing of the rows."""

    @property
    def public(self) -> str:
        return str(self)


def ghost_pays(positions: int, inputs: int, outputs: int) -> bool:
    """Whether two Gram matrices cost less than storing a gradient, at some 16 products for each value."""
    return positions**2 * (inputs + outputs) < 16 * inputs * outputs


def gram(factor: Array) -> Array:
    """Of an array of (rows, positions, values)."""
    if factor.shape[1] == 1:
        return (factor * factor).sum(-1)[..., None] + UNDERFLOW
    return factor @ factor.swapaxes(1, 2) + UNDERFLOW


def ghost_square(first: Array, second: Array) -> Array:
    """An upper bound on each row's ‖Σ_t a_t b_tᵀ‖², from the Gram matrices of a and b."""
    traces = [matrix.diagonal(0, 1, 2).sum(-1) + UNDERFLOW for matrix in (first, second)]
    return abs((first * second).sum((1, 2))) + CANCELLATION * traces[0] * traces[1]


def chunk_rows(values_per_row: int) -> int:
    return int(np.clip(2 ** int(np.log2(MOST_VALUES / max(values_per_row, 1))), 1, MOST_ROWS))


def chunks(batch: Batch, most: int) -> Iterator[Batch]:
    leaves, structure = jax.tree.flatten(batch)
    for start in range(0, len(leaves[0]), most):
        yield jax.tree.unflatten(structure, [leaf[start : start + most] for leaf in leaves])
