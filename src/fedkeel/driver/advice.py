"""Why a run diverged, and a setting to try instead."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fedkeel.driver.history import Row
from fedkeel.driver.local_work import added_curvature, most_steps
from fedkeel.engines.eager_site import EagerSite
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector

POWER_STEPS = 8
MOST_ROWS = 256


def advice(problem: Problem, method: Method, rows: Sequence[Row], models: Sequence[Vector]) -> str:
    """Sentences for the end of a diverged run's message. L is estimated at `models`."""
    method = method.unwrapped
    step = getattr(method, "step", None)
    if method.adaptive:
        return "Check the loss and the rows; a penalty gives a loss a minimum."
    if step is None or callable(step):
        return "Try a smaller step or fewer local steps, or Auto, which needs neither."
    step, local_steps = float(step), most_steps(method, problem)
    seen = {name: _largest(rows, name) for name in ("smoothness", "dissimilarity")}
    smoothness = max(_smoothness(problem, models), seen["smoothness"]) + added_curvature(method)
    safe = min(step, 1 / smoothness) if smoothness else step / 2
    fewer = local_steps
    if getattr(method, "controls", "path") != "path":
        # A stale control adds about Kηδ times the last error to a round, so keep that below 1.
        fewer = int(min(1 / (safe * seen["dissimilarity"]), local_steps)) if seen["dissimilarity"] else 1

    optimiser = getattr(method, "optimizer", None) is not None
    stretched = getattr(method, "server_step", 1) > 1 and not optimiser
    if step * smoothness >= 2:
        cause = f"A site's own steps overshoot (ηL ≈ {step * smoothness:.3g}). "
    elif optimiser:
        return "No site's own steps were seen to overshoot. Try a smaller step at the server, or Auto."
    elif stretched:
        cause = "No site's own steps were seen to overshoot, but the server's may. "
    elif fewer < local_steps:
        cause = f"The controls grow too stale over {local_steps} local steps. "
    else:
        cause, safe, fewer = "", safe / 2, local_steps // 2
    setting = f"step={_rounded_down(safe, step)}"
    if local_steps > 1:
        setting += f", local_steps={max(fewer, 1)}"
        setting += " in place of local_epochs" if getattr(method, "local_epochs", None) else ""
    setting += ", server_step=1" if stretched else ""
    return f"{cause}Try {setting}; or Auto, which needs no step."


def _rounded_down(value: float, unless: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return f"{value:.4g}" if value == unless else f"{math.floor(value / unit) * unit:.2g}"


def _largest(rows: Sequence[Row], column: str) -> float:
    """The upper quartile of a secant, whose extremes come from rounding or from models that have blown up."""
    values = [value for row in rows if math.isfinite(value := row.get(column, math.nan))]
    return float(np.quantile(values, 0.75)) if values else 0.0


def _smoothness(problem: Problem, models: Sequence[Vector]) -> float:
    """The largest curvature that a few power steps find at any client; 0 where the rows are out of reach.

    It uses differences of gradients, since not every loss that can be trained has a second derivative.
    """
    if problem.connect is not None or problem.exact:
        return 0.0

    def gradient(index: int, model: Vector) -> Vector:
        site = EagerSite(problem, index, np.uint32(0), problem.buffers)  # anew, for the same batch
        return site.gradient(model, None if problem.has_closed_form_hessian else MOST_ROWS)

    lengths = [0.0]
    for model, index in itertools.product(models, range(len(problem))):
        reach = (1e-6 if problem.has_closed_form_hessian else 1e-3) * (1 + float(model.norm()))
        here, direction = gradient(index, model), model.like(np.random.default_rng(0).normal(size=model.size))
        for _ in range(POWER_STEPS):
            direction = gradient(index, model + direction * (reach / direction.norm())) - here
            if not 0 < (length := float(direction.norm())) < math.inf:
                break
            lengths.append(length / reach)
    return max(lengths)
