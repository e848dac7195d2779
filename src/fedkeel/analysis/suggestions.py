"""Smaller steps that a verdict suggests. Each has had a verdict of its own, which was "stable"."""

from typing import NamedTuple

from fedkeel.analysis.finding import Finding
from fedkeel.driver.advice import SHRINK, can_try, largest_step, rounded_down
from fedkeel.methods.base import Method

CUTS = (2, 2, 2, 4, 4, 4, 8, 8)  # from one step that is tried to the next
QUIETER = (2.5, 6, 16)  # the factors by which a step is cut in the search for half the floor


class Suggestion(NamedTuple):
    method: Method
    step: float
    noise_floor: float | None


def stable_step(finding: Finding) -> Suggestion | None:
    if finding.stable is not False or finding.cause == "negative curvature" or not can_try(finding.plan):
        return None
    step, network = largest_step(finding.plan), finding.training is not None
    if not network and (smoothness := finding.curvature.smoothness + finding.plan.work.added_curvature):
        step = min(step, 2 / smoothness)
    for cut in CUTS:
        step = rounded_down(step / (max(cut, SHRINK) if network else cut))
        if (other := finding.with_local_work(step=step)).stable:
            return Suggestion(other.judged, step, None)
    return None


def quieter_step(finding: Finding) -> Suggestion | None:
    if not (finding.stable and finding.noise_floor and can_try(finding.plan)):
        return None
    for factor in QUIETER:
        step = rounded_down(largest_step(finding.plan) / factor)
        other = finding.with_local_work(step=step)
        if other.stable and other.noise_floor is not None and other.noise_floor <= finding.noise_floor / 2:
            return Suggestion(other.judged, step, other.noise_floor)
    return None
