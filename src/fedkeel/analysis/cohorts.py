"""The derivatives of random rounds, applied to many errors at once, each with its own cohort and batches."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.analysis.curvature import Curvature
from fedkeel.analysis.derivative import TINY, Derivative
from fedkeel.analysis.frozen import ROUND, EagerRound, System, frozen_problem
from fedkeel.driver.plan import UNTRACEABLE, Plan
from fedkeel.engines.compiler import Tuning, compiled
from fedkeel.engines.schedule import Group, Shape
from fedkeel.engines.store import Store
from fedkeel.engines.traced import Federated, Whole, whole_round
from fedkeel.methods.base import Method
from fedkeel.vector import on_host

EAGER_STEP = 20_000  # the multiply-adds that take as long as one local step from Python
DRAW = 60  # and as drawing one row of a batch, or starting a compiled step


class Draws(NamedTuple):
    """One round's luck, with a line for each error."""

    indices: np.ndarray
    present: np.ndarray
    keys: np.ndarray


class RandomRounds:
    def __init__(self, derivative: Derivative, curvature: Curvature, plan: Plan) -> None:
        self.derivative, self.plan, self.rng = derivative, plan, np.random.default_rng(0)
        self.eager = EagerRound(curvature, plan.batched)
        real, size = curvature.problem, curvature.at.size
        self.on_rows = plan.batched or curvature.hessians is None
        self.compiles = not self.on_rows or real.objective.engine(real) == "compiled"
        self.all_rows = float(real.rows.max()) * size if self.on_rows else size**2
        if self.compiles:
            problem = frozen_problem(curvature, self.on_rows)
            self.store = Store.of(problem)
            self.shape = Shape(1, plan.cohort_size, int(problem.rows.max()), True)

    def work(self, method: Method) -> float:
        """About how many multiply-adds a round takes for one error."""
        work, size = method.local_work or self.plan.work, self.derivative.model_size
        step = work.batch_size * (size + DRAW) if self.plan.batched and work.batch_size else self.all_rows
        steps = work.steps_for(self.plan.problem.rows.max())
        overhead = (steps + 8) * (DRAW if self.compiles else EAGER_STEP)
        return self.plan.cohort_size * (steps * step + self.all_rows + overhead) + 20 * self.derivative.size

    def draw(self, count: int) -> Draws:
        size, lots = self.plan.cohort_size, self.rng.random((count, len(self.plan.problem)))
        indices = np.sort(lots.argpartition(size - 1)[:, :size]).astype(np.int32)
        present = self.rng.random(indices.shape) >= self.plan.settings.dropout
        return Draws(indices, present, self.rng.integers(0, 2**32, count, np.uint32))

    def check(self, errors: np.ndarray) -> None:
        """Keep to Python if a compiled round differs, as one that lists the sites' replies may."""
        draws, method, agrees = self.draw(len(errors)), self.derivative.method, False
        draws.present[0] = np.arange(self.plan.cohort_size) >= (self.plan.settings.dropout > 0)
        draws.present[0, -1] = True
        if self.compiles:
            with contextlib.suppress(*UNTRACEABLE):
                quick, self.compiles = self(method, errors, draws)[0], False
                plain = self(method, errors[:1], Draws(*(part[:1] for part in draws)))[0]
                agrees = np.linalg.norm(quick - plain) <= self.derivative.precision * np.linalg.norm(plain)
        self.compiles = bool(agrees)

    def __call__(self, method: Method, errors: np.ndarray, draws: Draws) -> np.ndarray:
        layout, rest, push = self.derivative.layout, self.derivative.rest, self.derivative.push

        def after(pushes: np.ndarray) -> np.ndarray:
            return layout.flat(self._round(method, layout.shifted(rest, pushes), draws))

        # A method that adds noise of its own does not rest at zero.
        images = (after(push * errors) - (after(0 * errors) if push > TINY else 0)) / push
        return np.where(draws.present.any(axis=1, keepdims=True), images, errors)

    def _round(self, method: Method, systems: System, draws: Draws) -> System:
        if self.compiles:
            groups = Group(draws.indices, draws.present, self.shape)
            call = compiled(_rounds, Tuning.USUAL if self.on_rows else Tuning.QUICK)
            return on_host(call(self.store, method, systems, groups, draws.keys))
        results = []
        for line, (indices, present, key) in enumerate(zip(*draws, strict=True)):
            system = jax.tree.map(lambda leaf, line=line: leaf[line], systems)
            results.append(
                self.eager(method, system, ROUND, key, indices[present]) if present.any() else system
            )
        return jax.tree.map(lambda *leaves: np.array(leaves), *results)


def _rounds(store: Store, method: Method, systems: System, groups: Group, keys: Any) -> System:
    return jax.vmap(functools.partial(_round, store, method))(systems, groups, keys)


def _round(store: Store, method: Method, system: System, group: Group, key: Any) -> System:
    held = Whole(system.state, [jax.tree.map(lambda leaf: leaf[group.indices], system.memory)])
    whole, _ = whole_round(Federated(store, [group]), method, held, key, ROUND, sampled=True)
    places = jnp.where(group.present, group.indices, len(store.rows))
    memory = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), system.memory, *whole.memory)
    return System.of(whole.state, memory)
