"""All the runs of a comparison, cut into batches that any process can carry out."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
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
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector

MOST_LANES = 32
HELD_OUT = ("validation", "test", "metrics")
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("problem", "trials", "keywords")}

    @cached_property
    def held_out(self) -> HeldOut | None:
        given = [self.keywords[name] for name in HELD_OUT]
        return HeldOut(self.problem, *given) if any(part is not None for part in given) else None

    def scores(self, model: Vector, buffers: Any) -> dict[str, float]:
        """The held-out scores of one model, if there are held-out rows."""
        with jax.enable_x64(self.problem.double), np.errstate(all="ignore"):
            return self.held_out.scores(model, buffers) if self.held_out else {}

    @cached_property
    def settings(self) -> Settings:
        return Settings(
            **{name: self.keywords[name] for name in SETTINGS},
            scores=self.held_out.scores if self.held_out else None,
        )

    def batches(self, wanted: Iterable[int]) -> list[Batch]:
        """The trials in groups that run in lockstep.

        The groups do not depend on where they will run, so that a cluster gives the local results.
        """
        kinds: dict[Hashable, list[int]] = {}
        for index in wanted:
            trial = self.trials[index]
            kinds.setdefault((kind(trial.method), trial.clients_per_round, self._dropout(trial)), []).append(
                index
            )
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
        with jax.enable_x64(self.problem.double):
            return self._plan(trial).connected()[1] is ScannedRounds

    def _dropout(self, trial: Trial) -> float:
        return 0 if trial.name == CENTRALISED else self.keywords["dropout"]

    def _plan(self, trial: Trial) -> Plan:
        cohort, dropout = trial.clients_per_round, self._dropout(trial)
        settings = replace(self.settings, seed=trial.seed, clients_per_round=cohort, dropout=dropout)
        problem = self.problem.replaced(personal=()) if trial.name == CENTRALISED else self.problem
        method = checked_method(problem, trial.method, cohort, dropout)
        return Plan(problem, method, settings, self.keywords["start"])

    def carry_out(self, batch: Batch) -> list[Finished]:
        plans = [self._plan(self.trials[index]) for index in batch]
        if len(plans) == 1:
            results = [plans[0].run()]
        else:
            with jax.enable_x64(self.problem.double), np.errstate(all="ignore"):
                engines: list[Any] = [plan.engine_of("compiled") for plan in plans]
                results = run_in_lockstep(engines, self.keywords["start"], self.settings)
        # The other settings of the grid are all the advice that a run needs.
        return [Finished.of(reviewed(*pair, advise=False)) for pair in zip(plans, results, strict=True)]


HELD: dict[str, Sweep] = {}
"""The sweeps that this process has been given, by token."""
