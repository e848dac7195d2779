"""How the process of a site that trains takes memory from glibc."""

import contextlib
import ctypes
import sys

from fedkeel.exchange.spill import LEAST_BYTES

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
THRIFTY, USUAL = 2**20, 2**25
"""The bytes from which an array has pages of its own. glibc would come to the second by itself."""


def suit(model_bytes: int = LEAST_BYTES) -> None:
    """With a large model, or one not yet built, each large array goes back to the system once it is freed.

    Otherwise the gaps that they leave hold up to two more copies of it. It slows training by about a tenth.
    """
    if sys.platform == "linux":
        threshold = THRIFTY if model_bytes >= LEAST_BYTES else USUAL
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, threshold)
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2 * threshold)
