"""A module's loss, gradient and Hessian-vector product, computed by PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
import torch

from fedkeel.problems.objective import PIECE, Objective
from fedkeel.problems.pytorch import data, outputs
from fedkeel.problems.pytorch.network import Network, Replica
from fedkeel.problems.pytorch.streams import own_stream, shared_generator
from fedkeel.problems.trial import split
from fedkeel.randomness import fold
from fedkeel.vector import Array, Batch, Key, Scalar, Tree, Vector

_GENERATOR_LOCK = threading.RLock()
LAZY_PIECE = 64
BATCHES_PER_PIECE = 4  # evaluation keeps no graph, so it holds several batches in the memory of one
# Below both of these a step is mostly Python, for which threads would only wait on each other.
THREADED_PARAMETERS, THREADED_ACTIVATIONS = 50_000, 1_000
THRESHOLDS = {
    "BCEWithLogitsLoss": 0.0,
    "binary_cross_entropy_with_logits": 0.0,
    "BCELoss": 0.5,
    "binary_cross_entropy": 0.5,
}


@dataclass(frozen=True, eq=False)
class TorchLoss(Objective):
    """Derivatives are taken in training mode. The loss alone is taken in evaluation mode."""

    network: Network
    random: bool
    """Whether the module or a dataset may draw from PyTorch's generator, which all threads share."""
    separable: bool
    """Whether the loss is a mean over rows, so that a large client can be summed in chunks."""
    noisy: bool = False
    hooked: bool = True
    """Whether the module has hooks, which may write where all threads would."""
    isolated: bool = False
    """Whether the module computes the same on its thread's own random stream, and draws from no other."""
    joinable: bool = False
    """Whether, though the loss is not separable, the module's outputs on pieces can be put end to end."""
    batch_size: int | None = None
    buffers: Tree = None
    key: Key = 0

    has_outputs: ClassVar[bool] = True

    @property
    def threshold(self) -> float | None:
        name = getattr(self.network.loss, "__name__", type(self.network.loss).__name__)
        return THRESHOLDS.get(name)

    @property
    def unused(self) -> tuple[bool, ...]:
        return self.network.local.unused

    def client(self, name: str, given: Any) -> Any:
        return self.network.reader.client(name, given)

    def holds_rows(self, given: Any) -> bool:
        first = given[0] if isinstance(given, list) and given else None
        return (
            self.network.reads_rows and isinstance(first, Mapping) and self.network.reader.holds_rows(given)
        )

    def engine(self, problem: Any) -> str:
        network = self.network
        one_by_one = (
            network.device.type == "cpu"
            or network.stateful
            or network.other_generators
            or self.hooked
            or network.half
        )
        return "torch" if one_by_one else "torch-batched"

    def splits(self, problem: Any) -> bool:
        return self.separable or problem.uneven

    def after_batches_of(self, batch_size: int | None) -> TorchLoss:
        return dataclasses.replace(self, batch_size=batch_size)

    def piece(self, client: Batch) -> int:
        if self.batch_size is not None:
            return min(BATCHES_PER_PIECE * self.batch_size, PIECE)
        return LAZY_PIECE if isinstance(client, data.Lazy) else PIECE

    def threaded(self, problem: Any) -> bool:
        large = problem.start.size >= THREADED_PARAMETERS or self.network.activations >= THREADED_ACTIVATIONS
        return self.isolated and self.network.reads_on_any_thread and not self.hooked and large

    def count_rows(self, name: str, client: Batch) -> int:
        return data.count_rows(client)

    def take(self, client: Batch, rows: Any) -> Any:
        with self.seeded(stream=1):
            return data.take(client, rows)

    def part(self, client: Batch, rows: Any) -> Any:
        return client.part(rows) if isinstance(client, data.Lazy) else self.take(client, rows)

    def given(self, buffers: Tree, key: Key) -> TorchLoss:
        return dataclasses.replace(self, buffers=buffers, key=key)

    @contextlib.contextmanager
    def seeded(self, stream: int = 0) -> Iterator[None]:
        if not self.random:
            yield
            return
        with _GENERATOR_LOCK, shared_generator(), self.network.own_random_state():
            self.network.seed(int(self.key) ^ stream)
            yield

    def running(
        self, key: Key, twice_derived: bool = False, quick_masks: bool = False
    ) -> contextlib.ExitStack:
        """What the module needs while it runs, beside other threads if it is isolated."""
        with contextlib.ExitStack() as stack:
            if kernels := self.network.attention:
                stack.enter_context(kernels.plain() if twice_derived else kernels.fused())
            if self.random:
                own = self.isolated
                stack.enter_context(
                    own_stream(int(key), quick_masks) if own else self.given(None, key).seeded()
                )
            return stack.pop_all()

    def _pieces(self, batch: Batch, weights: Array | None, training: bool) -> Iterator[tuple[Any, float]]:
        """The batch as tensors, in pieces with their shares. Batch statistics see all rows held in memory.

        `weights` are what the rows count for in the loss's own mean, and sum to 1.
        """
        rows, lazy = data.count_rows(batch), isinstance(batch, data.Lazy)
        statistics = training and self.network.replica().batch_norms and not lazy
        whole = statistics or (weights is None and not self.separable)
        for piece in split(rows, rows if whole else PIECE if training else self.piece(batch)):
            if share := len(piece) / rows if weights is None else float(weights[piece].sum()):
                if lazy:  # with other augmentations than the last piece had
                    part = self.given(None, fold(self.key, piece[0])).take(batch, piece)
                else:
                    part = batch if len(piece) == rows else data.take(batch, piece)
                yield self.network.tensors(part), share

    def _mean(
        self,
        x: Vector,
        batch: Batch,
        weights: Array | None,
        compute: Callable[[Replica, Any], Any],
        training: bool = True,
        twice_derived: bool = False,
    ) -> Any:
        replica = self.network.loaded(x, self.buffers)
        mode = torch.enable_grad() if training else replica.evaluating()
        with self.running(self.key, twice_derived), mode:
            parts = (
                [share * outputs.widened(value.detach()) for value in compute(replica, piece)]
                for piece, share in self._pieces(batch, weights, training)
            )
            total = functools.reduce(functools.partial(jax.tree.map, operator.add), parts)
        return [data.as_array(value) for value in total]

    def loss(self, x: Vector, batch: Batch, weights: Array | None) -> Scalar:
        if self.joinable and weights is None and data.count_rows(batch) > self.piece(batch):
            return self.loss_of_joined(x, batch, self.piece(batch))
        return self._mean(x, batch, weights, lambda replica, piece: [replica.loss(piece)], training=False)[0]

    def loss_of_joined(self, x: Vector, batch: Batch, most: int) -> np.ndarray:
        """A loss that needs all rows at once, with the module run on at most so many."""
        pieces = split(data.count_rows(batch), most)
        joined = self.join([self.outputs(x, self.take(batch, piece)) for piece in pieces])
        with self.seeded(), torch.no_grad():
            return data.as_array(self.network.loss_of(*joined))

    def loss_and_gradient(self, x: Vector, batch: Batch, weights: Array | None) -> tuple[Any, Vector]:
        def both(replica: Replica, piece: Any) -> list[torch.Tensor]:
            loss = replica.loss(piece)
            gradients = replica.gradients(loss)
            unused.append(self.unused)
            return [loss, *gradients]

        unused: list[tuple[bool, ...]] = []
        loss, *gradient = self._mean(x, batch, weights, both)
        self.network.local.unused = tuple(map(all, zip(*unused, strict=True)))
        return loss, Vector(gradient, x.structure)

    def gradient(self, x: Vector, batch: Batch, weights: Array | None) -> Vector:
        return self.loss_and_gradient(x, batch, weights)[1]

    def train(self, x: Vector, batch: Batch, weights: Array | None) -> tuple[Vector, Any]:
        return self.gradient(x, batch, weights), self.network.replica().buffers(self.buffers)

    def hessian_product(self, x: Vector, direction: Vector, batch: Batch, weights: Array | None) -> Vector:
        return self.hessian_products(x, [direction], batch, weights)[0]

    def hessian_products(
        self, x: Vector, directions: list[Vector], batch: Batch, weights: Array | None
    ) -> list[Vector]:
        def products(replica: Replica, piece: Any) -> Iterator[torch.Tensor]:
            gradient = Vector(replica.derivatives(replica.loss(piece), create_graph=True), x.structure)
            for direction in directions:
                along = direction.map(lambda leaf: self.network.tensor(np.asarray(leaf)))
                yield from replica.derivatives(gradient.dot(along), retain_graph=True)

        try:
            leaves, count = self._mean(x, batch, weights, products, twice_derived=True), len(x.leaves)
            return [Vector(leaves[at : at + count], x.structure) for at in range(0, len(leaves), count)]
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
        return [self._by_differences(x, direction, batch, weights) for direction in directions]

    def _by_differences(self, x: Vector, direction: Vector, batch: Batch, weights: Array | None) -> Vector:
        """Some layers, such as EmbeddingBag, have no second derivative in PyTorch."""
        reach = torch.finfo(self.network.dtype).eps ** (1 / 3) / (direction.norm() or 1)
        ahead, behind = (self.gradient(x + side * direction, batch, weights) for side in (reach, -reach))
        return (ahead - behind) / (2 * reach)

    def outputs(self, x: Vector, batch: Batch) -> tuple[Any, Any]:
        replica = self.network.loaded(x, self.buffers)
        inputs, targets = self.network.tensors(batch)
        with self.running(self.key), replica.evaluating():
            return replica.output(inputs), targets

    def join(self, parts: list[Any]) -> Any:
        return outputs.joined(parts)
