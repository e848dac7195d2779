"""Separation: directions along which the likelihood rises for ever, so that no finite estimate exists.

Vanishing curvature only suggests it, since a far outlier or a wide range of counts does the same. The test
is the definition: the loss has not risen a very long way along the direction.
"""

from functools import cached_property
from typing import Any

import numpy as np

from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.likelihood import OVERFLOW
from fedkeel.tables.fitting.model import Model

FIRST_TEST, TEST_SPACING = 6, 1.3
"""The round by which an ordinary fit's steps have shrunk, and the ratio of each test's round to the last."""

STEPS_AHEAD = 64
"""Each of Newton's steps divides a separated row's curvature by e, so this many leave none."""

FLAT = 1e-9
"""The share of the curvature at zero below which no row is left to curve a direction."""

FAR = 1e9
"""On the standardised columns. Much further, rounding would move the other rows."""

RISE = 0.01
"""The fall in log-likelihood that rounding may cause so far away."""


class SeparationTest:
    """A callback for Newton's run, which ends it once its steps are shown to lead to infinity."""

    def __init__(self, model: Model, stop: bool = True) -> None:
        self.model, self.stop = model, stop
        self.unbounded = np.zeros((model.recipe.size, 0))
        """Columns: the directions that have been found."""
        self._before: Any = None
        self._length, self._due = np.inf, float(FIRST_TEST)

    def __call__(self, row: dict[str, Any], params: Any) -> dict[str, bool]:
        before, self._before = self._before, params
        # Towards a finite answer the steps shrink fast.
        steady, self._length = row["move"] > 0.7 * self._length, row["move"]
        wanted = before is not None and not row.get("converged") and not self.unbounded.size
        if wanted and steady and row["round"] >= self._due:
            self._due = row["round"] * TEST_SPACING
            self.try_step(before, params - before)
        # A callback may not overrule what the method has said of this round.
        return {"converged": True} if self.stop and self.unbounded.size and "converged" not in row else {}

    def try_step(self, params: np.ndarray, step: np.ndarray) -> None:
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
        if self.model.family != "poisson":  # whose curvature at the start is weighted by the counts
            return self.model.reference
        return self._curvature(np.zeros(self.model.recipe.size))

    def _curvature(self, params: np.ndarray) -> np.ndarray | None:
        model = self.model
        appraisal = model.likelihood.appraise(params)
        hessian = appraisal.penalised(params, model.totals.rows, model.recipe.penalty)[2]
        return None if appraisal.overflows or not np.isfinite(hessian).all() else hessian
