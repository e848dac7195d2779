"""A message between the coordinator and a site: one line of JSON that any version can read, then a body."""

import json
from dataclasses import dataclass, field

import fedkeel
from fedkeel.errors import InputError


class Malformed(InputError):
    """Bytes that are no message of fedkeel's."""


@dataclass(frozen=True)
class Envelope:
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
            if not (
                session.isascii() and session.isalnum() and len(session) <= 64
            ):  # it names files at a site
                raise ValueError(session)
            return cls(session, int(header["number"]), kind, body, data, reasons, version)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise Malformed("the message is malformed") from None


def printable(text: str) -> str:
    """Text from the other side, made harmless to a terminal and to a log's layout."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
