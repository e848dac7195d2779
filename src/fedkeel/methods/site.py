"""What a method's client function can ask of its own site."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fedkeel.errors import InputError
from fedkeel.methods.descent import LocalOptimizer, LoopState, RunningSum
from fedkeel.methods.local_optimizers import stages
from fedkeel.vector import Key, Scalar, Tree, Vector, minimum

Carry = TypeVar("Carry")


class Usage(NamedTuple):
    """Rows that a site has worked on in this exchange."""

    gradients: Scalar = 0
    hessians: Scalar = 0
    drawn: Scalar = 0
    """Its position in the shuffled stream of its rows."""


class Batches(NamedTuple):
    """The batches of one local loop."""

    steps: Scalar
    size: int | None
    by_epoch: bool = False
    """Whether a batch stops at the end of an epoch, so that the last one of each is short."""

    def span(self, rows: Scalar, step: Scalar) -> tuple[Scalar, Scalar]:
        """Where the batch of `step` starts in the stream of rows, and its length."""
        size = rows if self.size is None else minimum(self.size, rows)
        if not self.by_epoch:
            return step * size, size
        epoch, batch = divmod(step, -(-rows // size))
        left = rows - batch * size
        return epoch * rows + batch * size, left - (left > size) * (left - size)


class Drawn(NamedTuple):
    """A batch that can be used more than once."""

    size: int | None
    position: Scalar


class Path(NamedTuple):
    """Where a client's local steps ended."""

    end: Vector
    steps: Scalar
    mean_gradient: Vector | None
    """The mean of the loss's gradients along the path, if it was asked for."""


class Site(ABC):
    """One client's view of its own loss. Every evaluation is charged to the ledger.

    With a `batch_size`, a call takes the next rows of a shuffled stream; without, all the site's rows.
    On the compiled engine values are traced: use `loop` and `fk.where`, not `while` and `if`, on them.
    """

    rows: Scalar
    weight: Scalar
    index: Scalar
    key: Key
    """Its own in each exchange, and fixed by the run's seed: `jax.random.key(site.key)` draws from it."""
    objective: Any
    usage: Usage = Usage()
    buffers: Tree = None
    new_buffers: Tree = None
    """After the local steps or, where there are none, the first gradient. The engine averages these."""
    personal: tuple[bool, ...] = ()
    """For each array of the model, whether it stays here. No offset acts on those."""
    path_end: Vector | None = None
    """Where the last local steps ended, if some arrays stay here."""

    @abstractmethod
    def loop(self, go_on: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        """`while go_on(carry): carry = body(carry)`, where `carry` keeps its shapes and types."""

    @abstractmethod
    def _over_rows(self, quantity: str, vectors: tuple[Vector, ...], batch_size: int | None) -> Any:
        """The objective's method `quantity` at `vectors`, on all rows or on the next batch."""

    @abstractmethod
    def _local_loop(self, optimizer: LocalOptimizer, state: LoopState, batches: Batches) -> LoopState:
        """Advance the optimiser once for each batch."""

    def batch(self, size: int | None) -> Drawn:
        """The next rows, which every call that is given them as `batch=` then uses."""
        drawn = Drawn(size, self.usage.drawn)
        if size is not None:
            self.usage = self.usage._replace(drawn=drawn.position + minimum(size, self.rows))
        return drawn

    def evaluate(
        self, quantity: str, *vectors: Vector, batch_size: int | None = None, batch: Drawn | None = None
    ) -> Any:
        """Any method `quantity(*vectors, batch, weights)` of the objective that is a mean over rows."""
        if batch is not None and batch_size is not None:
            raise InputError("give batch_size for new rows or batch for those drawn before, not both")
        size, position = batch or self.batch(batch_size)
        following, self.usage = self.usage.drawn, self.usage._replace(drawn=position)
        value = self._over_rows(quantity, vectors, size)
        self._charge(Batches(1, size), hessians=quantity == "hessian")
        self.usage = self.usage._replace(drawn=following)
        return value

    def _charge(self, batches: Batches, hessians: bool = False) -> None:
        rows = batches.span(self.rows, batches.steps)[0]
        self.usage = Usage(
            self.usage.gradients + (0 if hessians else rows),
            self.usage.hessians + (rows if hessians else 0),
            self.usage.drawn + (0 if batches.size is None else rows),
        )

    def loss(self, x: Vector, batch_size: int | None = None, *, batch: Drawn | None = None) -> Scalar:
        return self.evaluate("loss", x, batch_size=batch_size, batch=batch)

    def gradient(self, x: Vector, batch_size: int | None = None, *, batch: Drawn | None = None) -> Vector:
        return self.evaluate("gradient", x, batch_size=batch_size, batch=batch)

    def loss_and_gradient(
        self, x: Vector, batch_size: int | None = None, *, batch: Drawn | None = None
    ) -> tuple[Scalar, Vector]:
        return self.evaluate("loss_and_gradient", x, batch_size=batch_size, batch=batch)

    def hessian_product(
        self, x: Vector, direction: Vector, batch_size: int | None = None, *, batch: Drawn | None = None
    ) -> Vector:
        return self.evaluate("hessian_product", x, direction, batch_size=batch_size, batch=batch)

    def hessian(self, x: Vector) -> Any:
        """The square matrix, in the order of `x.flat()`."""
        return self.evaluate("hessian", x)

    def descend(
        self,
        x: Vector,
        step: Scalar,
        steps: Scalar = None,
        *,
        epochs: Scalar = None,
        batch_size: int | None = None,
        anchor: Vector | None = None,
        mean_gradient: bool = False,
        **terms: Any,
    ) -> Path:
        """Take `steps` gradient steps from `x`, or as many as `epochs` passes over the rows need.

        `terms` are `local_optimizer`, `offset`, `prox` (towards `anchor`, by default `x`), `momentum`,
        `weight_decay` and `clip`. The optimiser's state starts from zero in each call.
        """
        if steps is None:
            steps = epochs if batch_size is None else epochs * -(-self.rows // batch_size)
        batches = Batches(steps, batch_size, by_epoch=epochs is not None and batch_size is not None)
        if any(self.personal) and (offset := terms.get("offset")) is not None:
            shared = (
                0 * leaf if own else leaf for leaf, own in zip(offset.leaves, self.personal, strict=True)
            )
            terms["offset"] = Vector(shared, offset.structure)
        optimizer = LocalOptimizer(step, stages(x if anchor is None else anchor, **terms))
        offsets = optimizer.offsets  # with no other stage, the path's ends give its mean gradient
        if mean_gradient and offsets is None:
            optimizer = LocalOptimizer(step, (RunningSum(), *optimizer.stages))
        y, states = self._local_loop(optimizer, optimizer.init(x), batches)
        self._charge(batches)
        self.path_end = y if any(self.personal) else None
        if not mean_gradient:
            return Path(y, steps, None)
        if offsets is None:
            return Path(y, steps, states[0] / steps)
        return Path(y, steps, functools.reduce(operator.sub, offsets, (x - y) / (steps * step)))
