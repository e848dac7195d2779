"""Turns at PyTorch's choice of attention kernels, which holds for all threads at once.

The fused kernels have no second derivative, so a Hessian-vector product needs the plain ones. Without turns,
one client's product would change how another's steps round, or lose its own setting to another's exit.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch.nn.attention import SDPBackend, sdpa_kernel


class AttentionKernels:
    def __init__(self) -> None:
        self._entry, self._idle, self._users = threading.Lock(), threading.Condition(), 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @contextlib.contextmanager
    def fused(self) -> Iterator[None]:
        """A turn that any number of threads share."""
        with self._entry, self._idle:
            self._users += 1
        try:
            yield
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify()

    @contextlib.contextmanager
    def plain(self) -> Iterator[None]:
        """A turn for one thread alone."""
        with self._entry:
            with self._idle:
                self._idle.wait_for(lambda: not self._users)
            with sdpa_kernel(SDPBackend.MATH):
                yield
