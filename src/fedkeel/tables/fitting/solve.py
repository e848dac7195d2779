"""Running a method on a model, and judging whether it reached the pooled answer."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from fedkeel.driver.result import Result
from fedkeel.driver.run import run
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.newton import Newton
from fedkeel.problems import gram
from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.likelihood import LikelihoodTerms
from fedkeel.tables.fitting.model import Model, conditioned
from fedkeel.tables.fitting.separation import SeparationTest
from fedkeel.vector import is_finite

Status = Literal["converged", "separated", "diverged", "drifted", "budget"]

REACHED = 1e-6
"""The most that one more Newton step may move a standardised coefficient of a finished fit."""

AT_REST = 1e-12
"""The share of a run's first move below which it has settled."""

NEWTON_ROUNDS, OTHER_ROUNDS, MOST_REFINEMENTS, MOST_PRODUCTS = 50, 1000, 10, 200

FLAT, LOST = 1e-7, 1e-13
"""Shares of the starting curvature. Below FLAT a direction may run to infinity. Below LOST, Newton's step
along it is only rounding."""


@dataclass(frozen=True, eq=False)
class Point:
    """The penalised mean loss at some parameters of a model, which takes one exchange."""

    model: Model
    params: np.ndarray
    appraisal: LikelihoodTerms
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray | None

    @classmethod
    def at(cls, model: Model, params: np.ndarray, errors: str) -> Point:
        appraisal = model.likelihood.appraise(params, errors)
        mean = appraisal.penalised(params, model.totals.rows, model.recipe.penalty)
        return cls(model, params, appraisal, *mean)

    @property
    def finite(self) -> bool:
        return not self.appraisal.overflows and is_finite((self.loss, self.gradient, self.hessian))

    @cached_property
    def curvature(self) -> tuple[np.ndarray, np.ndarray]:
        """The shares of the starting curvature that remain, smallest first, and their directions."""
        assert self.hessian is not None
        assert self.model.reference is not None
        return rank.relative_curvature(self.hessian, self.model.reference)

    @cached_property
    def step(self) -> np.ndarray | None:
        """Newton's next step, unless it is lost in rounding."""
        if not self.finite or self.curvature[0][0] <= LOST:
            return None
        shares, directions = self.curvature
        return -directions @ (self.gradient @ directions / shares)

    @property
    def distance(self) -> float:
        return np.inf if self.step is None else float(np.abs(self.model.recipe.unmixed(self.step)).max())


@dataclass(frozen=True, eq=False)
class Solution:
    run: Result
    end: Point
    """Its model may mix the columns of the one that was given."""
    status: Status
    distance: float
    """The most that one more Newton step would move a standardised coefficient."""
    unbounded: np.ndarray
    """Columns: the directions along which the likelihood rises for ever."""

    @property
    def params(self) -> np.ndarray:
        """On the standardised columns."""
        return self.end.model.recipe.unmixed(self.end.params)


@np.errstate(all="ignore")  # a run that blew up is judged too
def solve(
    model: Model,
    method: Method | None = None,
    errors: str = "classical",
    stop_if_separated: bool = True,
    **options: Any,
) -> Solution:
    """Run `method`: by default Newton, or Auto for a wide model. `options` are those of `fk.run`."""
    newton = isinstance(method, Newton) or (method is None and not model.recipe.wide)
    if newton:  # which takes the same steps in any basis
        model = conditioned(model, model.reference)
    separation = SeparationTest(model, stop_if_separated)
    if newton and not model.recipe.wide:
        options["callback"] = separation
    largest = max(flow.used for flow in model.design.sites)
    with gram.threads_for(largest, model.recipe.size) if newton else contextlib.nullcontext():
        result = _run(model, method, options)
        end = Point.at(model, result.params, errors)
    if not end.finite:
        return Solution(result, end, "diverged", np.inf, separation.unbounded)
    if newton:  # it has seen the loss of each model, so the run need not look
        losses = [*(row.pop("loss_before") for row in result.rows[1:]), end.loss]
        for row, seen in zip(result.rows, losses, strict=True):
            row["loss"] = float(seen)

    if model.recipe.wide:
        distance, unbounded = _judge_by_products(end)
    else:
        unbounded = _newtons_unbounded(end, separation) if newton else _unbounded(end)
        if newton and not unbounded.size and result.status == "converged":
            end = _refined(end, errors)
        distance = end.distance
    if unbounded.size:
        return Solution(result, end, "separated", distance, unbounded)
    status = "converged" if distance <= REACHED else _shortfall(result, distance)
    return Solution(result, end, status, distance, unbounded)


def _newtons_unbounded(end: Point, separation: SeparationTest) -> np.ndarray:
    if not separation.unbounded.size and end.step is not None and end.distance > REACHED:
        separation.try_step(end.params, end.step)  # the run ended between two tests, or in a checkpoint
    return separation.unbounded


def _unbounded(end: Point) -> np.ndarray:
    """Where another method has come to a plateau, Newton tells whether it goes on for ever."""
    shares, directions = end.curvature
    # Curvature also vanishes where a run has shot far past the answer, but there the slopes do not.
    if end.distance > REACHED and shares[0] < FLAT and np.abs(end.gradient @ directions).max() < 1e-6:
        return solve(end.model, progress=False).unbounded
    return directions[:, :0]


def _refined(end: Point, errors: str) -> Point:
    """Go on from where rounding stopped Newton, as it does when a few rows outweigh the rest by far.

    Their loss then hides what the other rows gain, so steps are taken whole while the Newton decrement falls.
    """
    for _ in range(MOST_REFINEMENTS):
        if end.step is None:
            break
        model = conditioned(moved := replace(end.model, start=end.params + end.step), end.hessian)
        if model is moved and end.distance <= REACHED:
            break
        after = Point.at(model, model.start, errors)
        if after.step is None or (model is moved and after.gradient @ after.step <= end.gradient @ end.step):
            break
        end = after
    return end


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
    return run(model.problem(), method, **{"rounds": OTHER_ROUNDS, "verify": False, **options})


def _judge_by_products(end: Point) -> tuple[float, np.ndarray]:
    """The length of Newton's next step, and any direction with no finite answer, for a wide model.

    It uses conjugate gradients, at one exchange for each product with the Hessian.
    """
    from scipy.sparse.linalg import LinearOperator, cg

    model, params = end.model, end.params

    def product(direction: np.ndarray) -> np.ndarray:
        summed = model.likelihood.hessian_product(params, direction)
        return summed / model.totals.rows + model.recipe.penalty * direction

    def divided(vector: np.ndarray) -> np.ndarray:
        hessian = LinearOperator((len(params),) * 2, product, dtype=float)
        return np.nan_to_num(cg(hessian, vector, rtol=0.01, maxiter=MOST_PRODUCTS)[0], nan=1e100)

    distance = float(np.abs(divided(end.gradient)).max())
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
