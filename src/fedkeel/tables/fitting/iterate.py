"""A model's loss and its derivatives at some parameters, and how far those are from the answer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedkeel.errors import NonFiniteReply
from fedkeel.privacy.shares import Flaw
from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.likelihood import LikelihoodTerms
from fedkeel.tables.fitting.model import Model
from fedkeel.vector import is_finite

REACHED = 1e-6
"""The most that one more Newton step may move a standardised coefficient of a finished fit."""

LOST = 1e-13
"""The share of the starting curvature below which Newton's step is only rounding."""

MOST_PRODUCTS = 200


@dataclass(frozen=True, eq=False)
class Iterate:
    """The penalised mean loss at some parameters of a model, which takes one exchange."""

    model: Model
    params: np.ndarray
    terms: LikelihoodTerms
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray | None
    steep: bool = False
    """Whether real sites held back their sums, since one patient would carry them at these parameters."""

    @classmethod
    def at(cls, model: Model, params: np.ndarray, errors: str = "classical") -> Iterate:
        try:
            terms = model.likelihood.terms(params, errors)
        except NonFiniteReply as error:
            unknown, square = (
                params * np.nan,
                None if model.recipe.wide else np.outer(params, params) * np.nan,
            )
            terms = LikelihoodTerms(np.nan, unknown, square, None, overflows=1)
            return cls(model, params, terms, np.nan, unknown, square, str(error) == Flaw.STEEP.value)
        mean = terms.penalised(params, model.totals.rows, model.recipe.penalty)
        return cls(model, params, terms, *mean)

    @property
    def finite(self) -> bool:
        return not self.terms.overflows and is_finite((self.loss, self.gradient, self.hessian))

    @cached_property
    def curvature(self) -> tuple[np.ndarray, np.ndarray]:
        """The shares of the starting curvature that remain, smallest first, and their directions."""
        assert self.hessian is not None
        assert self.model.reference is not None
        return rank.relative_curvature(self.hessian, self.model.reference)

    @cached_property
    def step(self) -> np.ndarray | None:
        """Newton's next step, unless it is lost in rounding."""
        if self.hessian is None:
            return -self.divided(self.gradient)
        if not self.finite or self.curvature[0][0] <= LOST:
            return None
        shares, directions = self.curvature
        return -directions @ (self.gradient @ directions / shares)

    @property
    def distance(self) -> float:
        return np.inf if self.step is None else float(np.abs(self.model.recipe.unmixed(self.step)).max())

    def divided(self, vector: np.ndarray) -> np.ndarray:
        """H⁻¹v for a wide model, by conjugate gradients, at one exchange for each product with H."""
        from scipy.sparse.linalg import LinearOperator, cg

        def product(direction: np.ndarray) -> np.ndarray:
            summed = self.model.likelihood.hessian_product(self.params, direction)
            return summed / self.model.totals.rows + self.model.recipe.penalty * direction

        hessian = LinearOperator((len(vector),) * 2, product, dtype=float)
        return np.nan_to_num(cg(hessian, vector, rtol=0.01, maxiter=MOST_PRODUCTS)[0], nan=1e100)
