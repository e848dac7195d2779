"""A site that computes in plain Python, on its own rows at their true shapes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from fedkeel.engines.batches import draw
from fedkeel.engines.compiled_steps import LocalStep, compiled_steps, scaled
from fedkeel.engines.differentiable import differentiable
from fedkeel.methods.descent import LocalOptimizer, LoopState
from fedkeel.methods.site import Batches, Carry, Site
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.randomness import fold
from fedkeel.vector import Array, Batch, Key, Scalar, Tree, Vector, is_traced, on_host


class EagerSite(Site):
    """The client at `slot` of `problem`. At a real site, `index` and `weight` are those in the federation."""

    def __init__(
        self,
        problem: Problem,
        slot: int,
        key: Key,
        buffers: Tree,
        index: int | None = None,
        weight: Scalar = None,
    ) -> None:
        self.problem, self.objective, self.data = problem, problem.objective, problem.clients[slot]
        self.rows = int(problem.rows[slot])
        self.index = slot if index is None else index
        self.weight = problem.weights[slot] if weight is None else weight
        self.counts = problem.relative_counts(slot)
        self.buffers = buffers
        self._exchange_key = key

    @functools.cached_property
    def key(self) -> Key:
        return fold(self._exchange_key, self.index)

    def loop(self, go_on: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        while go_on(carry):
            carry = body(carry)
        return carry

    def batch_rows(self, batches: Batches) -> list[np.ndarray | None]:
        """The row indices of each step's batch; None stands for all rows."""
        if batches.size is None or batches.size >= self.rows:
            return [None] * int(batches.steps)
        rows, lengths = draw(self, self.key, batches, np.arange(int(batches.steps)), batches.size)
        return [line[:length] for line, length in zip(rows, lengths, strict=True)]

    def step_keys(self, steps: int) -> Iterable[Any]:
        """A key for each step, if the objective draws random numbers."""
        if not self.objective.takes_state:
            return [0] * steps
        return fold(fold(~self.key, self.usage.gradients), np.arange(steps))

    def weighed(self, rows: np.ndarray | None, key: Key) -> LocalStep:
        """A loss divides by what the batch's own rows count for. The scale undoes that, and so its bias."""
        if self.counts is None or rows is None:
            return LocalStep(rows, key)
        if scale := float(self.counts[rows].mean()):
            return LocalStep(rows, key, scale)
        return LocalStep(np.r_[self.counts.argmax(), rows[1:]], key, 0.0)  # a row that counts avoids 0/0

    def _over_rows(self, quantity: str, vectors: tuple[Vector, ...], batch_size: int | None) -> Any:
        (rows,), (key,) = self.batch_rows(Batches(1, batch_size)), self.step_keys(1)
        rows, _, scale = self.weighed(rows, key)
        objective = self.objective.given(self.buffers, key)
        trains = quantity in ("gradient", "loss_and_gradient") and not is_traced(vectors)
        if trains and self.buffers is not None and self.new_buffers is None:
            # So that a method without local steps keeps a model's running statistics up to date too.
            batch = self.data if rows is None else objective.take(self.data, rows)
            gradient, self.new_buffers = on_host(objective.train(vectors[0], batch, None))
            if quantity == "gradient":
                return scaled(gradient, scale)
        return scaled(on_host(self._on(objective, quantity, vectors, rows)), scale)

    def _on(self, objective: Objective, quantity: str, vectors: tuple[Vector, ...], rows: Any) -> Any:
        def compute(batch: Batch, weights: Array | None) -> Any:
            if not objective.jittable and is_traced(vectors):
                return differentiable(objective, quantity, batch, weights)(*vectors)
            return getattr(objective, quantity)(*vectors, batch, weights)

        if rows is not None and quantity == "loss" and not objective.jittable:  # so that it can go in pieces
            shares = None if self.counts is None else self.counts[rows] / self.counts[rows].sum()
            return compute(objective.part(self.data, rows), shares)
        if rows is not None:
            return compute(objective.take(self.data, rows), None)
        chunk = (objective.loss_chunk if quantity == "loss" else objective.chunk)(self.problem)
        if chunk is None or chunk == self.rows:
            # A compiled loss takes the client whole. Any other may need the rows' shares to split it.
            return compute(
                self.data, None if self.counts is None or objective.jittable else self.counts / self.rows
            )
        dtype = self.problem.start.leaves[0].dtype
        parts = (
            compute(
                objective.take(self.data, np.minimum(at, self.rows - 1)),
                ((at < self.rows) / self.rows).astype(dtype),
            )
            for at in (np.arange(start, start + chunk) for start in range(0, self.rows, chunk))
        )
        return functools.reduce(functools.partial(jax.tree.map, operator.add), map(on_host, parts))

    def _local_loop(self, optimizer: LocalOptimizer, state: LoopState, batches: Batches) -> LoopState:
        def is_full(step: LocalStep) -> bool:
            return step.rows is not None and len(step.rows) == batches.size

        lines = self.batch_rows(batches)
        every = list(map(self.weighed, lines, self.step_keys(len(lines))))
        # Only full batches are compiled, since each other length would be compiled anew.
        compiles = any(map(is_full, every)) and not is_traced((optimizer, state))
        in_loop = self.problem.in_loop(batches.size) if compiles and batches.size else None
        for full, run in itertools.groupby(every, lambda step: in_loop is not None and is_full(step)):
            steps: list[LocalStep] = list(run)
            if in_loop is None or not full:
                state = self._steps(optimizer, state, steps)
                continue
            alone = len(self.problem) == 1
            state, buffers = compiled_steps(in_loop, optimizer, state, self.buffers, self.data, steps, alone)
            self.buffers = self.new_buffers = buffers
        return state

    def _steps(self, optimizer: LocalOptimizer, state: LoopState, steps: list[LocalStep]) -> LoopState:
        """Take these steps one at a time."""
        traced, chunked = is_traced((optimizer, state)), self.objective.splits(self.problem)
        step = local_step
        if self.objective.jittable and not traced:
            step, optimizer, state = (
                _compiled_step,
                jax.device_put(optimizer),
                jax.tree.map(jax.numpy.array, state),
            )
        for rows, key, scale in steps:
            objective = self.objective.given(self.buffers, key)
            if traced or (rows is None and chunked):
                gradient = self._on(objective, "gradient", (state.model,), rows)
                state = optimizer.advance(state, scaled(gradient, scale), objective.unused)
                continue
            batch = self.data if rows is None else objective.take(self.data, rows)
            state, buffers = step(objective, optimizer, state, batch, scale)
            if buffers is not None:
                self.buffers = self.new_buffers = buffers
        return on_host(state)


def local_step(
    objective: Objective, optimizer: LocalOptimizer, state: LoopState, batch: Batch, scale: Scalar | None
) -> tuple[LoopState, Any]:
    gradient, buffers = objective.train(state.model, batch, None)
    return optimizer.advance(state, scaled(gradient, scale), objective.unused), buffers


_compiled_step = jax.jit(local_step, donate_argnames="state")
