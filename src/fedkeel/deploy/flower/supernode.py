"""A site's connection: a SuperNode of Flower's Fleet API that answers with the site's own function.

Flower's own loop would fetch the run's bundle, end on most network faults, and hold a message several times
over. This one uses Flower's client and signatures, and never asks for a bundle.
"""

import logging
import secrets
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NoReturn, TypeVar

import httpx
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedkeel.deploy.credentials import Invitation
from fedkeel.deploy.flower.faults import certificate_fault, network_fault, passes
from fedkeel.deploy.flower.headers import PROCESS, Headers
from fedkeel.deploy.flower.messages import STREAMS, Download, Lost, Upload, content_of, to_content
from fedkeel.deploy.progress import Progress, Transfer
from fedkeel.errors import InputError
from fedkeel.exchange.pieces import Pieces

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 8.0
CALL_SECONDS = 60.0  # of silence, which on a slow line includes the time that the system's buffers drain
STALE_SECONDS = 20.0  # for which the coordinator may hold the poll of a machine that has lost power
TRIES_FOR_A_PART = 8

Response = TypeVar("Response")

console = logging.getLogger("fedkeel")


class TurnedAway(InputError):
    """The coordinator did not admit this site, or could not prove that it is the coordinator."""


class SuperNode:
    """It only connects outwards, and opens no port. `ready` is told each time that it has joined."""

    def __init__(
        self, invitation: Invitation, answer: Callable[[memoryview], Pieces], ready: Callable[[str], None]
    ) -> None:
        self.invitation, self.answer, self.ready = invitation, answer, ready
        key = bytes_to_private_key(invitation.key.encode())
        self._public = public_key_to_bytes(key.public_key())
        self._client = FleetHttpClient(
            f"https://{invitation.address}",
            interceptors=[
                Headers({PROCESS: secrets.token_hex(8)}),
                NodeAuthHttpInterceptor(key, key.public_key()),
            ],
            verify=ssl.create_default_context(cadata=invitation.authority),
            timeout=CALL_SECONDS,
        )
        self._pool = ThreadPoolExecutor(STREAMS)
        self._node: node_pb2.Node | None = None
        self._fault, self._wait = "", FIRST_WAIT_SECONDS

    def serve(self) -> NoReturn:
        """Answer the federation's requests for ever, unless it is `TurnedAway`."""
        heartbeat = HeartbeatSender(self._beat)
        heartbeat.start()
        try:
            while True:
                # A fault may have cost a message. The analyst sees the site join anew, and sends it again.
                self._join()
                try:
                    while True:
                        self._answer_next()
                except httpx.HTTPError as error:
                    if _status(error) == httpx.codes.CONFLICT:
                        raise TurnedAway(self._refusal(error)) from None
                    forgotten = _status(error) == httpx.codes.UNAUTHORIZED  # as after its restart
                    self._pause("the coordinator ended the connection" if forgotten else self._cause(error))
        finally:
            heartbeat.stop()
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._client.close()

    def _join(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        in_use_since = None
        while True:
            try:
                self._node = node_pb2.Node(node_id=self._client.ActivateNode(request).node_id)
                break
            except httpx.HTTPError as error:
                refusal, status = self._refusal(error), _status(error)
                if status == httpx.codes.CONFLICT:
                    in_use_since = in_use_since or time.monotonic()
                    final = time.monotonic() - in_use_since >= STALE_SECONDS
                else:  # once it has joined, nobody may be there to start it again when a clock is mended
                    final = self._node is None or status == httpx.codes.PRECONDITION_FAILED
                if refusal and final:
                    raise TurnedAway(refusal) from None
                self._pause(self._cause(error))
        self._fault = ""
        self.ready(f"joined {self.invitation.address} as {self.invitation.site}")

    def _answer_next(self) -> None:
        pulled = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        for stub, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            try:
                request = message_from_proto(stub)
                self._send(self.answer(self._download(request.metadata.run_id, tree)), request)
            except Lost:
                continue
            except httpx.HTTPStatusError as error:
                if _status(error) != httpx.codes.FORBIDDEN:  # which means that the analyst has left
                    raise
        self._wait = FIRST_WAIT_SECONDS

    def _download(self, run: int, tree: message_pb2.ObjectTree) -> memoryview:
        def pull(name: str) -> bytes:
            request = message_pb2.PullObjectRequest(node=self._node, run_id=run, object_id=name)
            return content_of(self._retried(lambda: self._client.PullObject(request)))

        download, progress = Download(tree, pull, self._pool), Progress()
        while not download.whole:
            download.step()
            progress.show({"receiving a request": Transfer(download.done, download.size)})
        received = message_pb2.ConfirmMessageReceivedRequest(
            node=self._node, run_id=run, message_object_id=download.id
        )
        self._retried(lambda: self._client.ConfirmMessageReceived(received))
        return download.payload

    def _send(self, payload: Pieces, request: Message) -> None:
        upload = Upload([Message(to_content(payload), reply_to=request)])
        told = self._client.PushMessages(
            fleet_pb2.PushMessagesRequest(
                node=self._node, messages_list=upload.stubs, message_object_trees=upload.trees
            )
        )

        def push(name: str, content: bytes) -> None:
            part = message_pb2.PushObjectRequest(
                node=self._node,
                run_id=request.metadata.run_id,
                session_id=told.session_id,
                object_id=name,
                object_content=content,
            )
            self._retried(lambda: self._client.PushObject(part))

        upload.push(told.objects_to_push, push, self._pool, "sending a reply")

    def _retried(self, call: Callable[[], Response]) -> Response:
        """For calls that can be repeated, so that a fault costs one part and not the whole message."""
        for _ in range(TRIES_FOR_A_PART - 1):
            try:
                response = call()
            except httpx.HTTPError as error:
                if not passes(error):
                    raise
                self._pause(self._cause(error))
            else:
                self._wait = FIRST_WAIT_SECONDS
                return response
        return call()

    def _beat(self) -> bool:
        """Shows that the site is alive while it computes. Its next poll will meet any fault."""
        if self._node is not None:
            with suppress(httpx.HTTPError):
                self._client.SendNodeHeartbeat(
                    heartbeat_pb2.SendNodeHeartbeatRequest(
                        node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
                    )
                )
        return True

    def _pause(self, fault: str) -> None:
        if fault != self._fault:
            console.warning("%s; trying again", fault)
        wait, self._fault, self._wait = self._wait, fault, min(2 * self._wait, LONGEST_WAIT_SECONDS)
        time.sleep(wait)

    def _cause(self, error: httpx.HTTPError) -> str:
        return self._refusal(error) or f"cannot reach {self.invitation.address}: {network_fault(error)}"

    def _refusal(self, error: httpx.HTTPError) -> str | None:
        """Why the two ends do not accept each other, if the fault is not the network's."""
        address = self.invitation.address
        away = f"{address} turned {self.invitation.site} away"
        match _status(error):
            case httpx.codes.CONFLICT:
                return f"{away}: another process has joined with this invitation, which admits one"
            case httpx.codes.PRECONDITION_FAILED:
                return (
                    f"{away}: the invitation was withdrawn, or is newer than its start. Ask the coordinator"
                )
            case httpx.codes.UNAUTHORIZED if isinstance(error, httpx.HTTPStatusError):
                allowed = "Flower allows 5 s ahead and 5 min behind"
                return f"{away}: this machine's clock is {_skew(error.response)}, and {allowed}"
        return certificate_fault(error, address, "invitation")


def _status(error: httpx.HTTPError) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def _skew(response: httpx.Response) -> str:
    with suppress(KeyError, ValueError):
        ahead = (datetime.now(UTC) - parsedate_to_datetime(response.headers["date"])).total_seconds()
        return f"{abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the coordinator's"
    return "not the coordinator's"
