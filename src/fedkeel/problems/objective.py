"""The loss that all clients share, apart from their rows."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import numpy as np

from fedkeel.values import Value
from fedkeel.vector import Vector, namespace


class Objective(Value):
    """A loss and its derivatives on a batch of rows. Subclasses are frozen dataclasses.

    With `weights=None` each method gives the mean over the batch's rows. Otherwise it gives
    Σ weights[r] · (row r's value), which is how an engine pads a batch or sums a client in chunks.
    """

    rational: ClassVar[bool] = False
    """Whether arithmetic alone computes it, so that it can run on fractions."""

    jittable: ClassVar[bool] = False
    """Whether the eager engine should compile each local step."""

    def engine(self, problem: Any) -> str:
        """The engine that suits `problem`. Only "compiled" needs `weights` and code that JAX can trace."""
        return "compiled"

    def chunk(self, problem: Any) -> int | None:
        """The rows that the eager engine passes at a time, padded to that count. None is all, unpadded."""
        return None

    def threaded(self, problem: Any) -> bool:
        """Whether the eager engine gains from running clients on a thread per core."""
        return False

    def count_rows(self, name: str, data: Any) -> int:
        return jax.tree.leaves(data)[0].shape[0]

    def take(self, data: Any, rows: Any) -> Any:
        """The batch at the indices `rows` of a client's data."""
        return jax.tree.map(lambda column: column[rows], data)

    def given(self, buffers: Any, key: Any) -> Objective:
        """This objective with a model's buffers and a 32-bit random key, for those that use them."""
        return self

    def loss(self, x: Vector, batch: Any, weights: Any) -> Any:
        raise NotImplementedError

    def gradient(self, x: Vector, batch: Any, weights: Any) -> Vector:
        raise NotImplementedError

    def hessian_product(self, x: Vector, direction: Vector, batch: Any, weights: Any) -> Vector:
        raise NotImplementedError

    def loss_and_gradient(self, x: Vector, batch: Any, weights: Any) -> tuple[Any, Vector]:
        return self.loss(x, batch, weights), self.gradient(x, batch, weights)

    def train(self, x: Vector, batch: Any, weights: Any) -> tuple[Vector, Any]:
        """The gradient for a local step, and the buffers after it."""
        return self.gradient(x, batch, weights), None

    def hessian(self, x: Vector, batch: Any, weights: Any) -> Any:
        """The square matrix, in the order of `x.flat()`."""
        columns = [self.hessian_product(x, x.like(unit), batch, weights).flat() for unit in np.eye(x.size)]
        return namespace(*columns).stack(columns)

    def curvature_bounds(self, data: Any) -> tuple[Any, Any] | None:
        """Matrices (low, high) with low ⪯ H ⪯ high for one client's Hessian at every model, if known."""
        return None


def row_mean(values: Any, weights: Any) -> Any:
    """The mean over the first axis, or the sum under `weights`."""
    if weights is None:
        return values.sum(axis=0) / len(values)
    return namespace(values, weights).tensordot(weights, values, 1)
