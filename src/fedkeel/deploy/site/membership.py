"""A site's place in secure sums: its lasting key, its roster, and each session's keys."""

import json
import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedkeel import storage
from fedkeel.deploy.protocol import Call, Envelope, Greeting, Meeting, digest
from fedkeel.errors import InputError
from fedkeel.privacy.limits import Limits, Refusal
from fedkeel.privacy.masks import Keys
from fedkeel.privacy.pool import Pool, SecurePool
from fedkeel.privacy.roster import LEAST_SITES, Member, fingerprint, groups

FORMAT = 1
MOST_SESSIONS = 8

console = logging.getLogger("fedkeel")


class Stranger(Exception):
    """The site does not have what a message relies on, so the analyst must meet it again."""


@dataclass
class Session:
    keys: Keys
    meeting: str = ""
    groups: list[list[str]] = field(default_factory=list)
    admitted: dict[object, object] = field(default_factory=dict)
    """What the guard has let pass since the meeting, which is the same at every site."""


class Membership:
    """Its key and its roster are in `folder`.

    Args:
        secure: whether the site answers only within secure sums. None joins them once they are offered.
        approved: the fingerprint of the roster that the operator accepts; by default the first offered.
    """

    def __init__(
        self, name: str, folder: Path, limits: Limits, secure: bool | None, approved: str | None
    ) -> None:
        self.name, self.limits, self.secure, self.approved = name, limits, secure, approved
        self.path = folder / "roster.json"
        self.roster: dict[str, str] = {}
        if self.path.exists():
            stored = json.loads(self.path.read_bytes())
            if stored["format"] != FORMAT:
                raise InputError(f"{self.path} has format {stored['format']}; upgrade fedkeel")
            self._identity = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(stored["key"]))
            self.roster = stored["roster"]
        else:
            self._identity = Ed25519PrivateKey.generate()
            self._save()
        self.identity = self._identity.public_key().public_bytes_raw().hex()
        self.sessions: OrderedDict[str, Session] = OrderedDict()
        self._admitted_alone: dict[object, object] = {}

    def _save(self) -> None:
        content = {"format": FORMAT, "key": self._identity.private_bytes_raw().hex(), "roster": self.roster}
        storage.write(self.path, json.dumps(content, indent=2).encode(), private=True)

    def forget(self) -> None:
        self.sessions.clear()
        self._admitted_alone.clear()

    def require_new(self, request: Envelope) -> Session:
        """The session of a message whose number no mask has used."""
        session = self.sessions.get(request.session)
        if session is None or request.number <= session.keys.last_number:
            raise Stranger
        return session

    def greet(self, session: str, hospitals: Sequence[str]) -> Greeting:
        if session not in self.sessions:
            self.sessions[session] = Session(Keys(self.name))
            if len(self.sessions) > MOST_SESSIONS:
                self.sessions.popitem(last=False)
        roster = list(self.roster) if self.approved in (None, fingerprint(self.roster)) else []
        return Greeting(self._member(session, hospitals), self.secure is not False, roster)

    def _member(self, session: str, hospitals: Sequence[str]) -> Member:
        key = self.sessions[session].keys.public
        return Member(self.name, tuple(hospitals), self.identity, key, self.limits).signed(self._identity)

    def meet(
        self, request: Envelope, meeting: Meeting, hospitals: Sequence[str], entry: dict[str, str]
    ) -> None:
        if request.session not in self.sessions:
            raise Stranger
        members = {member.name: member for member in meeting.members}
        identities = {name: member.identity for name, member in members.items()}
        offered = fingerprint(identities)
        entry["roster"] = f"{offered}: {', '.join(members)}"
        own = members.get(self.name)
        if (
            own is not None
            and own.identity == self.identity
            and own != self._member(request.session, hospitals)
        ):
            raise Stranger
        if own is None or own.identity != self.identity:
            raise Refusal("the roster does not hold its own key")
        if len(set(identities.values())) < LEAST_SITES:
            raise Refusal(f"a secure sum needs {LEAST_SITES} sites")
        expected = self.approved or (fingerprint(self.roster) if self.roster else offered)
        if offered != expected:
            changed = (
                sorted(name for name, _ in identities.items() ^ self.roster.items()) if self.roster else []
            )
            raise Refusal(
                f"the roster is {offered}, not the {expected} that it accepted"
                + (f"; it differs in {', '.join(dict.fromkeys(changed))}" if changed else "")
                + ". Its operator must confirm the new one with the other sites' operators, and join with "
                "--roster FINGERPRINT"
            )
        # Those that it masks with are checked as they are used. These decide when it may be shown apart.
        group = next(group for group in groups(meeting.members) if self.name in group)
        if forged := [name for name in group if not members[name].genuine]:
            raise Refusal(f"the key that it was sent for {forged[0]} is not signed by that site")
        session = self.sessions[request.session]
        session.keys.members, session.meeting, session.admitted = members, digest(request.body), {}
        session.groups = groups(meeting.members)

    def pool(
        self, request: Envelope, call: Call, hospitals: Sequence[str]
    ) -> tuple[Pool, dict[object, object]]:
        """The sites with which this request is answered, and what their guards have let pass."""
        if self.secure is False or self.name not in call.present:
            if self.secure or (self.secure is None and self.roster):
                raise Refusal(
                    f"it answers only within a secure sum, which needs {LEAST_SITES} sites; "
                    "to answer alone, it would have to join with --no-secure-sums"
                )
            return Pool(self.name, {self.name: hospitals}, self.limits, request.body), self._admitted_alone
        session = self.require_new(request)
        if not session.meeting or session.meeting != call.meeting:
            raise Stranger
        members = session.keys.members
        present = set(call.present)
        for group in session.groups:
            if 0 < len(absent := [name for name in group if name not in present]) < len(group):
                raise Refusal(
                    f"a sum without {', '.join(absent)} would show that site's reply by subtraction; "
                    f"{', '.join(group)} are in a sum or out of it together"
                )
        if not call.dry:
            self._accept({name: member.identity for name, member in members.items()})
        own = next(group for group in session.groups if self.name in group)
        pool = SecurePool(session.keys, sorted(present), own, request.number, request.body)
        pool.jointly = call.jointly
        return pool, session.admitted

    def _accept(self, identities: dict[str, str]) -> None:
        if identities != self.roster:
            if self.roster and self.approved is None:  # another session has come first
                raise Stranger
            self.roster = identities
            self._save()
            console.info("it adds with %s: roster %s", ", ".join(identities), fingerprint(identities))
