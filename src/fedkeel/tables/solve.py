"""Running a method on a model, and judging whether it reached the pooled answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedkeel.driver.result import Result
from fedkeel.driver.run import run
from fedkeel.errors import InputError
from fedkeel.methods import newton
from fedkeel.methods.base import Method
from fedkeel.methods.newton import Newton
from fedkeel.tables import rank
from fedkeel.tables.likelihood import Appraisal
from fedkeel.tables.model import Model

Status = Literal["converged", "separated", "diverged", "drifted", "budget"]

REACHED = 1e-6
"""The most that one more Newton step may move a standardised coefficient of a finished fit."""

NEWTON_ROUNDS, OTHER_ROUNDS, MOST_PRODUCTS = 50, 1000, 200

FLAT, LOST = 1e-7, 1e-13
"""Shares of the starting curvature. Below FLAT a direction runs to infinity unless Newton's step has
vanished all the same, as it can beside a far outlier. Below LOST that step is only rounding."""


@dataclass(frozen=True, eq=False)
class Solution:
    run: Result
    appraisal: Appraisal
    status: Status
    distance: float
    """The most that one more Newton step would move a standardised coefficient."""
    unbounded: np.ndarray
    """Columns: the directions along which the likelihood rises for ever."""

    @property
    def params(self) -> np.ndarray:
        return self.run.params


def solve(model: Model, method: Method | None = None, errors: str = "classical", **options: Any) -> Solution:
    """Run `method`, by default Newton or for a wide model Auto. `options` are those of `fk.run`."""
    result = _run(model, method, options)
    params = result.params
    appraisal = model.likelihood.appraise(params, errors)
    with np.errstate(all="ignore"):
        loss, gradient, hessian = appraisal.penalised(params, model.totals.rows, model.recipe.penalty)
    unbounded = np.zeros((len(params), 0))
    if not all(np.isfinite(part).all() for part in (loss, gradient, hessian) if part is not None):
        return Solution(result, appraisal, "diverged", np.inf, unbounded)

    step = _estimated_step(model, params, gradient) if hessian is None else newton.solve(hessian, gradient)
    distance = float(np.abs(step).max())
    reached = distance <= REACHED
    if model.reference is not None:
        shares, directions = rank.flat_directions(hessian, model.reference)
        reached = reached and shares[0] > LOST
        # Curvature also vanishes where a run has merely shot far past the answer; there the gradient does not.
        descended = isinstance(result.method, Newton) and result.status != "diverged"
        if not reached and (descended or np.abs(gradient @ directions).max() < 1e-6):
            stuck = (
                descended and result.status == "converged" and shares[0] >= FLAT
            )  # by overflow, on the way
            unbounded = directions[:, shares < (FLAT**0.5 if stuck else FLAT)]
    status = "converged" if reached else "separated" if unbounded.size else _shortfall(result, distance)
    return Solution(result, appraisal, status, distance, unbounded)


def _run(model: Model, method: Method | None, options: dict[str, Any]) -> Result:
    if method is None and model.recipe.wide:
        from fedkeel.methods.auto import Auto

        method = Auto()
    if method is None or method == Newton():
        method = Newton(tolerance=REACHED)
    if isinstance(method, Newton):
        # A few exchanges do not repay compiling.
        options = {"rounds": NEWTON_ROUNDS, "start": model.start, "engine": "eager", **options}
    elif model.shared_baseline:
        raise InputError("with a shared baseline a site has no loss of its own, so only Newton can fit it")
    if model.shared_baseline and options.get("checkpoint"):
        raise InputError("a fit with a shared baseline takes a few exchanges and keeps no checkpoint")
    if model.shared_baseline or model.likelihood.federation.engine:
        options = {**options, "eval_every": 0}  # a look at the loss would cost an exchange
    return run(model.problem(), method, **{"rounds": OTHER_ROUNDS, **options})


def _estimated_step(model: Model, params: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Newton's step by conjugate gradients, at one exchange for each product with the Hessian."""
    from scipy.sparse.linalg import LinearOperator, cg

    def product(direction: np.ndarray) -> np.ndarray:
        summed = model.likelihood.hessian_product(params, direction)
        return summed / model.totals.rows + model.recipe.penalty * direction

    hessian = LinearOperator((len(params),) * 2, product, dtype=float)
    with np.errstate(all="ignore"):
        step, _ = cg(hessian, gradient, rtol=0.02, maxiter=MOST_PRODUCTS)
    return np.nan_to_num(step, nan=np.inf)


def _shortfall(result: Result, distance: float) -> Status:
    """Why a run that has a finite answer to reach stopped short of it."""
    if result.status == "diverged":
        return "diverged"
    moves = [row["move"] for row in result.rows[1:]]
    if result.status == "converged" or (moves and moves[-1] <= 1e-12 * moves[0]):
        return "drifted"
    if len(moves) > 2 and moves[-1] < min(moves[-2], 1e-4 * moves[0]):
        still_to_go = moves[-1] ** 2 / (moves[-2] - moves[-1])  # if the moves go on shrinking as they do
        return "drifted" if still_to_go < distance / 100 else "budget"
    return "budget"
