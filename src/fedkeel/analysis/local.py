"""What a method's round does to a small error near one model."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from fedkeel.analysis.curvature import Curvature, numerics, rounding
from fedkeel.analysis.derivative import Derivative, NoDerivative
from fedkeel.analysis.from_totals import spectrum_from_totals
from fedkeel.analysis.growth import TOLERANCE, Growth, GrowthMeter
from fedkeel.analysis.minimiser import Point, minimise
from fedkeel.analysis.real_round import DIFFERENCE_ERROR, RealDerivative, fixed_point, has_exact_rounds
from fedkeel.analysis.spectrum import Spectrum, spectrum
from fedkeel.driver.plan import Plan
from fedkeel.engines.choice import in_floats
from fedkeel.errors import NonFiniteReply
from fedkeel.methods.base import Method

SMALL_TOLERANCE = 1e-8
LARGE_TOLERANCE = 1e-3
OVERSHOOTS = (
    "has local steps that blow up at some site. A total would show that site's rows, so none was given. "
    "Take a smaller step"
)


class Linearised(NamedTuple):
    """Rounds that are all alike have a spectrum, and random ones a growth."""

    spectrum: Spectrum | None = None
    growth: Growth | None = None
    obstacle: str | None = None
    """Why there is neither, in words that follow "this method"."""
    linear: bool = True
    steady: bool = True
    held: bool = False
    """Whether the curvature was held at the model although the clients walk away from it."""
    drifts: bool = False
    """Whether its fixed point can be looked for."""


def with_fixed_step(method: Method) -> Method:
    """The method in floats, with the first step of its schedule if it has one."""
    if (work := method.local_work) and callable(work.step):
        method = method.with_local_work(step=float(work.step(0)))
    return in_floats(method)


def linearised(curvature: Curvature, plan: Plan, tolerance: float | None) -> Linearised:
    method, problem = with_fixed_step(plan.method), curvature.problem
    with numerics():
        try:
            frozen = Derivative(curvature, method)
        except OverflowError:
            return Linearised(Spectrum.overflow())
        except NoDerivative as error:
            return Linearised(obstacle=str(error))
        linear, steady, remembers = frozen.is_linear(), frozen.is_steady(), frozen.layout.remembers
        random = plan.sampled or plan.batched or frozen.random
        if obstacle := out_of_reach(curvature, plan, random, linear):
            return Linearised(obstacle=obstacle)
        real = curvature.convex and curvature.sampled_rows is None and has_exact_rounds(problem)
        walks = not remembers and not curvature.constant
        held = walks and (random or not (real and linear))
        found = Linearised(linear=linear, steady=steady, held=held, drifts=real and steady and not remembers)
        if random:
            return found._replace(growth=GrowthMeter(frozen, curvature, plan)(method, tolerance or TOLERANCE))
        tolerance = tolerance or (LARGE_TOLERANCE if curvature.hessians is None else SMALL_TOLERANCE)
        try:
            return found._replace(spectrum=_modes(frozen, curvature, tolerance, walks and not held))
        except NonFiniteReply:  # only real sites withhold a reply
            return Linearised(obstacle=OVERSHOOTS)


def _modes(frozen: Derivative, curvature: Curvature, tolerance: float, along_paths: bool) -> Spectrum:
    if along_paths:
        problem = curvature.problem
        with jax.enable_x64(problem.double):
            noise = DIFFERENCE_ERROR if problem.has_closed_form_hessian else rounding(curvature.at)
            return spectrum(RealDerivative(curvature, frozen), curvature, max(tolerance, 100 * noise), noise)
    if curvature.pooled_only:
        return spectrum_from_totals(frozen, curvature)
    return spectrum(frozen, curvature, tolerance)


def out_of_reach(curvature: Curvature, plan: Plan, random: bool, linear: bool = True) -> str | None:
    """Why real sites cannot give what this verdict would need, if they cannot."""
    if plan.problem.simulated:
        return None
    if plan.batched:
        return "draws minibatches, whose effect only the sites' own rows would show"
    if curvature.pooled_only and random:
        return "uses some sites at a time, whose own curvature totals do not show (by_site asks for it)"
    if curvature.pooled_only and not linear:
        return "clips or rescales its updates, which totals cannot follow (by_site asks for more)"
    return None


def resting_place(point: Point, method: Method) -> tuple[Any, float | None]:
    """Where exact rounds with every client rest, and how far from the minimiser, if both are found."""
    curvature, place = point
    problem, minimiser, found = curvature.problem, curvature.at, place == "the minimiser"
    with numerics(problem.double):
        if place == "the given model" and curvature.hessians is not None:
            minimiser, found = minimise(problem, curvature.at)
        settles = fixed_point(problem, method, minimiser) if found else None
    return (None, None) if settles is None else (settles.tree, float((settles - minimiser).norm()))
