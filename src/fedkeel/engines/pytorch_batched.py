"""The PyTorch engine for accelerators: clients take their local steps side by side, through `vmap`.

A client function is written for one client. So each is first run up to its local loop, the loops are taken
together, and then each client function is run again and handed its loop's result.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from fedkeel.engines.compiled_steps import LocalStep
from fedkeel.engines.eager import Answer, serve
from fedkeel.engines.pytorch import TorchEngine, TorchSite
from fedkeel.exchange.request import Request
from fedkeel.methods.descent import LocalOptimizer, LoopState
from fedkeel.methods.site import Batches
from fedkeel.problems.arrays import form
from fedkeel.problems.objective import PIECE
from fedkeel.problems.pytorch import data
from fedkeel.vector import Batch, Key, Tree, Vector, is_traced

MOST_VALUES = 2**27  # of the models that are on the device at once
MOST_ROWS = 8 * PIECE  # in one step of all clients together


class PausedLoop(NamedTuple):
    """A client's local loop, about to start."""

    site: TorchSite
    optimizer: LocalOptimizer
    state: LoopState
    batches: Batches
    lines: list[Any]


class FinishedLoop(NamedTuple):
    asked: tuple[LocalOptimizer, LoopState, Batches]
    state: LoopState
    buffers: Tree


class _Reached(Exception):
    pass


class _PausingSite(TorchSite):
    def _local_loop(self, optimizer: LocalOptimizer, state: LoopState, batches: Batches) -> LoopState:
        raise _Reached(PausedLoop(self, optimizer, state, batches, self.batch_rows(batches)))


class _ResumingSite(TorchSite):
    finished: FinishedLoop | None = None

    def _local_loop(self, optimizer: LocalOptimizer, state: LoopState, batches: Batches) -> LoopState:
        finished, self.finished = self.finished, None
        # A client function that draws random numbers may ask for another loop this time.
        if finished is None or not _same(finished.asked, (optimizer, state, batches)):
            return super()._local_loop(optimizer, state, batches)
        self.buffers = self.new_buffers = finished.buffers
        return finished.state


def _same(a: Tree, b: Tree) -> bool:
    (these, structure), (those, other) = map(jax.tree.flatten, (a, b))
    return str(structure) == str(other) and all(map(np.array_equal, these, those))


class BatchedTorchEngine(TorchEngine):
    name = "torch-batched"
    batchable = True

    def threaded(self, request: Request) -> bool:
        return False

    def answers(self, request: Request, cohort: np.ndarray) -> Iterator[tuple[int, Answer]]:
        width = max(MOST_VALUES // self.problem.start.size, 1)
        for block in np.split(cohort, range(width, len(cohort), width)):
            self._finished = self._loops_together(request, block) if request.remember else {}
            yield from super().answers(request, block)

    def site(self, index: int, key: Key) -> _ResumingSite:
        site = _ResumingSite(self.problem, index, key, self.buffers)
        site.finished = self._finished.pop(index, None)
        return site

    def _loops_together(self, request: Request, cohort: np.ndarray) -> dict[int, FinishedLoop]:
        """The results of those clients' first local loops that have the same shapes as another's."""
        if not self.batchable or self.problem.uneven or is_traced(request.message):
            return {}
        alike = collections.defaultdict(list)
        for index in cohort.tolist():
            site = _PausingSite(self.problem, index, request.key, self.buffers)
            try:
                serve(site, request, self.memory.get(index, self.first_memory))
                break  # this client function takes no local steps
            except _Reached as reached:
                loop = reached.args[0]
            if loop.lines and not isinstance(site.data, data.Lazy):
                lengths = tuple(site.rows if rows is None else len(rows) for rows in loop.lines)
                alike[lengths, str(form(site.data))].append(loop)
        finished: dict[int, FinishedLoop] = {}
        for (lengths, _), loops in alike.items():
            width = max(MOST_ROWS // lengths[0], 1)
            for group in (loops[start : start + width] for start in range(0, len(loops), width)):
                if len(group) > 1 and self.batchable and min(lengths) > 1:
                    self.batchable = False
                    # vmap refuses recurrent layers and branches on values; those clients then go one by one.
                    with contextlib.suppress(RuntimeError):
                        finished |= _loops_at_once(group)
                        self.batchable = True
        return finished


def _loops_at_once(loops: list[PausedLoop]) -> dict[int, FinishedLoop]:
    first = loops[0].site
    objective, network = first.objective, first.objective.network
    module = network.loaded(loops[0].state.model, first.buffers).module

    def loss(leaves: tuple[Any, ...], buffers: Tree, batch: Batch) -> Any:
        values = dict(zip(network.names, leaves, strict=True)) | (buffers or {})

        def forward(*positional: Any, **named: Any) -> Any:
            return torch.func.functional_call(module, values, positional, named)

        return network.loss_of(network.output(forward, batch[0]), batch[1])

    def step(*leaves: Any) -> list[Any]:
        optimizer, state, buffers, batch = jax.tree.unflatten(structure, leaves)
        gradient = torch.func.grad(loss)(state.model.leaves, buffers, batch)
        return jax.tree.leaves(
            optimizer.advance(state, Vector(gradient, state.model.structure), network.unused)
        )

    def on_device(*leaves: Any) -> Any:
        return network.tensor(np.stack(leaves, dtype=float if np.ndim(leaves[0]) == 0 else None))

    optimizer, state = jax.tree.map(on_device, *((loop.optimizer, loop.state) for loop in loops))
    buffers = network.tensors(jax.tree.map(lambda *v: np.stack(v), *(loop.site.buffers for loop in loops)))
    streams = zip(
        *(loop.site.batches([LocalStep(rows, 0) for rows in loop.lines]) for loop in loops), strict=True
    )
    with objective.given(None, 0).seeded():
        for key, batches in zip(first.step_keys(len(loops[0].lines)), streams, strict=True):
            if objective.random:
                network.seed(key)
            batch = jax.tree.map(lambda *columns: torch.stack(columns), *batches)
            leaves, structure = jax.tree.flatten((optimizer, state, buffers, batch))
            leaves = torch.func.vmap(step, randomness="different")(*leaves)
            state = jax.tree.unflatten(jax.tree.structure(state), leaves)
    stacked = jax.tree.map(data.as_array, (state, buffers))
    return {
        loop.site.index: FinishedLoop(loop[1:4], *jax.tree.map(lambda v, i=i: v[i, ...], stacked))
        for i, loop in enumerate(loops)
    }
