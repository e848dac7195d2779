"""A verdict in words."""

from __future__ import annotations

import math

from fedkeel.analysis.figures import Figures
from fedkeel.driver.advice import in_words

NEGLIGIBLE_DRIFT = 1e-6
HIGH_FLOOR = 0.1


def factor(value: float) -> str:
    """With enough digits to show on which side of 1 it lies."""
    gap = abs(value - 1)
    digits = 4 if not 1e-12 < gap < 1e-2 else 2 - math.floor(math.log10(gap))
    return f"{value:.{digits}g}"


def _where(verdict: Figures) -> str:
    checked = verdict.can_pilot and (verdict.stable or verdict.locally_stable is not False)
    return "" if checked or verdict.everywhere else f" near {verdict.point.place}"


def _try(verdict: Figures) -> str:
    if (advice := verdict.advice) is None:
        return ""
    works = "trains" if verdict.training else "is stable from the start" if verdict.can_pilot else "is stable"
    return f" With {in_words(advice.method, {'step': advice.step})} it {works}."


def sentence(verdict: Figures) -> str:
    if verdict.training is not None and verdict.cause != "negative curvature":
        answers: dict[bool | None, str] = {
            True: "Stable: this setting trains.",
            False: "Unstable: this setting does not train.",
        }
        unknown = "No verdict: the pilots do not tell whether this setting trains."
        return answers.get(verdict.stable, unknown) + _try(verdict)
    text = _finding(verdict)
    if verdict.point.place == "the best model found":
        return f"{text} No minimiser was found, so a run may have nowhere to settle."
    return text


def _finding(verdict: Figures) -> str:
    local, where, rate = verdict.local, _where(verdict), verdict.rate
    if rate is None:
        return f"No radius: this method {local.obstacle}."
    if verdict.cause == "start":
        return f"Stable only near the minimiser: a run from the start {_failure(verdict)}.{_try(verdict)}"
    if verdict.cause == "noise":
        return (
            f"Unstable: the noise keeps a run's loss above that of a model that knows nothing.{_try(verdict)}"
        )
    if verdict.cause == "negative curvature":
        return (
            f"No fault of the method was found{where}: the radius is {factor(rate)} because the loss "
            "curves downwards there, and the modes that grow lead down it."
        )
    if verdict.stable is None and verdict.plan.staged is not verdict.plan.method:
        stage = "personal arrays" if verdict.plan.problem.personal else "compression"
        return f"No verdict: it does not cover {stage}."
    if verdict.stable is None:
        return f"No verdict{where}: a typical run's error neither grows nor shrinks by enough to tell."
    if not verdict.stable:
        return f"Unstable{where}: {_growing(verdict)}."
    text = _shrinking(verdict)
    if verdict.bursts:
        text += " But rare streaks of unlucky rounds bring bursts, and a longer run meets larger ones."
    if verdict.noisy and verdict.noise_floor:
        return f"{text} {_hovering(verdict, verdict.noise_floor)}"
    if not verdict.noisy and (verdict.drift or 0) > NEGLIGIBLE_DRIFT:
        return f"{text} But it settles {verdict.drift:.4g} away from the minimiser."
    return text


def _hovering(verdict: Figures, floor: float) -> str:
    if (share := verdict.floor_share) < HIGH_FLOOR:
        return f"It hovers {floor:.2g} above the minimum."
    return f"But it hovers {floor:.2g} above the minimum, which is {share:.0%} of all that there is to gain."


def _failure(verdict: Figures) -> str:
    assert verdict.approach is not None
    return str(verdict.approach.failure)


def _growing(verdict: Figures) -> str:
    modes = verdict.local.spectrum
    size = abs(modes.leading) if modes else verdict.rate or 0
    if not math.isfinite(size):
        return "the local steps overflow within one round"
    if verdict.locally_stable is not False:
        return f"a run from the start {_failure(verdict)}"
    what = "an error" if modes else "a typical run's error"
    if verdict.period is not None:
        what = f"an oscillation with a period of {verdict.period:.3g} rounds"
    return (
        f"{what} never dies down"
        if abs(size - 1) < 1e-9
        else f"{what} grows by a factor of {factor(size)} each round"
    )


def _shrinking(verdict: Figures) -> str:
    where, rate, rounds = _where(verdict), verdict.rate or 0, verdict.rounds_per_tenfold or 0
    if verdict.plan.work.scheduled and verdict.can_pilot:
        return f"Stable: a run of {verdict.plan.settings.rounds} rounds with this schedule holds."
    if verdict.locally_stable is False:
        return f"Stable{where}: a run comes close to the minimiser and stays there, though it never rests."
    if math.isinf(rounds) or rate + (verdict.tolerance or 0) >= 1:
        return f"Stable{where}, but slow: no error was found to grow, and the slowest hardly shrinks."
    pace = (
        "more than tenfold"
        if rounds < 1
        else f"by a factor of {factor(rate)}, or tenfold in {rounds:,.1f} rounds"
    )
    return f"Stable{where}: {'a typical' if verdict.noisy else 'each'} round shrinks the error {pace}."


def stable(verdict: Figures) -> str:
    answer = {True: "yes", False: "no", None: "not judged"}[verdict.stable]
    if verdict.training is not None and verdict.cause != "negative curvature":
        return f"{answer}. {verdict.training.evidence}"
    if verdict.radius is None:
        return f"{answer}. Run the method and read its history."
    flat = ", that of a flat direction, which is marginal" if verdict.radius > (verdict.rate or 0) else ""
    radius = f"The radius of a round, memory included, is {factor(verdict.radius)}{flat}."
    if verdict.cause in ("start", "noise"):
        return f"no. {radius} So a small error dies down, but the run does not get or stay that close."
    if verdict.everywhere:
        scope = "The loss is quadratic, so this holds at every model."
    elif verdict.stable and verdict.can_pilot:
        scope = "It holds from the start too, by " + (
            "the guarantee." if verdict.guaranteed else "a trial run."
        )
    else:
        scope = f"This is local: it holds near {verdict.point.place}."
    if verdict.cause == "negative curvature":
        return f"no, but gradient descent would leave this model too. {radius} {scope}"
    return f"{answer}. {radius} {scope}{_why(verdict) if verdict.cause else ''}{_try(verdict)}"


def _why(verdict: Figures) -> str:
    if verdict.smoothness is None or verdict.step is None:
        return ""
    if verdict.step * (verdict.smoothness + verdict.plan.work.added_curvature) >= 2 - 1e-9:
        return " A site's own steps overshoot (ηL ≥ 2)."
    return " No site's exact steps overshoot; the rounds as a whole do."


def floor(verdict: Figures) -> str:
    """The noise floor with its parts, and a step that halves it; nothing if there is no floor."""
    if verdict.training or not verdict.noise_floor or (parts := verdict.noise_parts) is None:
        return ""
    shares = ", ".join(f"{part / verdict.noise_floor:.0%} {name}" for name, part in parts.items() if part > 0)
    text = f"the loss stays {verdict.noise_floor:.2g} above its minimum on average: {shares}."
    if (quieter := verdict.quieter) is None:
        return text
    return (
        f"{text} With {in_words(quieter.method, {'step': quieter.step})} that is {quieter.noise_floor:.2g}."
    )


def observed(verdict: Figures) -> str:
    if (run := verdict.run) is None:
        return "nothing yet. A run's history shows what really happens, and its estimates are never bounds."
    first, last = run.rows[0].get("loss"), run.rows[-1].get("loss")
    loss = "" if first is None or last is None else f" Its loss went from {first:.6g} to {last:.6g}."
    moves = [row["move"] for row in run.rows[1:]]
    moved = f" Its moves went from {moves[0]:.3g} to {moves[-1]:.3g}." if moves else ""
    which = "this method" if run.method.label == verdict.method else run.method.label
    return f"a run of {which}. {run.message}{loss}{moved}"


def figures(verdict: Figures) -> dict[str, str]:
    if verdict.training is not None:
        return {"Rounds of pilots": str(verdict.training.rounds)}
    local = "" if verdict.curvature.constant else " (local)"
    shown: dict[str, str] = {}
    if verdict.plan.sampled:
        shown["Clients drawn in a round"] = f"{verdict.plan.cohort_size} of {len(verdict.plan.problem)}"
    if dropout := verdict.plan.settings.dropout:
        shown["Chance of dropping out"] = f"{dropout:g}"
    radius, rate, tolerance = verdict.radius, verdict.rate, verdict.tolerance or 0
    if radius is not None and rate is not None:
        shown[f"Radius of a round{local}"] = factor(radius) + (
            f" ± {tolerance:.1g}" if tolerance > 1e-6 else ""
        )
        if radius > rate:
            shown["Radius without flat directions"] = factor(rate)
        if verdict.oscillates is not None and math.isfinite(radius):
            swing = f"oscillates, period {verdict.period:.3g}" if verdict.oscillates else "does not oscillate"
            shown["Leading mode"] = swing
        if verdict.locally_stable and rate + tolerance < 1:
            shown["Rounds per tenfold gain"] = f"{verdict.rounds_per_tenfold:,.1f}"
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
