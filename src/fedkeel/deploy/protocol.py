"""What the analyst and a site send each other: an envelope, and in it a body that `wire` has encoded."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

import fedkeel
from fedkeel.engines.federation import Recipe
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import Reduction, by_field
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.methods.base import Method
from fedkeel.vector import Vector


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
    """Of a request, what is asked for. Of a reply: "answer", "refusal" (it broke a guard) or "failure"."""
    body: bytes = field(default=b"", repr=False)
    data: str = ""
    """The seal of the site's file: in a reply the present one, and in a request the one expected."""
    reasons: tuple[str, ...] = ()
    """Why a reply holds no answer."""
    version: str = field(default_factory=lambda: fedkeel.__version__)

    def pack(self) -> bytes:
        header = dict(vars(self))
        body = header.pop("body")
        return json.dumps(header).encode() + b"\n" + body

    @classmethod
    def unpack(cls, payload: bytes) -> "Envelope":
        line, _, body = payload.partition(b"\n")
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


class Ask(NamedTuple):
    """Run `task.client(source, *message)` on each hospital's source, and merge the replies."""

    task: Task
    client: str
    message: tuple[Any, ...]


class Build(NamedTuple):
    """Build each hospital's part of a problem, and say what it is like."""

    recipe: Recipe


class Built(NamedTuple):
    hospitals: list[str]
    """Those that have rows."""
    rows: list[int]
    sizes: list[Any]
    start: Vector | None
    buffers: list[Any]
    about: Any


class Memory(NamedTuple):
    """Which of a site's memories an exchange starts from.

    Each exchange leaves a new version, named after its request. The analyst commits that version
    by naming it next time, so a reply that was lost, late or discarded changes nothing.
    """

    run: str
    versions: dict[str, str]
    """By hospital; none for one that has not taken part."""
    keep: list[str]
    """Every version that may still be named, also by a checkpoint."""


class Exchange(NamedTuple):
    """One exchange of a run. `work` is encoded apart, since only the problem knows the model's structure."""

    recipe: Recipe
    indices: dict[str, int]
    """The hospitals that take part, each with its place in the whole problem."""
    total_size: float
    """Of all clients. A site works out its hospitals' weights itself."""
    memory: Memory | None
    work: Any


class Work(NamedTuple):
    task: Task
    client: str
    message: tuple[Any, ...]
    key: Any
    buffers: list[Any]
    method: Method | None
    """For the first memory; None where there is none."""


class Release(NamedTuple):
    """The session is over: of these runs' memories, keep only the versions listed."""

    keep: dict[str, list[str]]


def bound(task: Task, name: str) -> ClientFunction:
    """The client function that a request names. No other attribute of a task can be called from outside."""
    client = getattr(task, name)
    task_and_name(client)
    return client


def version_name(session: str, number: int) -> str:
    return f"{session}-{number}"


def fields_reduced_by(reply: Any, *ways: Reduction) -> list[Any]:
    """The values in those fields of a reply, as a flat list."""
    return jax.tree.leaves(by_field(lambda how, value: value if how in ways else None, reply))


def printable(text: str) -> str:
    """Text from the other side, made harmless to a terminal and to a log's layout."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
