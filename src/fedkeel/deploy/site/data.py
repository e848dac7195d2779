"""A site's data, read again when its file changes."""

import hashlib
import hmac
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedkeel.deploy.credentials import write_private


class SiteData:
    """`read()` gives a source for each hospital from `path`, a file or a folder.

    `folder` holds what must outlast the process: the log, keys, and what runs and the guard remember.
    """

    def __init__(
        self, path: Path, read: Callable[[], Mapping[str, Any]], folder: Path, settings: str
    ) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path, self.read, self.folder, self.settings = path.absolute(), read, folder.resolve(), settings
        if not (key := folder / "seal.key").exists():
            write_private(key, secrets.token_hex(32))
        self.secret = key.read_bytes()
        self.sources: Mapping[str, Any] = {}
        self.seal = ""
        """Changes with the data. It is keyed, so the analyst cannot test a guess against it."""
        self._stamp: object = None

    def refresh(self) -> None:
        files = self._files()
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

    def _files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        found = filter(Path.is_file, self.path.resolve().rglob("*"))
        return sorted(file for file in found if self.folder not in file.parents and file.suffix != ".pyc")
