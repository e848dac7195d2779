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
from fedkeel.problems.pytorch.network import Network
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

    def __init__(self, optimizer: LocalOptimizer, stages: Any, model: Vector, network: Network) -> None:
        self.model, self.network, self.optimizer = model, network, jax.device_put(optimizer)
        self.flat = [torch.empty(model.size, dtype=model.leaves[0].dtype) for _ in range(2)]
        sizes = [leaf.numel() for leaf in model.leaves]
        self.values, self.gradients = (
            list(map(torch.Tensor.view_as, row.split(sizes), model.leaves)) for row in self.flat
        )
        self._stages = jax.device_put(jax.tree.map(np.array, stages))  # copies, which each call updates
        self.form = model.structure, tuple(tuple(leaf.shape) for leaf in model.leaves)
        self.advance = compiled(_advance, Tuning.ONE_CORE, "form", "unused", donate="stages")
        self.by_operators: Updates | None = None

    def step(self, gradients: list[torch.Tensor], unused: Unused) -> None:
        if self.by_operators is None and any(unused) and unused != self.network.unused:
            # Each set of unused parameters is compiled anew, and LayerDrop or experts make thousands.
            optimizer, stages = jax.tree.map(np.array, (self.optimizer, self._stages))
            self.by_operators = Updates(optimizer, stages, self.model, self.network.tensor)
        if self.by_operators is not None:
            return self.by_operators.step(gradients, unused)
        # The model is read anew, since `forward` may write to it, as an embedding with `max_norm` does.
        torch._foreach_copy_([*self.values, *self.gradients], [*self.model.leaves, *gradients])
        values, gradient = map(torch.Tensor.numpy, self.flat)
        self._stages, values[...] = self.advance(
            self.optimizer, self._stages, values, gradient, self.form, unused
        )
        torch._foreach_copy_(self.model.leaves, self.values)

    def stages(self) -> Any:
        return on_host(self._stages) if self.by_operators is None else self.by_operators.stages()


def _advance(
    optimizer: LocalOptimizer, stages: Any, values: Array, gradient: Array, form: Any, unused: Unused
) -> tuple[Any, Array]:
    structure, shapes = form
    template = Vector([jax.numpy.empty(shape, values.dtype) for shape in shapes], structure)
    state = optimizer.advance(LoopState(template.like(values), stages), template.like(gradient), unused)
    return state.stages, state.model.flat()


def updates(
    optimizer: LocalOptimizer, stages: Any, model: Vector, network: Network, steps: int
) -> Updates | CompiledUpdates:
    """`model` holds the module's tensors."""
    on_cpu = model.leaves[0].is_cpu and jax.default_backend() == "cpu"
    one_type = len({leaf.dtype for leaf in model.leaves}) == 1
    if on_cpu and one_type and optimizer.offsets is None and steps >= FEWEST_COMPILED_STEPS:
        return CompiledUpdates(optimizer, stages, model, network)
    return Updates(optimizer, stages, model, network.tensor)
