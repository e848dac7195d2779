"""A module of plain layers as a JAX function, so that the compiled engine can run it.

PyTorch's dispatcher reports each operator that the loss runs. Anything outside the table below, such as
a random draw, a branch on a value or a write to a buffer, leaves the module to PyTorch itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.problems.pytorch.data import as_array
from fedkeel.problems.pytorch.network import Network
from fedkeel.problems.pytorch.objective import TorchLoss

MEAN, SUM = 1, 2  # ATen's codes for a loss's reduction
IGNORED_CLASS = -100


class Untranslatable(Exception):
    pass


def _reduced(losses: Any, reduction: int) -> Any:
    return losses.mean() if reduction == MEAN else losses.sum() if reduction == SUM else losses


def _log_loss(logs: Any, target: Any, weight: Any, reduction: int, ignored: int) -> tuple[Any, None]:
    if weight is not None or ignored != IGNORED_CLASS:
        raise Untranslatable("a weighted or masked loss is not a mean over rows")
    chosen = jnp.where(jnp.arange(logs.shape[-1]) == target[..., None], logs, 0)
    return _reduced(-chosen.sum(axis=-1), reduction), None


def _logit_loss(
    logits: Any, target: Any, weight: Any = None, positive: Any = None, reduction: int = MEAN
) -> Any:
    factor = 1 if positive is None else 1 + (positive - 1) * target
    losses = (1 - target) * logits + factor * jax.nn.softplus(-logits)
    return _reduced(losses if weight is None else weight * losses, reduction)


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Any, None, None]:
    axes = tuple(range(-len(shape), 0))
    scaled = (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + eps)
    return scaled * (1 if weight is None else weight) + (0 if bias is None else bias), None, None


def _squeeze(x: Any, dim: Any = None) -> Any:
    return jnp.squeeze(x, dim) if dim is None or x.shape[dim] == 1 else x


OPERATORS: dict[str, Callable[..., Any]] = {
    "addmm": lambda bias, a, b: a @ b + bias,
    "mm": jnp.matmul,
    "mv": jnp.matmul,
    "t": jnp.transpose,
    "view": jnp.reshape,
    "_unsafe_view": jnp.reshape,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "select": lambda x, dim, index: jax.lax.index_in_dim(x, index, dim, keepdims=False),
    "cat": lambda parts, dim=0: jnp.concatenate(parts, dim),
    "detach": jax.lax.stop_gradient,
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": jnp.negative,
    "pow": lambda a, b: a**b,
    "exp": jnp.exp,
    "mean": lambda x, dim=None, keepdim=False: x.mean(tuple(dim) if dim else None, keepdims=keepdim),
    "sum": lambda x, dim=None, keepdim=False: x.sum(tuple(dim) if dim else None, keepdims=keepdim),
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "native_layer_norm": _layer_norm,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "nll_loss_forward": _log_loss,
    "binary_cross_entropy_with_logits": _logit_loss,
    "mse_loss": lambda output, target, reduction=MEAN: _reduced((output - target) ** 2, reduction),
}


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
