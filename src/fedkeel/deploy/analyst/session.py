"""One request to several sites: sending until each has answered, and taking only the replies that belong."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import fedkeel
from fedkeel.deploy.progress import Progress, Transfer
from fedkeel.deploy.protocol import Envelope, Malformed
from fedkeel.errors import Absent, Refused
from fedkeel.exchange.pieces import Buffer, Pieces

TIMEOUT_SECONDS = 300.0
FIRST_RESEND_SECONDS = 20.0
NOTICE_SECONDS = 60.0
NEEDS_ALL = "The result needs every site, so there is none."

Take = Callable[[str, Buffer], Any]

log = logging.getLogger("fedkeel")


class Transport(Protocol):
    """Carries bytes to named sites and back. It may lose, delay, repeat and reorder them."""

    @property
    def names(self) -> Sequence[str]:
        """Every site of the federation, connected or not, in a fixed order."""

    def connections(self) -> Mapping[str, object]:
        """The sites now connected, each with a value that changes when what was sent to it may be lost."""

    def under_way(self) -> Mapping[str, Transfer]:
        """The sites whose request or reply is known not to be lost, each with how far the two have come."""

    def send(self, payloads: Mapping[str, Pieces]) -> None: ...

    def receive(self) -> Sequence[tuple[str, Buffer]]:
        """What has arrived, and from whom. Waits about a second if nothing has."""

    def close(self) -> None: ...


class Replies(NamedTuple):
    bodies: dict[str, Any]
    """As they were taken. In the order of the request, whatever the order of arrival."""
    missing: dict[str, str]
    """Why each of the others has none."""
    strangers: list[str]
    """Those of them that must be met again."""


class Session:
    """The numbered requests of one connection by the analyst."""

    def __init__(
        self, transport: Transport, timeout: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.transport, self.timeout, self.clock = transport, timeout, clock
        self.id, self.number = secrets.token_hex(8), 0
        self.seals: dict[str, str] = {}  # of each site's file, from its first answer
        self._silent: set[str] = set()

    def call(
        self,
        kind: str,
        sites: Sequence[str],
        body: Buffer | Pieces,
        quorum: int | None = None,
        timeout: float | None = None,
        take: Take = lambda site, body: body,
    ) -> Replies:
        """Send the sites one body, and wait for all of them, or until nothing has moved for the time-out.

        With a `quorum`, do not wait again for a site that was silent last time and is still not connected.
        `take(site, body)` is called once for each answer as it arrives, and gives what is kept of it.
        Raises where waiting cannot help: a refusal, another version, or a file that has changed.
        """
        self.number += 1
        requests = {
            site: Envelope(self.id, self.number, kind, body, self.seals.get(site, "")) for site in sites
        }
        replies, silent = self._gather(requests, quorum, self.timeout if timeout is None else timeout, take)
        self._silent = self._silent - set(replies) | set(silent)
        replies = {site: replies[site] for site in sites if site in replies}
        self._check(replies)
        answers = {site: reply for site, reply in replies.items() if reply.kind == "answer"}
        self.seals.update({site: reply.data for site, reply in answers.items()})
        failed = {site: "; ".join(reply.reasons) for site, reply in replies.items() if site not in answers}
        strangers = [site for site, reply in replies.items() if reply.kind == "stranger"]
        return Replies({site: reply.body for site, reply in answers.items()}, silent | failed, strangers)

    def _check(self, replies: Mapping[str, Envelope]) -> None:
        ours = fedkeel.__version__
        if others := [site for site, reply in replies.items() if reply.version != ours]:
            causes = {site: f"it runs fedkeel {replies[site].version}" for site in others}
            raise Absent(causes, f"This is fedkeel {ours}; install one version everywhere.")
        sealed = {site: reply.data for site, reply in replies.items() if site in self.seals}
        if changed := [site for site, seal in sealed.items() if seal != self.seals[site]]:
            causes = dict.fromkeys(changed, "its data changed in mid-run")
            raise Absent(causes, "Answers from two versions of a file cannot be combined; start again.")
        if refusals := {site: reply.reasons for site, reply in replies.items() if reply.kind == "refusal"}:
            raise Refused(refusals)

    def _gather(
        self, requests: Mapping[str, Envelope], quorum: int | None, timeout: float, take: Take
    ) -> tuple[dict[str, Envelope], dict[str, str]]:
        began = stirred = self.clock()
        furthest: dict[str, int] = {}
        progress = Progress(self.clock)
        under_way: Mapping[str, Transfer] = {}
        replies: dict[str, Envelope] = {}
        sent: dict[str, tuple[object, float]] = {}  # over which connection, and when
        garbled: set[str] = set()
        noticed = False
        waiting = list(requests)
        connections = self.transport.connections()

        def is_due(site: str) -> bool:
            """A network can lose a message without a sign, so it is sent again, at doubling intervals."""
            if site not in sent or sent[site][0] != connections[site]:
                return True
            when = sent[site][1]
            return site not in under_way and self.clock() - when >= max(
                min(FIRST_RESEND_SECONDS, timeout / 3), when - began
            )

        def receive() -> bool:
            arrived = self.transport.receive()
            for site, payload in arrived:
                try:
                    reply = Envelope.unpack(payload)
                except Malformed:
                    garbled.add(site)
                    continue
                belongs = site in requests and (reply.session, reply.number) == (self.id, self.number)
                if belongs and site not in replies:
                    readable = (reply.kind, reply.version) == ("answer", fedkeel.__version__)
                    replies[site] = replace(reply, body=take(site, reply.body) if readable else b"")
            return bool(arrived)

        while True:
            if due := [site for site in waiting if site in connections and is_due(site)]:
                before = self.clock()
                self.transport.send({site: requests[site].pieces() for site in due})
                if not sent:  # the analyst's own upload is no site's silence
                    stirred += self.clock() - before
                sent.update({site: (connections[site], self.clock()) for site in due})

            arrived = receive()
            waiting = [site for site in waiting if site not in replies]
            if not waiting:
                break
            under_way = {site: far for site, far in self.transport.under_way().items() if site in waiting}
            if further := {
                site: far.done for site, far in under_way.items() if far.done > furthest.get(site, 0)
            }:
                furthest, stirred = furthest | further, self.clock()
                progress.show(under_way)
            if not arrived:
                connections = self.transport.connections()
            gone = all(site in self._silent and site not in connections for site in waiting)
            if self.clock() - stirred >= timeout or (gone and quorum is not None and len(replies) >= quorum):
                break
            away = not arrived and any(site not in connections for site in waiting)
            if not noticed and (away or self.clock() - stirred >= NOTICE_SECONDS):
                log.warning("waiting up to %g s (--timeout) for %s", timeout, ", ".join(waiting))
                noticed = True

        def cause(site: str) -> str:
            if site in garbled:
                return "its reply was malformed"
            return f"no reply in {timeout:g} s" if site in connections else "not connected"

        return replies, {site: cause(site) for site in waiting}
