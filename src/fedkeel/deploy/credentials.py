"""A federation's three JSON files: the coordinator's roster, the analyst's pass and a site's invitation."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, Self
from urllib.parse import quote, urlsplit

from fedkeel import storage
from fedkeel.errors import InputError

NOT_ON_WINDOWS = re.compile(r"^(?=(CON|PRN|AUX|NUL|(COM|LPT)\d) *(\.|$)).", re.IGNORECASE)
"""The first letter of a device's name, whatever the extension."""


@dataclass(frozen=True)
class Credential:
    """Where the coordinator listens, and the only certificate authority to trust there."""

    KIND: ClassVar[str]
    FORMAT: ClassVar[int] = 1
    address: str
    authority: str

    def write(self, path: Path) -> None:
        write_private(
            path, json.dumps({"kind": self.KIND, "format": self.FORMAT, **asdict(self)}, indent=2) + "\n"
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        advice = f"{path} is not {cls.KIND}, as written by `fedkeel federation create`"
        try:
            fields = dict(json.loads(path.read_bytes()))
            kind, version = fields.pop("kind"), fields.pop("format")
            if kind == cls.KIND and version in range(1, cls.FORMAT + 1):
                return cls(**fields)
        except (FileNotFoundError, IsADirectoryError, ValueError, TypeError, KeyError):
            raise InputError(advice) from None
        if kind != cls.KIND:
            raise InputError(f"{advice}: it is {kind}")
        raise InputError(
            f"{path} has format {version}, and this fedkeel reads {cls.FORMAT}; use matching versions"
        )


@dataclass(frozen=True)
class Roster(Credential):
    """Whom the coordinator admits: the hash of the analyst's token, and each site's public key."""

    KIND = "a federation's roll"  # as stored files have it
    FILE: ClassVar[str] = "federation.json"
    analyst: str
    sites: dict[str, str]


@dataclass(frozen=True)
class Pass(Credential):
    """Whoever holds this can start a run."""

    KIND = "an analyst's pass"
    FILE: ClassVar[str] = "analyst.json"
    token: str = field(repr=False)

    @classmethod
    def find(cls, path: Path) -> Self:
        """The pass at `path`, or in the folder `path`."""
        return cls.read(path / cls.FILE if path.is_dir() else path)


@dataclass(frozen=True)
class Invitation(Credential):
    """Whoever holds this can answer as `site`."""

    KIND = "a site's invitation"
    FORMAT = 2
    site: str
    key: str = field(repr=False)
    sites: int = 0
    """How many were invited, which decides whether the site insists on secure sums. Format 1 does not say."""


def file_name(name: str) -> str:
    """A name that every system can give to a file, and that no other `name` gives."""
    return NOT_ON_WINDOWS.sub(lambda found: f"%{ord(found[0]):02X}", quote(name, safe=" "))


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, whole or not at all."""
    storage.write(path, text.encode(), private=True)


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and parts.username is None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"{address!r} is not an address; write HOST:PORT, such as coordinator.example.org:9092")
