"""A problem whose rows are at real sites, and the engine that runs a method on it."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np

from fedkeel import randomness
from fedkeel.deploy.analyst.replies import reply_form, require, tree_form
from fedkeel.deploy.analyst.session import NEEDS_ALL
from fedkeel.deploy.analyst.sites import Absence, Answers, Sites
from fedkeel.deploy.analyst.versions import Versions
from fedkeel.deploy.building import Size
from fedkeel.deploy.protocol import Call, Run, Work
from fedkeel.engines.engine import Engine, PartialSum
from fedkeel.engines.evaluation import Evaluation
from fedkeel.engines.federation import Recipe
from fedkeel.errors import Absent, InputError
from fedkeel.exchange import wire
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.request import Request
from fedkeel.exchange.shelf import Shelved
from fedkeel.exchange.task import task_and_name
from fedkeel.methods.base import Method
from fedkeel.methods.wrapper import Relay
from fedkeel.problems.arrays import digest
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.values import given_fields
from fedkeel.vector import Array, Vector, is_finite

log = logging.getLogger("fedkeel")


@dataclass(frozen=True)
class Elsewhere(Objective):
    """Stands for a loss that only the sites can compute."""

    def engine(self, problem: Any) -> str:
        return RemoteEngine.name


class RemoteProblem(Problem):
    """It has its clients' names and the model's start. Their rows and weights are known only as totals.

    Args:
        totals: each set of sites that answers as one, with its size. That is spread evenly over its clients.
    """

    def __init__(
        self,
        sites: Sites,
        recipe: Recipe,
        totals: Sequence[tuple[list[str], Size]],
        start: Vector,
        buffers: list[Any],
        about: Any = None,
    ) -> None:
        self.sites, self.recipe = sites, recipe
        self.start, self.buffers, self.about = start, buffers or None, about
        self.personal = tuple(about["personal"]) if about else ()
        shares: dict[tuple[str, str], tuple[int, float]] = {}
        for group, size in totals:
            homes = [(site, hospital) for site in group for hospital in sites.hospitals[site]]
            for place, home in enumerate(homes if size.rows else ()):
                shares[home] = (size.rows + place) // len(homes), size.weight / len(homes)
        self.homes = [
            (site, name) for site, held in sites.hospitals.items() for name in held if (site, name) in shares
        ]
        self.names = [hospital for _, hospital in self.homes]
        self.rows, self.sizes = map(np.array, zip(*(shares[home] for home in self.homes), strict=True))
        self.total_size = float(sum(size.weight for _, size in totals))
        self.sizes_known = len(self.homes) == sum(bool(size.rows) for _, size in totals)
        self.objective = Elsewhere()
        self.connect = RemoteEngine
        self.cache = {}

    @property
    def clients(self) -> NoReturn:  # type: ignore[override]
        raise InputError("this needs the sites' rows in one process, and real sites keep theirs")

    @property
    def array_names(self) -> list[str]:
        return self.about["arrays"] if self.about else super().array_names

    def fingerprint(self) -> str:
        seals = [self.sites.session.seals[site] for site, _ in self.homes]
        return digest(
            (
                self.names,
                seals,
                self.total_size,
                repr(given_fields(self.recipe)),
            )
        )


class RemoteEngine(Engine):
    """The sites run the eager engine's code and keep their memory. This only names its versions."""

    name = "flower"
    problem: RemoteProblem
    absent: set[str]
    """A site that misses an exchange sits out the rest of its round, and so does its group."""

    def __init__(
        self, problem: RemoteProblem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        self.sites, self.absent = problem.sites, set()
        self.quorum = self.sites.quorum
        if self.quorum is not None:  # a method must be one that can do without some of its clients
            method = method.resolve(size=problem.start.size, sampled=True)
        super().__init__(problem, method, seed, clients_per_round)
        self.sampled = self.sampled or self.quorum is not None
        self.trains = problem.recipe.disclosure() is None
        self.versions = Versions()
        self.steps: dict[str, list[int]] = {}  # of the arrays in each kind of reply
        self.remembers = method.memory(problem.start) is not None
        if self.remembers:
            self.sites.memories.append(self.versions)
        homes = np.array([site for site, _ in problem.homes])
        places = (np.flatnonzero(np.isin(homes, group)) for group in self.sites.groups)
        self.groups = [clients for clients in places if len(clients)]
        self.grouped = self.trains and any(len(group) > 1 for group in self.sites.groups)
        if self.grouped and self.per_round < self.count and len(self.groups) == 1:
            raise InputError(
                "in secure sums, sites are drawn in fixed groups of three or more, and these make one group. "
                "Leave out clients_per_round, or have every site join with --own-figures"
            )

    def begin(self, round_: int) -> None:
        super().begin(round_)
        self.absent_before, self.absent = self.absent, set()
        if round_ > 0 and self.grouped and len(self.cohort) < self.count:
            groups = len(self.groups)
            drawn = randomness.cohort(
                self.seed, round_, groups, max(round(groups * self.per_round / self.count), 1)
            )
            present = randomness.replying(self.seed, round_, drawn, self.dropout) if self.dropout else drawn
            self.drawn, self.cohort = (
                np.sort(np.concatenate([self.everyone[:0], *(self.groups[i] for i in each)]))
                for each in (drawn, present)
            )

    def observed(self) -> dict[str, Any]:
        return {} if self.quorum is None else {"absent": len(self.absent)}

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        task, name = task_and_name(request.client)
        # Anything but the history's loss that is said of "all clients" must come from all of them.
        quorum = self.quorum if self.round > 0 and (request.recall or task == Evaluation()) else None
        asked: dict[str, dict[str, int]] = {}
        for index in cohort.tolist():
            site, hospital = self.problem.homes[index]
            if quorum is None or site not in self.absent:
                asked.setdefault(site, {})[hospital] = index
        while isinstance(task, Relay):
            name, task = task.name, task.task
        kind = f"{type(task).__name__}.{name}"
        answers = self._answers(request, asked, quorum and min(quorum, len(asked)), kind)
        if answers.steps is not None:
            self.steps[kind] = answers.steps
        if request.remember and self.remembers:
            present = [index for held in asked.values() for index in held.values()]
            self.versions.propose(present, self.sites.session.id, answers.number)

        parts: Iterable[PartialSum] = (
            self._checked(part, asked.get(site, {}), answers.flaw) for site, part in answers.clear.items()
        )
        if answers.total is not None:  # its bytes are those of the masked words
            parts = itertools.chain(
                parts, [answers.total._replace(cost=answers.total.cost._replace(bytes_up=0))]
            )
        total = _joined(parts)
        cost = answers.cost if answers.flaw else answers.cost.plus(Ledger(*map(int, total.cost)))
        if not request.remember:  # whatever crosses a network is on the ledger
            sent = payload_bytes((request.message, self.buffers)) * len(cohort)
            self.ledger = self.ledger.plus(cost).plus(Ledger(exchanges=1, bytes_down=sent))
        return total._replace(cost=cost, flaw=answers.flaw or None)

    def _answers(
        self, request: Request, asked: dict[str, dict[str, int]], needed: int | None, kind: str
    ) -> Answers:
        """Those that are missing are taken out of `asked`. A secure sum is repeated without their groups."""
        problem, sites = self.problem, self.sites
        remember = request.recall and self.remembers
        buffers, method = jax.tree.leaves(self.buffers), self.method if remember else None
        work = Work(*task_and_name(request.client), request.message, request.key, buffers, method)
        encoded = wire.in_pieces(work, problem.start)
        while True:
            indices = {hospital: index for held in asked.values() for hospital, index in held.items()}
            run = Run(
                problem.recipe,
                indices,
                problem.total_size,
                self.versions.for_request(indices) if remember else None,
            )
            call = Call(encoded, run, steps=self.steps.get(kind, []) if self.trains else None)
            # A table's guard needs every member, also one that adds nothing.
            called = [
                site for site in sites.names if site in asked or (site in sites.members and not self.trains)
            ]
            answers = sites.request(call, called, functools.partial(self._form, asked), needed, problem.start)
            missing = dict(answers.missing)
            for group in sites.groups:
                if lost := [site for site in group if site in answers.missing]:
                    missing = {site: f"it drops out with {lost[0]}" for site in group if needed} | missing
            for site in missing:
                asked.pop(site, None)
            if missing and len(asked) < (needed or len(called)):
                short = (
                    f"In round {self.round}, {len(asked)} sites could be counted, and the quorum is {needed}."
                )
                raise Absent(missing, short if needed else NEEDS_ALL)
            if request.remember:
                self._note(missing)
            if (
                not any(site in sites.members and site not in answers.clear for site in asked)
                or answers.total is not None
            ):
                return answers._replace(
                    clear={site: reply for site, reply in answers.clear.items() if site not in missing}
                )

    def _form(self, asked: Mapping[str, dict[str, int]], site: str, partial: PartialSum) -> Hashable:
        def each(value: Any) -> Hashable:
            require(all(len(leaf) == len(asked[site]) for leaf in jax.tree.leaves(value)))
            return tree_form(value, skip_axes=1)

        require(isinstance(partial, PartialSum) and isinstance(partial.cost, Ledger))
        require(all(isinstance(count, int | np.integer) and count >= 0 for count in partial.cost))
        require(partial.failing_site is None or partial.failing_site in asked[site].values())
        for vector in jax.tree.leaves(partial.total, is_leaf=lambda node: isinstance(node, Vector)):
            if isinstance(vector, Vector):  # leading axes stack several
                for leaf, like in zip(vector.leaves, self.problem.start.leaves, strict=True):
                    stays = bool(self.problem.personal) and not np.size(leaf)
                    require(stays or np.shape(leaf)[np.ndim(leaf) - like.ndim :] == like.shape)
        return reply_form(partial.total, each), tree_form(partial.buffers), tree_form(partial.share)

    def _checked(self, reply: PartialSum | Shelved, indices: dict[str, int], flaw: str) -> PartialSum:
        """A site's own reply, which is not taken on trust to be finite."""
        partial = wire.decode(reply.read(), self.problem.start) if isinstance(reply, Shelved) else reply
        if flaw:
            return partial._replace(failing_site=None)
        if partial.failing_site is None and not is_finite((partial.total, partial.share, partial.buffers)):
            partial = partial._replace(failing_site=min(indices.values()))
        if self.sites.members and partial.buffers:  # so that they add to those of a secure sum
            partial = partial._replace(buffers=partial.buffers.averaged())
        return partial

    def _note(self, missing: Mapping[str, str]) -> None:
        for site, cause in missing.items():
            if site not in self.absent_before:
                log.warning("from round %d the run goes on without %s: %s", self.round, site, cause)
            self.sites.absences.append(Absence(self.round, site, cause))
            self.absent.add(site)

    def commit(self) -> None:
        self.versions.commit()

    def drop_proposals(self) -> None:
        self.versions.drop_proposals()

    def snapshot(self) -> Any:
        return self.versions.snapshot() | {"steps": self.steps}

    def saved(self) -> None:
        self.versions.saved()

    def restore(self, snapshot: Any) -> None:
        self.versions.restore(snapshot)
        self.steps = snapshot.get("steps", {})


def _joined(parts: Iterable[PartialSum]) -> PartialSum:
    """In the memory of the first, and holding one other at a time, which `functools.reduce` does not."""
    total = None
    for part in parts:
        total = part if total is None else total.joined(part, _add_to)
        del part
    assert total is not None
    return total


def _add_to(total: Array, part: Array) -> Array:
    alike = isinstance(total, np.ndarray) and total.ndim and total.dtype == np.asarray(part).dtype
    return np.add(total, part, out=total) if alike else total + part
