"""The engine that runs each client in plain Python: on NumPy, on fractions, or at a real site."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fedkeel.engines.eager_site import EagerSite
from fedkeel.engines.engine import CORES, Buffers, Engine, PartialSum
from fedkeel.engines.snapshots import listed
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.reduce import gather, merge, stack, weigh
from fedkeel.exchange.request import Request
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import Key, Tree, is_finite, on_host


class Answer(NamedTuple):
    """All that one site sends back."""

    reply: Any
    gradients: int
    hessians: int
    buffers: Buffers | None = None


def serve(site: EagerSite, request: Request, memory: Tree) -> tuple[Answer, Any]:
    """Run a client function at one site. Returns its answer, and the memory that it proposes to keep."""
    reply, memory = request.client(site, memory, *request.message)
    buffers = None if site.new_buffers is None else Buffers.of(on_host(site.new_buffers))
    return Answer(reply, int(site.usage.gradients), int(site.usage.hessians), buffers), memory


def collect(answers: Iterable[tuple[int, Answer]], weights: np.ndarray) -> PartialSum:
    """Reduce (client, answer) pairs in the order given, holding one at a time."""
    share, cost, failing_site, buffers = 0, Ledger(), None, None

    def replies() -> Iterator[tuple[Any, Any]]:
        nonlocal share, cost, failing_site, buffers
        for index, answer in answers:
            sent = answer.reply, answer.buffers and answer.buffers[:2]
            share += weights[index]
            cost = cost.plus(Ledger(0, answer.gradients, answer.hessians, payload_bytes(sent)))
            if failing_site is None and not is_finite(sent):
                failing_site = index
            if answer.buffers is not None:
                part = weigh(answer.buffers, weights[index])
                buffers = part if buffers is None else merge(buffers, part)
            yield answer.reply, weights[index]

    total = stack(gather(replies()))
    return PartialSum(total, share, cost, failing_site, buffers)


class EagerEngine(Engine):
    name = "eager"
    site_type: type[EagerSite] = EagerSite

    def __init__(
        self, problem: Problem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        super().__init__(problem, method, seed, clients_per_round)
        self.first_memory = method.memory(problem.start)
        self.memory: dict[int, Any] = {}  # of the clients that have taken part
        self.proposed: dict[int, Any] = {}

    def threaded(self, request: Request) -> bool:
        return self.problem.objective.threaded(self.problem)

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        if request.remember:
            self.problem.recheck()
        threaded = self.threaded(request)
        parts = np.array_split(cohort, min(CORES, len(cohort)) if threaded else 1)
        return self.in_order(
            lambda part: collect(self.answers(request, part), self.problem.weights), parts, threaded
        )

    def site(self, index: int, key: Key) -> EagerSite:
        return self.site_type(self.problem, index, key, self.buffers)

    def answers(self, request: Request, cohort: np.ndarray) -> Iterator[tuple[int, Answer]]:
        for index in cohort.tolist():
            site = self.site(index, request.key)
            memory = self.memory.get(index, self.first_memory) if request.recall else None
            answer, memory = serve(site, request, memory)
            if request.remember and memory is not None:
                self.proposed[index] = memory
            yield index, answer

    def commit(self) -> None:
        self.memory.update(self.proposed)
        self.drop_proposals()

    def drop_proposals(self) -> None:
        self.proposed = {}

    def snapshot(self) -> Any:
        self.commit()
        return sorted(self.memory.items())

    def restore(self, snapshot: Any) -> None:
        self.memory, self.proposed = dict(listed(snapshot)), {}


class ExactEngine(EagerEngine):
    """The eager engine on a problem in fractions."""

    name = "exact"
