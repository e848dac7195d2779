"""A site's part in a run: the eager engine's code, on the site's own problem and remembered state."""

import functools
import logging
import operator
import pkgutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fedkeel import storage
from fedkeel.deploy.credentials import file_name
from fedkeel.deploy.protocol import Envelope, Run, Work, version_name
from fedkeel.deploy.site.data import SiteData
from fedkeel.deploy.site.memory import MemoryStore
from fedkeel.driver.weights import weights_file
from fedkeel.engines.choice import ENGINES, in_floats
from fedkeel.engines.eager import Answer, collect, serve
from fedkeel.engines.eager_site import EagerSite
from fedkeel.engines.engine import PartialSum
from fedkeel.engines.evaluation import OnOwnModel
from fedkeel.engines.federation import Recipe
from fedkeel.exchange import wire
from fedkeel.exchange.reduce import not_summed
from fedkeel.exchange.request import Request
from fedkeel.exchange.task import Task
from fedkeel.methods.base import Method, OwnModel
from fedkeel.methods.compression.release import Release
from fedkeel.methods.personal import Begin, WithOwn
from fedkeel.methods.site import Batches, Path
from fedkeel.privacy.guard import Guard
from fedkeel.privacy.limits import Declined
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, on_host

MODELS = "models"

log = logging.getLogger("fedkeel")


class Served(NamedTuple):
    partial: PartialSum
    apart: bool
    """Whether the request told hospitals apart that belong together."""
    models: dict[str, list[np.ndarray]]
    """For a table, the models that each hospital worked on."""


class Runs:
    def __init__(self, data: SiteData, memory_store: MemoryStore) -> None:
        self.data, self.memory_store = data, memory_store
        self._key: object = None
        self._problems: dict[str, Problem] = {}  # of the hospitals that have rows for the last recipe
        self._any: Problem

    def start(self, recipe: Recipe, guard: Guard) -> Vector:
        """Build each hospital's one-client problem, and give the model that they start from."""
        key = self.data.seal, wire.encode(recipe), guard.rows_chosen
        if key != self._key:
            self._key, self._problems = None, {}
            for name, source in self.data.sources.items():
                if (part := recipe.build(source)) is not None:
                    self._problems[name] = _prepared(part)
            stand_in = recipe.stand_in()
            self._any = next(iter(self._problems.values())) if stand_in is None else _prepared(stand_in)
            self._key = key
        return self._any.start

    def serve(self, request: Envelope, run: Run, work: Work, guard: Guard) -> Served:
        """The merged answers of the hospitals asked. The memory that they propose is written first."""
        asked = {name: index for name, index in run.indices.items() if name in self.data.sources}
        if not asked:  # its share of a secure sum is still needed
            asked = {"": 0}
        weights = {
            index: np.float64(self._problems[name].sizes[0] if name in self._problems else 0) / run.total_size
            for name, index in asked.items()
        }
        _check_personal(self._any, work.task)
        sites: dict[str, Any] = {}
        proposed: dict[str, Any] = {}
        with jax.enable_x64(self._any.double), np.errstate(all="ignore"):
            partial = collect(self._answers(run, work, guard, asked, weights, sites, proposed), weights)  # type: ignore[arg-type]
        for name, site in sites.items():
            if site.kept is not None:
                self._save(
                    site.kept, self._problems[name], file_name(f"{name}-{request.session}-{request.number}")
                )
        if (memory := run.memory) is not None and not work.task.recalls:
            version = version_name(request.session, request.number)
            self.memory_store.write(memory.run, version, wire.encode(on_host(proposed), self._any.start))
            own = [memory.versions[name] for name in asked if name in memory.versions]
            keep = [*memory.keep, *own, *(() if self.data.sources.keys() <= asked.keys() else memory.resting)]
            self.memory_store.keep_only(memory.run, keep, request.session, request.number)
        versions = {} if memory is None else memory.versions
        treatments = {(name in run.indices, versions.get(name)) for name in guard.together}
        told_apart = not_summed(partial.total) or any(site.told_apart for site in sites.values())
        models = {name: site.models for name, site in sites.items() if name in self._problems}
        return Served(partial, len(guard.together) > 1 and (len(treatments) > 1 or bool(told_apart)), models)

    def _answers(
        self,
        run: Run,
        work: Work,
        guard: Guard,
        asked: dict[str, int],
        weights: dict[int, Any],
        sites: dict[str, Any],
        proposed: dict[str, Any],
    ) -> Iterator[tuple[int, Answer]]:
        first, key = self._any, guard.key(work.key)
        request = Request(work.function, work.message, key)
        buffers = jax.tree.unflatten(jax.tree.structure(first.buffers), work.buffers)
        site_type = _watched_site(first.objective.engine(first))
        recall = functools.cache(functools.partial(self._recall, run))
        for name, index in asked.items():
            problem, memory = self._problems.get(name, first), None
            site = sites[name] = site_type(problem, 0, key, buffers, index, weights[index])
            site.watch(guard, record=run.recipe.disclosure() is not None)
            if name in self._problems:
                guard.check_batch(site.rows, 0)
            if run.memory is not None and work.method is not None:
                version = run.memory.versions.get(name)
                memory = work.method.memory(first.start) if version is None else recall(version)[name]
            answer, proposed[name] = serve(site, request, memory)
            # A hospital without rows has worked on made-up ones, only to learn the form of a reply.
            yield index, answer if name in self._problems else jax.tree.map(np.zeros_like, answer)

    def _save(self, model: OwnModel, problem: Problem, name: str) -> None:
        path = self.data.folder / MODELS / f"{name}.safetensors"
        path.parent.mkdir(exist_ok=True)
        storage.write(path, weights_file(problem, model.params.tree, model.buffers), private=True)
        log.info("this site's own model is saved as %s", path)

    def _recall(self, run: Any, version: str) -> dict[str, Any]:
        try:
            return wire.decode(self.memory_store.read(run.memory.run, version), self._any.start)
        except (FileNotFoundError, wire.WireError):
            raise Declined("it has lost its memory of this run, which must start afresh") from None


def _check_personal(problem: Problem, task: Task) -> None:
    """Where the operator keeps some arrays here, only the tasks that are known to leave them out may run."""
    if not problem.personal or isinstance(task, OnOwnModel):
        return
    task = task.task if isinstance(task, Release) else task
    kept = (
        task.params + task.buffers
        if isinstance(task, WithOwn) and isinstance(task.task, Method | Begin)
        else ()
    )
    if len(kept) != len(problem.personal) or any(map(operator.gt, problem.personal, kept)):
        raise Declined("the request would send arrays that its model keeps as personal")


@functools.cache
def _watched_site(engine: str) -> Any:
    """The kind of site that this engine would use if it is an eager one, telling the guard what it does."""
    base = getattr(pkgutil.resolve_name(ENGINES[engine]), "site_type", EagerSite)

    class WatchedSite(base):  # type: ignore[valid-type, misc]
        told_apart = False
        """Whether the method has looked at which site this is, and so may reply for that one alone."""
        kept: OwnModel | None = None
        """The model that it is to save for its own operator."""

        @property
        def index(self) -> int:
            self.told_apart = True
            return self._index

        @index.setter
        def index(self, index: int) -> None:
            self._index = index

        def watch(self, guard: Guard, record: bool) -> None:
            self.guard, self.record, _ = guard, record, self.key  # which is made from the index, and kept
            self.models: list[np.ndarray] = []
            self.told_apart = False

        def batch_rows(self, batches: Batches) -> list[np.ndarray | None]:
            if batches.size is not None and batches.size < self.rows:
                self.guard.check_batch(batches.size, self.problem.start.size)
            return super().batch_rows(batches)

        def evaluate(self, quantity: str, *vectors: Vector, **rows: Any) -> Any:
            self._note(vectors[0])
            return super().evaluate(quantity, *vectors, **rows)

        def descend(self, x: Vector, *arguments: Any, **terms: Any) -> Path:
            self._note(x)
            path = super().descend(x, *arguments, **terms)
            self._note(path.end)
            return path

        def _note(self, model: Vector) -> None:
            if self.record:
                self.models.append(np.array(model.flat()))

    return WatchedSite


def _prepared(problem: Problem) -> Problem:
    return problem.replaced(objective=in_floats(problem.objective))
