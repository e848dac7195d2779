"""Running a method on a model, and judging whether it reached the pooled answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedkeel.driver.result import Result
from fedkeel.driver.run import run
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.newton import Newton
from fedkeel.tables import rank
from fedkeel.tables.likelihood import Appraisal
from fedkeel.tables.model import Model, conditioned
from fedkeel.tables.recipe import TableRecipe
from fedkeel.vector import is_finite

Status = Literal["converged", "separated", "diverged", "drifted", "budget"]

REACHED = 1e-6
"""The most that one more Newton step may move a standardised coefficient of a finished fit."""

AT_REST = 1e-12
"""The share of a run's first move below which it has settled."""

NEWTON_ROUNDS, OTHER_ROUNDS, MOST_PRODUCTS = 50, 1000, 200

STUCK, FLAT, LOST = 1e-2, 1e-7, 1e-13
"""Shares of the starting curvature. Below FLAT a direction runs to infinity unless Newton's step has
vanished all the same, as it can beside a far outlier. Below LOST that step is only rounding. STUCK takes
FLAT's place where overflow ended the run."""


@dataclass(frozen=True, eq=False)
class Solution:
    run: Result
    recipe: TableRecipe
    """That of the run, the appraisal and the reference curvature, which may mix the model's columns."""
    appraisal: Appraisal
    reference: np.ndarray | None
    status: Status
    distance: float
    """The most that one more Newton step would move a standardised coefficient."""
    unbounded: np.ndarray
    """Columns: the directions along which the likelihood rises for ever."""

    @property
    def params(self) -> np.ndarray:
        """On the standardised columns."""
        return self.recipe.unmixed(self.run.params)


def solve(model: Model, method: Method | None = None, errors: str = "classical", **options: Any) -> Solution:
    """Run `method`: by default Newton, or Auto for a wide model. `options` are those of `fk.run`."""
    if method is None or isinstance(method, Newton):  # which takes the same steps in any basis
        model = conditioned(model)
    result, recipe = _run(model, method, options), model.recipe
    params = result.params
    with np.errstate(all="ignore"):
        appraisal = model.likelihood.appraise(params, errors)
        loss, gradient, hessian = appraisal.penalised(params, model.totals.rows, model.recipe.penalty)
    if appraisal.overflows or not is_finite((loss, gradient, hessian)):
        return Solution(
            result, recipe, appraisal, model.reference, "diverged", np.inf, np.zeros((len(params), 0))
        )
    if isinstance(result.method, Newton):  # it has seen the loss of each model, so the run need not look
        losses = [*(row.pop("loss_before") for row in result.rows[1:]), loss]
        for row, seen in zip(result.rows, losses, strict=True):
            row["loss"] = float(seen)
    if hessian is None:
        distance, unbounded = _judge_by_products(model, params, gradient)
    else:
        distance, unbounded = _judge(model, result, gradient, hessian)
    if unbounded.size or distance > REACHED:
        status = "separated" if unbounded.size else _shortfall(result, distance)
        return Solution(result, recipe, appraisal, model.reference, status, distance, unbounded)
    return Solution(result, recipe, appraisal, model.reference, "converged", distance, unbounded)


def _run(model: Model, method: Method | None, options: dict[str, Any]) -> Result:
    if method is None and model.recipe.wide:
        from fedkeel.methods.auto import Auto

        method = Auto()
    if method is None or method == Newton():
        method = Newton(tolerance=REACHED)
    if isinstance(method, Newton):
        # A few exchanges do not repay compiling, and steps that lower the loss are stable however long.
        usual = {"rounds": NEWTON_ROUNDS, "start": model.start, "engine": "eager", "stop_early": False}
        options = {**usual, "eval_every": 0, **options}
    elif model.shared_baseline:
        raise InputError("with a shared baseline a site has no loss of its own, so only Newton can fit it")
    elif not method.adaptive and not {"rounds", "clients_per_round"} & set(options):
        options = {"rest": AT_REST, **options}  # further rounds would only add to the bill
    if model.shared_baseline and options.get("checkpoint"):
        raise InputError("a fit with a shared baseline takes a few exchanges and keeps no checkpoint")
    if model.likelihood.federation.engine:
        options = {**options, "eval_every": 0}  # a look at the loss would cost an exchange
    return run(model.problem(), method, **{"rounds": OTHER_ROUNDS, **options})


def _judge(
    model: Model, result: Result, gradient: np.ndarray, hessian: np.ndarray
) -> tuple[float, np.ndarray]:
    """The length of Newton's next step, and the directions in which there is no finite answer."""
    assert model.reference is not None
    shares, directions = rank.flat_directions(hessian, model.reference)
    slopes, directions = gradient @ directions, model.recipe.unmixed(directions)
    distance = float(np.abs(directions @ (slopes / shares)).max()) if shares[0] > LOST else np.inf
    # Curvature also vanishes where a run has shot far past the answer, but there the slopes do not.
    descended = isinstance(result.method, Newton) and result.status != "diverged"
    if distance <= REACHED or not (descended or np.abs(slopes).max() < 1e-6):
        return distance, directions[:, :0]
    # Overflow can stop a shared baseline's model on its way to infinity, before the curvature has gone.
    stuck = model.shared_baseline and result.status == "converged" and result.rows[-1].get("step_cuts")
    return distance, directions[:, shares < (STUCK if stuck else FLAT)]


def _judge_by_products(model: Model, params: np.ndarray, gradient: np.ndarray) -> tuple[float, np.ndarray]:
    """`_judge` by conjugate gradients, at one exchange for each product with the Hessian."""
    from scipy.sparse.linalg import LinearOperator, cg

    def product(direction: np.ndarray) -> np.ndarray:
        summed = model.likelihood.hessian_product(params, direction)
        return summed / model.totals.rows + model.recipe.penalty * direction

    def divided(vector: np.ndarray) -> np.ndarray:
        hessian = LinearOperator((len(params),) * 2, product, dtype=float)
        with np.errstate(all="ignore"):
            return np.nan_to_num(cg(hessian, vector, rtol=0.01, maxiter=MOST_PRODUCTS)[0], nan=1e100)

    distance = float(np.abs(divided(gradient)).max())
    if distance <= REACHED and not model.recipe.l2 and model.family != "gaussian":
        # Far along a direction with no finite answer the gradient has all but lost it, and the model has not.
        flattest = divided(params)
        if abs(flattest @ params) < FLAT * (flattest @ flattest):
            return np.inf, flattest[:, None]
    return distance, np.zeros((len(params), 0))


def _shortfall(result: Result, distance: float) -> Status:
    """Why a run that has a finite answer to reach stopped short of it."""
    if result.status == "diverged" or result.rows[-1].get("loss", 0) > result.rows[0].get("loss", np.inf):
        return "diverged"
    moves = [row["move"] for row in result.rows[1:]]
    if result.status == "converged" or (moves and moves[-1] <= AT_REST * moves[0]):
        return "drifted"
    if len(moves) > 2 and moves[-1] < min(moves[-2], 1e-4 * moves[0]):
        still_to_go = moves[-1] ** 2 / (moves[-2] - moves[-1])  # if the moves go on shrinking as they do
        return "drifted" if still_to_go < distance / 100 else "budget"
    return "budget"
