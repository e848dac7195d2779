"""A site's side of every request: decode it, apply the guards, compute, log, and only then reply."""

import logging
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import fedkeel
from fedkeel.deploy.protocol import Ask, Build, Envelope, Exchange, Malformed, Release
from fedkeel.deploy.site.asks import merged_reply
from fedkeel.deploy.site.data import SiteData
from fedkeel.deploy.site.guards import Declined, Limits, Refusal
from fedkeel.deploy.site.log import SiteLog, asked, shown
from fedkeel.deploy.site.memory import MemoryStore
from fedkeel.deploy.site.runs import Runs
from fedkeel.exchange import wire

console = logging.getLogger("fedkeel")


class Node:
    """Answers for the data at `path`, which `read()` turns into a source for each hospital.

    `folder` holds what must outlast the process: the log, each run's memory, and the key of the data's seal.
    """

    def __init__(
        self,
        path: Path,
        read: Callable[[], Mapping[str, Any]],
        folder: Path,
        limits: Limits,
        settings: str = "",
    ) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.data = SiteData(path, read, folder, settings)
        self.data.refresh()
        self.log = SiteLog(folder / "site.log")
        self.log.write(
            None, started=f"fedkeel {fedkeel.__version__} on {path}", limits=str(limits), settings=settings
        )
        self.limits = limits
        self.memory_store = MemoryStore(folder / "memory")
        self.runs = Runs(self.data, self.memory_store, limits)
        self._last: tuple[object, bytes] = None, b""

    def answer(self, payload: bytes) -> bytes:
        """The reply to any bytes at all."""
        try:
            request = Envelope.unpack(payload)
        except Malformed:
            self.log.write(None, ignored=f"{len(payload)} bytes that are no request of fedkeel's")
            return b"?"
        if self._last[0] == (request.session, request.number):
            self.log.write(request, repeated="the same reply was sent again")
        else:
            self._last = (request.session, request.number), self._reply(request).pack()
        return self._last[1]

    def _reply(self, request: Envelope) -> Envelope:
        entry: dict[str, str] = {}
        kind, body = "failure", b""
        reasons: tuple[str, ...] = ()
        try:
            answer, model = self._compute(request, entry)
            body = wire.encode(answer, model)
            kind, entry["sent"] = "answer", shown(answer)
        except Refusal as refusal:
            kind, reasons = "refusal", refusal.reasons
        except Exception as error:  # any error's own text may quote a row, so it stays here
            reasons = (public_cause(error),)
            entry["error, not sent"] = (
                str(error) if isinstance(error, fedkeel.InputError) else traceback.format_exc()
            )
        if reasons:
            entry[f"sent a {kind}"] = "; ".join(reasons)
            console.info("sent a %s: %s", kind, "; ".join(reasons))
        self.log.write(request, **entry)
        return Envelope(request.session, request.number, kind, body, self.data.seal, reasons)

    def _compute(self, request: Envelope, entry: dict[str, str]) -> tuple[Any, Any]:
        if request.version != fedkeel.__version__:
            raise Declined(f"it runs fedkeel {fedkeel.__version__}, not {request.version}")
        self.data.refresh()
        if request.data not in ("", self.data.seal):
            raise Declined("its data changed in mid-run")
        match wire.decode(request.body):
            case None:
                console.info("the analyst began session %s", request.session)
                self.memory_store.drop_abandoned()
                return list(self.data.sources), None
            case Ask() as ask:
                entry |= asked(*ask)
                return merged_reply(ask, self.data.sources, self.limits), None
            case Build() as build:
                entry["model"] = shown(build.recipe)
                return self.runs.describe(build), None
            case Exchange() as exchange:
                return self.runs.serve(request, exchange, entry)
            case Release(keep):
                for run, versions in keep.items():
                    self.memory_store.keep_only(run, versions, request.session, request.number)
                return None, None
        raise Declined("it does not know this kind of request")


def public_cause(error: Exception) -> str:
    """What the analyst may be told of an error."""
    if isinstance(error, Declined | wire.WireError):
        return str(error)
    return getattr(error, "public", None) or f"it met a {type(error).__name__}, which its own log describes"
