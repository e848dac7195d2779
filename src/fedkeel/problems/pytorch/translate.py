"""A module of plain layers as a JAX function, so that the compiled engine can run it.

PyTorch's dispatcher reports each operator that the loss runs. Anything outside `OPERATORS`, such as
a random draw, a branch on a value or a write to a buffer, leaves the module to PyTorch itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.problems.pytorch.data import as_array
from fedkeel.problems.pytorch.network import Network
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.operators import OPERATORS, Untranslatable


class Slot(NamedTuple):
    """An input or an earlier result, by the identity that its tensor had while it was recorded."""

    number: int


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = [id(tensor) for tensor in inputs]
        self.alive = {id(tensor): tensor for tensor in inputs}  # so that no identity is used twice
        self.steps: list[tuple[str, Any, list[int]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled by PyTorch, and importing its compiler takes a second

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if name not in OPERATORS:
            raise Untranslatable(name)
        arguments = jax.tree.map(self._argument, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple) else (result,)
        self.alive.update((id(output), output) for output in outputs)
        self.steps.append((name, arguments, [id(output) for output in outputs]))
        return result

    def _argument(self, value: Any) -> Any:
        return Slot(id(value)) if isinstance(value, torch.Tensor) and id(value) in self.alive else value

    def replay(self, inputs: list[Any], result: torch.Tensor) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))

        def value(argument: Any) -> Any:
            return values[argument.number] if isinstance(argument, Slot) else as_array(argument)

        for name, arguments, outputs in self.steps:
            args, kwargs = jax.tree.map(value, arguments, is_leaf=lambda node: isinstance(node, Slot))
            results = OPERATORS[name](*args, **kwargs)
            values.update(zip(outputs, results if isinstance(results, tuple) else (results,), strict=True))
        return values[id(result)]


class NoPeeking(TorchFunctionMode):
    """Refuses the ways of reading a tensor's values that the dispatcher does not see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("numpy", "tolist", "__array__", "register_hook", "data_ptr"):
            raise Untranslatable(function.__name__)
        return function(*args, **(kwargs or {}))


class Translated:
    """`loss(params, batch)` in JAX. The module runs on zeros once for each shape that JAX traces."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def __call__(self, params: Any, batch: Any) -> Any:
        replica, floating = self.network.replica(), jax.tree.leaves(params)[0].dtype
        batch = jax.tree.map(lambda v: v.astype(floating) if v.dtype.kind == "f" else v, batch)
        zeros = jax.tree.map(lambda v: np.zeros(v.shape, np.int64 if v.dtype.kind == "i" else v.dtype), batch)
        tensors = self.network.tensors(zeros)
        with (
            torch.no_grad(),
            NoPeeking(),
            Recorder([*replica.parameters, *jax.tree.leaves(tensors)]) as recorder,
        ):
            loss = replica.loss(tensors)
        return recorder.replay([*jax.tree.leaves(params), *jax.tree.leaves(batch)], loss)


@dataclass(frozen=True)
class TranslatedLoss(JaxLoss):
    """Trains on the compiled engine, and leaves held-out scores to PyTorch."""

    function: Translated

    def engine(self, problem: Any) -> str:
        return "compiled"

    def for_scoring(self) -> TorchLoss:
        return TorchLoss(self.function.network, random=False, separable=True)
