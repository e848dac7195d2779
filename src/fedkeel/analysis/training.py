"""Whether a setting will train a network, from two short pilots.

Its first rounds show little, since a network starts on a plateau and may collapse late. So a setting is
judged by its neighbour: it trains if a larger step does about as well, and fails if it has moved far for
nothing and a smaller step does better.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fedkeel.analysis.pilots import pooled_loss
from fedkeel.driver.advice import SHRINK, can_try, largest_step
from fedkeel.driver.gain import FAR, NOTHING, Gain
from fedkeel.driver.plan import Plan
from fedkeel.driver.result import Result
from fedkeel.vector import as_float

PILOT_SHARE = 1 / 20  # of the run's rounds, for each pilot
FEWEST_ROUNDS = 4
MARGIN = 2  # the larger step, over the one that is judged
CLEAR = 0.2  # a share of the loss whose gain no plateau explains


class Training(NamedTuple):
    trains: bool | None
    evidence: str
    rounds: int
    """Those of all pilots."""


def training(plan: Plan, finished: Result | None) -> Training:
    """`finished` is a run of this very setting, which says more than any pilot."""
    problem, rounds = plan.problem, max(round(plan.settings.rounds * PILOT_SHARE), FEWEST_ROUNDS)
    length = as_float(problem.start.norm())
    # From a later model, what counts is the gain since the network was new.
    first = None if plan.start is None else pooled_loss(problem, None)
    if finished is not None and finished.status == "diverged":
        return Training(False, "The run that was given diverged.", 0)
    if finished is not None and "loss" in finished.rows[-1] and finished.rounds >= rounds:
        gain = Gain.of(finished, length, first)
        if gain.share > CLEAR:
            return Training(True, f"The run that was given {_did(gain)}.", 0)

    step = largest_step(plan) if can_try(plan) else None

    def pilot(factor: float) -> Gain:
        method = plan.method if step is None else plan.method.with_local_work(step=factor * step)
        return Gain.of(replace(plan.trying(method, rounds=rounds), engine=None).run(), length, first)

    own = pilot(1)
    evidence = f"A pilot of {rounds} rounds {_did(own)}"
    if step is None:  # there is no neighbour to try
        trains = True if own.share > CLEAR and plan.method.adaptive else None
        return Training(False if own.share == -float("inf") else trains, f"{evidence}.", rounds)
    if own.share < NOTHING and own.collapsed:
        smaller = pilot(1 / SHRINK)
        fails = smaller.collapsed or smaller.share > max(own.share, 0) + NOTHING / 2 or own.share < -CLEAR
        evidence += f"; one with 1/{SHRINK} of the step {_did(smaller)}."
        # A schedule may warm up to its largest step, or fall from it in time.
        return Training(False if fails and not plan.work.scheduled else None, evidence, 2 * rounds)
    if plan.sampled and plan.work.controls and own.stride > FAR:
        stale = "Its clients go far on controls that will grow staler than so short a run can show."
        return Training(None, f"{evidence}. {stale}", rounds)
    larger = pilot(MARGIN)
    holds = own.share > 0 and larger.share > (own.share / 2 if own.share > CLEAR else 0.9 * own.share)
    evidence += f"; one with {MARGIN} times the step {_did(larger)}."
    return Training(True if holds else None, evidence, 2 * rounds)


def _did(gain: Gain) -> str:
    if gain.share == -float("inf"):
        return "diverged"
    return f"{'lowered' if gain.share > 0 else 'raised'} the loss by {100 * abs(gain.share):.3g}%"
