"""Convolution kernels with their channels last, the layout in which a CPU takes local steps quickest."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fedkeel.problems.pytorch.network import Replica
from fedkeel.problems.pytorch.translate import Dispatch

CHANNEL_BLOCK = 16  # the floats of one AVX-512 register


class UsualConvolutions(Dispatch):
    """Refuses all but the convolutions of the usual image models.

    With channels last, oneDNN writes out of bounds on some others, which ends the process. PyTorch 2.13 does
    so in the gradient of a strided 1 × 1 convolution of 8 channels.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.convolution.default and args[0].ndim == 4 and not _is_usual(*args):
            raise NotImplementedError
        return function(*args, **(kwargs or {}))


def _is_usual(image: torch.Tensor, kernel: torch.Tensor, _: Any, *settings: Any) -> bool:
    (stride, padding, dilation, transposed, _, groups), (out, in_, height, width) = settings, kernel.shape
    square = height == width and height in (1, 3, 5, 7) and max(padding) <= height // 2
    plain = set(stride) in ({1}, {2}) and max(dilation) == 1 and not transposed
    depthwise = in_ == 1 and groups == out and height > 1
    whole_blocks = height > 1 or max(stride) == 1 or in_ % CHANNEL_BLOCK == 0
    return square and plain and (groups == 1 or depthwise) and whole_blocks


def kernels(replica: Replica) -> list[int]:
    """The places among its parameters of the image convolutions' weights that have the usual layout."""
    weights = {id(part.weight) for part in replica.module.modules() if isinstance(part, nn.Conv2d)}
    return [at for at, p in enumerate(replica.parameters) if id(p) in weights and p.is_contiguous()]


@contextlib.contextmanager
def channels_last(replica: Replica, places: Sequence[int]) -> Iterator[None]:
    """Their memory is only read with other strides, so values must be loaded on entry, and again after it."""

    def lay_out(layout: torch.memory_format) -> None:
        for at in places:
            value = replica.values[at]
            strides = torch.empty(value.shape, device="meta", memory_format=layout).stride()
            replica.parameters[at].data = replica.values[at] = value.as_strided(value.shape, strides)

    lay_out(torch.channels_last)
    try:
        yield
    finally:
        lay_out(torch.contiguous_format)
