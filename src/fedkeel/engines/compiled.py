"""The compiled engine with Python driving: each exchange is a compiled call per group of clients."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedkeel.engines.engine import Engine, Outcome, Request
from fedkeel.engines.group import Replies, in_cohort_order, run_group
from fedkeel.engines.ledger import Ledger
from fedkeel.engines.memory import StackedMemory
from fedkeel.engines.schedule import Group, Schedule
from fedkeel.engines.store import Store, worth_streaming
from fedkeel.exchange import split_half
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import is_finite, on_host

TYPICAL_ADAPTIVE_STEPS = 10
THREADED_OPTIONS = {
    # Each core has clients of its own, so splitting a loop across cores only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Without this, each local step copies every layer that the backward pass reads.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}


@functools.cache
def _compiled(threaded: bool) -> Callable[..., Replies]:
    options = THREADED_OPTIONS if threaded else None
    return jax.jit(run_group, static_argnames=("name", "check"), compiler_options=options)


class CompiledEngine(Engine):
    name = "compiled"

    def __init__(
        self, problem: Problem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        super().__init__(problem, method, seed, clients_per_round)
        self.streams = worth_streaming(problem, self.per_round)
        with jax.enable_x64(problem.double):
            self.memory = StackedMemory(method.memory(problem.start), self.count)
        self.proposed: list[tuple[np.ndarray, Any]] = []
        self.schedule = Schedule(problem, self.per_round, *_local_work(problem, method), self.streams)

    @functools.cached_property
    def store(self) -> Store:
        return Store.of(self.problem)

    @functools.cached_property
    def _streamed(self) -> Store:
        return Store.without_rows(self.problem)

    @functools.cached_property
    def look_schedule(self) -> Schedule:
        return Schedule(self.problem, self.count, None, 1, self.streams)

    @functools.cached_property
    def all_groups(self) -> list[Group]:
        return self.schedule.groups(self.everyone)

    @functools.cached_property
    def look_groups(self) -> list[Group]:
        return self.look_schedule.groups(self.everyone)

    def carry(self, request: Request, cohort: np.ndarray) -> Outcome:
        if not request.remember:
            schedule, groups = self.look_schedule, self.look_groups
        else:
            schedule, groups = (
                self.schedule,
                self.all_groups if cohort is self.everyone else self.schedule.groups(cohort),
            )
        outcome = self.in_order(functools.partial(self._run, request, schedule), groups, schedule.threaded)
        return outcome._replace(total=on_host(in_cohort_order(outcome.total, groups, len(cohort))))

    def _run(self, request: Request, schedule: Schedule, group: Group) -> Outcome:
        compiled = _compiled(schedule.threaded)
        store = self._streamed.holding(self.problem, group.indices) if self.streams else self.store
        memory = self.memory.get(group.indices) if request.remember else None
        arguments = store, group, *split_half(request.half), memory, request.message, request.key
        replies = on_host(compiled(*arguments, False))
        present, culprit = group.indices[group.present], None
        if request.remember:
            self.proposed.append((present, replies.memory))
        if not is_finite(replies.total):  # rare, so only now is each reply looked at
            failed = group.indices[np.asarray(compiled(*arguments, True).tally)[:, 2] > 0]
            culprit = min(failed.tolist(), default=None)
        gradients, hessians, _ = replies.tally.sum(axis=0, dtype=np.int64).tolist()
        cost = Ledger(0, gradients, hessians, replies.bytes_each * len(present))
        return Outcome(replies.total, self.problem.weights[present].sum(), cost, culprit)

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
        self.memory.put(*snapshot)


def _local_work(problem: Problem, method: Method) -> tuple[int | None, float]:
    """A guess at a method's batch size and gradients per exchange. It affects speed, never the arithmetic."""
    method = method.unwrapped
    batch_size, epochs = getattr(method, "batch_size", None), getattr(method, "local_epochs", None)
    if epochs is not None:
        return batch_size, epochs * max(problem.rows.mean() / (batch_size or np.inf), 1)
    return batch_size, getattr(method, "local_steps", None) or (
        TYPICAL_ADAPTIVE_STEPS if method.adaptive else 1
    )
