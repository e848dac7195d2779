"""Which version of each site's memory counts, now and in each checkpoint."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from fedkeel.deploy.protocol import Memory, version_name

SAVES_KEPT = 2  # a run falls back on the save before a damaged one


class Versions:
    """The analyst's record for one run: by client, the request whose memory counts."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(8)  # so a new run never meets an old one's memory
        self.committed: dict[int, str] = {}
        self.proposed: dict[int, str] = {}
        self.saves: list[dict[int, str]] = []
        self.saving: dict[int, str] = {}  # in a save that may or may not have reached the disk

    def for_request(self, indices: Mapping[str, int]) -> Memory:
        versions = {name: self.committed[index] for name, index in indices.items() if index in self.committed}
        resting = {self.committed[index] for index in self.committed.keys() - indices.values()}
        return Memory(self.run, versions, self.checkpointed(), sorted(resting))

    def checkpointed(self) -> list[str]:
        return sorted({version for save in (self.saving, *self.saves) for version in save.values()})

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
