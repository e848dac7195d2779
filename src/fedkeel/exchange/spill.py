"""Arrays as large as a model that are used once a round, kept in a temporary file and worked on in pieces."""

import contextlib
import ctypes
import mmap
import sys
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from fedkeel.exchange.pieces import Pieces

PIECE = 2**15
LEAST_BYTES = 2**25
PIECES_HELD = 32
CHUNK_BYTES = 2**22

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def spilled(array: np.ndarray) -> np.ndarray:
    """A flat array on disk, if it is large and there is room."""
    if array.nbytes < LEAST_BYTES or array.dtype == object:
        return array
    try:
        with tempfile.TemporaryFile() as file:
            file.write(array.data)  # in full, as a mapping that later meets a full disk ends the process
            file.flush()
            _mappings.add(mapping := mmap.mmap(file.fileno(), array.nbytes))
            return np.ndarray(array.shape, array.dtype, mapping)
    except OSError:
        return array


def pieces(array: np.ndarray) -> Iterator[slice]:
    """Of a flat array. Those of a spilled one leave the process's memory again."""
    for number, start in enumerate(range(0, len(array), PIECE), 1):
        yield slice(start, start + PIECE)
        if number % PIECES_HELD == 0:
            _evict(array.base)


def chunks(message: Pieces) -> Iterator[bytes]:
    """Its bytes, a few at a time. Those of spilled arrays leave the process's memory again."""
    for start in range(0, len(message), CHUNK_BYTES):
        yield message.read(start, start + CHUNK_BYTES)
        for mapping in list(_mappings):
            _evict(mapping)


def make_room(size: int) -> None:
    """Before a model of this many bytes is copied, hand freed memory back to the system.

    glibc keeps the gaps that a model's arrays leave, and yet takes new memory for those that do not fit.
    """
    if size >= LEAST_BYTES and sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


def _evict(mapping: object) -> None:
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
