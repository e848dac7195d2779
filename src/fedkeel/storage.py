"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is on the disk. On any error the earlier one stays.

    Only its owner can read a `private` file. Any other keeps the permissions of the file that it replaces.
    """
    target = Path(path)
    if target.exists() and not target.is_file():  # a pipe or a device, such as /dev/stdout
        with target.open("wb") as stream:
            yield stream
        return
    target = target.resolve()  # a link keeps pointing at the file
    mode = 0o600 if private else target.stat().st_mode & 0o777 if target.exists() else 0o666
    draft = target.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno:  # name the file that the user knows
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], content: bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(content)
