"""A site's part in a run: the eager engine's code, on the site's own problem and remembered state."""

import functools
import pkgutil
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from fedkeel.deploy.protocol import (
    Build,
    Built,
    Envelope,
    Exchange,
    Work,
    bound,
    fields_reduced_by,
    version_name,
)
from fedkeel.deploy.site.asks import check_held_out
from fedkeel.deploy.site.data import SiteData
from fedkeel.deploy.site.guards import Declined, Limits
from fedkeel.deploy.site.log import asked, shown
from fedkeel.deploy.site.memory import MemoryStore
from fedkeel.deploy.training import OwnModel
from fedkeel.engines.choice import ENGINES, in_floats
from fedkeel.engines.eager import Answer, collect, serve
from fedkeel.engines.eager_site import EagerSite
from fedkeel.engines.engine import PartialSum
from fedkeel.engines.federation import Recipe
from fedkeel.exchange import wire
from fedkeel.exchange.reduce import EACH
from fedkeel.exchange.request import Request
from fedkeel.methods.site import Batches
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, on_host


class Runs:
    def __init__(self, data: SiteData, memory_store: MemoryStore, limits: Limits) -> None:
        self.data, self.memory_store, self.limits = data, memory_store, limits
        self._built: tuple[object, dict[str, Problem]] = None, {}

    def problems(self, recipe: Recipe) -> dict[str, Problem]:
        """The one-client problem of each hospital that has rows. Those of the last recipe are kept."""
        if not isinstance(recipe, Recipe):
            raise Declined("the request names no recipe for a problem")
        key = self.data.seal, wire.encode(recipe)
        if key != self._built[0]:
            self._built = None, {}
            check_held_out(recipe, self.data.sources, self.limits)
            parts = {name: recipe.build(source) for name, source in self.data.sources.items()}
            rows = sum(int(part.rows[0]) for part in parts.values() if part is not None)
            if rows:
                self.limits.check_batch(rows)
            self._built = key, {name: _prepared(part) for name, part in parts.items() if part is not None}
        return self._built[1]

    def describe(self, build: Build) -> Built:
        problems = self.problems(build.recipe)
        if not problems:
            return Built([], [], [], None, [], None)
        parts = list(problems.values())
        rows, sizes = [part.rows.item() for part in parts], [part.sizes.item() for part in parts]
        first = parts[0]
        buffers = jax.tree.leaves(first.buffers)
        return Built(list(problems), rows, sizes, first.start, buffers, build.recipe.about(first))

    def serve(
        self, request: Envelope, exchange: Exchange, entry: dict[str, str]
    ) -> tuple[PartialSum, Vector]:
        """The merged partial of the hospitals asked, and the model that gives its vectors their structure."""
        entry["model"] = shown(exchange.recipe)
        held = self.problems(exchange.recipe)
        first = held[next(iter(exchange.indices))]
        work: Work = wire.decode(exchange.work.tobytes(), first.start)
        entry |= asked(work.task, work.client, work.message, exchange.recipe)
        self.limits.check_task(work.task)
        if left_out := held.keys() - exchange.indices:  # by subtraction, those are shown apart too
            entry["hospitals"] = shown(list(exchange.indices))
            for side in (exchange.indices, left_out):
                self.limits.check_apart(sum(int(held[name].rows[0]) for name in side), first.start.size)

        weights = {
            i: np.float64(held[name].sizes[0]) / exchange.total_size for name, i in exchange.indices.items()
        }
        proposed: dict[str, Any] = {}
        with jax.enable_x64(first.double), np.errstate(all="ignore"):
            partial = collect(self._answers(exchange, work, weights, proposed), weights)  # type: ignore[arg-type]
        if (memory := exchange.memory) is not None:
            version = version_name(request.session, request.number)
            self.memory_store.write(memory.run, version, wire.encode(on_host(proposed), first.start))
            self.memory_store.keep_only(memory.run, memory.keep, request.session, request.number)
        return partial, first.start

    def _answers(
        self, exchange: Exchange, work: Work, weights: dict[int, Any], proposed: dict[str, Any]
    ) -> Iterator[tuple[int, Answer]]:
        """Each hospital's answer. The memory that it proposes goes into `proposed`."""
        held = self._built[1]
        first = next(iter(held.values()))
        request = Request(bound(work.task, work.client), work.message, work.key)
        buffers = jax.tree.unflatten(jax.tree.structure(first.buffers), work.buffers)
        parameters = 0 if isinstance(exchange.recipe, OwnModel) else first.start.size
        site_type = _guarded_site(first.objective.engine(first), self.limits, parameters)
        recall = functools.cache(functools.partial(self._recall, exchange, first.start))
        for name, index in exchange.indices.items():
            site, memory = site_type(held[name], 0, work.key, buffers, index, weights[index]), None
            if exchange.memory is not None and work.method is not None:
                version = exchange.memory.versions.get(name)
                memory = work.method.memory(first.start) if version is None else recall(version)[name]
            answer, proposed[name] = serve(site, request, memory)
            if len(held) > 1 and fields_reduced_by(answer.reply, EACH):
                self.limits.check_apart(site.rows, first.start.size)
            yield index, answer

    def _recall(self, exchange: Any, model: Vector, version: str) -> dict[str, Any]:
        try:
            return wire.decode(self.memory_store.read(exchange.memory.run, version), model)
        except (FileNotFoundError, wire.WireError):
            raise Declined("it has lost its memory of this run, which must start afresh") from None


@functools.cache
def _guarded_site(engine: str, limits: Limits, parameters: int) -> type[EagerSite]:
    """The kind of site that this engine would use if it is an eager one, with a floor on its batches."""
    base = getattr(pkgutil.resolve_name(ENGINES[engine]), "site_type", EagerSite)

    class GuardedSite(base):  # type: ignore[valid-type, misc]
        def batch_rows(self, batches: Batches) -> list[np.ndarray | None]:
            if batches.size is not None and batches.size < self.rows:
                limits.check_batch(batches.size, parameters)
            return super().batch_rows(batches)

    return GuardedSite


def _prepared(problem: Problem) -> Problem:
    return problem.replaced(objective=in_floats(problem.objective))
