"""Compressed files, and the limit on what they may unpack to."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from fedkeel.tables.files.sheet import SiteError

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Tables seldom shrink by more than 30 times, and a file that is made to fill memory shrinks by 1,000 or more.
ALWAYS_ALLOWED, MAX_RATIO = 256 * 2**20, 100


class Limit(NamedTuple):
    """The bytes that one file may unpack to."""

    label: str
    size: int

    def check(self, size: int) -> None:
        if size > self.size:
            fault = (
                f"unpacks to more than the limit of {self.size // 2**20:,} MiB, which is the larger of "
                f"{ALWAYS_ALLOWED // 2**20} MiB and {MAX_RATIO} times its size. "
                "If you trust it, save it as a CSV file without compression"
            )
            raise SiteError(f"{self.label} {fault}", "the site's file unpacks to more than the limit")

    def read(self, stream: IO[bytes]) -> bytes:
        content = io.BytesIO()
        while chunk := stream.read(2**22):
            self.check(content.tell() + len(chunk))
            content.write(chunk)
        return content.getvalue()


class Unpacked(NamedTuple):
    content: bytes
    suffix: str  # the extension of what was inside
    limit: Limit  # also holds for a format that is compressed in itself


def unpack(path: Path) -> Unpacked:
    """A file's content without its compression."""
    content, suffix = path.expanduser().read_bytes(), path.suffix.lower()
    limit = Limit(str(path), max(ALWAYS_ALLOWED, MAX_RATIO * len(content)))
    if suffix in COMPRESSIONS:
        with COMPRESSIONS[suffix](io.BytesIO(content)) as stream:
            return Unpacked(limit.read(stream), PurePath(path.stem).suffix.lower(), limit)
    if suffix != ".zip":
        return Unpacked(content, suffix, limit)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = [item for item in archive.infolist() if not item.is_dir()]
        files = [item for item in files if not PurePath(item.filename).name.startswith(".")]
        if len(files) != 1:
            raise SiteError(f"{path} holds {len(files)} files. Unpack it and give the tables themselves")
        limit.check(files[0].file_size)
        with archive.open(files[0]) as stream:
            return Unpacked(limit.read(stream), PurePath(files[0].filename).suffix.lower(), limit)
