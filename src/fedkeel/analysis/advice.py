"""How many local steps a problem bears, and which step to take."""

from __future__ import annotations

import bisect
import math
from typing import Any

from fedkeel.analysis.finding import Finding
from fedkeel.analysis.guarantee import MOST_DRIFT, Bounds, global_bounds
from fedkeel.analysis.minimiser import Subject
from fedkeel.analysis.pilots import FEWEST_ROUNDS
from fedkeel.analysis.stability_map import cells
from fedkeel.driver.run import checked_method, planned
from fedkeel.errors import InputError
from fedkeel.methods.scaffold import Scaffold
from fedkeel.problems.problem import Problem
from fedkeel.values import check_choice, check_count, check_number

ONE_BY_ONE = 32
MOST_LOCAL_STEPS = 1024
TRIAL_WORK = 1e10  # multiply-adds
TOLERANCE = 1e-6


def max_local_steps(
    problem: Problem,
    step: float,
    controls: str = "path",
    *,
    at: Any = None,
    most: int = MOST_LOCAL_STEPS,
    batch_size: int | None = None,
    clients_per_round: int | None = None,
    dropout: float = 0,
    by_site: bool = False,
) -> int:
    """The K up to which SCAFFOLD is stable with this step: 0 if not even with one, and at most `most`.

    Every K up to 32 is tried. Beyond, K grows by a quarter (on a large model or with random rounds it doubles
    from the first), and the edge is then found by bisection. Growth that comes from a network's negative
    curvature does not count. Without `at`, the K that is returned has also held from the start.
    """
    check_count("most", most)
    check_number("step", step)
    method = Scaffold(step=step, controls=controls, batch_size=batch_size)
    plan = planned(problem, method, clients_per_round, dropout)
    return stable_up_to(Finding(Subject(problem, at, by_site=by_site), plan), step, most)


def affordable_local_steps(finding: Finding) -> int:
    """The largest K whose trial run on all rows takes seconds, but no less than the method's own."""
    plan = finding.plan
    if plan.batched or finding.everywhere or not finding.can_pilot:
        return MOST_LOCAL_STEPS
    one_step = FEWEST_ROUNDS * plan.turnout * plan.problem.rows.sum() * plan.problem.start.size
    return min(
        max(int(TRIAL_WORK / one_step), plan.work.steps_for(plan.problem.rows.max())), MOST_LOCAL_STEPS
    )


def stable_up_to(finding: Finding, step: float, most: int = MOST_LOCAL_STEPS) -> int:
    cell = cells(finding, TOLERANCE)
    cheap = finding.curvature.hessians is not None and not (finding.plan.sampled or finding.plan.batched)
    good, bad = 0, None
    while good < most and bad != good + 1:
        if bad is not None:
            trial = (good + bad) // 2
        elif cheap:
            trial = good + 1 if good < ONE_BY_ONE else good + (good // 4 | 1)  # odd and even in turn
        else:
            trial = 2 * good or 1
        trial = min(trial, most)
        good, bad = (trial, bad) if cell(step, trial).stable else (good, trial)

    def fails(local_steps: int) -> bool:
        return not finding.with_local_work(step=step, local_steps=local_steps).stable

    if good and finding.can_pilot and fails(good):
        return bisect.bisect(range(1, good), False, key=fails)
    return good


def step_rule(
    problem: Problem,
    local_steps: int = 1,
    rule: str = "shrinking",
    *,
    noise: float = 0,
    rounds: int | None = None,
    distance: float | None = None,
    at: Any = None,
    by_site: bool = False,
) -> float:
    """A local step for SCAFFOLD with lagged controls, after Tovmasyan et al. (2026).

    L and δ are global bounds where those are known, and the step of "shrinking" is then guaranteed.
    Otherwise, or if `at` is given, they are the local values.

    Args:
        rule: "fixed" is 1/L whatever K. "shrinking" is min(1/L, 1/(3√2 Kδ)).
        noise: σ, the root mean square error of one local gradient. Above 0, "shrinking" takes its stochastic
            form, for controls that average K such gradients, and needs `rounds`.
        distance: D, from the start to the minimiser; measured by default.
        by_site: as in `fk.stability`. L is that of one site, so real sites must be asked for it.
    """
    check_count("local_steps", local_steps)
    check_choice("rule", rule, ["fixed", "shrinking"])
    check_number("noise", noise, zero=True)
    check_count("rounds", rounds, optional=True)
    if distance is not None:
        check_number("distance", distance)
    if noise and rule == "shrinking" and rounds is None:
        raise InputError("with noise the step depends on the length of the run: give rounds=")
    checked_method(problem, Scaffold(step=1))
    curvature, place = Subject(problem, at, by_site=by_site).point
    if curvature.pooled_only:
        raise InputError("the rule needs the largest curvature of any one site; ask for it with by_site=True")
    bounds = global_bounds(curvature) if at is None else None
    bounds = bounds or Bounds(curvature.smoothness, curvature.dissimilarity, curvature.convex)
    if not bounds.smoothness:
        raise InputError("the loss has no curvature here, so no step follows from it")
    if rule == "fixed" or not noise or rounds is None:
        return 1 / bounds.smoothness if rule == "fixed" else bounds.largest_step(local_steps)
    if distance is None and place == "the minimiser":
        distance = float((curvature.at - curvature.problem.start).norm())
    if not distance:
        raise InputError("the distance from the start to the minimiser is zero or unknown: give distance=")
    return _stochastic_step(bounds, len(problem), local_steps, rounds, noise, distance)


def _stochastic_step(
    bounds: Bounds, clients: int, steps: int, rounds: int, noise: float, distance: float
) -> float:
    """Their equation 63, which gives 1/α for α = Kη."""
    smoothness, spread = bounds.smoothness, noise * math.sqrt(rounds / steps) / distance
    exact = max(smoothness / steps, bounds.dissimilarity / MOST_DRIFT)
    logarithm = math.log(math.e + smoothness / spread)
    local = min((smoothness * spread**2) ** (1 / 3), spread * math.sqrt(logarithm))
    return 1 / (steps * (exact + spread / math.sqrt(clients) + local))
