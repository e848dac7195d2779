"""A verdict in words."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from fedkeel.analysis.frozen import ROUND
from fedkeel.analysis.minimiser import Point
from fedkeel.driver.local_work import added_curvature
from fedkeel.methods.base import Method

if TYPE_CHECKING:
    from fedkeel.analysis.verdict import Verdict

NEGLIGIBLE_DRIFT = 1e-6


class Traits(NamedTuple):
    """What differentiating a round showed about it."""

    obstacle: str | None = None
    """Why it has no derivative."""
    linear: bool = True
    steady: bool = True
    held: bool = False
    """Whether the curvature was held at the model although the clients walk away from it."""
    drifts: bool = False
    """Whether its fixed point can be looked for."""


def factor(value: float) -> str:
    """With enough digits to show on which side of 1 it lies."""
    gap = abs(value - 1)
    digits = 4 if not 1e-12 < gap < 1e-2 else 2 - math.floor(math.log10(gap))
    return f"{value:.{digits}g}"


def _where(verdict: Verdict) -> str:
    return "" if verdict.point.curvature.constant else f" near {verdict.point.place}"


def sentence(verdict: Verdict) -> str:
    text = _finding(verdict)
    if verdict.point.place == "the best model found":
        return f"{text} No minimiser was found, so a run may have nowhere to settle."
    return text


def _finding(verdict: Verdict) -> str:
    modes, where = verdict.spectrum, _where(verdict)
    if modes is None:
        return f"No radius: this method {verdict.traits.obstacle}, so no one linear map describes its round."
    size, rounds = abs(modes.leading), modes.rounds_per_tenfold
    if modes.cause == "negative curvature":
        return (
            f"No fault of the method was found{where}: the radius is {factor(size)} because the loss "
            "curves downwards there, and the modes that grow lead down it."
        )
    if not math.isfinite(size):
        return f"Unstable{where}: the local steps overflow within one round."
    if modes.cause:
        what = (
            "an error"
            if modes.period is None
            else f"an oscillation with a period of {modes.period:.3g} rounds"
        )
        does = (
            "never dies down" if abs(size - 1) < 1e-9 else f"grows by a factor of {factor(size)} each round"
        )
        return f"Unstable{where}: {what} {does}."
    if not len(modes.modes) or modes.rate + modes.tolerance >= 1:
        return f"Stable{where}, but slow: no mode was found to grow, and the slowest hardly shrinks."
    pace = (
        "more than tenfold"
        if rounds < 1
        else f"by a factor of {factor(size)}, or tenfold in {rounds:,.1f} rounds"
    )
    text = f"Stable{where}: each round shrinks the error {pace}"
    if verdict.drift is not None and verdict.drift > NEGLIGIBLE_DRIFT:
        return f"{text}. But it settles {verdict.drift:.4g} away from the minimiser."
    return f"{text}."


def stable(verdict: Verdict) -> str:
    if verdict.spectrum is None:
        return "not judged. Run the method and read its history."
    radius = f"The radius of a round, memory included, is {factor(verdict.spectrum.radius)}"
    scope = (
        "The loss is quadratic, so this holds at every model."
        if verdict.point.curvature.constant
        else f"This is local: it holds near {verdict.point.place}."
    )
    if verdict.cause is None:
        flat = ", that of a flat direction, which is marginal" if verdict.spectrum.marginal else ""
        return f"yes. {radius}{flat}. {scope}"
    if verdict.cause == "negative curvature":
        return f"no, but gradient descent would leave this model too. {radius}. {scope}"
    smoothness = verdict.smoothness + added_curvature(verdict.judged)
    if (verdict.step or 0) * smoothness >= 2 - 1e-9:
        cure = f"A site's own steps overshoot (ηL ≥ 2): take a step below {2 / smoothness:.4g}."
    elif (verdict.local_steps or 1) > 1:
        cure = (
            "No site's own steps overshoot; the server's rounds do. Take fewer local steps or a smaller step."
        )
    else:
        cure = "Take a smaller step, at the sites or at the server."
    return f"no. {radius}. {scope} {cure}"


def observed(verdict: Verdict) -> str:
    if (run := verdict.run) is None:
        return "nothing yet. A run's history shows what really happens, and its estimates are never bounds."
    first, last = run.rows[0].get("loss"), run.rows[-1].get("loss")
    loss = "" if first is None or last is None else f" Its loss went from {first:.6g} to {last:.6g}."
    moves = [row["move"] for row in run.rows[1:]]
    moved = f" Its moves went from {moves[0]:.3g} to {moves[-1]:.3g}." if moves else ""
    which = "this method" if run.method.label == verdict.method else run.method.label
    return f"a run of {which}. {run.message}{loss}{moved}"


def figures(verdict: Verdict) -> dict[str, str]:
    local = "" if verdict.point.curvature.constant else " (local)"
    shown: dict[str, str] = {}
    if (modes := verdict.spectrum) is not None:
        shown[f"Radius of a round{local}"] = factor(modes.radius) + (
            f" ± {modes.tolerance:.1g}" if modes.tolerance > 1e-6 else ""
        )
        if modes.marginal:
            shown["Radius without flat directions"] = factor(modes.rate)
        period = modes.period
        if math.isfinite(modes.radius):
            swing = "does not oscillate" if period is None else f"oscillates, period {period:.3g}"
            shown["Leading mode"] = swing
        if modes.cause is None and modes.rate + modes.tolerance < 1:
            shown["Rounds per tenfold gain"] = f"{modes.rounds_per_tenfold:,.1f}"
    values = {
        f"L, the largest curvature{local}": verdict.smoothness,
        f"δ, the dissimilarity{local}": verdict.dissimilarity,
        f"ηL{local}": verdict.eta_L,
        f"Kηδ{local}": verdict.K_eta_delta,
        "Lowest pooled curvature": None if verdict.point.curvature.convex else verdict.lowest_curvature,
        "Flat directions": verdict.flat_directions or None,
        "Fixed point's distance from the minimiser": verdict.drift,
    }
    return shown | {label: f"{value:.4g}" for label, value in values.items() if value is not None}


def coverage(method: Method, point: Point, traits: Traits, sampled: bool) -> tuple[str, ...]:
    """What the verdict covers, wherever that is less than the run that was asked about."""
    curvature, place = point
    notes = []
    if place == "the best model found":
        notes.append(
            "No minimiser was found. The outcome may be separated, or the loss may have no lowest point; a "
            "penalty cures both. On a network or a large model the search may just have run out of rounds."
        )
    if place == "the starting model":
        notes.append(
            "The loss curves downwards and has no one minimiser. Give a run's result as at= to judge there."
        )
    if curvature.sampled_rows is not None:
        notes.append(
            f"Curvature was measured on at most {curvature.sampled_rows} rows of each client, which tends to "
            "overstate L and δ. Give rows= for more."
        )
    if traits.obstacle:
        return (*notes, "L, δ and the sites' shares describe the problem, and hold for any method.")
    if any(getattr(method, name, None) for name in ("batch_size", "control_batch_size")):
        notes.append(
            "The radius is for exact gradients, with as many steps. Minibatches add noise around that path, "
            "and can unsettle a round whose radius is close to 1."
        )
    if sampled:
        notes.append(
            "The radius is for rounds with every client present. It does not cover sampling, which leaves "
            "some controls staler and adds noise."
        )
    if callable(getattr(method, "step", None)):
        notes.append("The radius is for the first step of the schedule, held fixed.")
    if not traits.steady:
        notes.append(
            f"The method's rule changes from round to round. The radius is that of round {ROUND}, repeated, "
            "and does not cover the others."
        )
    if not traits.linear:
        notes.append(
            "The method clips or rescales its updates. The radius covers only the last stretch, where they "
            "are small; a run that is unstable there may still hover close by."
        )
    if traits.held:
        notes.append("The clients' curvature was held at this model, although their local steps leave it.")
    if getattr(method, "weight_decay", None):
        notes.append(
            "With weight decay the run settles at the minimiser of the penalised loss, not of this one."
        )
    if curvature.flat_directions and place == "the minimiser":
        notes.append(
            "The loss is flat in some direction, so it has many minimisers. A run stays where it starts "
            "along that direction."
        )
    return tuple(notes)
