"""Convolution kernels with their channels last, the layout in which a CPU takes local steps quickest."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fedkeel.problems.pytorch.network import Replica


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
