"""Saves of a run in a folder: atomic, checksummed, versioned and without pickle."""

from __future__ import annotations

import hashlib
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel import storage
from fedkeel.errors import InputError
from fedkeel.exchange import wire
from fedkeel.exchange.pieces import Pieces
from fedkeel.exchange.spill import chunks
from fedkeel.vector import Vector

FORMAT = 2
MAGIC = b"fedkeel checkpoint"
KEPT = 2
LEAST_SECONDS = 30
SAVING_SHARE = 0.03  # of the run's time, when no interval is given


class Checkpoints:
    """A file is the line `MAGIC FORMAT SHA-256`, then a `wire` message: a dict with the run's `identity`."""

    def __init__(
        self, folder: str | os.PathLike[str], every: int | None, identity: dict[str, str], model: Vector
    ) -> None:
        self.folder, self.every, self.identity, self.model = made_folder(folder), every, identity, model
        self._next_time = time.monotonic() + LEAST_SECONDS
        self._damaged: list[Path] = []

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("round-*.fedkeel"), reverse=True)

    def load(self, begins_alike: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        """The newest whole save, or None if there is none.

        Format 1 knew a table, or real sites, by figures that are no longer computed. `begins_alike` tells
        from such a save's content whether it is of this problem.
        """
        for path in self._files():
            with path.open("rb") as file:
                header = file.readline().removesuffix(b"\n")
                body = np.fromfile(file, np.uint8).data  # writable, so that large arrays are views of it
            *magic, version, digest = header.rsplit(b" ", 2) if header.count(b" ") >= 2 else (b"", b"", b"")
            if magic != [MAGIC] or not version.isdigit() or digest != _digest(Pieces(body)):
                warnings.warn(
                    f"{path} is damaged; going back to the save before it, or to the start", stacklevel=2
                )
                self._damaged.append(path)
                continue
            if int(version) > FORMAT:
                raise InputError(
                    f"{path} has format {int(version)}, and this fedkeel reads 1 to {FORMAT}; upgrade fedkeel"
                )
            # The identity has its own message, since another method's state may not even decode here.
            identity, content = wire.decode(body)
            identity.pop("engine", None)  # format 1 named it
            other = [
                name for name in self.identity | identity if identity.get(name) != self.identity.get(name)
            ]
            if not other or (int(version), other) == (1, ["problem"]):
                saved = wire.decode(content.data, self.model)
                if not other or begins_alike(saved):
                    return saved
            raise InputError(
                f"the checkpoint in {self.folder} is of a run with another {other[0]}; "
                "repeat that call to continue it, or give another folder"
            )
        return None

    def rounds_to_next(self, done: int, most: int) -> int:
        return most if self.every is None else min(most, self.every - done % self.every)

    def due(self, done: int) -> bool:
        return time.monotonic() >= self._next_time if self.every is None else done % self.every == 0

    def save(self, content: dict[str, Any]) -> bool:
        """Write a save, and say if it reached the disk. If not, earlier saves stay and the run goes on."""
        began = time.monotonic()
        body = wire.in_pieces((self.identity, wire.in_pieces(content, self.model)))
        try:
            with storage.replacing(self.folder / f"round-{content['round']:010d}.fedkeel") as file:
                file.write(b"%s %d %s\n" % (MAGIC, FORMAT, _digest(body)))
                file.writelines(chunks(body))
                while self._damaged:  # so that they do not count among the saves kept
                    self._damaged.pop().unlink(missing_ok=True)
        except OSError as error:
            warnings.warn(f"round {content['round']} was not saved in {self.folder}: {error}", stacklevel=2)
            return False
        finally:
            ended = time.monotonic()
            self._next_time = ended + max(LEAST_SECONDS, (ended - began) / SAVING_SHARE)
        for old in self._files()[KEPT:]:
            old.unlink()
        return True


def made_folder(folder: str | os.PathLike[str]) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise InputError(f"checkpoint must name a folder to save in, not {folder!r}: {error}") from None
    return Path(folder)


def _digest(body: Pieces) -> bytes:
    sha = hashlib.sha256()
    for chunk in chunks(body):
        sha.update(chunk)
    return sha.hexdigest().encode()
