"""Choosing the model at which a verdict is taken, and measuring the curvature there."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from fedkeel.analysis.curvature import Curvature, curves_down, fits_in_matrices, measure, numerics
from fedkeel.driver.result import Result
from fedkeel.driver.run import run
from fedkeel.engines.choice import connect
from fedkeel.methods.base import Method
from fedkeel.methods.lbfgs import LBFGS
from fedkeel.methods.newton import Newton
from fedkeel.problems.problem import Problem
from fedkeel.values import check_count
from fedkeel.vector import Vector

NEWTON_ROUNDS = 60
LBFGS_ROUNDS = 200
NETWORK_WORK = 2**26  # rows times parameters, in one product with the pooled Hessian
FEWEST_ROWS = 32

Place = Literal["the minimiser", "the given model", "the starting model", "the best model found"]


class Point(NamedTuple):
    curvature: Curvature
    place: Place

    def has_minimiser(self) -> bool:
        """Whether one was found. A given model says nothing about that, so it is then looked for."""
        if self.place != "the given model":
            return self.place == "the minimiser"
        problem = self.curvature.problem
        with numerics(problem.double):
            return minimise(problem, problem.start)[1]


def locate(problem: Problem, at: Any, rows: int | None = None) -> Point:
    """The curvature at `at`: parameters, a run's result, or None for the minimiser."""
    check_count("rows", rows, optional=True)
    if problem.connect is None:
        problem = connect(problem, Method(), "eager").problem  # with floats for fractions
    if isinstance(at, Result):
        problem, at = problem.replaced(buffers=at.buffers), at.params
    model = problem.model(at, "at")
    with numerics(problem.double):
        dense = fits_in_matrices(problem)
        if not (dense or problem.has_closed_form_hessian):
            affordable = rows or max(NETWORK_WORK // (model.size * len(problem)), FEWEST_ROWS)
            if curves_down(problem, model, affordable):  # a network: it has no one minimiser to look for
                place: Place = "the starting model" if at is None else "the given model"
                return Point(measure(problem, model, affordable), place)
        if at is not None:
            return Point(measure(problem, model, rows), "the given model")
        if dense and not problem.has_closed_form_hessian and curves_down(problem, model, None):
            # A Hessian costs a product for each parameter, which pays only once the loss is convex.
            model, _ = minimise(problem, model, by_newton=False)
            if not (curvature := measure(problem, model)).convex:
                return Point(curvature, "the best model found")
        model, found = minimise(problem, model, by_newton=dense)
        return Point(measure(problem, model, rows), "the minimiser" if found else "the best model found")


def minimise(problem: Problem, start: Vector, by_newton: bool = True) -> tuple[Vector, bool]:
    """The lowest model that Newton or L-BFGS finds from `start`, and whether the search converged."""
    method, rounds = (Newton(), NEWTON_ROUNDS) if by_newton else (LBFGS(pairs=10), LBFGS_ROUNDS)
    result = run(
        problem, method, rounds, start.tree, eval_every=0, stop_early=False, engine="eager", progress=False
    )
    moves = [row["move"] for row in result.rows[1:]]
    at_rest = result.rounds == rounds and moves[-1] <= 1e-12 * max(moves)
    return problem.model(result.params), result.status == "converged" or at_rest
