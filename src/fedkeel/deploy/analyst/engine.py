"""A problem whose rows are at real sites, and the engine that runs a method on it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

import jax
import numpy as np

from fedkeel.deploy.analyst.replies import reply_form, require, tree_form, well_formed
from fedkeel.deploy.analyst.session import NEEDS_ALL, Absent
from fedkeel.deploy.analyst.versions import Versions
from fedkeel.deploy.protocol import Built, Exchange, Work
from fedkeel.engines.engine import Engine, PartialSum
from fedkeel.engines.evaluation import Evaluation
from fedkeel.engines.federation import Recipe
from fedkeel.errors import InputError
from fedkeel.exchange import wire
from fedkeel.exchange.ledger import Ledger
from fedkeel.exchange.request import Request
from fedkeel.exchange.task import task_and_name
from fedkeel.methods.base import Method
from fedkeel.problems.arrays import digest
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, is_finite

if TYPE_CHECKING:
    from fedkeel.deploy.analyst.federation import RemoteFederation

log = logging.getLogger("fedkeel")


@dataclass(frozen=True)
class Elsewhere(Objective):
    """Stands for a loss that only the sites can compute."""

    def engine(self, problem: Any) -> str:
        return RemoteEngine.name


class RemoteProblem(Problem):
    """It has its clients' names, rows and weights, and the model's start; nothing else left the sites."""

    def __init__(self, federation: RemoteFederation, recipe: Recipe, parts: Mapping[str, Built]) -> None:
        self.federation, self.recipe = federation, recipe
        self.homes = [(site, hospital) for site, part in parts.items() for hospital in part.hospitals]
        self.names = [hospital for _, hospital in self.homes]
        self.rows = np.concatenate([part.rows for part in parts.values()])
        self.sizes = np.concatenate([part.sizes for part in parts.values()])
        self.objective = Elsewhere()
        first = next(iter(parts.values()))
        self.start, self.buffers, self.about = cast(Vector, first.start), first.buffers or None, first.about
        self.connect = RemoteEngine
        self.cache = {}

    @property
    def clients(self) -> NoReturn:  # type: ignore[override]
        raise InputError("this needs the sites' rows in one process, and real sites keep theirs")

    def fingerprint(self) -> str:
        seals = [self.federation.session.seals[site] for site, _ in self.homes]
        return digest((self.names, self.sizes, seals, np.frombuffer(wire.encode(self.recipe), np.uint8)))


class Absence(NamedTuple):
    round: int
    site: str
    cause: str


class RemoteEngine(Engine):
    """The sites run the eager engine's code and keep their memory. This only names its versions."""

    name = "flower"
    problem: RemoteProblem
    absent: set[str]
    """A site that misses an exchange sits out the rest of its round."""

    def __init__(
        self, problem: RemoteProblem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        self.quorum, self.absent = problem.federation.quorum, set()
        if self.quorum is not None:  # a method must be one that can do without some of its clients
            method = method.resolve(size=problem.start.size, sampled=True)
        super().__init__(problem, method, seed, clients_per_round)
        self.sampled = self.sampled or self.quorum is not None
        self.versions = Versions(problem.homes)
        self.remembers = method.memory(problem.start) is not None
        if self.remembers:
            problem.federation.memories.append(self.versions)

    def begin(self, round_: int) -> None:
        super().begin(round_)
        self.absent_before, self.absent = self.absent, set()

    def observed(self) -> dict[str, Any]:
        return {} if self.quorum is None else {"absent": len(self.absent)}

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        problem, session = self.problem, self.problem.federation.session
        # Anything but the history's loss that is said of "all clients" must come from all of them.
        may_lack = self.round > 0 and (request.remember or task_and_name(request.client)[0] == Evaluation())
        quorum = self.quorum if may_lack else None
        asked: dict[str, dict[str, int]] = {}
        for index in cohort.tolist():
            site, hospital = problem.homes[index]
            if quorum is None or site not in self.absent:
                asked.setdefault(site, {})[hospital] = index
        needed = len(asked) if quorum is None else min(quorum, len(asked))

        replies = session.call("exchange", self._requests(request, asked), needed)
        form = functools.partial(self._form, asked)
        partials, malformed = well_formed(replies.bodies, form, problem.start)
        missing = replies.missing | malformed
        if len(partials) < needed:
            short = f"In round {self.round}, {len(partials)} sites answered, and the quorum is {quorum}."
            raise Absent(missing, NEEDS_ALL if quorum is None else short)
        if request.remember:
            self._note(missing)
        if request.remember and self.remembers:
            present = [index for site in partials for index in asked[site].values()]
            self.versions.propose(present, session.id, session.number)
        return functools.reduce(
            PartialSum.joined, (self._checked(partials[site], asked[site]) for site in partials)
        )

    def _requests(self, request: Request, asked: Mapping[str, dict[str, int]]) -> dict[str, bytes]:
        problem = self.problem
        remember = request.remember and self.remembers
        method = self.method if remember else None
        work = Work(
            *task_and_name(request.client),
            request.message,
            request.key,
            jax.tree.leaves(self.buffers),
            method,
        )
        encoded = np.frombuffer(wire.encode(work, problem.start), np.uint8)
        total = float(problem.sizes.astype(float).sum())
        bodies = {}
        for site, indices in asked.items():
            memory = self.versions.for_request(site, indices) if remember else None
            bodies[site] = wire.encode(Exchange(problem.recipe, indices, total, memory, encoded))
        return bodies

    def _form(self, asked: Mapping[str, dict[str, int]], site: str, partial: PartialSum) -> Hashable:
        def each(value: Any) -> Hashable:
            require(all(len(leaf) == len(asked[site]) for leaf in jax.tree.leaves(value)))
            return tree_form(value, skip_axes=1)

        require(isinstance(partial, PartialSum) and isinstance(partial.cost, Ledger))
        require(all(isinstance(count, int) and count >= 0 for count in partial.cost))
        require(partial.failing_site is None or partial.failing_site in asked[site].values())
        for vector in jax.tree.leaves(partial.total, is_leaf=lambda node: isinstance(node, Vector)):
            if isinstance(vector, Vector):  # leading axes stack several
                for leaf, like in zip(vector.leaves, self.problem.start.leaves, strict=True):
                    require(np.shape(leaf)[np.ndim(leaf) - like.ndim :] == like.shape)
        return reply_form(partial.total, each), tree_form(partial.buffers)

    def _checked(self, partial: PartialSum, indices: dict[str, int]) -> PartialSum:
        """The partial with what the analyst need not take on trust worked out here."""
        failing_site = partial.failing_site
        if failing_site is None and not is_finite((partial.total, partial.buffers)):
            failing_site = min(indices.values())
        return partial._replace(
            share=sum(self.problem.weights[i] for i in indices.values()), failing_site=failing_site
        )

    def _note(self, missing: Mapping[str, str]) -> None:
        for site, cause in missing.items():
            if site not in self.absent_before:
                log.warning("from round %d the run goes on without %s: %s", self.round, site, cause)
            self.problem.federation.absences.append(Absence(self.round, site, cause))
            self.absent.add(site)

    def commit(self) -> None:
        self.versions.commit()

    def drop_proposals(self) -> None:
        self.versions.drop_proposals()

    def snapshot(self) -> Any:
        return self.versions.snapshot()

    def saved(self) -> None:
        self.versions.saved()

    def restore(self, snapshot: Any) -> None:
        self.versions.restore(snapshot)
