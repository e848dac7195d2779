"""The server's side of an exchange, as all engines that Python drives keep it."""

from __future__ import annotations

import functools
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np

from fedkeel import randomness
from fedkeel.engines.evaluation import Evaluation, OwnLoss
from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.reduce import MAX, SUM, finish, merge
from fedkeel.exchange.request import Purpose, Request
from fedkeel.exchange.task import ClientFunction, task_and_name
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import Key, namespace

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Buffers(NamedTuple):
    """A model's buffers after local training: statistics are averaged, and counters take the maximum."""

    statistics: Annotated[list[Any], SUM]
    counters: Annotated[list[Any], MAX]
    share: Annotated[Any, SUM]

    @classmethod
    def of(cls, buffers: Any) -> Buffers:
        leaves = jax.tree.leaves(buffers)
        counters = [leaf if _counts(leaf) else None for leaf in leaves]
        return cls(
            [leaf if c is None else None for leaf, c in zip(leaves, counters, strict=True)], counters, 1.0
        )

    def averaged(self) -> Buffers:
        """A weighed part with its counters among the statistics, since a secure sum has no maximum."""
        pairs = zip(self.statistics, self.counters, strict=True)
        statistics = [mean if counter is None else counter * self.share for mean, counter in pairs]
        return Buffers(statistics, [None] * len(statistics), self.share)

    def like(self, template: Any) -> Any:
        def leaf(mean: Any, counter: Any, old: Any) -> np.ndarray:
            value = counter if mean is None else mean / float(self.share)
            return np.asarray(np.rint(value) if counter is None and _counts(old) else value, old.dtype)

        leaves = list(map(leaf, self.statistics, self.counters, jax.tree.leaves(template)))
        return jax.tree.unflatten(jax.tree.structure(template), leaves)


class PartialSum(NamedTuple):
    """The weighted and merged replies of some clients, with per-site fields stacked."""

    total: Any
    share: Any
    cost: Ledger
    """Their evaluations and bytes up."""
    failing_site: int | None = None
    """The first of them whose reply was not finite."""
    buffers: Buffers | None = None
    flaw: str | None = None
    """Why a secure sum has no value, which is then NaN."""

    def joined(self, other: PartialSum, add: Callable[[Any, Any], Any] = operator.add) -> PartialSum:
        def concatenate(a: Any, b: Any) -> Any:
            return jax.tree.map(lambda u, v: namespace(u, v).concatenate([u, v]), a, b)

        failing = [index for index in (self.failing_site, other.failing_site) if index is not None]
        buffers = [part for part in (self.buffers, other.buffers) if part is not None]
        return PartialSum(
            merge(self.total, other.total, each=concatenate, add=add),
            self.share + other.share,
            self.cost.plus(other.cost),
            min(failing, default=None),
            functools.reduce(merge, buffers) if buffers else None,
            self.flaw or other.flaw,
        )


class NobodyReplied(Exception):
    """Every client of a round has dropped out, so the round changes nothing."""


class Engine(ABC):
    """The `Clients` of a run. Subclasses carry requests and hold the clients' memory."""

    name: str
    dropout = 0.0
    """The chance that a client who is drawn for a round does not reply in it."""

    def __init__(
        self, problem: Problem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        self.problem, self.method, self.seed = problem, method, seed
        self.count = len(problem)
        self.per_round = clients_per_round or self.count
        self.sampled = self.per_round < self.count
        self.ledger, self.evaluations = Ledger(), 0
        self.buffers = self._buffers_before = problem.buffers
        self.seed_key = randomness.seed_key(seed)
        self.everyone = np.arange(self.count)
        self.begin(0)

    def with_dropout(self, chance: float) -> Self:
        self.dropout, self.sampled = float(chance), self.sampled or chance > 0
        return self

    def begin(self, round_: int) -> None:
        """Enter a round, and draw its cohort: the clients that will reply. At the start, all do."""
        self.round, self._exchanges = round_, 0
        self.drawn = self.cohort = self.everyone
        if round_ > 0 and self.per_round < self.count:
            self.drawn = self.cohort = randomness.cohort(self.seed, round_, self.count, self.per_round)
        if round_ > 0 and self.dropout:
            self.cohort = randomness.replying(self.seed, round_, self.drawn, self.dropout)

    @property
    def key(self) -> Any:
        return randomness.fold(self.seed_key, self.round)

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        task_and_name(client)
        self.commit()
        self._exchanges += 1
        self._buffers_before = self.buffers
        sent = Ledger(exchanges=1, bytes_down=payload_bytes((message, self.buffers)) * len(self.drawn))
        if not len(self.cohort):
            self.ledger = self.ledger.plus(sent)
            raise NobodyReplied
        partial = self.carry(
            Request(client, message, randomness.fold(self.key, self._exchanges)), self.cohort
        )
        self.ledger = self.ledger.plus(sent).plus(partial.cost)
        if partial.failing_site is not None and not self.method.robust:
            self.discard()
            raise NonFiniteReply(self.problem.names[partial.failing_site])
        if partial.flaw:
            self.discard()
            raise NonFiniteReply(None, partial.flaw)
        if partial.buffers is not None:
            self.buffers = partial.buffers.like(self.buffers)
        return finish(partial.total, partial.share)

    def evaluate(self, client: ClientFunction, *message: Any, key: Key = None) -> Any:
        """An exchange with all clients that leaves no trace on the run. A simulation does not charge it."""
        self.evaluations += 1
        partial = self._evaluated(client, message, self.seed_key if key is None else key)
        return finish(partial.total, partial.share)

    def failing_site(self, client: ClientFunction, *message: Any) -> str | None:
        """The first site whose reply to an evaluation is not finite."""
        index = self._evaluated(client, message, self.seed_key).failing_site
        return None if index is None else self.problem.names[index]

    def _evaluated(self, client: ClientFunction, message: tuple[Any, ...], key: Key) -> PartialSum:
        """Where clients have models of their own, the loss is that of those."""
        if self.method.personal and task_and_name(client)[0] == Evaluation():
            client = OwnLoss(self.method).client
        request = Request(client, message, key, Purpose.EVALUATION)
        if request.recall:
            self.commit()
        return self.carry(request, self.everyone)

    def discard(self) -> None:
        self.buffers = self._buffers_before
        self.drop_proposals()

    def observed(self) -> dict[str, Any]:
        """What the engine itself noticed in this round, for the history."""
        return {}

    def saved(self) -> None:  # noqa: B027
        """Told once the last snapshot has reached the disk."""

    def in_order(self, work: Callable[[Any], PartialSum], parts: Sequence[Any], threaded: bool) -> PartialSum:
        """Join `work(part)` in the order of `parts`, however the threads finish."""

        def scoped(part: Any) -> PartialSum:  # JAX's and NumPy's modes belong to a thread
            with jax.enable_x64(self.problem.double), np.errstate(all="ignore"):
                return work(part)

        partials: Iterable[PartialSum] = (_pool().map if threaded and len(parts) > 1 else map)(scoped, parts)
        return functools.reduce(PartialSum.joined, partials)

    @abstractmethod
    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        """Run the request at the clients of `cohort`. The memory that they return is only proposed."""

    @abstractmethod
    def commit(self) -> None:
        """Make the proposed memory the clients' own."""

    @abstractmethod
    def drop_proposals(self) -> None: ...

    @abstractmethod
    def snapshot(self) -> Any:
        """The clients' memory between two rounds, in a form that `wire` encodes."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...


def _counts(leaf: Any) -> bool:
    return leaf.dtype.kind in "biu"


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, thread_name_prefix="fedkeel")
