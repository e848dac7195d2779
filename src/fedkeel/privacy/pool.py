"""The sites whose replies are added before anyone reads them, as one of them sees it.

A site's answer is a generator, since it may need totals on the way: `total = yield from pool.total(part)`.
Each yield is a message to the analyst, who adds the sites' messages and sends the sum back.
"""

import hashlib
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from fedkeel.privacy.counts import Keyed, Overfull
from fedkeel.privacy.limits import Declined, Limits
from fedkeel.privacy.masks import Keys
from fedkeel.privacy.shares import FIRST_CELLS, Flaw, Share, from_share, to_share

MOST_CELLS = FIRST_CELLS * 4**5  # room for some 200,000 short keys

Part = TypeVar("Part")
Result = TypeVar("Result")


class Masked(NamedTuple):
    """A site's message in a secure sum."""

    share: Share
    sealed: bool = False
    """Whether the sum is for the sites to read, and not for the analyst."""
    boxes: dict[str, str] | None = None
    """From the first site of a sealed sum: for each site, the key of the seal."""


class Continuation(NamedTuple):
    """The analyst's next message in a request: a sealed sum, or better steps for the reply."""

    total: Share | None = None
    boxes: dict[str, str] | None = None
    steps: list[int] | None = None


class Received(NamedTuple):
    continuation: Continuation
    number: int
    payload: bytes


Pooling = Generator[Any, Received, Result]


class Flawed(Exception):
    """A sum has no value."""

    def __init__(self, flaw: Flaw) -> None:
        super().__init__(flaw.value)
        self.flaw = flaw


class Pool:
    """A site that answers alone, so that its own sums are the totals."""

    def __init__(
        self, name: str, hospitals: Mapping[str, Sequence[str]], limits: Limits, payload: bytes
    ) -> None:
        self.name, self.hospitals, self.limits = name, hospitals, limits
        self.own_limits = limits
        self.group: Sequence[str] = [name]
        """The sites, itself among them, that are in every sum of which it is part."""
        self.complete = True
        """Whether every site of the roster is here."""
        self.jointly = False
        """Whether the sites judge a model's steepness together, which takes a trip."""
        self.context = hashlib.sha256(payload).digest()
        """A digest of all that the site has been sent in this request."""

    @property
    def secure(self) -> bool:
        return len(self.hospitals) > 1

    @property
    def speaks(self) -> bool:
        """Whether this site is the one that sends what all of them know."""
        return self.name == min(self.hospitals)

    def total(self, part: Part) -> Pooling[Part]:
        """The sum of every site's `part`, which only the sites learn. Raises `Flawed` if it has none."""
        yield from ()
        return part


class SecurePool(Pool):
    """`limits` are the strictest of its sites'."""

    def __init__(
        self, keys: Keys, present: Sequence[str], group: Sequence[str], number: int, payload: bytes
    ) -> None:
        members = [keys.members[name] for name in present]
        hospitals = {member.name: member.hospitals for member in members}
        super().__init__(keys.name, hospitals, Limits.strictest(m.limits for m in members), payload)
        self.keys, self.number, self.own_limits = keys, number, keys.members[keys.name].limits
        self.group, self.complete = group, len(present) == len(keys.members)

    def total(self, part: Part) -> Pooling[Part]:
        cells = FIRST_CELLS
        part = jax.tree.map(lambda leaf: Keyed(leaf) if isinstance(leaf, Counter) else leaf, part)
        while cells <= MOST_CELLS:
            share, boxes = self._masked(to_share(part, cells=cells)), None
            context = self.context + str(self.number).encode()
            if self.speaks:
                share, boxes = self.keys.sealed(share, self.hospitals, context)
            sent = yield from self._send(Masked(share, True, boxes))
            if sent.total is None or sent.boxes is None:
                raise Declined("it was not sent the sum that it waits for")
            whole = share._replace(words=sent.total.words)
            try:
                total = from_share(self.keys.opened(whole, min(self.hospitals), sent.boxes, context))
            except Overfull:
                cells *= 4
                continue
            if total.flaw:
                raise Flawed(total.flaw)
            return total.value
        raise Declined("the sites' columns have too many different values to be counted")

    def release(self, reply: Any, flaw: Flaw | None, steps: list[int] | None) -> Pooling[None]:
        """Add `reply` to the sum that the analyst reads, and again for as long as the steps do not suit."""
        addends = sum(map(len, self.hospitals.values()))
        while True:
            share = to_share(reply, steps=steps, flaw=flaw, addends=addends)
            sent = yield from self._send(Masked(self._masked(share).narrowed()))
            if steps is None or sent.steps is None:
                raise Declined("it has answered this request already")
            steps = sent.steps

    def _masked(self, share: Share) -> Share:
        return self.keys.masked(share, self.hospitals, self.number, self.context)

    def _send(self, message: Masked) -> Pooling[Continuation]:
        continuation, self.number, payload = yield message
        self.context = hashlib.sha256(self.context + bytes(payload)).digest()
        return continuation
