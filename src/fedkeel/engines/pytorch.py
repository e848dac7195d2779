"""The eager engine with the local loop kept inside PyTorch, on the module's own memory and device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from fedkeel.engines.compiled_steps import LocalStep, scaled
from fedkeel.engines.eager import Answer, EagerEngine
from fedkeel.engines.eager_site import EagerSite
from fedkeel.engines.engine import CORES, PartialSum
from fedkeel.engines.pytorch_updates import updates
from fedkeel.exchange.request import Request
from fedkeel.methods.base import Method
from fedkeel.methods.descent import LocalOptimizer, LoopState
from fedkeel.methods.local_work import LocalWork
from fedkeel.problems.objective import PIECE
from fedkeel.problems.problem import Problem
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.crew import Crew, stop_if_told
from fedkeel.problems.pytorch.layout import channels_last
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.vector import Key, Vector, is_traced

THREADED_IN_LOOP = 5_000  # parameters
KEPT_BYTES = 31 * 2**20


class TorchSite(EagerSite):
    objective: TorchLoss

    def _steps(self, optimizer: LocalOptimizer, state: LoopState, steps: list[LocalStep]) -> LoopState:
        objective, network = self.objective, self.objective.network
        in_chunks = self.rows > PIECE and objective.splits(self.problem) and not network.stateful
        if (steps[0].rows is None and in_chunks) or is_traced((optimizer, state)):
            return super()._steps(optimizer, state, steps)
        # With channels last, PyTorch 2.13 gives InstanceNorm a wrong gradient on a batch of one row.
        fewest = min(self.rows if step.rows is None else len(step.rows) for step in steps)
        if network.channels_last and fewest > 1:
            # A `view` may refuse that layout on a branch or an image size that the trial did not meet.
            with contextlib.suppress(RuntimeError):
                return self._laid_out_steps(optimizer, state, steps, network.channels_last)
        return self._laid_out_steps(optimizer, state, steps, ())

    def _laid_out_steps(
        self, optimizer: LocalOptimizer, state: LoopState, steps: list[LocalStep], kernels: Sequence[int]
    ) -> LoopState:
        objective, network = self.objective, self.objective.network
        replica = network.cleared()
        with channels_last(replica, kernels), torch.enable_grad():
            model = Vector(replica.load(state.model, self.buffers).values, state.model.structure)
            moves = updates(optimizer, state.stages, model, network, len(steps))
            for (_, key, scale), batch in zip(steps, self.batches(steps), strict=True):
                with objective.running(key, quick_masks=True):
                    gradients = replica.gradients(scaled(replica.loss(batch), scale))
                replica.rejoin()
                moves.step(gradients, objective.unused)
                del gradients  # before the next are made, as they are as large as the model
                replica.round_values()
            end = Vector(map(data.as_array, replica.taken()), model.structure)
        self.buffers = self.new_buffers = replica.buffers(self.buffers)
        return LoopState(end, moves.stages())

    def batches(self, steps: list[LocalStep]) -> Iterator[Any]:
        """Each step's tensors. Rows held in memory go to the device once for the whole loop."""
        network, lines = self.objective.network, list[Any](step.rows for step in steps)
        if isinstance(self.data, data.Lazy):
            for rows, key, _ in steps:
                rows = np.arange(self.rows) if rows is None else rows
                yield network.tensors(self.objective.given(None, key).take(self.data, rows))
        elif lines[0] is None:
            yield from [network.tensors(self.data)] * len(lines)
        else:
            # The steps per transfer, which is no more than a copy of the rows.
            longest = max(self.rows // len(lines[0]), 1)
            for start in range(0, len(lines), longest):
                block = lines[start : start + longest]
                columns, structure = jax.tree.flatten(
                    network.tensors(data.take(self.data, np.concatenate(block)))
                )
                for parts in zip(*(column.split(list(map(len, block))) for column in columns), strict=True):
                    yield jax.tree.unflatten(structure, parts)


class TorchEngine(EagerEngine):
    name = "torch"
    site_type = TorchSite

    def __init__(
        self, problem: Problem, method: Method, seed: int, clients_per_round: int | None = None
    ) -> None:
        super().__init__(problem, method, seed, clients_per_round)
        if len(problem) > 1:  # a real site needs its memory more
            # Until it has once freed a block this large, glibc hands freed memory back to the system, and
            # each step faults its activations in again. See M_MMAP_THRESHOLD in mallopt(3).
            np.empty(KEPT_BYTES, np.uint8)

    def threaded(self, request: Request) -> bool:
        """Compiled loops hold no lock of Python's, so threads repay a smaller module."""
        problem, batch_size = self.problem, (self.method.local_work or LocalWork()).batch_size or math.inf
        large = (
            request.remember and problem.start.size >= THREADED_IN_LOOP and batch_size < problem.rows.max()
        )
        isolated = isinstance(problem.objective, TorchLoss) and problem.objective.isolated
        return bool(large and isolated and problem.in_loop(int(batch_size))) or super().threaded(request)

    def in_order(self, work: Callable[[Any], PartialSum], parts: Sequence[Any], threaded: bool) -> PartialSum:
        def as_member(part: Any) -> PartialSum:
            with crew.working():
                return work(part)

        with (crew := Crew()).leading():
            return super().in_order(as_member, parts, threaded)

    def site(self, index: int, key: Key) -> EagerSite:
        stop_if_told()
        return super().site(index, key)

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        # A client per core beats all cores on one client. The user's thread count is put back afterwards.
        threads = torch.get_num_threads()
        side_by_side = min(CORES, len(cohort)) if self.threaded(request) else 1
        self._threads_each = max(threads // side_by_side, 1)
        try:
            return super().carry(request, cohort)
        finally:
            torch.set_num_threads(threads)

    def answers(self, request: Request, cohort: np.ndarray) -> Iterator[tuple[int, Answer]]:
        torch.set_num_threads(self._threads_each)  # for the calling thread
        return super().answers(request, cohort)
