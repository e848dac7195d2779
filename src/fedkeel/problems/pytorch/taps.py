"""The inputs and output gradients of a module's dense, convolution and embedding calls, row by row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedkeel.problems.clipping import ghost_pays, ghost_square, gram

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


class Call(NamedTuple):
    """One use of a trained weight."""

    weight: int
    bias: int | None
    """Their places among the trained arrays."""
    shape: torch.Size
    """Of the output."""
    function: Callable[..., Tensor]
    settings: tuple[Any, ...]
    """An embedding's padding index, or a convolution's arguments after the bias."""


class Taps(TorchFunctionMode):
    """Keeps each such call's input, and adds a zero to its output, whose gradient is then the output's.

    Args:
        places: of the arrays to watch, by the identity of their tensors.
        zeros: one for each call. Without them, the calls are only listed.
    """

    def __init__(self, places: Mapping[int, int], zeros: Iterator[Tensor] | None = None) -> None:
        super().__init__()
        self.places, self.zeros = places, zeros
        self.calls: list[Call] = []
        self.inputs: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) < 2 or id(args[1]) not in self.places or not _understood(function, args, kwargs):
            copied = function is functional.embedding and self.zeros is not None
            return (_indexed if copied else function)(*args, **kwargs)
        settings = (*args[2:], *kwargs.values())
        output = function(args[0], *(v.detach() if id(v) in self.places else v for v in args[1:]), **kwargs)
        bias = self.places.get(id(settings[0])) if settings else None
        settings = settings[:1] if function is functional.embedding else settings[1:]
        self.calls.append(Call(self.places[id(args[1])], bias, output.shape, function, settings))
        self.inputs.append(args[0].detach())
        return output if self.zeros is None else output + next(self.zeros)


def _indexed(indices: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """Under `vmap`, PyTorch's own embedding lets an index that is too large reach the next row's copy."""
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise NotImplementedError("these options are left to one row at a time")
    vectors = weight[indices]
    return (
        vectors
        if padding_idx is None
        else vectors.where((indices != padding_idx)[..., None], vectors.detach())
    )


def _understood(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if function is functional.embedding:
        plain = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
        return plain and len(args) == 2 and next(iter(kwargs), None) == "padding_idx"
    if function is functional.linear:
        return not kwargs and args[1].ndim == 2
    ungrouped = function in CONVOLUTIONS and len(args) == 7 and args[6] == 1
    return ungrouped and args[0].ndim == args[1].ndim and all(isinstance(v, tuple) for v in args[3:6])


class Dense(NamedTuple):
    """Each row's gradient of one array."""

    rows: Tensor

    def squares(self) -> Tensor:
        return torch.linalg.vector_norm(self.rows.reshape(len(self.rows), -1), dim=1).square()

    def total(self, scales: Tensor, like: Tensor) -> Tensor:
        return (scales @ self.rows.reshape(len(scales), -1)).view(like.shape)


class Outer(NamedTuple):
    """Each row's gradient as Σ_t outputs_t inputs_tᵀ. Both are (rows, positions, values)."""

    inputs: Tensor
    outputs: Tensor

    def squares(self) -> Tensor:
        return ghost_square(gram(self.inputs), gram(self.outputs))

    def total(self, scales: Tensor, like: Tensor) -> Tensor:
        scaled = self.outputs * scales[:, None, None]
        return (scaled.flatten(0, 1).T @ self.inputs.flatten(0, 1)).view(like.shape)


class Lookup(NamedTuple):
    """The same for an embedding, whose inputs are the indices of ones."""

    indices: Tensor
    outputs: Tensor

    def squares(self) -> Tensor:
        same = self.indices[:, :, None] == self.indices[:, None]
        return ghost_square(same.to(self.outputs.dtype), gram(self.outputs))

    def total(self, scales: Tensor, like: Tensor) -> Tensor:
        scaled = self.outputs * scales[:, None, None]
        return torch.zeros_like(like).index_add_(0, self.indices.flatten(), scaled.flatten(0, 1))


Gradients = Dense | Outer | Lookup


def gradients(
    calls: Sequence[Call], inputs: Sequence[Tensor], outputs: Sequence[Tensor], values: Sequence[Tensor]
) -> dict[int, Gradients]:
    """Those of the watched arrays, from each call's inputs and output gradients with the rows in front."""
    factors: dict[int, list[tuple[Tensor, Tensor]]] = {}
    biases: dict[int, Tensor] = {}
    for call, given, gradient in zip(calls, inputs, outputs, strict=True):
        pair = _factors(call, given, gradient.to(values[call.weight].dtype), values[call.weight])
        factors.setdefault(call.weight, []).append(pair)
        if call.bias is not None:
            biases[call.bias] = pair[1].sum(1) + biases.get(call.bias, 0)
    found: dict[int, Gradients] = {place: Dense(rows) for place, rows in biases.items()}
    for place, pairs in factors.items():
        a, b = pairs[0] if len(pairs) == 1 else (torch.cat(side, 1) for side in zip(*pairs, strict=True))
        if not a.is_floating_point():
            found[place] = Lookup(a, b)
        else:
            found[place] = Outer(a, b) if ghost_pays(a.shape[1], a.shape[2], b.shape[2]) else Dense(b.mT @ a)
    return found


def _factors(call: Call, given: Tensor, gradient: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(given)
    if call.function is functional.embedding:
        indices, (padding,) = given.reshape(rows, -1), call.settings
        gradient = gradient.reshape(rows, -1, weight.shape[1])
        return indices, gradient if padding is None else gradient * (indices != padding % len(weight))[
            ..., None
        ]
    given = given.to(weight.dtype)
    if call.function is functional.linear:
        return given.reshape(rows, -1, weight.shape[1]), gradient.reshape(rows, -1, len(weight))
    (strides, padding, dilations, _), kernel = call.settings, weight.shape[2:]
    patches = functional.pad(given, [side for pad in reversed(padding) for side in (pad, pad)])
    for axis, (size, stride, gap) in enumerate(zip(kernel, strides, dilations, strict=True), 3):
        patches = patches.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    patches = patches.movedim(2, 2 + len(kernel)).reshape(rows, -1, math.prod(weight.shape[1:]))
    return patches, gradient.movedim(2, -1).reshape(rows, -1, len(weight))
