"""Arrays as large as a model that are used once a round, kept in a temporary file and worked on in pieces."""

import mmap
import tempfile
from collections.abc import Iterator

import numpy as np

PIECE = 2**15
LEAST_BYTES = 2**25
PIECES_HELD = 32


def spilled(array: np.ndarray) -> np.ndarray:
    """A flat array on disk, if it is large and there is room."""
    if array.nbytes < LEAST_BYTES or array.dtype == object:
        return array
    try:
        with tempfile.TemporaryFile() as file:
            file.write(array.data)  # in full, as a mapping that later meets a full disk ends the process
            file.flush()
            return np.ndarray(array.shape, array.dtype, mmap.mmap(file.fileno(), array.nbytes))
    except OSError:
        return array


def pieces(array: np.ndarray) -> Iterator[slice]:
    """Of a flat array. Those of a spilled one leave the process's memory again."""
    for number, start in enumerate(range(0, len(array), PIECE), 1):
        yield slice(start, start + PIECE)
        if number % PIECES_HELD == 0 and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            array.base.madvise(mmap.MADV_DONTNEED)
