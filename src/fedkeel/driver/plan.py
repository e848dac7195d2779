"""A run that has been asked for and not yet made. Advice and verdicts try variations of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fedkeel.driver.loop import Loop
from fedkeel.driver.result import Result
from fedkeel.driver.settings import Settings
from fedkeel.engines.choice import connect, default_engine
from fedkeel.engines.engine import Engine
from fedkeel.engines.rounds import Rounds
from fedkeel.engines.scanned import ScannedRounds, can_scan
from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.methods.base import Method
from fedkeel.methods.compression.compressed import Compressed
from fedkeel.methods.local_work import LocalWork
from fedkeel.methods.personal import Personalised
from fedkeel.problems.problem import Problem
from fedkeel.vector import on_host

UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclass(frozen=True, eq=False)
class Plan:
    problem: Problem
    method: Method
    settings: Settings
    start: Any = None
    engine: str | type[Engine] | None = None

    @property
    def work(self) -> LocalWork:
        return self.method.local_work or LocalWork()

    @property
    def cohort_size(self) -> int:
        return self.settings.clients_per_round or len(self.problem)

    @property
    def turnout(self) -> float:
        """The share of the clients that reply in a round, on average."""
        return self.cohort_size / len(self.problem) * (1 - self.settings.dropout)

    @property
    def sampled(self) -> bool:
        return self.turnout < 1

    @property
    def batched(self) -> bool:
        """Whether some client's gradients come from less than all its rows. Real sites keep their sizes."""
        sizes = self.work.batch_sizes
        return bool(sizes) and (not self.problem.simulated or min(sizes) < self.problem.rows.max())

    @property
    def personal(self) -> bool:
        """Whether each client has a model of its own."""
        return bool(self.problem.personal) or self.method.personal

    @property
    def staged(self) -> Method:
        """The method inside the stages that a reply passes before it leaves a client."""
        method, personal, arrays = self.method, self.problem.personal, len(self.problem.start.leaves)
        if personal:
            method = Personalised(method, personal[:arrays], personal[arrays:])
        if self.settings.compression is not None:
            method = Compressed(method, self.settings.compression, self.sampled)
        return method

    def trying(self, method: Method | None = None, **settings: Any) -> Plan:
        """A run with the same start, seed and sampling, which saves, scores and shows nothing."""
        names = "rounds", "seed", "clients_per_round", "dropout", "compression"
        kept = {name: getattr(self.settings, name) for name in names}
        chosen = Settings(**{**kept, "verify": False, **settings})
        return replace(self, method=method or self.method.unwrapped, settings=chosen)

    def run(self) -> Result:
        return next(self.stages([self.settings.rounds]))

    def stages(self, lengths: Iterable[int]) -> Iterator[Result]:
        """The results of one run after each of these growing numbers of rounds."""
        loop = None
        for rounds in lengths:
            with jax.enable_x64(self.problem.double), np.errstate(all="ignore"):
                if loop is None:
                    engine, stepper = self.connected()
                    start = engine.problem.model(self.start)
                    loop = Loop(engine, stepper, start, self.settings, self._begins_alike)
                loop.settings = replace(self.settings, rounds=rounds)
                result = loop.finish()
            yield result

    def _begins_alike(self, saved: dict[str, Any]) -> bool:
        """Whether the first round, taken again, goes as it did in a save."""
        again = self.trying(self.method, rounds=1, stop_early=False).run().rows[-1]
        before, tolerance = saved["rows"][:2][-1], 1e-9 if self.problem.double else 1e-5
        figures = {"move", "loss"} & before.keys() & again.keys()
        return bool(figures) and all(math.isclose(before[f], again[f], rel_tol=tolerance) for f in figures)

    def connected(self, any_size: bool = False) -> tuple[Engine, type[Rounds]]:
        """The engine, and how to take its rounds. A method that branches on values cannot be traced."""
        compressed = self.settings.compression is not None
        kind: str | type[Engine]
        kind = default_engine(self.problem, self.staged if compressed else self.method, self.start)
        # Only the eager engine can make room for the errors of vectors that nobody has listed.
        unlisted = compressed and kind == "compiled" and self.method.unwrapped.updates is None
        kind = self.engine or ("eager" if unlisted else kind)
        engine = self.engine_of(kind)
        if engine.name != "compiled":
            return engine, Rounds
        if can_scan(engine, any_size) and self._traces(ScannedRounds):
            return engine, ScannedRounds
        return (engine if self.engine or self._traces(Rounds) else self.engine_of("eager")), Rounds

    def engine_of(self, kind: str | type[Engine]) -> Engine:
        settings = self.settings
        engine = connect(self.problem, self.staged, kind, settings.seed, settings.clients_per_round)
        return engine.with_dropout(settings.dropout)

    def _traces(self, stepper: type[Rounds]) -> bool:
        """Whether JAX can follow the method. A user's code is tried for one round, before the run begins."""
        optimizer = self.work.server_optimizer
        ours = optimizer is None or type(optimizer).__module__.startswith(("fedkeel.", "optax"))
        if ours and self.staged.built_in:
            return True
        engine = self.engine_of("compiled").with_dropout(0)
        try:
            state = on_host(engine.method.start(engine, engine.problem.model(self.start)))
            stepper(engine, state).advance(0, 1)
        except UNTRACEABLE:
            return False
        except (NonFiniteReply, InputError):  # the run itself will meet this, and say so
            pass
        return True
