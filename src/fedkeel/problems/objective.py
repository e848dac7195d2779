"""The loss that all clients share, apart from their rows."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import numpy as np

from fedkeel.problems.arrays import checked_clients
from fedkeel.values import Value
from fedkeel.vector import Array, Batch, Key, Scalar, Tree, Vector, namespace

PIECE = 512


class Objective(Value):
    """A loss and its derivatives on a batch of rows. Subclasses are frozen dataclasses.

    With `weights=None` each method gives the mean over the batch's rows. Otherwise it gives
    Σ weights[r] · (row r's value), which is how an engine pads a batch or sums a client in chunks.
    """

    rational: ClassVar[bool] = False
    """Whether arithmetic alone computes it, so that it can run on fractions."""

    jittable: ClassVar[bool] = False
    """Whether the eager engine should compile each local step."""

    convolves: bool = False
    """Whether it has convolutions, whose work its number of parameters does not show."""

    has_outputs: ClassVar[bool] = False
    """Whether `outputs` is known, so that a metric can be `metric(output, target)`."""

    @property
    def noisy(self) -> bool:
        """Whether the loss in training changes from call to call, as it does with dropout."""
        return False

    @property
    def takes_state(self) -> bool:
        """Whether it may use buffers or a random key."""
        return type(self).given is not Objective.given

    @property
    def loops(self) -> bool:
        """Whether the eager engine should compile many local steps into one call."""
        return False

    @property
    def unused(self) -> tuple[bool, ...]:
        """For each leaf, whether the last gradient taken did not reach it, where the framework tells."""
        return ()

    @property
    def threshold(self) -> float | None:
        """Where the model has one output per row and two classes, the output above which it says 1."""
        return None

    def engine(self, problem: Any) -> str:
        """The engine that suits `problem`. Only "compiled" needs `weights` and code that JAX can trace."""
        return "compiled"

    def chunk(self, problem: Any) -> int | None:
        """The rows that the eager engine passes at a time, padded to that count. None is all, unpadded."""
        return None

    def splits(self, problem: Any) -> bool:
        """Whether a gradient on all of a client's rows is summed in parts."""
        return self.chunk(problem) is not None

    def without_rows(self, quantity: str, client: Any, *vectors: Vector) -> Vector | None:
        """`quantity` over all rows of the client at this index, if it is known without reading them."""
        return None

    def after_batches_of(self, batch_size: int | None) -> Objective:
        """This objective in a run on such batches, whose evaluation must fit in the same memory."""
        return self

    def piece(self, client: Batch) -> int:
        """The most rows of this client that go through the model at once in evaluation."""
        return PIECE

    def loss_chunk(self, problem: Any) -> int | None:
        """`chunk` for the loss alone, which evaluation mode may free from the other rows of its batch."""
        return self.chunk(problem)

    def threaded(self, problem: Any) -> bool:
        """Whether the eager engine gains from running clients on a thread per core."""
        return False

    def client(self, name: str, given: Any) -> Any:
        """A client as a user gives it, checked and in the form that this objective reads."""
        return checked_clients([name], [given])[0]

    def holds_rows(self, given: Any) -> bool:
        """Whether a list that a user gives is the rows of one client, and not several clients."""
        return False

    def for_scoring(self) -> Objective:
        """This objective as held-out rows see it: in evaluation mode, and without a penalty."""
        return self

    def outputs(self, x: Vector, batch: Batch) -> tuple[Any, Any]:
        """The model's outputs on a batch, and the batch's targets."""
        raise NotImplementedError

    def join(self, parts: list[Any]) -> Any:
        """The `outputs` of several batches as those of one."""
        return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)

    def count_rows(self, name: str, data: Batch) -> int:
        return jax.tree.leaves(data)[0].shape[0]

    def take(self, data: Batch, rows: Any) -> Any:
        """The batch at the indices `rows` of a client's data."""
        return jax.tree.map(lambda column: column[rows], data)

    def part(self, data: Batch, rows: Any) -> Any:
        """`take` for a loss alone, which may leave the rows to be read piece by piece."""
        return self.take(data, rows)

    def given(self, buffers: Tree, key: Key) -> Objective:
        """This objective with a model's buffers and a 32-bit random key, for those that use them."""
        return self

    def loss(self, x: Vector, batch: Batch, weights: Array | None) -> Scalar:
        raise NotImplementedError

    def gradient(self, x: Vector, batch: Batch, weights: Array | None) -> Vector:
        raise NotImplementedError

    def hessian_product(self, x: Vector, direction: Vector, batch: Batch, weights: Array | None) -> Vector:
        raise NotImplementedError

    def loss_and_gradient(self, x: Vector, batch: Batch, weights: Array | None) -> tuple[Any, Vector]:
        return self.loss(x, batch, weights), self.gradient(x, batch, weights)

    def train(self, x: Vector, batch: Batch, weights: Array | None) -> tuple[Vector, Any]:
        """The gradient for a local step, and the buffers after it."""
        return self.gradient(x, batch, weights), None

    def hessian(self, x: Vector, batch: Batch, weights: Array | None) -> Array:
        """The square matrix, in the order of `x.flat()`."""
        products = self.hessian_products(x, [x.like(unit) for unit in np.eye(x.size)], batch, weights)
        columns = [product.flat() for product in products]
        return namespace(*columns).stack(columns)

    def hessian_products(
        self, x: Vector, directions: list[Vector], batch: Batch, weights: Array | None
    ) -> list[Vector]:
        return [self.hessian_product(x, direction, batch, weights) for direction in directions]

    def curvature_bounds(self, data: Batch) -> tuple[Any, Any] | None:
        """Matrices (low, high) with low ⪯ H ⪯ high for one client's Hessian at every model, if known."""
        return None


def row_mean(values: Any, weights: Array | None) -> Any:
    """The mean over the first axis, or the sum under `weights`."""
    if weights is None:
        return values.sum(axis=0) / len(values)
    return namespace(values, weights).tensordot(weights, values, 1)
