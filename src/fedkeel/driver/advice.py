"""Looking back on a run: whether it failed without an alarm, why, and a setting seen to work."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedkeel.driver.gain import NOTHING, Gain, late_loss
from fedkeel.driver.plan import Plan
from fedkeel.driver.products import curvature_range
from fedkeel.driver.result import Result
from fedkeel.engines.choice import connect
from fedkeel.engines.evaluation import Evaluation
from fedkeel.methods.base import Method
from fedkeel.vector import as_float

TRIES = 6
SHRINK = 4  # from one setting that is tried to the next
MOST_ROWS, MOST_SITES = 256, 64  # behind the estimate of L
TABLE_ROUNDS = 200  # of a trial run: enough for the divergence monitor to see a slow cycle
FEWEST_ROUNDS = 15  # in which a network leaves the plateau that it starts on
LITTLE = 0.05  # a share of the first loss

Changes = dict[str, Any]
"""New values for settings of `LocalWork`."""


def reviewed(plan: Plan, result: Result, advise: bool = True) -> Result:
    """The result with its final status, and with `advise` what to do about a divergence."""
    with jax.enable_x64(plan.problem.double), np.errstate(all="ignore"):
        if result.status == "diverged" and advise:
            return replace(result, message=f"{result.message} {_advice(plan, result)}")
        if result.status == "budget" and _may_have_collapsed(plan, result):
            return _against_smaller_steps(plan, result)
    return result


def in_words(method: Method, changes: Changes) -> str:
    """The keywords that a user would give."""
    return ", ".join(f"{method.setting_name(name)}={value:.4g}" for name, value in changes.items())


def rounded_down(value: float) -> float:
    """To two digits, so that the setting that is checked is the one that is printed."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.floor(value / unit + 1e-9) * unit:.2g}")


def can_try(plan: Plan) -> bool:
    method = plan.method.unwrapped
    has_step = plan.work.step is not None and method.setting_name("step") is not None
    return has_step and plan.problem.simulated and not method.adaptive


def _advice(plan: Plan, result: Result) -> str:
    method = plan.method.unwrapped
    if method.adaptive:
        return "Check the loss and the rows; a penalty gives a loss a minimum."
    if not can_try(plan):
        return "No other setting was tried. fk.stability judges one before it is run, and Auto needs no step."
    cause, first = _diagnosis(plan, result)
    for changes, trial in _trials(plan, result, first):
        if _works(plan, trial):
            epochs = (
                " in place of local_epochs" if "local_steps" in changes and plan.work.local_epochs else ""
            )
            checked = f"which held in a trial of {trial.rounds} rounds"
            return f"{cause}Try {in_words(method, changes)}{epochs}, {checked}; or Auto, which needs no step."
    return f"{cause}None of {TRIES} smaller steps did better in a trial, so check the loss and the rows."


def _diagnosis(plan: Plan, result: Result) -> tuple[str, Changes]:
    """The likely cause as a sentence, and the first setting to try."""
    method, work = plan.method.unwrapped, plan.work
    step, local_steps = largest_step(plan), work.steps_for(plan.problem.rows.max())
    smoothness = max(_smoothness(plan, result), _largest(result, "smoothness")) + work.added_curvature
    smoothness *= work.local_optimizer == "sgd"  # Adam's moves do not follow the curvature
    safe, fewer = rounded_down(1 / smoothness) if step * smoothness > 1 else step, local_steps
    if work.controls in ("lagged", "fresh") and (dissimilarity := _largest(result, "dissimilarity")):
        # A stale control adds about Kηδ times the last error to a round, so keep that below 1.
        fewer = max(int(min(1 / (safe * dissimilarity), local_steps)), 1)

    changes: Changes = {"step": safe}
    if fewer < local_steps and method.setting_name("local_steps"):
        changes["local_steps"] = fewer
    if method.setting_name("server_step") and (work.server_step > 1 or work.server_optimizer is not None):
        changes["server_step"] = (
            1 if work.server_optimizer is None else rounded_down(work.server_step / SHRINK)
        )
    if step * smoothness >= 2:
        return f"A site's own steps overshoot (ηL ≈ {step * smoothness:.3g}). ", changes
    if "server_step" in changes:
        return "No site's own steps were seen to overshoot, but the server's may. ", changes
    if "local_steps" in changes:
        return f"The controls grow too stale over {local_steps} local steps. ", changes
    return "", {"step": min(safe, rounded_down(step / 2))}


def _trials(plan: Plan, failed: Result, changes: Changes) -> Iterator[tuple[Changes, Result]]:
    """Runs like the user's with these changes, and then with ever smaller steps."""
    # A run that failed at once must not keep its user waiting for a share of all its rounds.
    rounds = max(min(plan.settings.rounds // 5, 3 * failed.rounds), FEWEST_ROUNDS)
    plan = replace(plan, engine=None) if plan.engine == "exact" else plan
    for _ in range(TRIES):
        method = plan.method.unwrapped.with_local_work(**changes)
        length = max(rounds, TABLE_ROUNDS) if plan.problem.has_closed_form_hessian else rounds
        yield changes, plan.trying(method, rounds=length).run()
        changes = changes | {"step": rounded_down(changes["step"] / SHRINK)}


def _works(plan: Plan, trial: Result) -> bool:
    gain = _gain(plan, trial)
    if trial.status == "diverged" or not plan.problem.has_closed_form_hessian:
        return gain.share > 0 and not gain.collapsed
    # A method that drifts may come to rest above a start that was close to the minimiser.
    moves = [row["move"] for row in trial.rows[1:]]
    return gain.share > 0 or max(moves[-len(moves) // 4 :]) <= max(moves) / 10


def _gain(plan: Plan, result: Result) -> Gain:
    return Gain.of(result, as_float(plan.problem.model(plan.start).norm()))


def _may_have_collapsed(plan: Plan, result: Result) -> bool:
    """Whether a network ends about where it began, or has stalled with most of its weights out of use."""
    settings, losses = plan.settings, [row["loss"] for row in result.rows if "loss" in row]
    watched = settings.verify and not plan.method.robust and len(losses) > 1 and result.rounds >= 10
    if plan.problem.has_closed_form_hessian or not (watched and can_try(plan)):
        return False
    if _gain(plan, result).share < LITTLE:
        return float(np.mean(np.diff(losses) < 0)) < 0.9 or len(losses) < 10  # a steady fall is only slow
    stalled = late_loss(result) > losses[len(losses) // 2] - NOTHING * abs(losses[len(losses) // 2])
    return stalled and _in_use(result, result.params) < _in_use(result, plan.start) / 4


def _in_use(result: Result, params: Any) -> int:
    """How many parameters the pooled loss depends on at this model."""
    problem = result.problem.replaced(buffers=result.buffers)
    pooled = connect(problem, Method()).evaluate(Evaluation(with_gradient=True).client, problem.model(params))
    return int(np.count_nonzero(pooled.gradient.flat()))


def _against_smaller_steps(plan: Plan, result: Result) -> Result:
    own = _gain(plan, result)
    for changes, trial in _trials(plan, result, {"step": rounded_down(largest_step(plan) / SHRINK)}):
        gain = _gain(plan, trial)
        if gain.share > max(own.share, 0) + NOTHING:
            message = (
                f"Diverged: the run ends having learnt next to nothing, with a loss of "
                f"{late_loss(result):.4g} from {result.rows[0]['loss']:.4g}. "
                f"Try {in_words(trial.method, changes)}, which reached "
                f"{late_loss(trial):.4g} in a trial of {trial.rounds} rounds; or Auto, which needs no step."
            )
            return replace(result, status="diverged", message=message)
        if gain.share > -NOTHING and not gain.collapsed and own.share < LITTLE:
            break  # the steps are gentle already, and smaller ones would only be slower
    return result


def largest_step(plan: Plan) -> float:
    step = plan.work.step
    assert step is not None
    return float(max(map(step, range(max(plan.settings.rounds, 1)))) if callable(step) else step)


def _largest(result: Result, column: str) -> float:
    """The upper quartile of a secant, whose extremes come from rounding or from models that have blown up."""
    values = [value for row in result.rows if math.isfinite(value := row.get(column, math.nan))]
    return float(np.quantile(values, 0.75)) if values else 0.0


def _smoothness(plan: Plan, result: Result) -> float:
    """The largest curvature that a quick search finds at a client."""
    problem = connect(plan.problem, Method(), "eager").problem  # with floats for fractions
    # A bounded cycle's average is near the minimiser, whose curvature may not be the start's.
    bounded = result.rows[-1].get("average_loss", math.inf) < result.rows[0].get("loss", -math.inf)
    models = [problem.model(params) for params in [plan.start, result.average][: 1 + bounded]]
    sites = [problem.subset([index]) for index in range(0, len(problem), -(-len(problem) // MOST_SITES))]
    return max(curvature_range(site, model, MOST_ROWS)[1] for site in sites for model in models)
