"""Choosing the model at which a verdict is taken, and measuring the curvature there."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal, NamedTuple

from fedkeel.analysis.curvature import Curvature, fits_in_matrices, measure, numerics
from fedkeel.analysis.pilots import pooled_loss
from fedkeel.driver.products import curvature_range
from fedkeel.driver.result import Result
from fedkeel.driver.run import run
from fedkeel.engines.choice import connect
from fedkeel.engines.evaluation import Evaluation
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
GLIMPSE = 2  # clients, a few of whose rows show that a loss is not convex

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


class Subject:
    """A problem and the model at which it is judged: parameters, a result, or None for the minimiser."""

    def __init__(
        self, problem: Problem, at: Any = None, rows: int | None = None, by_site: bool = False
    ) -> None:
        check_count("rows", rows, optional=True)
        if problem.simulated:
            problem = connect(problem, Method(), "eager").problem  # with floats for fractions
        self.at, self.rows, self.by_site = at, rows, by_site
        if isinstance(at, Result):
            problem, at = problem.replaced(buffers=at.buffers), at.params
        self.problem, self.model = problem, problem.model(at, "at")

    @cached_property
    def is_network(self) -> bool:
        """Whether the loss curves downwards and has no one minimiser, so that only training can judge it."""
        problem = self.problem
        if problem.has_closed_form_hessian or not problem.simulated:
            return False
        with numerics(problem.double):
            glimpse = problem.subset(range(min(len(problem), GLIMPSE)))
            bends = _curves_down(glimpse, problem.start, FEWEST_ROWS)
        layered = sum(leaf.ndim > 1 for leaf in problem.start.leaves) > 1
        if bends and (layered or self.at is not None or not fits_in_matrices(problem)):
            return True
        return not self.point.curvature.convex or (bends and self.point.place != "the minimiser")

    @property
    def is_stationary(self) -> bool:
        """Whether the pooled gradient is zero at the given model, where a pilot would show nothing."""
        with numerics(self.problem.double):
            pooled = connect(self.problem, Method()).evaluate(
                Evaluation(with_gradient=True).client, self.model
            )
        return not pooled.gradient.flat().any()

    @cached_property
    def least_loss(self) -> float:
        return pooled_loss(self.problem, self.point.curvature.at.tree)

    @cached_property
    def blind_loss(self) -> float:
        return pooled_loss(self.problem, None)

    @cached_property
    def point(self) -> Point:
        problem, model, rows = self.problem, self.model, self.rows
        with numerics(problem.double):
            dense = fits_in_matrices(problem)
            if problem.simulated and not (dense or problem.has_closed_form_hessian):
                affordable = rows or max(NETWORK_WORK // (model.size * len(problem)), FEWEST_ROWS)
                if _curves_down(problem, model, affordable):  # it has no one minimiser to look for
                    place: Place = "the starting model" if self.at is None else "the given model"
                    return Point(measure(problem, model, affordable), place)
            if self.at is not None or not (dense or problem.simulated):
                return Point(measure(problem, model, rows, self.by_site), "the given model")
            bends = problem.simulated and not problem.has_closed_form_hessian
            if dense and bends and _curves_down(problem, model, None):
                # A Hessian costs a product for each parameter, which pays only once the loss is convex.
                model, _ = minimise(problem, model, by_newton=False)
                if not (curvature := measure(problem, model)).convex:
                    return Point(curvature, "the best model found")
            model, found = minimise(problem, model, by_newton=dense)
            place = "the minimiser" if found else "the best model found"
            return Point(measure(problem, model, rows, self.by_site), place)


def _curves_down(problem: Problem, at: Vector, rows: int | None) -> bool:
    lowest, highest = curvature_range(problem, at, rows)
    return lowest < -1e-4 * abs(highest)


def minimise(problem: Problem, start: Vector, by_newton: bool = True) -> tuple[Vector, bool]:
    """The lowest model that Newton or L-BFGS finds from `start`, and whether the search converged."""
    method, rounds = (Newton(), NEWTON_ROUNDS) if by_newton else (LBFGS(pairs=10), LBFGS_ROUNDS)
    result = run(
        problem, method, rounds, start.tree, eval_every=0, stop_early=False, engine="eager", progress=False
    )
    moves = [row["move"] for row in result.rows[1:]]
    at_rest = result.rounds == rounds and moves[-1] <= 1e-12 * max(moves)
    return problem.model(result.params), result.status == "converged" or at_rest
