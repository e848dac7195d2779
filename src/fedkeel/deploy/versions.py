"""The sites' memory: which version of it the coordinator stands by, and where a site keeps the versions."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedkeel.deploy.requests import Memory

SAVES_KEPT = 2  # a run falls back on the save before a damaged one
ABANDONED_DAYS = 60


def version_name(session: str, number: int) -> str:
    return f"{session}-{number}"


class Versions:
    """The coordinator's record for one run: by client, the request whose memory counts."""

    def __init__(self, homes: Sequence[tuple[str, str]]) -> None:
        self.run = secrets.token_hex(8)  # so a new run never meets an old one's memory
        self.members: dict[str, list[int]] = {}
        for index, (site, _) in enumerate(homes):
            self.members.setdefault(site, []).append(index)
        self.committed: dict[int, str] = {}
        self.proposed: dict[int, str] = {}
        self.saves: list[dict[int, str]] = []
        self.saving: dict[int, str] = {}  # in a save that may or may not have reached the disk

    def for_request(self, site: str, indices: Mapping[str, int]) -> Memory:
        own = {
            hospital: self.committed[index] for hospital, index in indices.items() if index in self.committed
        }
        return Memory(self.run, own, self._named(site, [self.committed, self.saving, *self.saves]))

    def checkpointed(self, site: str) -> list[str]:
        return self._named(site, [self.saving, *self.saves])

    def _named(self, site: str, records: list[dict[int, str]]) -> list[str]:
        return sorted(
            {record[index] for record in records for index in self.members[site] if index in record}
        )

    def propose(self, clients: Iterable[int], session: str, number: int) -> None:
        self.proposed = dict.fromkeys(clients, version_name(session, number))

    def commit(self) -> None:
        self.committed.update(self.proposed)
        self.drop_proposals()

    def drop_proposals(self) -> None:
        self.proposed = {}

    def snapshot(self) -> dict[str, Any]:
        self.commit()
        self.saving = dict(self.committed)
        return {"run": self.run, "saves": [*self.saves, self.saving][-SAVES_KEPT:]}

    def saved(self) -> None:
        self.saves = [*self.saves, self.saving][-SAVES_KEPT:]

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.run, self.saves = snapshot["run"], snapshot["saves"]
        self.committed, self.proposed = dict(self.saves[-1]), {}


class Shelf:
    """A site's versions on disk, as FOLDER/RUN/SESSION-NUMBER, so that they outlast its process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def read(self, run: str, version: str) -> bytes:
        return (self.folder / _plain(run) / _plain(version)).read_bytes()

    def write(self, run: str, version: str, content: bytes) -> None:
        folder = self.folder / _plain(run)
        folder.mkdir(exist_ok=True)
        with (partial := folder / "partial").open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # the reply promises that this version exists
        partial.replace(folder / _plain(version))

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
    """Names come from the coordinator, so none may lead out of the folder."""
    if not (name.isascii() and name.replace("-", "").isalnum()):
        raise ValueError("not the name of a run or a version")
    return name
