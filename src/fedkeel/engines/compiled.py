"""The compiled engine with Python driving: each exchange is a compiled call per group of clients."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from fedkeel.engines.compiler import compiled
from fedkeel.engines.engine import Engine, PartialSum
from fedkeel.engines.group import in_cohort_order, run_group
from fedkeel.engines.memory import SeparateMemory, StackedMemory
from fedkeel.engines.schedule import Group, Schedule
from fedkeel.engines.snapshots import stacked
from fedkeel.engines.store import Store, streamed_group
from fedkeel.exchange.ledger import Ledger
from fedkeel.exchange.request import Request
from fedkeel.exchange.task import task_and_name
from fedkeel.methods.base import Method
from fedkeel.methods.local_work import LocalWork
from fedkeel.problems.problem import Problem
from fedkeel.vector import is_finite, on_host

TYPICAL_ADAPTIVE_STEPS = 10
LARGE_MEMORY = 2**19  # a client's values, from which copying them costs more than a call for each client


class CompiledEngine(Engine):
    name = "compiled"

    def __init__(
        self, problem: Problem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        super().__init__(problem, method, seed, clients_per_round)
        streamed = streamed_group(problem, self.per_round)
        self.streams = streamed is not None
        with jax.enable_x64(problem.double):
            first = method.memory(problem.start)
            remembered = sum(map(np.size, jax.tree.leaves(first)))
            self.call_each = remembered >= LARGE_MEMORY and jax.default_backend() == "cpu"
            self.memory = SeparateMemory(first) if self.call_each else StackedMemory(first, self.count)
            self._store = Store.without_rows(problem) if self.streams else None
        self._largest_group = 1 if self.call_each else streamed
        self.schedule = Schedule(problem, self.per_round, *_local_work(problem, method), self._largest_group)
        self.proposed: list[tuple[np.ndarray, Any]] = []

    @functools.cached_property
    def look_schedule(self) -> Schedule:
        return Schedule(self.problem, self.count, None, 1, self._largest_group)

    @functools.cached_property
    def all_groups(self) -> list[Group]:
        return self.schedule.groups(self.everyone)

    @functools.cached_property
    def look_groups(self) -> list[Group]:
        return self.look_schedule.groups(self.everyone)

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        schedule = self.schedule if request.remember else self.look_schedule
        if cohort is self.everyone:
            groups = self.all_groups if request.remember else self.look_groups
        else:
            groups = schedule.groups(cohort)
        call = compiled(run_group, schedule.tuning, "name", "check")
        if self.call_each:  # once, and not in each call
            request = request._replace(message=jax.device_put(request.message))
        if self._store is None:
            self._store = Store.of(
                self.problem,
                lambda store: call.lower(*self._arguments(store, request, groups[0]), False).compile(),
            )
        store = self._store
        partial = self.in_order(functools.partial(self._run, call, store, request), groups, schedule.threaded)
        failing_site = None
        if not is_finite(partial.total):  # rare, so only now is each reply looked at
            tallies = ((g, np.asarray(call(*self._arguments(store, request, g), True).tally)) for g in groups)
            failing_site = min(
                (int(i) for g, tally in tallies for i in g.indices[tally[:, 2] > 0]), default=None
            )
        total = on_host(in_cohort_order(partial.total, groups, len(cohort)))
        return partial._replace(total=total, failing_site=failing_site)

    def _arguments(self, store: Store, request: Request, group: Group) -> tuple[Any, ...]:
        store = store.holding(self.problem, group.indices) if self.streams else store
        memory = self.memory.get(group.indices) if request.recall else None
        return store, group, *task_and_name(request.client), memory, request.message, request.key

    def _run(self, call: Any, store: Store, request: Request, group: Group) -> PartialSum:
        replies = on_host(call(*self._arguments(store, request, group), False))
        present = group.indices[group.present]
        if request.remember:
            self.proposed.append((present, replies.memory))
        gradients, hessians, _ = replies.tally.sum(axis=0, dtype=np.int64).tolist()
        cost = Ledger(0, gradients, hessians, replies.bytes_each * len(present))
        return PartialSum(replies.total, self.problem.weights[present].sum(), cost)

    def commit(self) -> None:
        for indices, memory in self.proposed:
            self.memory.put(indices, memory)
        self.drop_proposals()

    def drop_proposals(self) -> None:
        self.proposed = []

    def snapshot(self) -> Any:
        self.commit()
        holders = self.memory.holders()
        return holders, self.memory.get(holders)

    def restore(self, snapshot: Any) -> None:
        self.memory.put(*stacked(snapshot))


def _local_work(problem: Problem, method: Method) -> tuple[int | None, float]:
    """A guess at a method's batch size and gradients per exchange. It affects speed, never the arithmetic."""
    work = method.local_work or LocalWork()
    if work.local_epochs is not None:
        return work.batch_size, work.local_epochs * max(problem.rows.mean() / (work.batch_size or np.inf), 1)
    return work.batch_size, work.local_steps or (TYPICAL_ADAPTIVE_STEPS if method.adaptive else 1)
