"""Likelihoods that are no sum of the sites' own losses. The analyst works each out from sums."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.tables.fitting.likelihood import OVERFLOW, Likelihood, LikelihoodTerms
from fedkeel.vector import Vector


@dataclass(frozen=True)
class CoordinatedLikelihood(Likelihood):
    latest: dict[bytes, Any] = field(default_factory=dict, init=False)
    """The last point's terms, so that its loss, gradient and Hessian are asked for once."""

    def evaluate(self, params: np.ndarray, errors: str) -> LikelihoodTerms:
        raise NotImplementedError

    def terms(self, params: np.ndarray, errors: str = "classical") -> LikelihoodTerms:
        if (key := params.tobytes() + errors.encode()) not in self.latest:
            self.latest.clear()
            self.latest[key] = self.evaluate(params, errors)
        return self.latest[key]

    def losses(self, points: np.ndarray) -> np.ndarray:
        return np.array([OVERFLOW if terms.overflows else terms.loss for terms in map(self.terms, points)])

    def problem(self) -> Problem:
        """A problem whose one client is the analyst. Its exchanges are on the federation's ledger."""
        loss = CoordinatedLoss(
            self, self.recipe.design.rows
        )  # which only scales it, so held-out rows may count
        return Problem(loss, {"all sites": ()}, np.zeros(self.recipe.size))


@dataclass(frozen=True, eq=False)
class CoordinatedLoss(Objective):
    """The penalised mean loss, for which the analyst asks the sites."""

    likelihood: Likelihood
    rows: int

    def engine(self, problem: Any) -> str:
        return "eager"

    def count_rows(self, name: str, data: Any) -> int:
        return self.rows

    def _mean(self, x: Vector) -> tuple[float, np.ndarray, np.ndarray]:
        total, penalty = self.likelihood.terms(x.tree), self.likelihood.recipe.penalty
        if total.overflows:  # and some sites' sums are missing
            total = total._replace(loss=np.inf)
        return total.penalised(x.tree, self.rows, penalty)

    def loss(self, x: Vector, batch: Any, weights: None) -> Any:
        return self._mean(x)[0]

    def gradient(self, x: Vector, batch: Any, weights: None) -> Vector:
        return Vector.of(self._mean(x)[1])

    def hessian(self, x: Vector, batch: Any, weights: None) -> Any:
        return self._mean(x)[2]
