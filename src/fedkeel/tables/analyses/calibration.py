"""The calibration slope and intercept: the model's own family, refitted on its linear predictor.

The slope is that of a fit with a free intercept. The intercept is that of a fit whose slope is held at 1.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.design import Design
from fedkeel.tables.families.base import Arrays, Family
from fedkeel.vector import Vector

MOST_STEPS, SETTLED = 20, 1e-6
"""A step is measured in standard errors. The one that is found this small is still taken."""


class Lines(NamedTuple):
    """Sums at two pairs of an intercept and a slope: the first for the slope's fit, then the intercept's."""

    rows: Annotated[int, TOTAL]
    losses: Annotated[np.ndarray, TOTAL]
    gradients: Annotated[np.ndarray, TOTAL]
    hessians: Annotated[np.ndarray, TOTAL]


def has_calibration(design: Design) -> bool:
    return design.family.blocks(design.outcome.levels) == 1 and not design.family.ancillary(
        design.outcome.levels
    )


def line_sums(family: Family, rows: Arrays, predictor: np.ndarray, lines: np.ndarray) -> Lines:
    """`predictor` is without the offset, whose coefficient stays 1."""
    count, sums = len(predictor), Lines(len(predictor), np.zeros(2), np.zeros((2, 2)), np.zeros((2, 2, 2)))
    data = family.rows(rows._replace(X=np.column_stack([np.ones(count), predictor])), 0.0, 1.0)
    objective = family.objective(0.0, False)
    for place, line in enumerate(map(Vector.of, lines) if count else ()):
        with np.errstate(all="ignore"):
            loss, gradient = objective.loss_and_gradient(line, data, None)
            sums.losses[place], sums.gradients[place] = count * loss, count * gradient.tree
            sums.hessians[place] = count * objective.hessian(line, data, None)
    return sums


def calibrated(family: Family, sums_at: Callable[[np.ndarray], Lines]) -> dict[str, float]:
    """Both fits by Newton's method, with their standard errors. One that has no finite answer is NaN."""
    fits = [_Fit("calibration_slope", 0, [1] if family.has_baseline else [0, 1])]
    fits += [] if family.has_baseline else [_Fit("calibration_intercept", 1, [0])]
    lines = np.array([[0.0, 1.0], [0.0, 1.0]])
    for _ in range(MOST_STEPS):
        sums = sums_at(lines.copy())
        for fit in fits:
            fit.advance(lines[fit.place], sums, family)
        if all(fit.done for fit in fits):
            break
    return {name: value for fit in fits for name, value in fit.found.items()}


class _Fit:
    def __init__(self, name: str, place: int, free: list[int]) -> None:
        self.name, self.place, self.free, self.done = name, place, free, False
        self.found = {name: np.nan, f"{name}_se": np.nan}
        self.loss, self.step = np.inf, np.zeros(len(free))

    def advance(self, line: np.ndarray, sums: Lines, family: Family) -> None:
        """Move `line` by Newton's step, or halfway back if the last one raised the loss."""
        if self.done:
            return
        if not (loss := sums.losses[self.place]) <= self.loss + 1e-10 * abs(self.loss):
            self.step /= 2
            line[self.free] -= self.step
            return
        hessian, gradient = (
            sums.hessians[self.place][np.ix_(self.free, self.free)],
            sums.gradients[self.place],
        )
        # Where every row has the same prediction, nothing tells the slope.
        scales = np.sqrt(np.maximum(hessian.diagonal(), 0))
        if scales.min() < 1e-6 or np.linalg.det(hessian / np.outer(scales, scales)) < 1e-12:
            self.done = True
            return
        covariance = np.linalg.inv(hessian)
        self.loss, self.step = loss, -covariance @ gradient[self.free]
        if family.least_squares:
            covariance *= 2 * loss / max(sums.rows - len(self.free), 1)
        line[self.free] += self.step
        # Towards an infinite answer the errors grow without end, so the step must be small in itself too.
        errors = np.sqrt(covariance.diagonal())
        if (np.abs(self.step) <= SETTLED * (errors if family.least_squares else np.minimum(errors, 1))).all():
            self.done, self.found = (
                True,
                dict(zip(self.found, (line[self.free[-1]], errors[-1]), strict=True)),
            )
