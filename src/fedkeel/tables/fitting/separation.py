"""Separation: directions along which the likelihood rises for ever, so that no finite estimate exists.

Vanishing curvature only suggests it, since a far outlier or a wide range of counts does the same. The test
is the definition: the loss has not risen a very long way along the direction.
"""

from functools import cached_property

import numpy as np

from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.iterate import REACHED, Iterate
from fedkeel.tables.fitting.likelihood import OVERFLOW
from fedkeel.tables.fitting.model import Model

FIRST_TEST, TEST_SPACING = 6, 1.3
"""The round by which an ordinary fit's steps have shrunk, and the ratio of each test's round to the last."""

STEPS_AHEAD = 64
"""Each of Newton's steps divides a separated row's curvature by e, so this many leave none."""

FLAT = 1e-9
"""The share of the curvature at zero below which no row is left to curve a direction."""

PLATEAU = 1e-7
"""The share of the starting curvature below which a direction may run to infinity."""

FAR = 1e9
"""On the standardised columns. Much further, rounding would move the other rows."""

RISE = 0.01
"""The fall in log-likelihood that rounding may cause so far away."""


def on_plateau(end: Iterate) -> bool:
    """Curvature also vanishes where a run has shot far past the answer, but there the slopes do not."""
    shares, directions = end.curvature
    return end.distance > REACHED and shares[0] < PLATEAU and np.abs(end.gradient @ directions).max() < 1e-6


class SeparationTest:
    """Follows Newton's steps until they are shown to lead to infinity."""

    def __init__(self, model: Model, stop: bool = True) -> None:
        self.model, self.stop = model, stop
        self.unbounded = np.zeros((model.recipe.size, 0))
        """Columns: the directions that have been found."""
        self._round, self._length, self._due = 0, np.inf, float(FIRST_TEST)

    def after_step(self, params: np.ndarray, step: np.ndarray) -> bool:
        """Whether the run should end."""
        before, self._length, self._round = self._length, float(np.linalg.norm(step)), self._round + 1
        # Towards a finite answer the steps shrink fast.
        if self._length > 0.7 * before and self._round >= self._due and not self.unbounded.size:
            self._due = self._round * TEST_SPACING
            self._try_step(params, step)
        return self.stop and self.unbounded.size > 0

    def at_end(self, end: Iterate) -> np.ndarray:
        """The directions, once a run is over. It may have ended between two tests, or in a checkpoint."""
        model = self.model
        if self.unbounded.size or end.step is None:
            return self.unbounded
        if end.distance > REACHED:
            self._try_step(end.params, end.step)
        elif model.recipe.wide and not model.recipe.l2 and not model.design.family.least_squares:
            # With no Hessian the direction is too rough to follow far, so vanishing curvature must decide.
            # Far along it the gradient has all but lost it, and the model has not.
            flattest = end.divided(end.params)
            if abs(flattest @ end.params) < PLATEAU * (flattest @ flattest):
                self.unbounded = flattest[:, None]
        return self.unbounded

    def _try_step(self, params: np.ndarray, step: np.ndarray) -> None:
        """Test Newton's `step` from `params`, in two exchanges."""
        model, metric = self.model, self._curvature_at_zero
        if metric is None or (ahead := self._curvature(STEPS_AHEAD * step)) is None:
            return
        try:
            shares, directions = rank.relative_curvature(ahead, metric)
        except np.linalg.LinAlgError:  # offsets so far apart that a few rows hold all the curvature
            return
        flat = directions[:, shares < FLAT]
        along = flat.T @ metric @ step
        # While other coefficients still move, they too may turn out to have no estimate.
        if along @ along <= 0.999 * (step @ metric @ step):
            return
        heading = flat @ along
        points = params + np.outer([STEPS_AHEAD, FAR / np.linalg.norm(heading)], heading)
        near, far = model.likelihood.losses(points) + model.totals.rows * points**2 @ model.recipe.penalty / 2
        if near < OVERFLOW and far - near <= RISE + 1e-9 * abs(near):
            self.unbounded = model.recipe.unmixed(flat)

    @cached_property
    def _curvature_at_zero(self) -> np.ndarray | None:
        if self.model.recipe.wide or not self.model.design.family.weighs_by_outcome:
            return self.model.reference
        recipe, hessian = self.model.recipe, self._curvature(np.zeros(self.model.recipe.size))
        width = len(recipe.kept)  # in the other parameters the loss need not be convex
        return None if hessian is None else recipe.for_parameters(hessian[:width, :width]).toarray()

    def _curvature(self, params: np.ndarray) -> np.ndarray | None:
        point = Iterate.at(self.model, params)
        return point.hessian if point.finite else None
