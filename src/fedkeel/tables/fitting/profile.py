"""Parameters that belong to one site, which it solves for and eliminates before anything leaves it.

For a loss f(b, u) with own parameters u, the profile is F(b) = min over u of f(b, u). Its gradient is f's
in b at that u, and its Hessian is the Schur complement H_bb − H_bu H_uu⁻¹ H_ub. Summed over the sites, these
give the estimates and errors of b in the model that holds every site's u.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.problems.objective import Objective
from fedkeel.vector import Vector, is_finite

MOST_STEPS, MOST_HALVINGS = 200, 60
SETTLED = 1e-9
"""Newton's steps shrink quadratically, so after one this short the error is rounding."""
LONGEST = 5.0
"""The first step's limit, on the predictor's scale. It doubles, so that a far start costs few steps."""


def elimination(curvature: np.ndarray, own: np.ndarray) -> np.ndarray:
    """A = [I, −H_bu H_uu⁻¹] for the mask `own`. It takes a score s to the profile's, A s, and H to A H Aᵀ."""
    matrix = np.eye(len(own))[~own]
    if is_finite(curvature):
        matrix[:, own] = -np.linalg.lstsq(curvature[np.ix_(own, own)], curvature[np.ix_(own, ~own)])[0].T
    return matrix


@dataclass(frozen=True)
class Profile(Objective):
    inner: Any
    """An objective with a Hessian, of all parameters."""
    is_own: tuple[bool, ...]

    @property
    def own(self) -> np.ndarray:
        return np.array(self.is_own)

    def engine(self, problem: Any) -> str:
        return "eager"

    def client(self, name: str, given: Any) -> Any:
        return given

    @np.errstate(all="ignore")
    def completed(self, x: Vector, rows: Any, weights: Any = None) -> Vector:
        """All parameters, with the site's own at their best for the shared ones `x`."""
        own, params, reach = self.own, np.zeros(len(self.is_own)), LONGEST
        params[~own] = x.tree
        units = [Vector.of(unit) for unit in np.eye(len(own))[own]]
        for _ in range(MOST_STEPS):
            at = Vector.of(params)
            loss, gradient = self.inner.loss_and_gradient(at, rows, weights)
            curvature = np.array([self.inner.hessian_product(at, u, rows, weights).tree[own] for u in units])
            if not is_finite((loss, gradient, curvature)) or not gradient.tree[own].any():
                break
            # Where the curvature has underflowed, the step follows the slope as far as it may go.
            floor = np.abs(gradient.tree[own]).max() / reach
            step = np.zeros(len(own))
            step[own] = -np.linalg.solve(curvature + floor * np.eye(len(units)), gradient.tree[own])
            for _ in range(MOST_HALVINGS):
                if self.inner.loss(Vector.of(params + step), rows, weights) <= loss + 1e-13 * abs(loss):
                    break
                step /= 2
            params, reach = params + step, 2 * reach
            # The intercept of a class that the site lacks falls for ever, while its slope dies away.
            if np.abs(step).max() <= SETTLED or np.abs(gradient.tree[own]).max() < 1e-15:
                break
        return Vector.of(params)

    def loss(self, x: Vector, batch: Any, weights: Any) -> Any:
        return self.inner.loss(self.completed(x, batch, weights), batch, weights)

    def gradient(self, x: Vector, batch: Any, weights: Any) -> Vector:
        return self.loss_and_gradient(x, batch, weights)[1]

    def loss_and_gradient(self, x: Vector, batch: Any, weights: Any) -> tuple[Any, Vector]:
        loss, gradient = self.inner.loss_and_gradient(self.completed(x, batch, weights), batch, weights)
        return loss, Vector.of(gradient.tree[~self.own])

    def hessian(self, x: Vector, batch: Any, weights: Any) -> np.ndarray:
        hessian = self.inner.hessian(self.completed(x, batch, weights), batch, weights)
        matrix = elimination(hessian, self.own)
        return matrix @ hessian @ matrix.T

    def hessian_product(self, x: Vector, direction: Vector, batch: Any, weights: Any) -> Vector:
        return Vector.of(self.hessian(x, batch, weights) @ direction.tree)

    def information(self, x: Vector, batch: Any) -> np.ndarray:
        information = self.inner.information(self.completed(x, batch), batch)
        matrix = elimination(information, self.own)
        return matrix @ information @ matrix.T

    def score_products(self, x: Vector, batch: Any) -> np.ndarray:
        at = self.completed(x, batch)
        matrix = elimination(self.inner.information(at, batch), self.own)
        return matrix @ self.inner.score_products(at, batch) @ matrix.T
