"""How the local optimiser moves a module's own tensors: fused by PyTorch, compiled by JAX, or op by op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from fedkeel.engines.compiler import Tuning, compiled
from fedkeel.methods.descent import LocalOptimizer, LoopState, Unused
from fedkeel.problems.pytorch.data import as_array
from fedkeel.vector import Array, Vector, on_host

FEWEST_COMPILED_STEPS = 8  # a loop that is shorter seldom repays compiling


class Updates:
    """Runs `LocalOptimizer.advance` on tensors, on their device."""

    def __init__(
        self, optimizer: LocalOptimizer, stages: Any, model: Vector, tensor: Callable[[Array], Any]
    ) -> None:
        self.model = model
        self.optimizer, self._stages = jax.tree.map(
            lambda leaf: tensor(np.asarray(leaf)) if np.ndim(leaf) else float(leaf), (optimizer, stages)
        )
        self.offsets = self.optimizer.offsets

    def step(self, gradients: list[torch.Tensor], unused: Unused) -> None:
        values = self.model.leaves
        if self.offsets is not None:  # `advance`, fused and in place
            for direction in (gradients, *(offset.leaves for offset in self.offsets)):
                torch._foreach_add_(values, direction, alpha=-self.optimizer.step)
            return
        state = LoopState(self.model, self._stages)
        end, self._stages = self.optimizer.advance(state, Vector(gradients, self.model.structure), unused)
        torch._foreach_copy_(values, end.leaves)

    def stages(self) -> Any:
        return jax.tree.map(as_array, self._stages)


class CompiledUpdates:
    """On a CPU, one call and one pass over memory, where Adam's operators take twenty for each array.

    Each array that crosses between the libraries has a cost, so the gradient and the model cross flat.
    """

    def __init__(self, optimizer: LocalOptimizer, stages: Any, model: Vector) -> None:
        self.model, self.optimizer = model, jax.device_put(optimizer)
        self.flat = torch.empty(model.size, dtype=model.leaves[0].dtype)
        parts = self.flat.split([leaf.numel() for leaf in model.leaves])
        self.parts = list(map(torch.Tensor.view_as, parts, model.leaves))
        # Copies, since each call updates them in place.
        self.state = jax.device_put(jax.tree.map(np.array, LoopState(model.map(as_array), stages)))
        self.advance = compiled(_advance, Tuning.ONE_CORE, "unused", donate="state")

    def step(self, gradients: list[torch.Tensor], unused: Unused) -> None:
        torch._foreach_copy_(self.parts, gradients)
        flat = self.flat.numpy()
        self.state, flat[...] = self.advance(self.optimizer, self.state, flat, unused)
        torch._foreach_copy_(self.model.leaves, self.parts)

    def stages(self) -> Any:
        return on_host(self.state.stages)


def _advance(
    optimizer: LocalOptimizer, state: LoopState, flat: Array, unused: Unused
) -> tuple[LoopState, Array]:
    state = optimizer.advance(state, state.model.like(flat), unused)
    return state, state.model.flat()


def updates(
    optimizer: LocalOptimizer, stages: Any, model: Vector, tensor: Callable[[Array], Any], steps: int
) -> Updates | CompiledUpdates:
    """`model` holds the module's tensors, and `tensor` puts an array beside them."""
    on_cpu = model.leaves[0].is_cpu and jax.default_backend() == "cpu"
    one_type = len({leaf.dtype for leaf in model.leaves}) == 1
    if on_cpu and one_type and optimizer.offsets is None and steps >= FEWEST_COMPILED_STEPS:
        return CompiledUpdates(optimizer, stages, model)
    return Updates(optimizer, stages, model, tensor)
