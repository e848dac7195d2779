"""Bytes that lie in several places, so that a message need not be a second copy of a model."""

from __future__ import annotations

import bisect
import itertools

Buffer = bytes | bytearray | memoryview


class Pieces:
    """It views its buffers, which must not change while it is in use."""

    def __init__(self, *parts: Buffer | Pieces) -> None:
        self.views: list[memoryview] = [
            view
            for part in parts
            for view in (part.views if isinstance(part, Pieces) else [memoryview(part)])
        ]
        self._starts = [0, *itertools.accumulate(map(len, self.views))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.views)

    def read(self, start: int, stop: int) -> bytes:
        places = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        held = ((self.views[i], self._starts[i]) for i in places if i < len(self.views))
        return b"".join(view[max(start - first, 0) : stop - first] for view, first in held)
