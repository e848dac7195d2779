"""Where a site keeps a method's memory, such as its control, between exchanges."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from fedkeel import storage

ABANDONED_DAYS = 60


class MemoryStore:
    """A site's versions on disk, as FOLDER/RUN/SESSION-NUMBER, so that they outlast its process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def read(self, run: str, version: str) -> bytes:
        return (self.folder / _plain(run) / _plain(version)).read_bytes()

    def write(self, run: str, version: str, content: bytes) -> None:
        folder = self.folder / _plain(run)
        folder.mkdir(exist_ok=True)
        storage.write(folder / _plain(version), content, private=True)

    def keep_only(self, run: str, versions: Sequence[str], session: str, number: int) -> None:
        """Do as request `number` says. It may be an old one, so what came after it stays."""
        folder = self.folder / _plain(run)
        for path in folder.glob("*"):
            made_in, _, made_by = path.name.partition("-")
            if path.name not in versions and not (made_in == session and int(made_by) >= number):
                path.unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()  # if it is empty

    def drop_abandoned(self) -> None:
        for folder in self.folder.iterdir():
            if time.time() - folder.stat().st_mtime > ABANDONED_DAYS * 24 * 3600:
                shutil.rmtree(folder)


def _plain(name: str) -> str:
    """Names come from the analyst, so none may lead out of the folder."""
    if not (name.isascii() and name.replace("-", "").isalnum()):
        raise ValueError("not the name of a run or a version")
    return name
