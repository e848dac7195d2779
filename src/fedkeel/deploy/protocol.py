"""What the analyst and a site send each other: an envelope, and in it a body that `wire` has encoded."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import fedkeel
from fedkeel.engines.federation import Recipe
from fedkeel.errors import InputError
from fedkeel.exchange.pieces import Buffer, Pieces
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.methods.base import Method
from fedkeel.privacy.budget import Balance
from fedkeel.privacy.roster import Member

LINE_UNIT = 256
"""An envelope's line is padded to this, so that a body's arrays are aligned, and alike for every site."""


class Malformed(InputError):
    """Bytes that are no message of fedkeel's."""


@dataclass(frozen=True)
class Envelope:
    """One line of JSON that any version can read, then the body."""

    session: str
    """Random, and new each time that an analyst connects."""
    number: int
    """Counts the session's requests. A reply repeats both."""
    kind: str
    """Of a request, what is asked for. Of a reply: "answer", "refusal" (it broke a guard), "failure", or
    "stranger" (the site does not have this session's keys, as after a restart)."""
    body: Any = field(default=b"", repr=False)
    """A `Buffer`, or on its way out `Pieces`."""
    data: str = ""
    """The seal of the site's file: in a reply the present one, and in a request the one expected."""
    reasons: tuple[str, ...] = ()
    """Why a reply holds no answer."""
    version: str = field(default_factory=lambda: fedkeel.__version__)

    def pieces(self) -> Pieces:
        header = dict(vars(self))
        body = header.pop("body")
        line = json.dumps(header).encode()
        return Pieces(line + b" " * (-(len(line) + 1) % LINE_UNIT) + b"\n", body)

    def pack(self) -> bytes:
        return bytes(self.pieces())

    @classmethod
    def unpack(cls, payload: Buffer) -> "Envelope":
        """The body of a buffer other than `bytes` is a view of it."""
        end = found.start() if (found := re.search(b"\n", payload)) else len(payload)
        line = bytes(payload[:end])
        body = (payload if isinstance(payload, bytes) else memoryview(payload))[end + 1 :]
        try:
            header = json.loads(line)
            session, kind, data, version = (
                printable(header[k]) for k in ("session", "kind", "data", "version")
            )
            reasons = tuple(map(printable, header["reasons"]))
            if not re.fullmatch(r"[0-9A-Za-z]{1,64}", session):  # it names files at a site
                raise ValueError(session)
            return cls(session, int(header["number"]), kind, body, data, reasons, version)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise Malformed("the message is malformed") from None


class Hello(NamedTuple):
    """Opens a session."""


class Greeting(NamedTuple):
    member: Member
    adds: bool
    """Whether the site takes part in secure sums."""
    roster: list[str]
    """The sites with which it has agreed to add, if it has answered before."""
    budget: Balance | None = None
    """What is left for private requests."""


class Meeting(NamedTuple):
    """The sites of this session's secure sums."""

    members: list[Member]


class Memory(NamedTuple):
    """Which of the sites' memories an exchange starts from.

    Each exchange leaves a new version, named after its request. The analyst commits that version
    by naming it next time, so a reply that was lost, late or discarded changes nothing.
    """

    run: str
    versions: dict[str, str]
    """By hospital; none for one that has not taken part."""
    keep: list[str]
    """The versions that a checkpoint names."""
    resting: Sequence[str] = ()
    """Those of the hospitals that do not take part."""


class Run(NamedTuple):
    """Whose rows a round or an evaluation works on."""

    recipe: Recipe
    indices: dict[str, int]
    """The hospitals that take part, each with its place in the whole problem."""
    total_size: float
    """Of all clients. A site works out its hospitals' weights itself."""
    memory: Memory | None


class Work(NamedTuple):
    """A `Request` as it travels."""

    task: Task
    client: str
    message: tuple[Any, ...]
    key: Any = None
    buffers: Sequence[Any] = ()
    method: Method | None = None
    """For the first memory; None where there is none."""

    @property
    def function(self) -> ClientFunction:
        """No other attribute of a task than a client function can be called from outside."""
        client = getattr(self.task, self.client)
        task_and_name(client)
        return client


class Call(NamedTuple):
    """Every request for a figure. All sites are sent the same bytes, on which their masks depend."""

    work: Any
    """Encoded apart, as only the site knows a model's structure. `Pieces` arrive as an array of bytes."""
    run: Run | None = None
    """None for a request to the sites' tables."""
    dry: bool = False
    """Whether the sites only say if they would answer."""
    only: str | None = None
    """The one site that need reply, where each would say the same."""
    meeting: str = ""
    """The digest of the `Meeting` that it relies on."""
    present: Sequence[str] = ()
    """The sites whose replies are added."""
    jointly: bool = False
    """Whether the sites judge a model's steepness together, as one of them could not alone."""
    steps: list[int] | None = None
    """For a model's arrays; see `privacy.shares`."""


class Withheld(NamedTuple):
    """Sent in place of a reply that would have been read apart."""

    cause: str
    blank: Any
    """The reply's form, with NaN for every value."""


class Farewell(NamedTuple):
    """The session is over: of these runs' memories, keep only the versions listed."""

    keep: dict[str, list[str]]


def digest(body: Buffer) -> str:
    return hashlib.sha256(body).hexdigest()


def version_name(session: str, number: int) -> str:
    return f"{session}-{number}"


def printable(text: str) -> str:
    """Text from the other side, made harmless to a terminal and to a log's layout."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
