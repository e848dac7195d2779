"""The analyst's connection: it starts a Flower run and plays that run's ServerApp itself."""

import io
import json
import logging
import ssl
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import httpx
from flwr.app import Message, Metadata
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import control_pb2, fab_pb2, message_pb2, node_pb2, runtime_pb2
from flwr.supercore.constant import TASK_TOKEN_HEADER, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.runtime import RuntimeHttpClient

from fedkeel.deploy.credentials import Pass
from fedkeel.deploy.flower.faults import certificate_fault, network_fault, passes
from fedkeel.deploy.flower.headers import Headers
from fedkeel.deploy.flower.messages import STREAMS, Download, Lost, Upload, content_of, to_content
from fedkeel.deploy.interrupts import postponing_ctrl_c
from fedkeel.deploy.progress import Transfer
from fedkeel.errors import InputError
from fedkeel.exchange.pieces import Pieces

# Flower starts no run without a bundle. This one holds no code.
BUNDLE = {
    "pyproject.toml": b"""
        project = {name = "fedkeel", version = "1.0.0"}
        [tool.flwr.app]
        publisher = "fedkeel"
        components = {serverapp = "absent:app", clientapp = "absent:app"}
    """
}
MESSAGE_LIFE_SECONDS = 24 * 3600.0
WAITS_SECONDS = (0.25, 1.0)  # before each further try of a call
NODE = node_pb2.Node(node_id=SUPERLINK_NODE_ID)

Response = TypeVar("Response")

log = logging.getLogger("fedkeel")


@dataclass
class _Pending:
    """A request that has reached the SuperLink, and its reply once the site has announced one."""

    id: str
    size: int
    moved_before: int
    reply: Download | None = None


class FlowerTransport:
    """A `Transport` through a federation's SuperLink. It outlives a break in the network or the SuperLink."""

    def __init__(self, analyst_pass: Pass, bundle: bytes | None = None) -> None:
        self._address, self._bundle = analyst_pass.address, bundle or _zipped(BUNDLE)
        self._headers = Headers(authorization=f"Bearer {analyst_pass.token}")
        trust = ssl.create_default_context(cadata=analyst_pass.authority)
        url = f"https://{analyst_pass.address}"
        self._control = ControlHttpClient(url, interceptors=[self._headers], verify=trust)
        self._runtime = RuntimeHttpClient(url, interceptors=[self._headers], verify=trust)
        self._pool = ThreadPoolExecutor(STREAMS)
        self._pending: dict[str, _Pending] = {}
        self._running, self._fault = False, ""
        try:
            _retried(self._start_run)
        except httpx.HTTPError as error:
            self._close_clients()
            raise InputError(_explain(error, analyst_pass.address)) from None
        self.names = list(self._nodes)
        self._heartbeat = HeartbeatSender(self._beat)
        self._heartbeat.start()

    def connections(self) -> dict[str, object]:
        with self._surviving(), postponing_ctrl_c():
            if not self._running:
                self._stop_run()
                self._start_run()
            nodes = _retried(lambda: self._runtime.GetNodes(runtime_pb2.GetNodesRequest())).nodes
            online, self._fault = {node.node_id: node.last_activated_at for node in nodes}, ""
            return {site: (self._task, online[node]) for site, node in self._nodes.items() if node in online}
        return {}

    def under_way(self) -> dict[str, Transfer]:
        """Nothing is lost without a sign: a site that may have missed a message joins anew."""
        transfers = {}
        for site, sent in self._pending.items():
            reply, taken = (sent.reply.size, sent.reply.done) if sent.reply else (0, 0)
            moved = min(self._moved(site) - sent.moved_before, sent.size + reply)
            transfers[site] = Transfer(moved + taken, sent.size + 2 * reply)
        return transfers

    def send(self, payloads: Mapping[str, Pieces]) -> None:
        upload = Upload([self._message(site, payload) for site, payload in payloads.items()])
        messages = runtime_pb2.PushAppMessagesRequest(
            messages_list=upload.stubs, message_object_trees=upload.trees
        )

        def push(name: str, content: bytes) -> None:
            part = message_pb2.PushObjectRequest(
                node=NODE,
                run_id=self._run,
                session_id=told.session_id,
                object_id=name,
                object_content=content,
            )
            _retried(lambda: self._runtime.PushObject(part))

        with self._surviving():
            with postponing_ctrl_c():
                told = self._runtime.PushMessages(messages)
                # Only now, so that the parts that an earlier copy shares need not be uploaded again.
                for site in self._pending.keys() & payloads.keys():
                    self._withdraw(site)
            upload.push(told.objects_to_push, push, self._pool, "sending the request")
            for identifier, (site, payload) in zip(told.message_ids, payloads.items(), strict=True):
                if identifier:
                    self._pending[site] = _Pending(identifier, len(payload), self._moved(site))

    def receive(self) -> list[tuple[str, memoryview]]:
        """At most one reply, so that the analyst holds no more however many sites there are."""
        with self._surviving(), postponing_ctrl_c():
            if not self._announced():
                self._poll()
            return self._download() if self._announced() else []
        return []

    def close(self) -> None:
        self._heartbeat.stop()
        with suppress(httpx.HTTPError):
            self._stop_run()
        self._close_clients()

    def _announced(self) -> dict[str, Download]:
        """The reply that is partly here comes first."""
        replies = {site: sent.reply for site, sent in self._pending.items() if sent.reply}
        return dict(sorted(replies.items(), key=lambda item: not item[1].done))

    def _poll(self) -> None:
        """Learn of replies. The SuperLink holds the call for a second if there is none."""
        asked = {sent.id: site for site, sent in self._pending.items() if not sent.reply}
        pulled = self._runtime.PullMessages(runtime_pb2.PullAppMessagesRequest(message_ids=asked))
        for stub, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            if (site := asked.get(stub.metadata.reply_to_message_id)) is not None:
                self._pending[site].reply = Download(tree, self._pull, self._pool)
                if stub.HasField("error"):  # Flower's word that the site has gone
                    self._withdraw(site)

    def _download(self) -> list[tuple[str, memoryview]]:
        """Work on one reply for about a second. One that is whole at the SuperLink passes one that stalls."""
        (site, reply), *others = self._announced().items()
        began = time.monotonic()
        try:
            while (came := reply.step()) and not reply.whole and time.monotonic() - began < 1:
                pass
        except Lost:
            self._withdraw(site)
            return []
        if reply.whole:
            del self._pending[site]
            self._release(reply.id)
            return [(site, reply.payload)]
        if not came:
            self._poll()
            if others:  # they take turns to be asked
                other, waiting = others[0]
                self._pending[other] = self._pending.pop(other)
                with suppress(Lost):
                    if self._pull(waiting.id):
                        reply.rewind()
                        self._pending = {other: self._pending[other]} | self._pending
        return []

    def _pull(self, name: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=NODE, run_id=self._run, object_id=name)
        return content_of(_retried(lambda: self._runtime.PullObject(request)))

    def _moved(self, site: str) -> int:
        return json.loads(self._headers.traffic).get(str(self._nodes[site]), 0)

    def _withdraw(self, site: str) -> None:
        sent = self._pending.pop(site)
        self._release(sent.id)
        if sent.reply:
            self._release(sent.reply.id)

    def _release(self, identifier: str) -> None:
        """Let the SuperLink free a message."""
        request = message_pb2.ConfirmMessageReceivedRequest(
            node=NODE, run_id=self._run, message_object_id=identifier
        )
        _retried(lambda: self._runtime.ConfirmMessageReceived(request))

    def _close_clients(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._runtime.close()
        self._control.close()

    def _stop_run(self) -> None:
        """Stopping frees a run's messages, which finishing it would not."""
        with suppress(httpx.HTTPStatusError):  # the SuperLink no longer knows it
            self._control.StopRun(control_pb2.StopRunRequest(run_id=self._run))

    def _start_run(self) -> None:
        # Sites are known by name: a restarted SuperLink gives them new node numbers.
        listed = self._control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        self._nodes = {node.name: node.node_id for node in listed}
        # Runs are alike, so it does no harm if two commands that start together take each other's.
        self._control.StartRun(control_pb2.StartRunRequest(fab=fab_pb2.Fab(content=self._bundle)))
        task = self._runtime.AcquireTask(
            runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        )
        self._headers[TASK_TOKEN_HEADER] = task.token
        self._run = self._runtime.PullTaskInput(runtime_pb2.PullTaskInputRequest()).run.run_id
        self._task = task.task.task_id
        self._pending.clear()
        self._running = True

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Turn a failed call into lost messages, which the caller sends again in a new run.

        The old run may have expired, or hold half a message that a site would wait minutes for.
        """
        try:
            yield
        except httpx.HTTPError as error:
            if passes(error) and (fault := _explain(error, self._address)) != self._fault:
                log.warning("%s; trying again", fault)
                self._fault = fault
            self._running = False
            self._pending.clear()
            time.sleep(0.5)

    def _beat(self) -> bool:
        with suppress(httpx.HTTPError):
            self._runtime.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
        return True

    def _message(self, site: str, payload: Pieces) -> Message:
        metadata = Metadata(
            run_id=self._run,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=self._nodes[site],
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=MESSAGE_LIFE_SECONDS,
            message_type="query",
            src_task_id=self._task,
        )
        return make_message(metadata, content=to_content(payload))


def _retried(call: Callable[[], Response]) -> Response:
    for wait in WAITS_SECONDS:
        try:
            return call()
        except httpx.HTTPError as error:
            if not passes(error):
                raise
            time.sleep(wait)
    return call()


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # undated, so the SuperLink stores it once
    return buffer.getvalue()


def _explain(error: httpx.HTTPError, address: str) -> str:
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.FORBIDDEN:
        return f"the federation at {address} does not accept this pass; ask its coordinator for {Pass.FILE}"
    unreached = f"cannot reach the federation at {address}: {network_fault(error)}"
    if isinstance(error, httpx.ConnectError):
        unreached += "; see that `fedkeel federation start` is running there"
    return certificate_fault(error, address, "pass") or unreached
