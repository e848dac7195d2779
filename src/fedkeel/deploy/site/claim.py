"""One process to a site's folder. Two would each spend the same budget, and miss what the other released."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from fedkeel.errors import InputError

ENDING_SECONDS = 2.0  # for a process that has just been told to end


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The system gives the lock up however its process ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "lock", mode=0o600)
    try:
        lock.acquire(timeout=ENDING_SECONDS)
    except filelock.Timeout:
        raise InputError(f"another process is answering from {folder}; stop that one first") from None
    try:
        yield
    finally:
        lock.release()
