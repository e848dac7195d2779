"""The likelihood of groups with random effects, by adaptive Gauss–Hermite quadrature (Liu and Pierce, 1994).

A group's loss is −log ∫ exp(−F) du, with F(θ, u) its rows' loss plus ½‖u‖². The points are placed about F's
minimum û, on the scale of its curvature H there. One point is Laplace's approximation. The gradient is
exactly that of the approximation, through û and H too.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from fedkeel.problems.gram import gram
from fedkeel.problems.row_losses import RowLoss
from fedkeel.problems.shaped import ByShape, ShapedLoss
from fedkeel.tables.mixed.groups import Groups
from fedkeel.tables.random_effects import Layout

MOST_STEPS = 100
SETTLED = 1e-7
"""Of a predictor. Newton's steps shrink quadratically, so after one this short the error is rounding."""
LOUIS = 10
"""From so many points the integral's own Hessian, by the same points, serves for its approximation's."""
NUDGE = 1e-6


class Terms(NamedTuple):
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray


@functools.cache
def hermite(points: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights of a mean over the standard normal distribution."""
    nodes, weights = special.roots_hermitenorm(points)
    return nodes, weights / weights.sum()


class Integral:
    """Some groups at some parameters: the coefficients, the family's own, and the entries of Λ."""

    def __init__(
        self,
        groups: Groups,
        family: RowLoss,
        layout: Layout,
        params: np.ndarray,
        points: int,
        start: np.ndarray | None = None,
    ) -> None:
        self.groups, self.layout, self.params, self.points = groups, layout, params, points
        width = groups.X.shape[1]
        self.rows, self.factor = family.given(params[width : -layout.size]), layout.factor(params)
        self.fixed, self.reach = groups.X @ params[:width] + groups.offset, self.factor.T @ groups.Z
        self.mode = self._mode(np.zeros((len(groups), len(self.factor))) if start is None else start)

        self.predictor = self._predictor(self.mode)
        weighted = groups.weight * groups.Z
        curvature, self.by_shape = (
            self.rows.curvature(self.predictor, groups.y),
            self._by_shape(self.predictor),
        )
        self.squares = groups.squares(groups.weight * curvature)
        self.curvature = self._curvature(self.squares)
        self.covariance = np.linalg.inv(self.curvature)
        self.cross = np.concatenate(
            [groups.crossed(weighted * curvature), groups.sums(weighted[:, None] * self.by_shape.slope)], -1
        )
        """The derivatives of each group's scores for its effects, in the parameters before Λ."""
        scores = groups.sums(weighted * self.rows.slope(self.predictor, groups.y))
        self.drift = -self.covariance @ self._mixed_derivatives(self.cross, self.squares, scores, self.mode)
        """The derivatives of û."""
        self._integrate()

    def _predictor(self, effects: np.ndarray) -> np.ndarray:
        return self.fixed + (self.reach * self.groups.spread(effects)).sum(axis=-2)

    def _curvature(self, squares: np.ndarray) -> np.ndarray:
        return np.eye(len(self.factor)) + self.factor.T @ squares @ self.factor

    def _by_shape(self, predictor: np.ndarray) -> ByShape:
        if isinstance(self.rows, ShapedLoss):
            return self.rows.by_shape(predictor, self.groups.y)
        return ByShape(*np.zeros((3, 0, len(predictor))))

    def _mode(self, mode: np.ndarray) -> np.ndarray:
        """No loss has a third derivative above its second, so these steps all descend (Bach, 2010)."""
        groups, weight = self.groups, self.groups.weight
        for _ in range(MOST_STEPS):
            predictor = self._predictor(mode)
            slope = mode + groups.sums(self.reach * (weight * self.rows.slope(predictor, groups.y)))
            curvature = self._curvature(groups.squares(weight * self.rows.curvature(predictor, groups.y)))
            step = np.linalg.solve(curvature, slope[..., None])[..., 0]
            moves = np.abs((self.reach * groups.spread(step)).sum(axis=0))
            longest = np.maximum(np.maximum.reduceat(moves, groups.starts), 1e-300)
            mode = mode - step * (np.log1p(longest) / longest)[:, None]
            if not longest.max() > SETTLED:
                return mode
        return mode * np.nan

    def _mixed_derivatives(
        self, cross: np.ndarray, squares: np.ndarray, scores: np.ndarray, effects: np.ndarray
    ) -> np.ndarray:
        """Groups × effects × parameters: those of F in u and θ."""
        direct = np.einsum("gi,mij->gjm", scores, self.layout.units)
        through = self.factor.T @ squares @ np.einsum("mij,gj->gim", self.layout.units, effects)
        return np.concatenate([self.factor.T @ cross, direct + through], -1)

    def _integrate(self) -> None:
        groups, (nodes, weights) = self.groups, hermite(self.points)
        away = nodes[:, None] * np.sqrt(self.covariance[:, :1, :1])
        self.effects = self.mode[:, None] + away
        self.predictors = self._predictor(self.effects)
        # Measured from the mode, row by row, large groups lose no digits.
        least = self.rows.loss(self.predictor, groups.y)
        rise = groups.sums(groups.weight * (self.rows.loss(self.predictors, groups.y) - least))
        logs = np.log(weights) + nodes**2 / 2 - rise - (self.effects**2).sum(axis=-1) / 2
        total = special.logsumexp(logs, axis=1)
        self.shares = np.exp(logs - total[:, None])
        self.loss = groups.weight @ least + (np.linalg.slogdet(self.curvature)[1] / 2 - total).sum()

        slopes = groups.weight * self.rows.slope(self.predictors, groups.y)
        self.scores = groups.sums(slopes[:, None] * groups.Z)
        self.shapes = list(map(self._by_shape, self.predictors))
        of_shape = groups.sums(groups.weight * np.array([each.loss for each in self.shapes]))
        of_factor = np.tensordot(
            self.scores[..., None] * self.effects[..., None, :], self.layout.units, ([2, 3], [1, 2])
        )
        in_effects = self.effects + self.scores @ self.factor
        self.slopes = (
            np.concatenate([groups.crossed(slopes), of_shape, of_factor], -1) + in_effects @ self.drift
        )
        """Groups × points × parameters: those of F, with the points moving as the mode does."""
        error = 1 - np.einsum("gk,gki,gki->g", self.shares, in_effects, away)
        self.gradient = np.tensordot(self.shares, self.slopes) + self._through_curvature(
            self.covariance * error[:, None, None] / 2
        )

    def _through_curvature(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of Σ tr(weights · H). With many points it tends to zero, since H only places them."""
        groups, units = self.groups, self.layout.units
        shares = groups.weight * np.einsum("in,ijn,jn->n", self.reach, groups.spread(weights), self.reach)
        thirds = shares * self.rows.third(self.predictor, groups.y)
        own = groups.sums(thirds * groups.Z)
        of_factor = own.T @ self.mode + 2 * (self.squares @ self.factor @ weights).sum(axis=0)
        direct = np.concatenate(
            [thirds @ groups.X, self.by_shape.curvature @ shares, np.tensordot(units, of_factor)]
        )
        return direct + np.tensordot(own @ self.factor, self.drift)

    def terms(self) -> Terms:
        hessian = self._louis() if self.points >= LOUIS else self._differences()
        return Terms(float(self.loss), self.gradient, (hessian + hessian.T) / 2)

    def _differences(self) -> np.ndarray:
        lines = []
        for step in NUDGE * np.eye(len(self.params)):
            start = self.mode + self.drift @ step
            moved = Integral(self.groups, self.rows, self.layout, self.params + step, self.points, start)
            lines.append((moved.gradient - self.gradient) / NUDGE)
        return np.array(lines)

    def _louis(self) -> np.ndarray:
        """For one effect: the mean of F's Hessian less the variance of its gradient (Louis, 1982)."""
        groups, z, sd = self.groups, self.groups.Z[0], self.factor[0, 0]
        weights, u = groups.spread(self.shares) * groups.weight, groups.spread(self.effects[..., 0])
        bends = weights * self.rows.curvature(self.predictors, groups.y)
        twists = weights[:, None] * np.array([each.slope for each in self.shapes])
        plain, once, twice = ((bends * u**power).sum(axis=0) for power in range(3))
        of_shape, shape = twists.sum(axis=0), np.zeros((len(self.by_shape.loss),) * 2)
        if isinstance(self.rows, ShapedLoss):
            for predictor, weight in zip(self.predictors, weights, strict=True):
                shape += self.rows.shape_curvature(predictor, groups.y, weight)
        cross = of_shape @ groups.X
        last = np.concatenate([once * z @ groups.X, (twists * u[:, None]).sum(axis=0) @ z, [twice @ z**2]])
        mean = np.zeros((len(last),) * 2)
        mean[:-1, :-1] = np.block([[gram(groups.X, plain), cross.T], [cross, shape]])
        mean[-1] = mean[:, -1] = last

        drift = self.drift[:, 0]
        of_sd = (self.shares * self.scores[..., 0]).sum(axis=1) + sd * groups.sums(once * z**2)
        mixed = np.column_stack(
            [sd * groups.crossed(plain[None] * z)[:, 0], sd * groups.sums(of_shape * z), of_sd]
        )
        mean += mixed.T @ drift + drift.T @ mixed + gram(drift, 1 + sd**2 * groups.sums(plain * z**2))
        spread = self.slopes - np.einsum("gk,gkp->gp", self.shares, self.slopes)[:, None]
        return mean - gram(spread.reshape(-1, len(last)), self.shares.ravel())
