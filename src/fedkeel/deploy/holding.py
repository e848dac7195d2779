"""A site's data, read again when its file changes."""

import hashlib
import hmac
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


class Holding:
    """`read()` gives a source for each hospital from `path`, a file or a folder."""

    def __init__(
        self, path: Path, read: Callable[[], Mapping[str, Any]], secret: bytes, settings: str = ""
    ) -> None:
        self.path, self.read, self.secret, self.settings = path, read, secret, settings
        self.sources: Mapping[str, Any] = {}
        self.seal = ""
        """Changes with the data. It is keyed, so the coordinator cannot test a guess against it."""
        self._stamp: object = None

    def refresh(self) -> None:
        files = sorted(filter(Path.is_file, self.path.rglob("*"))) if self.path.is_dir() else [self.path]
        stamp = [(file, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
        if stamp == self._stamp:
            return
        seal = hmac.new(self.secret, self.settings.encode(), "sha256")
        for file in files:
            with file.open("rb") as stream:
                seal.update(hashlib.file_digest(stream, "sha256").digest())
        if seal.hexdigest() != self.seal:
            self.seal, self.sources = seal.hexdigest(), {}
        self.sources = self.sources or self.read()
        self._stamp = stamp
