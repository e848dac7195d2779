"""The one sum that a round of private training releases, in a simulation and at a real site."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.engines.choice import connect
from fedkeel.engines.eager import EagerEngine
from fedkeel.engines.engine import PartialSum
from fedkeel.engines.federation import Recipe
from fedkeel.exchange.ledger import Ledger
from fedkeel.exchange.request import Request
from fedkeel.methods.fedavg import FedAvg
from fedkeel.methods.private import Noisy, PrivateRounds, Query
from fedkeel.privacy.sampled import Draws, SeededDraws, sensitivity
from fedkeel.problems.clipping import Clipped
from fedkeel.problems.problem import Problem
from fedkeel.problems.row_gradients import check_no_statistics, row_gradients
from fedkeel.vector import Vector


@dataclass(frozen=True)
class PrivateRows(Recipe):
    """Asks real sites for `bounded_sum` with their noise. They then run none of the request's own tasks."""


def bounded_sum(problems: Sequence[Problem], query: Query, draws: Draws) -> np.ndarray:
    """The sums of `Noisy` before their noise, over a sample of these problems' rows at the rate charged."""

    def parts() -> Iterator[Clipped]:
        for problem in problems:
            starts = np.cumsum([0, *problem.rows])
            rows = draws.sample(starts[-1], query.charge.mechanism.rate)
            each = np.split(rows, np.searchsorted(rows, starts[1:-1]))
            drawn = [(problem.clients[i], own - starts[i]) for i, own in enumerate(each) if len(own)]
            yield from row_gradients(problem).clipped(
                problem.start.like(query.model), drawn, query.clip, draws.key()
            )

    return _added(parts(), query)


def _added(parts: Iterable[Clipped], query: Query) -> np.ndarray:
    """Chunks are added in float64, so that rounding does not grow with the size of the sample."""
    flats = (
        np.concatenate(
            [*map(np.ravel, sums), [len(lengths), (lengths > query.clip).sum()]], dtype=sums[0].dtype
        )
        for sums, lengths in parts
    )
    first = next(flats, np.zeros(len(query.model) + 2))
    total = functools.reduce(functools.partial(np.add, dtype=float), flats, first)
    total[:-2] *= query.length
    total[-2:] *= query.per_unit
    return total


class PrivateEngine(EagerEngine):
    """A simulation. The sites' shares of the noise add up to one Gaussian, so it draws that one."""

    name = "private"
    method: PrivateRounds

    def __init__(
        self, problem: Problem, method: PrivateRounds, seed: int, clients_per_round: None = None
    ) -> None:
        super().__init__(problem, method, seed)
        if method.unit == "row":
            row_gradients(problem)
        else:
            check_no_statistics(problem)
            in_torch = problem.objective.engine(problem).startswith("torch")
            self.local: Any = connect(problem, method.method, "torch" if in_torch else "eager")

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        self._key = request.key
        reply, _ = request.client(self, None, *request.message)
        # The number of gradients would show the size of the sample, so it is not on the ledger.
        senders = self.count if self.method.unit == "row" else round(self.count * self.method.mechanism.rate)
        return PartialSum(reply, 1, Ledger(bytes_up=reply.sums.nbytes * senders))

    def release(self, query: Query) -> Noisy:
        draws = SeededDraws(self.seed, self.round)
        if self.method.unit == "row":
            sums = bounded_sum([self.problem], query, draws)
        else:
            drawn = draws.sample(self.count, query.charge.mechanism.rate).tolist()
            sums = _added((self._of_client(index, query) for index in drawn), query)
        return Noisy(draws.noised(sums, query.charge.noise * sensitivity(len(sums))))

    def _of_client(self, index: int, query: Query) -> Clipped:
        site, method, x = (
            self.local.site(index, self._key),
            self.local.method,
            self.problem.start.like(query.model),
        )
        vector: Vector = (
            method.descend(site, x, query.local_step).end - x
            if isinstance(method, FedAvg)
            else site.gradient(x)
        )
        flat = np.asarray(vector.flat(), float)
        length = np.linalg.norm(flat)
        return Clipped(
            [flat / max(length, query.clip) if np.isfinite(length) else np.zeros_like(flat)],
            np.array([length]),
        )
