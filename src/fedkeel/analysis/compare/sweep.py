"""All the runs of a comparison, cut into batches that any process can carry out."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple

import jax
import numpy as np

from fedkeel.analysis.compare.lockstep import kind, run_in_lockstep
from fedkeel.analysis.compare.trials import CENTRALISED, Trial
from fedkeel.driver.advice import reviewed
from fedkeel.driver.held_out import HeldOut
from fedkeel.driver.plan import Plan
from fedkeel.driver.result import Result
from fedkeel.driver.run import checked_method
from fedkeel.driver.settings import Settings
from fedkeel.engines.scanned import ScannedRounds
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector

MOST_LANES = 32
HELD_OUT = ("validation", "test", "metrics")
NETWORK = ("dropout", "compression")
SETTINGS = ("rounds", "eval_every", "stop_early", "tol", "callback")

Batch = tuple[int, ...]
"""Positions among the trials."""


class Finished(NamedTuple):
    """What is kept of a run."""

    status: str
    message: str
    history: dict[str, np.ndarray]

    @classmethod
    def of(cls, result: Result) -> Finished:
        history = {name: column.to_numpy() for name, column in result.history.items()}
        return cls(result.status, result.message, history)


class Sweep:
    """A problem, its trials, and the keywords of `fk.run` that they share."""

    def __init__(self, problem: Problem, trials: list[Trial], keywords: dict[str, Any]) -> None:
        self.problem, self.trials, self.keywords = problem, trials, keywords
        self._held_out: dict[object, HeldOut] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held_out": {}}

    def held_out(self, method: Method | None = None) -> HeldOut | None:
        """As `fk.run` would score this method, whose batch size limits the rows taken at once.

        By default as for the first trial.
        """
        given = {name: self.keywords[name] for name in HELD_OUT}
        if all(part is None for part in given.values()):
            return None
        method = method or self._method(self.trials[0])
        if (size := method.local_work and method.local_work.batch_size) not in self._held_out:
            self._held_out[size] = HeldOut(self.problem, **given, method=method)
        return self._held_out[size]

    def scores(self, model: Vector, buffers: Any, method: Method | None = None) -> dict[str, float]:
        """The held-out scores of one model, if there are held-out rows."""
        with jax.enable_x64(self.problem.double), np.errstate(all="ignore"):
            return held.scores(model, buffers) if (held := self.held_out(method)) else {}

    def settings(self, method: Method | None = None) -> Settings:
        held = self.held_out(method)
        return Settings(
            **{name: self.keywords[name] for name in SETTINGS}, scores=held.scores if held else None
        )

    def batches(self, wanted: Iterable[int]) -> list[Batch]:
        """The trials in groups that run in lockstep.

        The groups do not depend on where they will run, so that a cluster gives the local results.
        """
        kinds: dict[Hashable, list[int]] = {}
        for index in wanted:
            trial = self.trials[index]
            kinds.setdefault(
                (kind(trial.method), trial.clients_per_round, trial.name == CENTRALISED), []
            ).append(index)
        batches = []
        for indices in kinds.values():
            lanes = MOST_LANES if len(indices) > 1 and self._vectorises(self.trials[indices[0]]) else 1
            batches += [
                tuple(part.tolist()) for part in np.array_split(indices, math.ceil(len(indices) / lanes))
            ]
        return batches

    def _vectorises(self, trial: Trial) -> bool:
        if self.keywords["callback"] is not None:  # it is promised the rounds of one run in order
            return False
        plan = self.plan(trial)
        # On many rows a table's gradient takes as long as reading them, which runs in lockstep do once.
        shares_rows = self.problem.has_closed_form_hessian and not plan.batched
        with jax.enable_x64(self.problem.double):
            return plan.connected(any_size=shares_rows)[1] is ScannedRounds

    def on_threads(self, batch: Batch) -> bool:
        """Whether it may run beside another: it fills only one core, and runs no code of the user's."""
        if len(batch) == 1 or self.keywords["metrics"] is not None:
            return False
        plan = self.plan(self.trials[batch[0]])
        return (
            self.problem.has_closed_form_hessian and plan.staged.built_in and not plan.work.server_optimizer
        )

    def conditions(self, trial: Trial) -> dict[str, Any]:
        """Who replies, and how. Centralised descent has no network between its clients."""
        network = {} if trial.name == CENTRALISED else {name: self.keywords[name] for name in NETWORK}
        return {"clients_per_round": trial.clients_per_round, "dropout": 0, "compression": None} | network

    def _problem(self, trial: Trial) -> Problem:
        return self.problem.replaced(personal=()) if trial.name == CENTRALISED else self.problem

    def _method(self, trial: Trial) -> Method:
        return checked_method(self._problem(trial), trial.method, **self.conditions(trial))

    def plan(self, trial: Trial) -> Plan:
        method = self._method(trial)
        settings = replace(self.settings(method), seed=trial.seed, **self.conditions(trial))
        return Plan(self._problem(trial), method, settings, self.keywords["start"])

    def carry_out(self, batch: Batch, abandoned: Event | None = None) -> list[Finished]:
        plans = [self.plan(self.trials[index]) for index in batch]
        if len(plans) == 1:
            results = [plans[0].run()]
        else:
            with jax.enable_x64(self.problem.double), np.errstate(all="ignore"):
                engines: list[Any] = [plan.engine_of("compiled") for plan in plans]
                results = run_in_lockstep(engines, self.keywords["start"], plans[0].settings, abandoned)
        # The other settings of the grid are all the advice that a run needs.
        return [Finished.of(reviewed(*pair, advise=False)) for pair in zip(plans, results, strict=True)]


HELD: dict[str, Sweep] = {}
"""The sweeps that this process has been given, by token."""
