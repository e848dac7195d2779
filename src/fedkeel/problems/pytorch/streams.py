"""A random stream for each thread, in place of the one generator that PyTorch gives a process.

Each thread has its own set of the dispatcher's keys. So the kernels here, which hang on a spare key, run only
within `own_stream`, and the rest of the user's program never meets them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# The one mode that nothing in PyTorch uses. CustomRNGKeyId counts as a backend, so it picks slower kernels.
KEY = "TESTING_ONLY_GenericMode"
DRAWING = [
    "_sample_dirichlet",
    "_standard_gamma",
    "bernoulli",
    "bernoulli_",
    "binomial",
    "cauchy_",
    "exponential_",
    "geometric_",
    "log_normal_",
    "multinomial",
    "normal",
    "normal_",
    "poisson",
    "random_",
    "randperm",
    "rrelu_with_noise",
    "rrelu_with_noise_",
    "uniform_",
]
"""The operators that have a CPU kernel which takes a generator. All other draws go through these."""

_KEY = torch._C._dispatch_key_parse(KEY)
_stream = threading.local()
_registering = threading.Lock()


@contextlib.contextmanager
def own_stream(seed: int, quick_masks: bool = False) -> Iterator[None]:
    """Within it, this thread draws what it would after `torch.manual_seed(seed)`, and moves no shared state.

    With `quick_masks`, dropout's masks are other ones, which take a quarter of the time to draw.
    """
    with _registering:
        _kernels()
    _stream.generator, _stream.quick_masks = torch.Generator().manual_seed(seed), quick_masks
    with torch._C._IncludeDispatchKeyGuard(_KEY):
        yield


def shared_generator() -> contextlib.AbstractContextManager[None]:
    """Within it, this thread draws from PyTorch's own generator again."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY))


@functools.cache
def _kernels() -> tuple[torch.library.Library, ...]:
    """They stay registered for as long as the libraries are held."""
    others, drawing = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY)
    for packet in (getattr(torch.ops.aten, name) for name in DRAWING):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            names = [argument.name for argument in operator._schema.arguments]
            if "generator" in names:
                drawing.impl(operator, functools.partial(_draw, operator, names), KEY)
    return others, drawing


def _draw(operator: Any, names: list[str], *positional: Any, **named: Any) -> Any:
    given = dict(zip(names, positional, strict=False)) | named
    with shared_generator():
        if given.get("generator") is None:
            if _stream.quick_masks and operator is torch.ops.aten.bernoulli_.float:
                return _mask(*positional)
            given["generator"] = _stream.generator
        return operator(**given)


def _mask(tensor: torch.Tensor, chance: float = 0.5) -> torch.Tensor:
    """PyTorch draws a double for each element, one at a time. NumPy gives two words of 32 bits at once."""
    seed = int(torch.randint(2**62, (), generator=_stream.generator))
    count = tensor.numel()
    words = np.random.SFC64(seed).random_raw((count + 1) // 2).view(np.uint32)[:count]
    coins = torch.from_numpy((words < round(chance * 2**32)).view(np.uint8))
    return tensor.copy_(coins.view(tensor.shape))
