"""A JAX loss that takes a random key, a training flag or buffers, as Flax and Equinox models do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.problems.draws import is_key
from fedkeel.problems.jax_loss import EAGER_CHUNK, JaxLoss
from fedkeel.problems.keywords import call, wanted
from fedkeel.vector import Array, Batch, Key, Scalar, Tree, Vector

ANY_KEY = np.uint32(0)


@dataclass(frozen=True, eq=False)
class StatefulLoss(JaxLoss):
    """Derivatives are taken in training mode, on whole batches. The loss alone is in evaluation mode."""

    buffers: Tree = None
    key: Key = ANY_KEY
    training: bool = True

    @classmethod
    def tried(
        cls, function: Callable[..., Any], start: Vector, client: Batch, buffers: Tree, couples_rows: bool
    ) -> StatefulLoss:
        """Trace `function` in both modes, so that a fault in its form is named before any work."""
        if buffers is not None and not (callable(function) and "buffers" in wanted(function)):
            raise InputError("with buffers=, the loss must take them: loss(params, batch, buffers, ...)")

        def training(params: Tree, batch: Batch) -> Any:
            value, after = _apart(call(function, params, batch, buffers, ANY_KEY, training=True))
            if _shapes(after) != _shapes(buffers):
                raise ValueError(
                    "in training it must return (loss, new_buffers), shaped like the buffers= of fk.Problem: "
                    f"expected {_shapes(buffers)}, got {_shapes(after)}"
                )
            return value

        form = JaxLoss.checked(training, start, client)
        objective = cls(function, form.convolves, form.groups_channels, bool(couples_rows), buffers)
        JaxLoss.checked(
            lambda params, batch: objective.evaluating().mean(Vector.of(params), batch), start, client
        )
        return objective

    @property
    def noisy(self) -> bool:
        return "key" in wanted(self.function)

    def traced_counts(self) -> tuple[str, ...]:
        return "buffers", "key"

    def given(self, buffers: Tree, key: Key) -> StatefulLoss:
        return dataclasses.replace(self, buffers=buffers, key=key)

    def engine(self, problem: Any) -> str:
        return "eager"

    def chunk(self, problem: Any) -> None:
        return None

    def loss_chunk(self, problem: Any) -> int | None:
        """Chunks of one shape, so that clients of many sizes share one compilation."""
        coupled = self.evaluating().is_coupled(problem)
        return None if coupled else min(EAGER_CHUNK, int(problem.rows.max()))

    def evaluating(self) -> StatefulLoss:
        return dataclasses.replace(self, training=False)

    def _both(self, x: Vector, batch: Batch) -> tuple[Any, Any]:
        return _apart(call(self.function, x.tree, batch, self.buffers, self.key, self.training))

    def mean(self, x: Vector, batch: Batch) -> Scalar:
        return self._both(x, batch)[0]

    def loss(self, x: Vector, batch: Batch, weights: Array | None) -> Scalar:  # type: ignore[override]
        return JaxLoss.loss(self.evaluating(), x, batch, weights)

    @jax.jit
    def train(self, x: Vector, batch: Batch, weights: Array | None) -> tuple[Vector, Any]:
        return jax.grad(self._both, has_aux=True)(x, batch)


def checked_buffers(buffers: Tree) -> Any:
    """A private copy in NumPy arrays, which keep their types."""

    def copied(path: Any, leaf: Array) -> np.ndarray:
        if is_key(leaf) or np.asarray(leaf).dtype.kind not in "biufV":
            raise InputError(
                f"buffers{jax.tree_util.keystr(path)} is not an array of numbers; "
                "for randomness, give the loss an argument called key"
            )
        return np.array(leaf)

    return jax.tree.map_with_path(copied, buffers)


def _apart(returned: Any) -> tuple[Any, Any]:
    return returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)


def _shapes(tree: Tree) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [np.shape(leaf) for leaf in leaves]
