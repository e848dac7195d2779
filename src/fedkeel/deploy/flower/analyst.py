"""The analyst's connection: it starts a Flower run and plays that run's ServerApp itself."""

import io
import ssl
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from flwr.app import Message, Metadata
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, fab_pb2, message_pb2, runtime_pb2
from flwr.supercore.constant import TASK_TOKEN_HEADER, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    pull_and_inflate_object_from_tree,
)
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid

from fedkeel.deploy.credentials import Pass
from fedkeel.deploy.flower.messages import from_content, to_content
from fedkeel.deploy.interrupts import postponing_ctrl_c
from fedkeel.errors import InputError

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
STALLED_UPLOAD_SECONDS = 120


class FlowerTransport:
    """A `Transport` through a federation's SuperLink. It outlives a break in the network or the SuperLink."""

    def __init__(self, analyst_pass: Pass, bundle: bytes | None = None) -> None:
        self._bundle = bundle or _zipped(BUNDLE)
        self._headers = _Headers(authorization=f"Bearer {analyst_pass.token}")
        trust = ssl.create_default_context(cadata=analyst_pass.authority)
        url = f"https://{analyst_pass.address}"
        self._control = ControlHttpClient(url, interceptors=[self._headers], verify=trust)
        self._runtime = RuntimeHttpClient(url, interceptors=[self._headers], verify=trust)
        # A grid's own client would send no token, retry for ever, and interrupt this process on a refusal.
        self._grid = HttpGrid(token="unused")
        self._grid._client = self._runtime
        self._pending: dict[str, str] = {}  # the site that each unanswered message went to
        self._running = False
        try:
            self._start_run()
        except httpx.HTTPError as error:
            self._close_clients()
            raise InputError(_explain(error, analyst_pass.address)) from None
        self.names = list(self._nodes)
        self._heartbeat = HeartbeatSender(self._beat)
        self._heartbeat.start()

    def connections(self) -> dict[str, object]:
        with self._surviving():
            if not self._running:
                self._stop_run()
                self._start_run()
            online = {node.node_id: node.last_activated_at for node in self._grid.get_nodes()}
            return {site: (self._task, online[node]) for site, node in self._nodes.items() if node in online}
        return {}

    def send(self, payloads: Mapping[str, bytes]) -> None:
        messages = [self._message(site, payload) for site, payload in payloads.items()]
        with self._surviving():
            identifiers = self._grid.push_messages(messages)
            self._pending.update(pair for pair in zip(identifiers, payloads, strict=False) if pair[0])

    def receive(self) -> list[tuple[str, bytes]]:
        arrived = []
        with self._surviving():
            pulled = self._runtime.PullMessages(runtime_pb2.PullAppMessagesRequest(message_ids=self._pending))
            for stub, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
                asked = stub.metadata.reply_to_message_id
                site = self._pending.pop(asked, None)
                if site is None or stub.HasField("error"):  # Flower's word that the site has gone
                    self._release(tree.object_id)
                    self._release(asked)
                    continue
                with suppress(ObjectPullError, ValueError, TypeError, KeyError):
                    arrived.append((site, self._download(tree)))
        return arrived

    def close(self) -> None:
        self._heartbeat.stop()
        with suppress(httpx.HTTPError):
            self._stop_run()
        self._close_clients()

    def _close_clients(self) -> None:
        self._runtime.close()
        self._control.close()

    def _stop_run(self) -> None:
        """Stopping frees a run's messages, which finishing it would not."""
        with suppress(httpx.HTTPStatusError):  # the SuperLink no longer knows it
            self._control.StopRun(control_pb2.StopRunRequest(run_id=self._grid.run.run_id))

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
        self._grid.set_run(
            run_from_proto(self._runtime.PullTaskInput(runtime_pb2.PullTaskInputRequest()).run)
        )
        self._task = task.task.task_id
        self._pending.clear()
        self._running = True

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Turn a failed call into lost messages, which the caller sends again in a new run.

        The old run may have expired, or hold half a message that a site would wait minutes for.
        """
        try:
            with postponing_ctrl_c():
                yield
        except (httpx.HTTPError, ObjectPushError):
            self._running = False
            time.sleep(0.5)

    def _beat(self) -> bool:
        with suppress(httpx.HTTPError):
            self._runtime.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
        return True

    def _message(self, site: str, payload: bytes) -> Message:
        metadata = Metadata(
            run_id=self._grid.run.run_id,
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

    def _download(self, tree: message_pb2.ObjectTree) -> bytes:
        pull = make_pull_object_fn_protobuf(self._runtime.PullObject, self._grid.node, self._grid.run.run_id)
        message = pull_and_inflate_object_from_tree(
            tree,
            pull,
            self._release,
            return_type=Message,
            max_time=None,
            # The SuperLink holds each try for a second.
            max_tries_per_object=STALLED_UPLOAD_SECONDS,
            initial_backoff=0.01,
            backoff_cap=0.01,
        )
        return from_content(message.content)

    def _release(self, identifier: str) -> None:
        """Let the SuperLink free a message's content."""
        confirm = self._runtime.ConfirmMessageReceived
        make_confirm_message_received_fn_protobuf(confirm, self._grid.node, self._grid.run.run_id)(identifier)


class _Headers(dict[str, str]):
    """Adds itself to every request of a Flower client."""

    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        context.request.headers.update(self)
        return call_next(context)


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # undated, so the SuperLink stores it once
    return buffer.getvalue()


def _explain(error: httpx.HTTPError, address: str) -> str:
    if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.FORBIDDEN:
        return f"the federation at {address} does not accept this pass; ask its coordinator for {Pass.FILE}"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"the server at {address} is not the federation that this pass is for: {error}"
    return f"cannot reach the federation at {address} ({error}); is `fedkeel federation start` running there?"
