"""Trial runs on a loss with a known minimum: where a run hovers, and whether it gets there from the start."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedkeel.analysis.curvature import numerics
from fedkeel.driver.plan import Plan
from fedkeel.driver.result import Result
from fedkeel.driver.stopping import TURNING, VISITS
from fedkeel.engines.choice import connect
from fedkeel.engines.evaluation import Evaluation
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector

WORK = 2e9  # multiply-adds in a trial run, unless it would then be shorter than FEWEST_ROUNDS
STEP_FROM_PYTHON = 30_000  # the multiply-adds that take as long as a local step that is not compiled
MOST_EAGER_STEPS = 20_000  # that take as long as a compilation
FEWEST_ROUNDS, HOVER_ROUNDS, MOST_ROUNDS = 100, 600, 2400
RELAXATIONS = 30  # the times 1/(1 − radius) that the mean over a hovering run should cover
LOOKS = 400
THROWN = 3  # times the start's distance from the minimiser
NEAR = 3  # times the floor
PATIENCE = 4  # times the first stage, after which a run that was thrown far off counts as lost


class Hover(NamedTuple):
    """The loss above the minimum, in a run that has forgotten its start."""

    mean: float
    median: float
    drift: float
    """That of the run's mean model."""


class Approach(NamedTuple):
    """A run from the start."""

    failure: str | None
    rounds: np.ndarray
    excess: np.ndarray
    """The loss above the minimum after each of `rounds`."""


def pooled_loss(problem: Problem, params: Any) -> float:
    with numerics(problem.double):
        return float(
            connect(problem, Method(), "eager").evaluate(Evaluation().client, problem.model(params)).loss
        )


def hover(plan: Plan, start: Any, least: float, rate: float) -> Hover:
    """`start` is about where the run will hover, and `rate` how slowly it forgets."""
    wanted = max(RELAXATIONS / max(1 - rate, 1e-9) if rate < 1 else 0, HOVER_ROUNDS, 4 * _opening(plan))
    rounds = int(min(wanted, _affordable(plan)))
    trial = replace(plan.trying(rounds=rounds, stop_early=False, eval_every=-(-rounds // LOOKS)), start=start)
    early, whole = trial.stages([rounds // 4, rounds])
    if whole.status == "diverged":
        return Hover(math.inf, math.inf, 0.0)
    numbers, excess = _excess(whole, least)
    late, model = np.maximum(excess[numbers >= min(early.rounds, numbers[-1])], 0), plan.problem.model
    with numerics(plan.problem.double):
        total = whole.rounds * model(whole.average) - early.rounds * model(early.average)
        centre = total / (whole.rounds - early.rounds) if whole.rounds > early.rounds else model(whole.params)
    drift = pooled_loss(plan.problem, centre.tree) - least
    return Hover(float(late.mean()), float(np.median(late)), float(np.clip(drift, 0, late.mean())))


def approach(plan: Plan, minimiser: Vector, least: float, floor: float, noisy: bool) -> Approach:
    """Run until the loss is near the floor, or plainly on its way there, or the run has failed."""
    first = int(max(FEWEST_ROUNDS, min(2 * _opening(plan), _affordable(plan))))
    lengths = [first * 2**k for k in range(5) if k == 0 or first * 2**k <= _affordable(plan)]
    if plan.work.scheduled:  # it has no one floor, so it need only last its rounds without an alarm
        lengths, floor = [max(plan.settings.rounds, 1)], math.inf
    trial = plan.trying(rounds=lengths[-1])
    if plan.problem.has_closed_form_hessian and not noisy and 2 * first * _steps(plan) < MOST_EAGER_STEPS:
        trial = replace(trial, engine="eager")

    def distance(params: Any) -> float:
        return float(np.linalg.norm(plan.problem.model(params).flat() - minimiser.flat()))

    for result in trial.stages(lengths):
        rounds, excess = _excess(result, least)
        if result.status == "diverged":
            return Approach(result.message.replace("Diverged", "fails", 1).removesuffix("."), rounds, excess)
        _, before, _, now = (np.median(part) for part in np.array_split(np.pad(excess, (3, 0), "edge"), 4))
        turns = [row["move_cosine"] < TURNING for row in result.rows[-result.rounds // 4 :] if row["round"]]
        close = NEAR * floor + abs(excess[0]) * (1e-3 if noisy else 1e-6)
        # A run that was thrown onto a flat slope has a modest loss, and takes ages to come back.
        lost = now > excess[0] or distance(result.params) > THROWN * distance(plan.start)
        glides = now < before and not (noisy or lost or any(turns))
        if now <= close or glides or result.status == "converged":
            return Approach(None, rounds, excess)
        if lost and result.rounds >= min(PATIENCE * first, lengths[-1]):
            return Approach(f"is still worse off after {result.rounds} rounds", rounds, excess)
    stuck = f"stays {now:.3g} above the minimum after {result.rounds} rounds"
    return Approach(None if now < before * (0.9 if any(turns) else 1) else stuck, rounds, excess)


def _excess(result: Result, least: float) -> tuple[np.ndarray, np.ndarray]:
    seen = np.array([(row["round"], row["loss"]) for row in result.rows if "loss" in row], float)
    return seen[:, 0], seen[:, 1] - least


def _opening(plan: Plan) -> float:
    """The rounds in which every client has been seen a few times."""
    return VISITS / plan.turnout


def _steps(plan: Plan) -> float:
    """In one round, with an evaluation at each client."""
    return len(plan.problem) * (plan.turnout * (plan.work.steps_for(plan.problem.rows.max()) + 4) + 2)


def _affordable(plan: Plan) -> float:
    problem = plan.problem
    rows = min(plan.work.batch_size or math.inf, problem.rows.mean())
    eager = (plan.engine or problem.objective.engine(problem)) != "compiled"
    step = rows * problem.start.size + STEP_FROM_PYTHON * eager
    return float(np.clip(WORK / (_steps(plan) * step), FEWEST_ROUNDS, MOST_ROUNDS))
