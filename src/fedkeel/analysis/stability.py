"""`fk.stability`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from fedkeel.analysis import wording
from fedkeel.analysis.curvature import Curvature, numerics, rounding
from fedkeel.analysis.derivative import Derivative, NoDerivative
from fedkeel.analysis.guarantee import global_bounds, guarantee
from fedkeel.analysis.minimiser import Point, locate, minimise
from fedkeel.analysis.real_round import DIFFERENCE_ERROR, RealDerivative, fixed_point, has_exact_rounds
from fedkeel.analysis.spectrum import Spectrum, spectrum
from fedkeel.analysis.verdict import Verdict
from fedkeel.analysis.wording import Traits
from fedkeel.driver.result import Result
from fedkeel.driver.run import checked_method
from fedkeel.engines.choice import in_floats
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.values import check_number

SMALL_TOLERANCE = 1e-8
LARGE_TOLERANCE = 1e-3


def stability(
    problem: Problem,
    method: Method,
    at: Any = None,
    *,
    clients_per_round: int | None = None,
    tolerance: float | None = None,
    rows: int | None = None,
) -> Verdict:
    """Whether a method's rounds bring a model closer or drive it away, from the derivative of its own code.

    Args:
        at: the model near which the verdict holds: parameters, or the result of a run. By default the
            minimiser, or for a network its starting model.
        clients_per_round: as in `fk.run`. The verdict then says what it does not cover.
        tolerance: for the radius of a large state. By default 1e-3 if the Hessians are too large to hold.
        rows: the most rows of each client behind a Hessian-vector product. By default all, except on a
            large network.
    """
    method = checked_method(problem, method, clients_per_round)
    if tolerance is not None:
        check_number("tolerance", tolerance, below=1)
    sampled = (clients_per_round or len(problem)) < len(problem)
    return judge(
        locate(problem, at, rows), method, sampled, tolerance, at if isinstance(at, Result) else None
    )


def judge(
    point: Point,
    method: Method,
    sampled: bool = False,
    tolerance: float | None = None,
    run: Result | None = None,
) -> Verdict:
    """`stability`, where the curvature has been measured."""
    curvature, fixed = point.curvature, with_fixed_step(method)
    tolerance = tolerance or (LARGE_TOLERANCE if curvature.hessians is None else SMALL_TOLERANCE)
    with numerics():
        modes, traits = _modes(curvature, fixed, tolerance)
    settles, drift = _drift(point, fixed) if traits.drifts else (None, None)
    bounds = global_bounds(curvature)
    guaranteed, reason = guarantee(bounds, method, sampled, point)
    return Verdict(
        judged=fixed,
        method=method.label,
        point=point,
        spectrum=modes,
        bounds=bounds,
        guaranteed=guaranteed,
        guarantee=reason,
        fixed_point=settles,
        drift=drift,
        traits=traits,
        notes=wording.coverage(method, point, traits, sampled),
        run=run,
    )


def with_fixed_step(method: Method) -> Method:
    """The method in floats, with the first step of its schedule if it has one."""
    if callable(step := getattr(method, "step", None)):
        method = dataclasses.replace(method, step=float(step(0)))  # type: ignore[type-var]
    return in_floats(method)


def _modes(curvature: Curvature, method: Method, tolerance: float) -> tuple[Spectrum | None, Traits]:
    """The round's modes, if it has a derivative, and what was found out about it on the way."""
    try:
        frozen = Derivative(curvature, method)
    except OverflowError:
        return Spectrum.overflow(), Traits()
    except NoDerivative as error:
        return None, Traits(obstacle=str(error))
    problem, linear, steady = curvature.problem, frozen.is_linear(), frozen.is_steady()
    real = curvature.convex and curvature.sampled_rows is None and has_exact_rounds(problem, method)
    walks = not frozen.layout.remembers and not curvature.constant
    drifts = real and steady and not frozen.layout.remembers
    traits = Traits(None, linear, steady, held=walks and not (real and linear), drifts=drifts)
    if traits.held or not walks:
        return spectrum(frozen, curvature, tolerance), traits
    with jax.enable_x64(problem.double):
        noise = DIFFERENCE_ERROR if problem.has_closed_form_hessian else rounding(curvature.at)
        along_paths = RealDerivative(curvature, frozen)
        return spectrum(along_paths, curvature, max(tolerance, 100 * noise), noise), traits


def _drift(point: Point, method: Method) -> tuple[Any, float | None]:
    """Where the method comes to rest, and how far that is from the minimiser, if both can be found."""
    curvature, place = point
    problem, minimiser, found = curvature.problem, curvature.at, place == "the minimiser"
    with numerics(problem.double):
        if place == "the given model" and curvature.hessians is not None:
            minimiser, found = minimise(problem, curvature.at)
        settles = fixed_point(problem, method, minimiser) if found else None
    return (None, None) if settles is None else (settles.tree, float((settles - minimiser).norm()))
