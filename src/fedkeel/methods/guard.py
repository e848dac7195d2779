"""The guard of a quasi-Newton server: which trial models it accepts, how far it dares, and when it stops."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.quasi_newton import InverseHessian, Pair
from fedkeel.methods.rounding import loss_change, rounding_of
from fedkeel.vector import Vector

SUFFICIENT_DECREASE = 1e-4
GROWTH = 4
LEAST_PATIENCE = 6
RESTART_MARGIN = 256  # a restart must dare a step this far above the tiny ones, or it only stirs rounding


def flatten(vector: Vector) -> np.ndarray:
    return np.asarray(vector.flat(), float)


@saved_as("guard.Point")
class Visited(NamedTuple):
    """A model at which every client has reported."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray

    @classmethod
    def at(cls, x: np.ndarray, reply: Any) -> Visited:
        return cls(x, float(reply.loss), flatten(reply.gradient))


class Judgement(NamedTuple):
    """On a trial, by Armijo's test of sufficient decrease."""

    accepted: bool
    secant: Pair | None
    """None where the trial lay so far off that its curvature would mislead."""
    fall: float
    """Of the loss, from the last good model to the trial."""


@saved_as("guard.Progress")
class Progress(NamedTuple):
    """The lowest loss and gradient so far, and the accepted trials since either last fell."""

    loss: float
    gradient_norm: float
    idle: int = 0
    trials: int = 0

    def after(self, good: Visited, rounding: float) -> Progress:
        norm = float(np.linalg.norm(good.gradient))
        if good.loss < self.loss - 16 * rounding * abs(self.loss):
            return Progress(good.loss, norm, 0, self.trials + 1)
        idle = 0 if norm < self.gradient_norm else self.idle + 1
        return Progress(self.loss, self.gradient_norm if idle else norm, idle, self.trials + 1)

    @property
    def stalled(self) -> bool:
        # A run that has needed many trials is ill-conditioned, and its gradient falls in fits and starts.
        return self.idle > max(LEAST_PATIENCE, self.trials / 5)


@saved_as("guard.Search")
class Search(NamedTuple):
    """The last good model, and the trial that the next exchange will judge."""

    good: Visited
    trial: np.ndarray
    curvature: InverseHessian
    radius: float
    """The longest step allowed."""
    progress: Progress
    rounding: float
    start_norm: float
    """The start's length: the only scale there is where the minimiser is zero."""
    restarted_at: float = math.inf
    """The loss at which the memory was last cleared."""
    converged: bool = False

    @classmethod
    def begin(cls, model: Vector, good: Visited, scale: float, step: np.ndarray | None = None) -> Search:
        """A search whose first trial is `step` away if that leads downhill, and else a gradient step."""
        rounding, norm = rounding_of(model), float(np.linalg.norm(good.gradient))
        if step is None or not -good.gradient @ step > 0.01 * scale * norm**2:
            step = -scale * good.gradient
        stored = np.dtype(np.float64 if rounding < 1e-10 else np.float32)
        curvature = InverseHessian.empty(model.size, stored, scale)
        radius, start_norm = 100 * float(np.linalg.norm(step)), float(np.linalg.norm(good.x))
        trial = flatten(model.like(good.x + step))
        return cls(good, trial, curvature, radius, Progress(good.loss, norm), rounding, start_norm)

    def judge(self, seen: Visited | None) -> tuple[Search, Judgement]:
        """Accept or reject the trial, given what the clients saw there: None if it was not finite."""
        s = self.trial - self.good.x
        length, slope = float(np.linalg.norm(s)), self.good.gradient @ s
        if seen is None:
            return self._replace(radius=length / 10), Judgement(False, None, -math.inf)
        y = seen.gradient - self.good.gradient
        change = float(loss_change(self.good.loss, seen.loss, slope + s @ y / 2, self.rounding))
        if change < 0 and change <= SUFFICIENT_DECREASE * slope:
            radius = max(self.radius, GROWTH * length)
            progress = self.progress.after(seen, self.rounding)
            return self._replace(good=seen, radius=radius, progress=progress), Judgement(
                True, (s, y), -change
            )
        bend = 2 * (change - slope)  # equal to sᵀy on a quadratic, whose lowest point is −slope/bend along s
        cut = min(max(-slope / bend, 0.1), 0.5) if bend > 0 else 0.5
        tame = abs(bend - s @ y) < bend / 4
        return self._replace(radius=float(cut * length)), Judgement(False, (s, y) if tame else None, -change)

    def aim(self, model: Vector, curvature: InverseHessian) -> Search:
        """Choose the next trial by `curvature`, or find that there is none worth an exchange."""
        search, good = self._replace(curvature=curvature), self.good
        step = -curvature.solve(good.gradient)
        # Near a minimiser at zero, only the start gives a length beside which a rejected step is tiny.
        floor = max(self._tiny, GROWTH * self.rounding * self.start_norm)
        if self.progress.stalled or self.radius <= floor or self._negligible(step):
            # Stale pairs can stall a search too, so it ends only if it gets no further without them.
            step = -curvature.scale * good.gradient
            gained = good.loss < self.restarted_at - self.rounding**0.5 * abs(good.loss)
            if not (gained and np.linalg.norm(step) > RESTART_MARGIN * floor):
                return search._replace(converged=True)
            search = search._replace(
                curvature=curvature.part(slice(0)),
                radius=float(np.linalg.norm(step)),
                progress=self.progress._replace(idle=0),
                restarted_at=good.loss,
            )
        step = step * min(1, search.radius / np.linalg.norm(step))
        return search._replace(trial=flatten(model.like(good.x + step)))  # as the model's type will round it

    @property
    def _tiny(self) -> float:
        """A length that leaves three quarters of the model's digits as they are."""
        size = max(float(np.linalg.norm(self.good.x)), self.rounding**0.5 * self.start_norm)
        return self.rounding**0.75 * size

    def _negligible(self, step: np.ndarray) -> bool:
        """Whether `step` is tiny and the loss could not show it, or is lost in the model's last bits."""
        unseen = -self.good.gradient @ step <= self.rounding * abs(self.good.loss)
        return not np.linalg.norm(step) > self._tiny * (1 if unseen else GROWTH * self.rounding**0.25)

    @property
    def promise(self) -> float:
        """The fall in the loss that the quadratic model expects of a full step to the trial."""
        return float(self.good.gradient @ (self.good.x - self.trial)) / 2

    def observed(self, judgement: Judgement, tried: Search) -> dict[str, Any]:
        """The history's columns for the round that judged the trial of `tried`."""
        return {
            "step": tried.curvature.scale,
            "step_length": float(np.linalg.norm(tried.trial - tried.good.x)),
            "rejected": not judgement.accepted,
            "gradient_norm": float(np.linalg.norm(self.good.gradient)),
            "converged": self.converged,
        }
