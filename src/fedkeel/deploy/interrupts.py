"""Making Ctrl-C end a command cleanly, whatever a library is in the middle of."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def heeding_ctrl_c() -> Iterator[None]:
    """Repeat an interrupt that Python dropped.

    One that arrives during garbage collection is raised in JAX's callback there, and is only printed.
    """
    previous = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            previous(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous


@contextlib.contextmanager
def postponing_ctrl_c() -> Iterator[None]:
    """Hold a first interrupt until the block ends.

    Raised inside an HTTP client or a pool of threads, it can leave a lock held that closing then waits for.
    """
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, usual) is usual:
            raise KeyboardInterrupt
