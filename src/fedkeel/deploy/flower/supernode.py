"""A site's connection: Flower's SuperNode, answering with the site's own function instead of a bundle."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from flwr.app import Message
from flwr.common.constant import ISOLATION_MODE_PROCESS
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStore, ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import bytes_to_private_key
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from flwr.supernode.start_client_internal import _insert_message, start_client_internal

from fedkeel.deploy.credentials import Invitation
from fedkeel.deploy.flower.messages import from_content, to_content
from fedkeel.errors import InputError


class TurnedAway(InputError):
    """The coordinator did not admit this site, or could not prove that it is the coordinator."""


def serve(
    invitation: Invitation, answer: Callable[[bytes], bytes], ready: Callable[[str], None] = print
) -> None:
    """Answer the federation's requests until the coordinator no longer knows this connection.

    The site only connects outwards: it opens no port, not even the SuperNode's local Runtime API.
    """
    factory = NodeStateFactory(ObjectStoreFactory())
    connected = f"joined {invitation.address} as {invitation.site}"
    state = _Executor(factory.objectstore_factory.store(), answer, lambda: ready(connected))
    factory.state_instance = state
    key = bytes_to_private_key(invitation.key.encode())
    try:
        start_client_internal(
            state_factory=factory,
            server_address=invitation.address,
            node_config={},
            root_certificates=invitation.authority.encode(),
            insecure=False,
            authentication_keys=(key, key.public_key()),
            isolation=ISOLATION_MODE_PROCESS,  # Flower starts no executor of its own
            runtime_dependency_install=False,
        )
    except SystemExit as leaving:
        if leaving.code and state.node_id is None:
            raise TurnedAway(
                f"{invitation.address} turned {invitation.site} away: the invitation is of another "
                "federation, was withdrawn, or is in use; or this machine's clock is wrong (Flower allows "
                "5 s fast and 5 min slow). Ask the coordinator"
            ) from None


class _Executor(InMemoryNodeState):
    """The SuperNode's state, which works out a reply at the moment that the SuperNode looks for one.

    Flower's executor would install the run's bundle and start a process from it for every message. Here
    the bundle is dropped and no task is made, so there is nothing from the coordinator to run.
    """

    def __init__(
        self, store: ObjectStore, answer: Callable[[bytes], bytes], connected: Callable[[], None]
    ) -> None:
        super().__init__(store)
        self.answer = answer
        self.connected = connected

    def set_node_id(self, node_id: int | None) -> None:
        super().set_node_id(node_id)
        self.connected()

    def store_fab(self, fab: Fab) -> str:
        return fab.hash_str

    def create_task(self, *_: Any, **__: Any) -> int:
        return 0

    def get_messages_legacy(self, **wanted: Any) -> Sequence[Message]:
        for stub in super().get_messages_legacy(is_reply=False):
            identifier = stub.metadata.message_id
            self.record_message_processing_start(identifier)
            reply = Message(to_content(self.answer(self._take(identifier))), reply_to=stub)
            self.record_message_processing_end(identifier)
            _insert_message(reply, self, self.object_store)
        return super().get_messages_legacy(**wanted)

    def _take(self, identifier: str) -> bytes:
        store = self.object_store
        nodes = iterate_object_tree(store.get_object_tree(identifier))
        contents = {node.object_id: store.get(node.object_id) or b"" for node in nodes}
        store.delete(identifier)
        return from_content(cast(Message, inflate_object_from_contents(identifier, contents)).content)
