"""What is found out about one setting, each part when it is first needed, and what follows from the parts."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from fedkeel.analysis.curvature import Curvature, numerics, rounding
from fedkeel.analysis.frozen import ExactGradients
from fedkeel.analysis.guarantee import Bounds, global_bounds, guarantee
from fedkeel.analysis.local import Linearised, linearised, resting_place, with_fixed_step
from fedkeel.analysis.minimiser import Point, Subject
from fedkeel.analysis.pilots import Approach, Hover, approach, hover, pooled_loss
from fedkeel.analysis.training import Training, training
from fedkeel.analysis.twins import along_real_runs
from fedkeel.driver.plan import Plan
from fedkeel.driver.result import Result
from fedkeel.driver.stopping import has_baseline
from fedkeel.methods.base import Method

Cause = Literal["method", "negative curvature", "noise", "start"]

NO_HOVER = Hover(0.0, 0.0, 0.0)


class Finding:
    def __init__(
        self, subject: Subject, plan: Plan, tolerance: float | None = None, run: Result | None = None
    ) -> None:
        self.subject, self.plan, self.asked_tolerance, self.run = subject, plan, tolerance, run
        self.judged = with_fixed_step(plan.method)
        """The method as it was differentiated: in floats, with a fixed step."""

    def with_local_work(self, **settings: Any) -> Finding:
        """The finding for the same method with other settings, from the curvature already measured."""
        method = self.judged.with_local_work(**settings)
        return Finding(self.subject, replace(self.plan, method=method), self.asked_tolerance)

    @property
    def point(self) -> Point:
        return self.subject.point

    @property
    def curvature(self) -> Curvature:
        return self.point.curvature

    @cached_property
    def local(self) -> Linearised:
        curvature = self.curvature
        local = linearised(curvature, self.plan, self.asked_tolerance)
        if local.growth and local.held and local.linear and self.can_pilot and curvature.problem.double:
            plan = self._in_floats(self.judged)
            with numerics():
                growth = along_real_runs(plan, curvature.at, curvature.softest, local.growth)
            return local._replace(growth=growth)
        return local

    @property
    def rate(self) -> float | None:
        """The radius without the flat directions."""
        found = self.local.growth or self.local.spectrum
        return None if found is None else found.rate

    @property
    def tolerance(self) -> float | None:
        """The uncertainty of the radius; 0 where all modes were found."""
        found = self.local.growth or self.local.spectrum
        return None if found is None else found.tolerance

    @property
    def locally_stable(self) -> bool | None:
        """Whether a small error dies down near `at`. A flat direction does not count."""
        if (growth := self.local.growth) is not None:
            return None if abs(growth.rate - 1) < growth.tolerance else growth.rate < 1
        return None if self.local.spectrum is None else self.local.spectrum.cause is None

    @cached_property
    def bounds(self) -> Bounds | None:
        return global_bounds(self.curvature)

    @cached_property
    def _guarantee(self) -> tuple[bool | None, str]:
        if self.plan.staged is not self.plan.method:
            return None, "unknown. No theorem here covers compression or personal arrays."
        return guarantee(self.bounds, self.plan.method, self.plan.sampled, self.point)

    @cached_property
    def _rest(self) -> tuple[Any, float | None]:
        return resting_place(self.point, self.judged) if self.local.drifts else (None, None)

    @cached_property
    def training(self) -> Training | None:
        """For a network, what its pilots showed."""
        if not self.subject.is_network:
            return None
        at, plan = self.subject.at, self.plan
        if isinstance(at, Result):
            plan = replace(plan, problem=plan.problem.replaced(buffers=at.buffers), start=at.params)
            return training(plan, at if at.method.unwrapped.label == plan.method.label else None)
        return training(plan if at is None else replace(plan, start=at), None)

    @property
    def noisy(self) -> bool:
        return self.plan.sampled or self.plan.batched or self.local.growth is not None

    @property
    def can_pilot(self) -> bool:
        """Whether trial runs are to be had, with a minimum to measure them from."""
        free = self.plan.problem.simulated and not self.plan.method.adaptive and not self.subject.is_network
        free = free and not self.plan.personal  # whose loss is not the pooled one
        return free and self.point.place == "the minimiser" and self.curvature.convex

    @property
    def rests(self) -> bool:
        """Whether the minimiser is known to be a fixed point of every round, as with exact controls."""
        work = self.plan.work
        return (
            work.controls is not None and not (self.plan.batched or work.weight_decay) and self.local.linear
        )

    @cached_property
    def hover(self) -> Hover | None:
        """Where a run stays that has come close, if that can be known."""
        if self.subject.is_network or self.point.place != "the minimiser" or self.plan.work.scheduled:
            return None
        if self.plan.problem.personal:
            return None
        if self.rests:
            return NO_HOVER
        problem, least, settles = self.curvature.problem, self.subject.least_loss, self._rest[0]
        if settles is not None and self.local.linear and not self.noisy:
            found = Hover(*[pooled_loss(problem, settles) - least] * 3)
        elif self.can_pilot:
            # With a long step, exact rounds may have a fixed point far from where a noisy run stays.
            near = settles is not None and not (
                self.noisy and pooled_loss(problem, settles) > self.subject.blind_loss
            )
            start = settles if near else self.curvature.at.tree
            found = hover(self._in_floats(self.judged), start, least, self.rate or 0)
        else:
            return None
        return NO_HOVER if found.mean <= rounding(self.curvature.at) * abs(least) + 1e-25 else found

    @cached_property
    def approach(self) -> Approach | None:
        """A trial run from the start, if one can be had."""
        if not self.can_pilot:
            return None
        floor, plan = (self.hover or NO_HOVER).median, self._in_floats(self.plan.method)
        return approach(plan, self.curvature.at, self.subject.least_loss, floor, self.noisy)

    def _in_floats(self, method: Method) -> Plan:
        problem = self.curvature.problem
        return replace(self.plan, problem=problem, method=method, start=problem.model(self.plan.start).tree)

    @property
    def everywhere(self) -> bool:
        """Whether every round is the same linear map at every model, so that no start differs."""
        fixed = self.local.linear and not self.plan.work.scheduled
        return self.curvature.constant and fixed and self.rate is not None

    @property
    def swamped(self) -> bool:
        """Whether noise keeps the loss above that of the problem's own start, which knows nothing."""
        if not (self.noisy and self.can_pilot and has_baseline(self.plan.problem)) or self.hover is None:
            return False
        return self.hover.median > max(self.subject.blind_loss - self.subject.least_loss, 0)

    @property
    def _step_falls(self) -> bool:
        step = self.plan.work.step
        return callable(step) and bool(step(max(self.plan.settings.rounds - 1, 0)) < step(0))

    @cached_property
    def _outcome(self) -> tuple[bool | None, Cause | None]:
        if self.training is not None and self.training.trains is not None:
            return self.training.trains, None if self.training.trains else "method"
        if self.training is not None and not self.subject.is_stationary:
            return None, None
        local, stable = self.local, self.locally_stable
        compressed = self.plan.settings.compression is not None
        if self.plan.problem.personal or (compressed and stable and not self.can_pilot):
            return None, None
        # Clipping, Adam or a falling step can keep a run close by where the radius is above 1. So can a
        # loss that flattens out, where noise keeps the run from the minimiser anyway.
        hovers = self.noisy and not (self.rests or self.curvature.constant)
        if stable is False and not (self.can_pilot and (not local.linear or self._step_falls or hovers)):
            return False, (local.spectrum and local.spectrum.cause) or "method"
        if not self.can_pilot or self.rate is None:
            return None if self.training else stable, None
        if self.swamped:
            return False, "noise"
        if (self.everywhere or self._guarantee[0]) and not compressed:
            return stable, None
        if self.approach is not None and self.approach.failure is not None:
            return False, "start" if stable and not self.plan.work.scheduled else "method"
        return True, None

    @property
    def stable(self) -> bool | None:
        """Whether the run that was asked about settles, or for a network trains; None if that is unknown."""
        return self._outcome[0]

    @property
    def cause(self) -> Cause | None:
        """Why it is not stable."""
        return self._outcome[1]

    @property
    def noise_floor(self) -> float | None:
        """The long-run mean of f(x) − f* that noise and drift leave; None unless a run stays near."""
        settles = self.stable or self.cause in ("noise", "start")
        return self.hover.mean if settles and self.hover is not None else None

    @cached_property
    def noise_parts(self) -> dict[str, float] | None:
        """The floor as the mean model's drift, what sampling adds, and what exact gradients would remove."""
        if self.noise_floor is None or self.hover is None or not math.isfinite(self.noise_floor):
            return None
        noise = sampling = self.hover.mean - self.hover.drift
        if self.plan.batched:
            sampling = min(noise, self._sampling_noise()) if self.plan.sampled else 0.0
        drift = self.hover.drift if self.noisy else self.hover.mean
        return {"drift": drift, "sampling": sampling * self.noisy, "minibatches": noise - sampling}

    def _sampling_noise(self) -> float:
        work = self.plan.work
        if work.controls is not None and not work.weight_decay:
            return 0.0
        if work.local_epochs:  # each client keeps its own number of steps
            exact = replace(self._in_floats(self.judged), engine=ExactGradients)
        else:
            exact = self._in_floats(self.judged.with_local_work(batch_size=None, control_batch_size=None))
        found = hover(exact, self.curvature.at.tree, self.subject.least_loss, self.rate or 0)
        return found.mean - found.drift
