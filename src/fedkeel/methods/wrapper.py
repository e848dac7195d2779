"""Methods that add to another method's rounds. They run on every engine, as the method inside them does."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from fedkeel.exchange.stable_names import saved_as
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.methods.base import Clients, Method, OwnModel
from fedkeel.methods.local_work import LocalWork
from fedkeel.vector import Key, Scalar, Tree, Vector


@saved_as("wrapper.State")
class Wrapped(NamedTuple):
    """A wrapper's state."""

    model: Vector
    inner: Any
    own: Tree = None


def innermost_state(state: Any) -> Any:
    return innermost_state(state.inner) if isinstance(state, Wrapped) else state


@dataclass(frozen=True)
class Wrapper(Method):
    """It declares whatever `method` does."""

    method: Method

    scannable: ClassVar[bool] = False

    @property
    def adaptive(self) -> bool:  # type: ignore[override]
        return self.method.adaptive

    @property
    def rational(self) -> bool:  # type: ignore[override]
        return self.method.rational

    @property
    def robust(self) -> bool:  # type: ignore[override]
        return self.method.robust

    @property
    def personal(self) -> bool:  # type: ignore[override]
        return self.method.personal

    @property
    def built_in(self) -> bool:
        return self.method.built_in

    @property
    def unwrapped(self) -> Method:
        return self.method.unwrapped

    @property
    def local_work(self) -> LocalWork | None:
        return self.method.local_work

    @property
    def label(self) -> str:
        return self.method.label

    def resolve(self, *, size: int, sampled: bool) -> Method:
        return replace(self, method=self.method.resolve(size=size, sampled=sampled))

    def memory(self, model: Vector) -> Tree:
        return self.method.memory(model)

    def shared(self, model: Vector) -> Vector:
        return self.method.shared(model)

    def own_model(self, memory: Tree, common: OwnModel) -> OwnModel:
        return self.method.own_model(memory, common)

    def holding_back(self, memory: Tree, update: str, unsent: Vector) -> Tree:
        return self.method.holding_back(memory, update, unsent)


@dataclass(frozen=True)
class Relay(Task):
    """A task whose client functions call one of another task's."""

    task: Task
    name: str

    @property
    def inner(self) -> ClientFunction:
        client = getattr(self.task, self.name)
        task_and_name(client)  # which refuses any other attribute, since a name may have crossed a network
        return client

    @property
    def innermost(self) -> Relay:
        return self.task.innermost if isinstance(self.task, Relay) else self

    @property
    def built_in(self) -> bool:
        return self.task.built_in


class RelayedClients:
    """The `Clients` that a wrapper shows to its method. Subclasses change what an exchange does."""

    def __init__(self, clients: Clients) -> None:
        self.clients, self.count, self.sampled = clients, clients.count, clients.sampled
        self.round: Scalar = clients.round

    @property
    def key(self) -> Key:
        return self.clients.key

    @property
    def buffers(self) -> Tree:
        return self.clients.buffers

    @buffers.setter
    def buffers(self, buffers: Tree) -> None:
        self.clients.buffers = buffers

    def discard(self) -> None:
        self.clients.discard()
