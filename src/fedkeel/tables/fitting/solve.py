"""Running a method on a model, and judging whether it reached the pooled answer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fedkeel.driver.result import Result
from fedkeel.driver.run import run
from fedkeel.errors import InputError
from fedkeel.methods.auto import Auto
from fedkeel.methods.base import Method
from fedkeel.methods.newton import Newton
from fedkeel.problems import gram
from fedkeel.tables.fitting.iterate import REACHED, Iterate
from fedkeel.tables.fitting.model import Model, conditioned
from fedkeel.tables.fitting.separation import SeparationTest, on_plateau

Status = Literal["converged", "separated", "diverged", "drifted", "budget", "steep"]

AT_REST = 1e-12
"""The share of a run's first move below which it has settled."""

NEWTON_ROUNDS, OTHER_ROUNDS = 50, 1000

AT_EDGE = 3
"""Rounds in a row. A first step or two may overshoot an ordinary answer."""


@dataclass(frozen=True, eq=False)
class Solution:
    run: Result
    end: Iterate
    """Its model may mix the columns of the one that was given."""
    status: Status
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
    """Run `method`: by default Newton, or Auto for a wide model. `options` are those of `fk.run`.

    The cost goes on the federation's ledger.
    """
    method = method or (Auto() if model.recipe.wide else Newton())
    if newton := isinstance(method, Newton):  # which takes the same steps in any basis
        model = conditioned(model, model.reference)
    separation = SeparationTest(model, stop_if_separated)
    if isinstance(method, Newton):
        method = replace(method, tolerance=method.tolerance or REACHED, no_minimum=_ending(model, separation))
        method = replace(method, steer=model.likelihood.steer)
    with gram.threads_for(model.totals.rows, model.recipe.size) if newton else contextlib.nullcontext():
        result = _run(model, method, options)
        end = Iterate.at(model, result.params, errors)
    if isinstance(method, Newton):  # a result must not hold on to the sites' tables through the test
        result = replace(result, method=replace(method, no_minimum=None, steer=None))
    if not end.finite:
        return Solution(result, end, "steep" if end.steep else "diverged", separation.unbounded)
    if newton or model.recipe.wide:
        unbounded = separation.at_end(end)
    else:  # Newton tells whether a plateau goes on for ever
        unbounded = (solve(model, progress=False) if on_plateau(end) else separation).unbounded
    if unbounded.size:
        return Solution(result, end, "separated", unbounded)
    if newton and result.status == "converged" and end.step is not None:
        # The curvature at the answer may call for another basis than that at the start did.
        moved = replace(model, start=end.params + end.step)
        if (rebased := conditioned(moved, end.hessian)) is not moved:
            further = _run(rebased, Newton(REACHED), {"progress": False})
            end = Iterate.at(rebased, further.params, errors)
    if end.distance <= REACHED:
        return Solution(result, end, "converged", unbounded)
    # A search for a shorter step stops at the edge of the models at which real sites answer.
    at_edge = newton and model.likelihood.federation.engine and _steep_ahead(end)
    return Solution(result, end, "steep" if at_edge else _shortfall(result, end.distance), unbounded)


def _ending(model: Model, separation: SeparationTest) -> Callable[[np.ndarray, np.ndarray], bool]:
    """Newton also ends where real sites hold back step after step, as it would creep along that edge."""
    federation = model.likelihood.federation
    before, in_a_row = federation.held_back, 0

    def after_step(params: np.ndarray, step: np.ndarray) -> bool:
        nonlocal before, in_a_row
        in_a_row = in_a_row + 1 if federation.held_back > before else 0
        ended = separation.after_step(params, step)
        ended = ended or (in_a_row >= AT_EDGE and _steep_ahead(Iterate.at(model, params)))
        before = federation.held_back
        return ended

    return after_step


def _steep_ahead(end: Iterate) -> bool:
    return end.steep or (end.step is not None and Iterate.at(end.model, end.params + end.step).steep)


def _run(model: Model, method: Method, options: dict[str, Any]) -> Result:
    coordinated = model.likelihood.coordinated
    if isinstance(method, Newton):
        # A few exchanges do not repay compiling, and steps that lower the loss are stable however long.
        usual = {"rounds": NEWTON_ROUNDS, "start": model.start, "engine": "eager", "stop_early": False}
        options = {**usual, "eval_every": 0, **options}
    elif coordinated:
        raise InputError(f"with {coordinated} a site has no loss of its own, so only Newton can fit it")
    elif not method.adaptive and not {"rounds", "clients_per_round"} & set(options):
        options = {"rest": AT_REST, **options}  # further rounds would only add to the cost
    if coordinated and options.get("clients_per_round"):
        raise InputError(f"a fit with {coordinated} needs every site in each exchange")
    if coordinated and options.get("checkpoint"):
        raise InputError(f"a fit with {coordinated} takes a few exchanges and keeps no checkpoint")
    if (federation := model.likelihood.federation).engine:
        options = {**options, "eval_every": 0}  # an evaluation of the loss would cost an exchange
    result = run(model.problem(), method, **{"rounds": OTHER_ROUNDS, "verify": False, **options})
    if not coordinated:  # whose runs reach the sites through the federation
        federation.ledger = federation.ledger.plus(result.ledger)
    return result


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
