"""Bytes as the content of a Flower message, moved in parts of which only a few are in memory at once."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import message_pb2
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)

from fedkeel.deploy.interrupts import postponing_ctrl_c
from fedkeel.deploy.progress import Progress, Transfer
from fedkeel.exchange.pieces import Pieces
from fedkeel.exchange.spill import make_room

# Flower moves each part in a request of its own. A part can go on from the SuperLink once it is whole there,
# and is all that a fault costs.
PART_BYTES = 2**20
# Each request costs the SuperLink more than its bytes do, and no slow line carries a message of many parts.
USUAL_PARTS, LARGEST_PART_BYTES = 64, 4 * 2**20
STREAMS = 3  # so that the line is not idle while a part is acknowledged


class Lost(Exception):
    """The SuperLink does not have this message, or not in the form that fedkeel gives one."""


class _Part(ConfigRecord):
    """A record that takes its bytes from the payload only when Flower asks for them."""

    def __init__(self, payload: Pieces, start: int, stop: int) -> None:
        super().__init__()
        vars(self).update(payload=payload, start=start, stop=stop)

    def deflate(self) -> bytes:
        payload, start, stop = (vars(self)[name] for name in ("payload", "start", "stop"))
        # Flower lists equal records once, so each also says where it belongs.
        return ConfigRecord({"bytes": payload.read(start, stop), "start": start}).deflate()

    @property
    def is_dirty(self) -> bool:
        return False


def to_content(payload: Pieces) -> RecordDict:
    size = min(max(len(payload) // PART_BYTES // USUAL_PARTS, 1) * PART_BYTES, LARGEST_PART_BYTES)
    starts = range(0, len(payload), size)
    return RecordDict({str(n): _Part(payload, start, start + size) for n, start in enumerate(starts)})


class Upload:
    """Messages on their way to the SuperLink, which is told of them and names the parts that it lacks."""

    def __init__(self, messages: Sequence[Message]) -> None:
        with no_object_id_recompute():
            for message in messages:
                vars(message.metadata)["_message_id"] = message.object_id
            self.stubs = [message_to_proto(remove_content_from_message(message)) for message in messages]
            self.trees = [get_object_tree(message) for message in messages]
            self._objects = {name: part for m in messages for name, part in get_all_nested_objects(m).items()}

    def push(
        self,
        wanted: Collection[str],
        push: Callable[[str, bytes], object],
        pool: ThreadPoolExecutor,
        what: str,
    ) -> None:
        # In the order in which they are read, so that every site can start at once.
        lacking = set(wanted)
        names = sorted(
            (name for name in self._objects if name in lacking),
            key=lambda name: vars(self._objects[name]).get("start", math.inf),
        )
        sizes = [
            vars(part).get("stop", 0) - vars(part).get("start", 0) for part in map(self._objects.get, names)
        ]
        progress = Progress()
        pushes = [pool.submit(lambda n: push(n, self._objects[n].deflate()), name) for name in names]
        try:
            for done, pushed in zip(itertools.accumulate(sizes), pushes, strict=True):
                with postponing_ctrl_c():
                    pushed.result()
                progress.show({what: Transfer(done, sum(sizes))})
        finally:
            for pushed in pushes:
                pushed.cancel()


class Download:
    """A message on its way from the SuperLink. `pull` gives an object, or nothing if it is not there yet."""

    def __init__(
        self, tree: message_pb2.ObjectTree, pull: Callable[[str], bytes], pool: ThreadPoolExecutor
    ) -> None:
        self.id, self._pull, self._pool = tree.object_id, pull, pool
        self._parts = [part.object_id for content in tree.children for part in content.children]
        self.size = len(self._parts) * PART_BYTES
        """At most, once the first part has shown how large they are."""
        self._rest = [*(content.object_id for content in tree.children), self.id]
        self._pulls: deque[Future[bytes]] = deque()
        self.rewind()

    def rewind(self) -> None:
        """Let go of all that has been downloaded."""
        self._room, self.done = memoryview(b""), 0
        # The objects around the parts hold nothing of use, but the sender is not done before they are there.
        self._left = deque([*self._parts, *self._rest])
        self._pulls.clear()

    @property
    def payload(self) -> memoryview:
        return self._room[: self.done]

    @property
    def whole(self) -> bool:
        return not self._left

    def step(self) -> bool:
        """Take the next object, and return whether it was there."""
        while len(self._pulls) < min(STREAMS, len(self._left)):
            self._pulls.append(self._pool.submit(self._pull, self._left[len(self._pulls)]))
        if not (content := self._pulls[0].result()):
            self._pulls[0] = self._pool.submit(self._pull, self._left[0])
            return False
        if len(self._left) > len(self._rest):
            try:
                self._append(ConfigRecord.inflate(content)["bytes"])  # type: ignore[arg-type]
            except Exception as error:  # whatever its sender has made of it
                raise Lost from error
        self._pulls.popleft()
        self._left.popleft()
        return True

    def _append(self, part: bytes) -> None:
        if not self.done:  # a buffer that grew would be moved, and so be held twice
            self.size = len(self._parts) * len(part)
            make_room(self.size)
            self._room = np.empty(self.size, np.uint8).data
        self._room[self.done : self.done + len(part)] = part
        self.done += len(part)


def content_of(response: message_pb2.PullObjectResponse) -> bytes:
    if not response.object_found:
        raise Lost
    return response.object_content
