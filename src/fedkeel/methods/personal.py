"""Any method, with some of the model's arrays kept at each client: FedPer, and FedBN (Li et al., 2021).

A client puts its own arrays into the model that it is sent, trains the whole, and keeps where they ended.
In every vector that travels they are empty, so the server's arithmetic needs no knowledge of them.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.exchange.stable_names import saved_as
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.methods.base import Clients, Method, Observed, OwnModel
from fedkeel.methods.site import Site
from fedkeel.methods.wrapper import Relay, RelayedClients, Wrapped, Wrapper
from fedkeel.vector import Array, Scalar, Tree, Vector

Mask = tuple[bool, ...]
"""For each array, whether it stays with the client."""


def emptied(tree: Tree, mask: Mask) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    kept = [np.zeros(0, leaf.dtype) if own else leaf for leaf, own in zip(leaves, mask, strict=True)]
    return jax.tree.unflatten(structure, kept)


def picked(tree: Tree, mask: Mask) -> list[Array]:
    return [leaf for leaf, own in zip(jax.tree.leaves(tree), mask, strict=True) if own]


def filled(tree: Tree, mask: Mask, arrays: list[Array]) -> Tree:
    (leaves, structure), remaining = jax.tree.flatten(tree), iter(arrays)
    whole = [next(remaining) if own else leaf for leaf, own in zip(leaves, mask, strict=True)]
    return jax.tree.unflatten(structure, whole)


@saved_as("personal.Memory")
class Memory(NamedTuple):
    inner: Tree
    params: list[Array]
    buffers: list[Array]


class Count(NamedTuple):
    clients: Annotated[Scalar, TOTAL]


@dataclass(frozen=True)
class Begin(Task):
    """Stands for the exchange in which clients take their first arrays from the run's start."""

    def client(self, site: Site, memory: Tree) -> tuple[Count, Tree]:
        return Count(1), memory


@dataclass(frozen=True)
class WithOwn(Relay):
    params: Mask
    buffers: Mask

    def client_begin(self, site: Site, memory: Memory, params: list[Array]) -> tuple[Count, Memory]:
        buffers = picked(site.buffers, self.buffers)
        return Count(1), Memory(memory.inner, params, buffers)

    def client(self, site: Site, memory: Memory, *message: Any) -> tuple[Any, Memory]:
        # The first vector is the model. Any other is a direction, with no part in the client's own arrays.
        whole, own = list(message), memory.params
        for place, part in enumerate(message):
            if isinstance(part, Vector):
                whole[place], own = filled(part, self.params, own), [0 * array for array in own]
        site.buffers, site.personal = filled(site.buffers, self.buffers, memory.buffers), self.params
        reply, inner = self.inner(site, memory.inner, *whole)
        if (
            memory.params
            and site.path_end is None
            and self.name == "client"
            and isinstance(self.task, Method)
        ):
            raise InputError(
                f"personal parameters are trained by site.descend, which {type(self.task).__name__} does not "
                "call; use a method such as FedAvg or Auto"
            )
        params = memory.params if site.path_end is None else picked(site.path_end, self.params)
        buffers = picked(site.buffers if site.new_buffers is None else site.new_buffers, self.buffers)
        if site.new_buffers is not None:
            site.new_buffers = emptied(site.new_buffers, self.buffers)

        def shared(node: Any) -> Any:
            if isinstance(node, Vector):
                return emptied(node, self.params)
            # A method may send the buffers itself, to combine them in its own way.
            return np.zeros(0, node.dtype) if any(node is own for own in buffers) else node

        reply = jax.tree.map(shared, reply, is_leaf=lambda node: isinstance(node, Vector))
        return reply, Memory(inner, params, buffers)


@dataclass(frozen=True)
class Personalised(Wrapper):
    params: Mask
    buffers: Mask

    personal: ClassVar[bool] = True

    def memory(self, model: Vector) -> Memory:
        return Memory(self.method.memory(model), picked(model, self.params), [])

    def shared(self, model: Vector) -> Vector:
        return emptied(model, self.params)

    def own_model(self, memory: Memory, common: OwnModel) -> OwnModel:
        params = filled(common.params, self.params, memory.params)
        return self.method.own_model(
            memory.inner, OwnModel(params, filled(common.buffers, self.buffers, memory.buffers))
        )

    def holding_back(self, memory: Memory, update: str, unsent: Vector) -> Tree:
        unsent = filled(unsent, self.params, [0 * array for array in memory.params])
        inner = self.method.holding_back(memory.inner, update, unsent)
        return None if inner is None else memory._replace(inner=inner)

    def start(self, clients: Clients, model: Vector) -> Wrapped:
        begin = WithOwn(Begin(), "client", self.params, self.buffers)
        clients.exchange(begin.client_begin, picked(model, self.params))
        clients.buffers = emptied(clients.buffers, self.buffers)
        return self._whole(self.method.start(Keeping(clients, self), self.shared(model)), model)

    def round(self, clients: Clients, state: Wrapped) -> tuple[Wrapped, Observed]:
        inner, observed = self.method.round(Keeping(clients, self), state.inner)
        return self._whole(inner, state.model), observed

    def _whole(self, state: Any, start: Vector) -> Wrapped:
        """The server's model has the clients' arrays as they were at the start."""
        return Wrapped(filled(state.model, self.params, picked(start, self.params)), state)


class Keeping(RelayedClients):
    def __init__(self, clients: Clients, method: Personalised) -> None:
        super().__init__(clients)
        self.masks = method.params, method.buffers

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        return self.clients.exchange(WithOwn(*task_and_name(client), *self.masks).client, *message)
