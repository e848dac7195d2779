"""Runs that differ only in real numbers and seeds, vectorised: one compiled call advances them all.

Each run keeps its own `Loop`, so its history and its ending are those of `fk.run`.
"""

from __future__ import annotations

from concurrent.futures import CancelledError
from dataclasses import replace
from numbers import Integral
from threading import Event
from typing import Any

import jax
import numpy as np

from fedkeel.driver.loop import Loop
from fedkeel.driver.result import Result
from fedkeel.driver.settings import Settings
from fedkeel.engines.compiled import CompiledEngine
from fedkeel.engines.compiler import Tuning, compiled
from fedkeel.engines.scanned import ScannedRounds, scan
from fedkeel.engines.traced import Federated, Record, Whole
from fedkeel.methods.base import Method
from fedkeel.vector import on_host

BRIEF_WORK = 1e7  # multiply-adds for one local step in every round of every run


def kind(method: Method) -> tuple[Any, ...]:
    """What runs side by side must share. It includes K, since all would wait for the longest local loop."""
    leaves, structure = jax.tree.flatten(method)
    return structure, tuple(leaf if isinstance(leaf, Integral) else np.shape(leaf) for leaf in leaves)


def run_in_lockstep(
    engines: list[CompiledEngine], start: Any, settings: Settings, abandoned: Event | None = None
) -> list[Result]:
    """The result of each engine's method and seed. A result's `state` is not that of its last round."""
    # Vectorised loops that were quick to compile take twice as long. K is left out, so that all share one.
    brief = len(engines) * settings.rounds * engines[0].look_schedule.work < BRIEF_WORK
    shared = SharedScan(
        Tuning.QUICK if brief else Tuning.ONE_CORE if engines[0].schedule.threaded else Tuning.USUAL
    )
    loops = [
        Loop(engine, shared.add_lane, engine.problem.model(start), replace(settings, seed=engine.seed))
        for engine in engines
    ]
    while running := [loop for loop in loops if loop.running]:
        if abandoned is not None and abandoned.is_set():
            raise CancelledError
        shared.running = [loop.running for loop in loops]
        for loop in running:
            loop.advance()
    return [loop.finish() for loop in loops]


class SharedScan:
    """The state of all runs, stacked. The first that asks for a stretch has it computed for all."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.lanes: list[Lane] = []
        self.running: list[bool] = []
        self.done: int | None = None
        self.whole: Whole | None = None

    def add_lane(self, engine: CompiledEngine, state: Any) -> Lane:
        self.lanes.append(Lane(engine, state, self, len(self.lanes)))
        return self.lanes[-1]

    def stretch(self, lane: int, done: int, count: int) -> tuple[Any, np.ndarray, Record]:
        if done != self.done:
            self.done = done
            self._advance(done, count)
        return jax.tree.map(lambda values: values[lane], self.outputs)

    def _advance(self, done: int, count: int) -> None:
        first, engines = self.lanes[0], [lane.engine for lane in self.lanes]
        if self.whole is None:
            self.whole = jax.tree.map(lambda *values: np.stack(values), *(lane.whole for lane in self.lanes))
        methods = jax.tree.map(
            lambda *values: values[0] if isinstance(values[0], Integral) else np.stack(values),
            *(engine.method for engine in engines),
        )
        keys = np.array([engine.seed_key for engine in engines])
        counts = count * np.array(self.running, np.int32)
        call = compiled(_scan_all, self.tuning, "capacity")
        outputs = call(first.federated, methods, self.whole, keys, done, counts, first.capacity)
        taken, self.whole, models, records = on_host(outputs)
        self.outputs = taken, models, records


class Lane(ScannedRounds):
    """One run's view of the shared scan."""

    def __init__(self, engine: CompiledEngine, state: Any, shared: SharedScan, number: int) -> None:
        super().__init__(engine, state)
        self.shared, self.number = shared, number

    def _run(self, count: int) -> tuple[int, np.ndarray, Record]:
        # Only a run that has ended asks again for a shorter stretch, and nothing then needs its state.
        taken, models, records = self.shared.stretch(self.number, self._from[1], count)
        return int(taken), models, records


def _scan_all(
    federated: Federated, methods: Method, wholes: Whole, keys: Any, done: Any, counts: Any, capacity: int
) -> Any:
    def one(method: Method, whole: Whole, key: Any, count: Any) -> Any:
        return scan(federated, method, whole, key, done, count, capacity)

    # The shared counts are the only scalars. They stay traced, so that every K uses one compilation.
    axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, methods)
    return jax.vmap(one, (axes, 0, 0, 0))(methods, wholes, keys, counts)
