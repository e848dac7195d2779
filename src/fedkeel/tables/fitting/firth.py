"""Firth's (1993) correction: the likelihood times the root of the information's determinant.

Its estimates are finite under separation, and have no bias of the first order. With I = Σ w x xᵀ under a
canonical link, the penalty ½ log|I| has the gradient ½ tr(I⁻¹ ∂I). So it needs only derivatives of the
Hessian that any fit sends.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from fedkeel.engines.federation import SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.problems.gram import gram
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.coordinated import CoordinatedLikelihood
from fedkeel.tables.fitting.likelihood import AskLikelihood, LikelihoodTerms
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.site.source import Source

MOST_PARAMETERS = 100
"""The derivatives of the information are a cube of numbers, which then takes 8 MB."""


class Bends(NamedTuple):
    first: Annotated[np.ndarray, TOTAL]
    """The derivative of the information in each coefficient."""
    second: Annotated[np.ndarray, TOTAL]
    """tr(I⁻¹ ∂²I), for each pair of coefficients."""


@dataclass(frozen=True)
class AskBends(SourceTask):
    recipe: TableRecipe

    def disclosure(self, params: np.ndarray, inverse: np.ndarray) -> Disclosure:
        return replace(self.recipe.disclosure(), models=(params,))

    def client(self, source: Source, params: np.ndarray, inverse: np.ndarray) -> Bends:
        rows, loss = self.recipe.rows(source), self.recipe.design.family.row_loss
        X = rows.design.toarray() if sparse.issparse(rows.design) else rows.design
        predictor = X @ params + (0 if rows.offset is None else rows.offset)
        weight = 1 if rows.weight is None else rows.weight
        third, fourth = (weight * each(predictor, rows.outcome) for each in (loss.third, loss.fourth))
        first = np.stack([gram(X, third * column) for column in X.T])
        return Bends(first, gram(X, fourth * np.einsum("ij,ij->i", X @ inverse, X)))


@dataclass(frozen=True)
class FirthLikelihood(CoordinatedLikelihood):
    """Each point costs two exchanges."""

    coordinated: ClassVar[str] = "Firth's correction"

    def evaluate(self, params: np.ndarray, errors: str) -> LikelihoodTerms:
        plain = self.federation.ask(AskLikelihood(self.recipe).client, params, errors)
        try:
            half_log = np.log(np.diag(np.linalg.cholesky(plain.hessian))).sum()
        except np.linalg.LinAlgError:  # so far out that no row curves some direction
            half_log = -np.inf
        if plain.overflows or not np.isfinite(half_log):
            return plain._replace(overflows=1)
        inverse = rank.inverse(plain.hessian)
        bends = self.federation.ask(AskBends(self.recipe).client, params, inverse)
        # The penalty does not grow with the weights, which the loss has scaled to a mean of 1.
        relative, share = inverse @ bends.first, 1 / self.recipe.mean_weight
        return plain._replace(
            loss=plain.loss - share * half_log,
            gradient=plain.gradient - share * np.einsum("jaa->j", relative) / 2,
            hessian=plain.hessian - share * (bends.second - np.einsum("jab,kba->jk", relative, relative)) / 2,
            information=plain.hessian,
            correction=-share * half_log,
        )


def check_firth(recipe: TableRecipe) -> None:
    design = recipe.design
    if not design.family.canonical:
        raise InputError(f"--firth is for binomial and Poisson models, and this one is {design.family.name}")
    if recipe.l2:
        raise InputError("--firth and --l2 are two penalties; choose one")
    if design.study.site_intercepts:
        raise InputError(
            "--firth cannot be used with --site-intercepts, which sets sites with one outcome aside; "
            "add the term site to the formula instead"
        )
    if recipe.size > MOST_PARAMETERS:
        raise InputError(
            f"--firth takes up to {MOST_PARAMETERS} parameters, and this model has {recipe.size:,}"
        )
