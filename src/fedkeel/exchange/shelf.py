"""Large messages that wait their turn in temporary files, so that many of them take no memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable

from fedkeel.exchange.pieces import Buffer

LEAST_BYTES = 2**19
FILE_BYTES = 2**28
"""A file takes no more once it holds this much, and its room is freed with the last of its messages."""


class _File:
    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.lock, self.size = threading.Lock(), 0
        weakref.finalize(self, self.stream.close)

    def append(self, content: Buffer) -> int:
        """Where it starts."""
        with self.lock:
            start, left = self.stream.seek(self.size), memoryview(content)
            while left:
                left = left[self.stream.write(left) :]
            self.size += len(content)
        return start


class Shelved:
    def __init__(self, file: _File, content: Buffer) -> None:
        self._file, self._start, self._size = file, file.append(content), len(content)

    def read(self) -> bytearray:
        content = bytearray(self._size)
        with self._file.lock:
            self._file.stream.seek(self._start)
            left = memoryview(content)
            while count := self._file.stream.readinto(left):
                left = left[count:]
        if left:
            raise OSError("a temporary file has been cut short")
        return content


class Shelf:
    def __init__(self) -> None:
        self._latest: Callable[[], _File | None] = lambda: None

    def put(self, content: Buffer) -> Shelved | None:
        """None for what stays in memory, as it is small or the disk has no room."""
        if len(content) < LEAST_BYTES:
            return None
        try:
            file = self._latest()
            if file is None or file.size >= FILE_BYTES:
                file = _File()
                self._latest = weakref.ref(file)
            return Shelved(file, content)
        except OSError:
            return None
