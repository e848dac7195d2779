"""A site's side of every message: decode it, answer it, log what is sent, and only then reply."""

import contextlib
import errno
import logging
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import fedkeel
from fedkeel.deploy.protocol import Call, Envelope, Farewell, Hello, Malformed, Meeting
from fedkeel.deploy.site.answer import Answering
from fedkeel.deploy.site.data import SiteData
from fedkeel.deploy.site.log import SiteLog
from fedkeel.deploy.site.membership import Membership, Stranger
from fedkeel.deploy.site.memory import MemoryStore
from fedkeel.deploy.site.runs import Runs
from fedkeel.exchange import wire
from fedkeel.exchange.pieces import Buffer, Pieces
from fedkeel.privacy.budget import Budget
from fedkeel.privacy.guard import Guard
from fedkeel.privacy.limits import Declined, Refusal
from fedkeel.privacy.pool import Continuation, Flawed, Masked, Pool, Pooling, Received
from fedkeel.privacy.shares import Garbled

console = logging.getLogger("fedkeel")

BUDGET = "budget.json"
DISK_FULL = "its disk is full; it answers again once there is room"

MakeGuard = Callable[[Mapping[str, Any], Pool, dict[Any, Any], bool], Guard]


class Node:
    """The process that answers for a site, from `data` and in the secure sums of its `membership`."""

    def __init__(
        self,
        data: SiteData,
        membership: Membership,
        make_guard: MakeGuard = Guard,
        budget: Budget | None = None,
    ) -> None:
        self.data, self.membership, self.make_guard = data, membership, make_guard
        self.budget = budget or Budget(data.folder / BUDGET)
        if self.budget.private_only:
            console.info("it answers private requests only, with %s left", self.budget.left)
        data.refresh()
        self.log = SiteLog(data.folder / "site.log")
        self.log.write(
            None,
            started=f"fedkeel {fedkeel.__version__} on {data.path}",
            limits=str(membership.limits),
            settings=data.settings,
        )
        self.memory_store = MemoryStore(data.folder / "memory")
        self.runs = Runs(data, self.memory_store)
        self._last: tuple[object, Pieces] = None, Pieces()
        self._open: tuple[Answering, Pooling[None]] | None = None  # the request that awaits a sum

    def answer(self, payload: bytes) -> bytes:
        return bytes(self.respond(payload))

    def respond(self, payload: Buffer) -> Pieces:
        """The reply to any bytes at all."""
        try:
            request = Envelope.unpack(payload)
        except Malformed:
            with contextlib.suppress(OSError):
                self.log.write(None, ignored=f"{len(payload)} bytes that are no request of fedkeel's")
            return Pieces(b"?")
        try:
            if self._last[0] == (request.session, request.number):
                self.log.write(request, repeated="the same reply was sent again")
            else:
                self._last = None, Pieces()  # it may be as large as the model
                self._last = (request.session, request.number), self._reply(request).pieces()
        except OSError as error:  # what is not in the log does not leave
            self._open = None
            console.warning("cannot write %s (%s), so nothing was sent", self.log.path, error.strerror)
            cause = DISK_FULL if _is_full(error) else "it cannot write its log"
            return Envelope(
                request.session, request.number, "failure", b"", self.data.seal, (cause,)
            ).pieces()
        return self._last[1]

    def _reply(self, request: Envelope) -> Envelope:
        entry: dict[str, str] = {}
        kind = "failure"
        body: bytes | Pieces = b""
        reasons: tuple[str, ...] = ()
        try:
            kind, body = "answer", self._body(request, entry)
        except Refusal as refusal:
            kind, reasons = "refusal", refusal.reasons
        except Stranger:
            kind, reasons = "stranger", ("it does not have this session's keys",)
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

    def _body(self, request: Envelope, entry: dict[str, str]) -> bytes | Pieces:
        if request.version != fedkeel.__version__:
            raise Declined(f"it runs fedkeel {fedkeel.__version__}, not {request.version}")
        seal = self.data.seal
        self.data.refresh()
        if self.data.seal != seal:  # what the guard has let pass was for other rows
            self._open = None
            self.membership.forget()
        if request.data not in ("", self.data.seal):
            raise Declined("its data changed in mid-run")
        hospitals = list(self.data.sources)
        match wire.decode(request.body):
            case Hello():
                console.info("the analyst began session %s", request.session)
                self.memory_store.drop_abandoned()
                greeting = self.membership.greet(request.session, hospitals)
                return wire.encode(greeting._replace(budget=self.budget.left))
            case Meeting() as meeting:
                self.membership.meet(request, meeting, hospitals, entry)
                return wire.encode(None)
            case Call() as call:
                pool, admitted = self.membership.pool(request, call, hospitals)
                guard = self.make_guard(self.data.sources, pool, admitted, call.dry)
                answering = Answering(
                    replace(request, body=b""), call, self.data.sources, self.runs, guard, self.budget, {}
                )
                self._open = answering, answering.messages()
                return self._next(None, entry)
            case Continuation() as continuation:
                if self._open is None or self._open[0].request.session != request.session:
                    raise Stranger
                self.membership.require_new(request)
                return self._next(Received(continuation, request.number, request.body), entry)
            case Farewell(keep):
                for run, versions in keep.items():
                    self.memory_store.keep_only(run, versions, request.session, request.number)
                return wire.encode(None)
        raise Declined("it does not know this kind of request")

    def _next(self, received: Any, entry: dict[str, str]) -> bytes | Pieces:
        """The open request's next message."""
        assert self._open is not None
        (answering, messages), self._open = self._open, None
        try:
            message = messages.send(received)
        finally:
            entry |= answering.entry
            answering.entry.clear()
        if isinstance(message, Masked):
            self._open = answering, messages
            entry.setdefault("sent", "a masked part of a sum" + " that only the sites read" * message.sealed)
        return wire.in_pieces(message, answering.model)


def _is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def public_cause(error: Exception) -> str:
    """What the analyst may be told of an error."""
    if _is_full(error):
        return DISK_FULL
    if isinstance(error, Declined | wire.WireError | Flawed | Garbled):
        return str(error)
    return getattr(error, "public", None) or f"it met a {type(error).__name__}, which its own log describes"
