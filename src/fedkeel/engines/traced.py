"""A whole round as one pure function, which JAX can scan, vectorise over a grid and differentiate."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedkeel.engines.group import NOBODY, in_cohort_order, run_group
from fedkeel.engines.schedule import Group
from fedkeel.engines.store import Store
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.reduce import finish, merge
from fedkeel.exchange.task import ClientFunction, task_and_name
from fedkeel.methods.base import Method, Observed
from fedkeel.randomness import fold
from fedkeel.vector import Key, Scalar


class Federated(NamedTuple):
    """All the clients, in groups."""

    store: Store
    groups: list[Group]


class Whole(NamedTuple):
    """Everything that one round hands to the next."""

    state: Any
    memory: list[Any]
    """For each group, its clients' memory with a leading axis that follows `group.indices`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Record:
    observed: Observed
    gradients: Scalar
    hessians: Scalar
    failing_site: Scalar
    """The first client whose reply was not finite, or NOBODY."""
    traffic: Ledger = field(metadata={"static": True})
    columns: tuple[str, ...] = field(metadata={"static": True})
    """The order of `observed`, which JAX sorts."""


class TracedClients:
    """`Clients` inside a trace. The groups hold every client or, if `sampled`, one cohort."""

    buffers = None

    def __init__(
        self, federated: Federated, memory: list[Any], seed_key: Key, round_: Scalar, sampled: bool = False
    ) -> None:
        self.store, self.groups = federated
        self.count, self.round, self.key = len(self.store.rows), round_, fold(seed_key, round_)
        self.sampled, self.share = sampled, 1
        if sampled:
            self.share = sum(self.store.weights[group.indices] @ group.present for group in self.groups)
        self.memory = self._memory_before = memory
        self.traffic, self.work, self.failing_site = Ledger(), jnp.zeros(2, int), jnp.int32(NOBODY)

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        key = fold(self.key, self.traffic.exchanges + 1)
        parts = [
            run_group(self.store, group, *task_and_name(client), memory, message, key)
            for group, memory in zip(self.groups, self.memory, strict=True)
        ]
        self._memory_before, self.memory = self.memory, [part.memory for part in parts]
        sent = Ledger(1, 0, 0, parts[0].bytes_each * self.count, payload_bytes(message) * self.count)
        self.traffic = self.traffic.plus(sent)
        failed = jnp.int32(NOBODY)
        for group, part in zip(self.groups, parts, strict=True):
            self.work += part.tally[:, :2].sum(axis=0)
            failed = jnp.minimum(failed, jnp.where(part.tally[:, 2] > 0, group.indices, NOBODY).min())
        self.failing_site = jnp.where(self.failing_site == NOBODY, failed, self.failing_site)
        join = functools.partial(
            merge, each=functools.partial(jax.tree.map, lambda *both: jnp.concatenate(both))
        )
        total = functools.reduce(join, (part.total for part in parts))
        return finish(in_cohort_order(total, self.groups, self.count), self.share)

    def discard(self) -> None:
        self.memory = self._memory_before

    def record(self, observed: Observed) -> Record:
        values = {name: jnp.asarray(value) for name, value in observed.items()}
        return Record(values, self.work[0], self.work[1], self.failing_site, self.traffic, tuple(observed))


def whole_round(
    federated: Federated, method: Method, whole: Whole, seed_key: Key, round_: Scalar, sampled: bool = False
) -> tuple[Whole, Record]:
    clients = TracedClients(federated, whole.memory, seed_key, round_, sampled)
    state, observed = method.round(clients, whole.state)
    after = jax.tree.map(
        lambda new, old: jnp.asarray(new, jnp.result_type(old)), Whole(state, clients.memory), whole
    )
    return after, clients.record(observed)


def whole_evaluation(federated: Federated, client: ClientFunction, seed_key: Key, *message: Any) -> Any:
    """An uncharged exchange that uses no memory."""
    return TracedClients(federated, [None] * len(federated.groups), seed_key, 0).exchange(client, *message)
