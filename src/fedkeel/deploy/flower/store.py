"""Where the SuperLink holds the parts of messages."""

from typing import Any

from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore

from fedkeel.exchange.shelf import Shelf, Shelved


class ShelvingStore(InMemoryObjectStore):
    """Flower's store with its large parts on disk, so that its memory grows with neither model nor sites."""

    def __init__(self) -> None:
        super().__init__()
        self._shelf = Shelf()

    def put(self, object_id: str, object_content: bytes) -> None:
        super().put(object_id, object_content)
        with self.lock_store:
            entry: Any = self.store.get(object_id)
            if entry is not None and entry.content is object_content:
                entry.content = self._shelf.put(object_content) or object_content

    def get(self, object_id: str) -> bytes | None:
        content = super().get(object_id)
        return bytes(content.read()) if isinstance(content, Shelved) else content
