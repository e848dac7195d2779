"""The sites of a secure sum: who they are, who masks with whom, and who may be absent together."""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedkeel.privacy.limits import Limits

LEAST_SITES = 3
"""In a sum of two, each site could tell the other's reply."""
NEIGHBOURS = 32


class Member(NamedTuple):
    """What a site says of itself for one session, signed with its own lasting key."""

    name: str
    hospitals: tuple[str, ...]
    identity: str
    """Its public Ed25519 key, in hex."""
    key: str
    """Its public X25519 key for this session, in hex."""
    limits: Limits
    signature: str = ""

    def _statement(self) -> bytes:
        return json.dumps(["fedkeel member", *self[:-1]]).encode()

    def signed(self, identity: Ed25519PrivateKey) -> "Member":
        return self._replace(signature=identity.sign(self._statement()).hex())

    @property
    def genuine(self) -> bool:
        try:
            identity = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.identity))
            identity.verify(bytes.fromhex(self.signature), self._statement())
        except (InvalidSignature, ValueError):
            return False
        return True


def fingerprint(identities: dict[str, str]) -> str:
    """Of the sites' names and lasting keys, for their operators to compare."""
    digest = hashlib.sha256(json.dumps(sorted(identities.items())).encode()).hexdigest()
    return "-".join(digest[start : start + 8] for start in range(0, 32, 8))


def groups(members: Sequence[Member]) -> list[list[str]]:
    """Fixed sets of sites that are in a sum or out of it together, so that no difference is one site's reply.

    Where all the sites of a set allow their own figures, each comes and goes alone.
    """
    ordered = sorted(members, key=lambda member: member.name)
    count = len(ordered) // LEAST_SITES
    fixed = [ordered[i * len(ordered) // count : (i + 1) * len(ordered) // count] for i in range(count)]
    found: list[list[str]] = []
    for group in fixed:
        names = [member.name for member in group]
        found += [[name] for name in names] if all(m.limits.own_figures for m in group) else [names]
    return found


def neighbours(name: str, present: Collection[str]) -> list[str]:
    """All the others or, among many, the nearest on a ring."""
    ring, reach = sorted(present), NEIGHBOURS // 2
    place = ring.index(name)
    return sorted({ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)} - {name})
