"""Layers around Flower's SuperLink: they admit the analyst, count traffic, and make its polls prompt."""

import asyncio
import hashlib
import hmac
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress

from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, SUPERLINK_NODE_ID
from flwr.proto import fleet_pb2, message_pb2, runtime_pb2
from flwr.server.superlink.linkstate import LinkState
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedkeel.deploy.flower.headers import PROCESS, TRAFFIC

LARGEST_REQUEST = 8 * 2**20
SITE_HOLD_SECONDS = 15.0  # Flower's clients give up on a request after 30
ANALYST_HOLD_SECONDS = 1.0  # the analyst has deadlines to watch
ANALYST = "analyst"


class AnalystOnly:
    """Demand the analyst's token on every path but the Fleet API, where Flower checks each site's key.

    Flower serves its Control and Runtime APIs on the port that sites use, and lets anyone start a run.
    """

    def __init__(self, app: ASGIApp, token_hash: str) -> None:
        self.app = app
        self.token_hash = token_hash

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope["path"], Headers(scope=scope))
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        if path.startswith("/v1/fleet/"):
            # Flower reads a whole body before it asks who sent it.
            if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > LARGEST_REQUEST:
                return JSONResponse({"detail": "the request is too large"}, 413)
            return None
        token = headers.get("authorization", "").removeprefix("Bearer ")
        if hmac.compare_digest(hashlib.sha256(token.encode()).hexdigest(), self.token_hash):
            return None
        return JSONResponse({"detail": "only the analyst may do this"}, 403)


class Traffic:
    """Tell the analyst how much each site has moved, so that it can tell a slow line from a dead one."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.moved: Counter[int] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[TRAFFIC] = json.dumps(self.moved)
            await send(message)

        request = scope.get("state", {}).get("protobuf_request")
        await self.app(
            scope, receive, stamped if isinstance(request, runtime_pb2.PullAppMessagesRequest) else send
        )
        match request, scope.get("state", {}).get("protobuf_response"):
            case message_pb2.PullObjectRequest(), message_pb2.PullObjectResponse() as response:
                self.moved[request.node.node_id] += len(response.object_content)
            case message_pb2.PushObjectRequest(), _:
                self.moved[request.node.node_id] += len(request.object_content)


class HeldPolls:
    """Hold a poll that finds nothing until there is something, as the innermost layer.

    A held poll also shows that its site is alive. So a site that was killed is seen to be gone and can come
    back at once, where Flower alone would take a minute, and a second process with its key is turned away.
    """

    def __init__(self, app: ASGIApp, state: LinkState) -> None:
        self.app = app
        self.state = state
        self.waiting: defaultdict[Hashable, set[asyncio.Event]] = defaultdict(set)
        self.processes: dict[int, str] = {}  # the one that answers for each node
        self.polls: dict[int, object] = {}  # the one that each node's process is waiting on

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = scope.get("state", {}).get("protobuf_request")
        if scope.get("path", "").startswith("/v1/fleet/") and not self._admits(request, Headers(scope=scope)):
            return await JSONResponse({"detail": "the invitation is in use"}, 409)(scope, receive, send)
        match request:
            case fleet_pb2.PullMessagesRequest():
                return await self._hold_site(request.node.node_id, scope, receive, send)
            case runtime_pb2.PullAppMessagesRequest():
                await self._hold(ANALYST, ANALYST_HOLD_SECONDS, scope, receive, send)
                return None
            case message_pb2.PullObjectRequest():
                await self._hold(request.object_id, ANALYST_HOLD_SECONDS, scope, receive, send)
                return None
            case message_pb2.ConfirmMessageReceivedRequest() if request.node.node_id == SUPERLINK_NODE_ID:
                self.state.delete_messages(
                    {request.message_object_id}
                )  # a request that the analyst withdraws
        await self.app(scope, receive, send)
        match request:
            case runtime_pb2.PushAppMessagesRequest():
                self._wake(*(message.metadata.dst_node_id for message in request.messages_list))
            case fleet_pb2.PushMessagesRequest():
                self._wake(ANALYST)
            case message_pb2.PushObjectRequest():
                self._wake(request.object_id)

    def _admits(self, request: object, headers: Headers) -> bool:
        """A process takes a node's place unless another is waiting there. The one before is then shut out."""
        process = headers.get(PROCESS, "")
        if not isinstance(request, fleet_pb2.ActivateNodeRequest):
            node = request.node.node_id if hasattr(request, "node") else getattr(request, "node_id", 0)
            return self.processes.get(node, process) == process
        if (node := self.state.get_node_id_by_public_key(request.public_key)) is not None:
            if node in self.polls and self.processes.get(node) != process:
                return False
            self.processes[node] = process
            self.polls.pop(node, None)
            self.state.deactivate_node(node)
        return True

    def _wake(self, *keys: Hashable) -> None:
        for key in keys:
            for event in self.waiting.get(key, ()):
                event.set()

    async def _hold_site(self, node: int, scope: Scope, receive: Receive, send: Send) -> None:
        self.state.acknowledge_node_heartbeat(node, HEARTBEAT_DEFAULT_INTERVAL)
        poll = self.polls[node] = object()
        stayed = False
        try:
            stayed = await self._hold(
                node, SITE_HOLD_SECONDS, scope, receive, send, lambda: self.polls.get(node) is poll
            )
        finally:
            if self.polls.get(node) is poll:
                del self.polls[node]
                if not stayed:
                    self.state.deactivate_node(node)

    async def _hold(
        self,
        key: Hashable,
        seconds: float,
        scope: Scope,
        receive: Receive,
        send: Send,
        current: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Poll once; if that finds nothing, wait for news of `key` and let a second poll be the answer.

        Returns whether the caller stayed on the line.
        """
        news = asyncio.Event()
        self.waiting[key].add(news)
        hang_up = None
        try:
            first: list[Message] = []

            async def keep(message: Message) -> None:
                first.append(message)

            await self.app(scope, receive, keep)
            if _is_empty(scope["state"].get("protobuf_response")):
                hang_up = asyncio.create_task(_hang_up(receive, news))
                with suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), seconds)
                # Flower hands a message out once, so never to a caller that has gone.
                if current() and not hang_up.done():
                    await self.app(scope, receive, send)
                    return True
            for message in first:
                await send(message)
            return hang_up is None
        finally:
            if hang_up is not None:
                hang_up.cancel()
            self.waiting[key].discard(news)
            if not self.waiting[key]:
                del self.waiting[key]


def _is_empty(response: object) -> bool:
    match response:
        case fleet_pb2.PullMessagesResponse() | runtime_pb2.PullAppMessagesResponse():
            return not response.messages_list
        case message_pb2.PullObjectResponse():
            return response.object_found and not response.object_available
    return False


async def _hang_up(receive: Receive, news: asyncio.Event) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    news.set()
