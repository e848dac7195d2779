"""A study as a problem to solve: its family, its columns, and the way back to the user's scale."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.problems.gram import threads_for
from fedkeel.problems.problem import Problem
from fedkeel.tables.design import Design
from fedkeel.tables.families.base import Totals
from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.firth import FirthLikelihood
from fedkeel.tables.fitting.likelihood import Likelihood
from fedkeel.tables.fitting.recipe import TableRecipe, intercepts
from fedkeel.tables.fitting.shared_baseline import SharedLikelihood
from fedkeel.tables.fitting.totals import AskTotals, first_guess


@dataclass(frozen=True, eq=False)
class Model:
    likelihood: Likelihood
    totals: Totals
    start: np.ndarray
    """For Newton. The problem itself starts at zero."""
    reference: np.ndarray | None
    """The curvature at the start, or None for a wide model."""
    entangled: tuple[int, ...] = ()
    """The columns that were dropped as collinear, and those of which they are combinations."""
    agreed: Design | None = None
    """The design with the flow of rows and the notes, which the recipe does not carry to the sites."""

    @property
    def recipe(self) -> TableRecipe:
        return self.likelihood.recipe

    @property
    def design(self) -> Design:
        return self.agreed or self.recipe.design

    @property
    def family(self) -> str:
        return self.design.family.name

    @property
    def shared_baseline(self) -> bool:
        return isinstance(self.likelihood, SharedLikelihood)

    @property
    def names(self) -> list[str]:
        """One for each parameter but those of the random effects."""
        return self.design.parameter_names([self.design.columns[j] for j in self.recipe.kept])

    @property
    def parameters(self) -> int:
        """How many were estimated, the sites' own included."""
        return self.recipe.size + self.totals.sites * self.recipe.blocks * int(self.recipe.own_columns.sum())

    def problem(self) -> Problem:
        """The penalised mean loss on standardised columns."""
        return self.likelihood.problem()

    def rescale(self, params: np.ndarray) -> np.ndarray:
        """The linear part of `to_user_scale`, along the last axis."""
        design, kept, own = self.design, self.recipe.kept, self.recipe.of_family
        params, ancillary = params[..., : own.start], params[..., own]
        blocks = params.reshape(*params.shape[:-1], self.recipe.blocks, len(kept))
        blocks, centring = design.unstandardised(blocks, kept)
        if design.family.has_thresholds and not design.intercept:
            ancillary = ancillary + centring
        return np.concatenate([blocks.reshape(params.shape) * self.recipe.outcome_scale, ancillary], -1)

    def to_user_scale(self, params: Any) -> np.ndarray:
        """The parameters that `names` lists."""
        coefficients = self.rescale(np.asarray(params, dtype=float))
        coefficients[..., 0] += self.recipe.outcome_centre
        coefficients[..., self.recipe.of_family] += self.design.family.ancillary_origin(self.recipe.ancillary)
        return coefficients


def conditioned(model: Model, curvature: np.ndarray | None) -> Model:
    """The model with the columns that are nearly collinear under `curvature` replaced by what is new in them.

    Sums of products square the columns' condition number. Formed after this change, they lose nothing.
    """
    recipe, width = model.recipe, len(model.recipe.kept)
    if curvature is None or model.reference is None or recipe.l2:
        return model
    try:
        change = rank.orthogonalised(curvature[:width, :width])
    except np.linalg.LinAlgError:  # rounding has left nothing new in some column
        return model
    if np.array_equal(change, np.eye(width)):
        return model
    basis = recipe.basis @ change
    changed = np.flatnonzero((basis != np.eye(width)).any(axis=0))
    likelihood = model.likelihood.with_recipe(
        mixes=tuple((int(j), tuple(basis[:, j].tolist())) for j in changed)
    )
    change = recipe.for_parameters(change).toarray()
    start, reference = np.linalg.solve(change, model.start), change.T @ model.reference @ change
    return replace(model, likelihood=likelihood, start=start, reference=reference)


def likelihood_of(federation: Federation, recipe: TableRecipe) -> Likelihood:
    return (FirthLikelihood if recipe.design.study.firth else Likelihood)(federation, recipe)


def build_model(likelihood: Likelihood) -> Model:
    """The model of a likelihood, less its collinear columns."""
    likelihood = likelihood.with_recipe(mean_weight=1.0, outcome_centre=0.0, outcome_scale=1.0)
    recipe, design = likelihood.recipe, likelihood.recipe.design
    with threads_for(design.rows, recipe.size):
        totals = likelihood.totals()
    if not totals.weight > 0:
        raise InputError("no row has a weight above zero; there is nothing to fit")
    if cause := design.family.nothing_to_fit(totals, design.outcome.name):
        raise InputError(cause)
    centre, scale = design.family.outcome_units(totals, design.intercept)
    changes = {"mean_weight": totals.mean_weight, "outcome_centre": centre, "outcome_scale": scale}
    if totals.gram is None:
        return Model(likelihood.with_recipe(**changes), totals, np.zeros(recipe.size), None)

    if design.family.has_thresholds and totals.cross is not None:  # which absorb any constant
        sums = totals.cross[-2]
        totals = totals._replace(gram=totals.gram - np.outer(sums, sums) / totals.working_weight)
    assert totals.gram is not None
    # Intercepts come first, so that a column that is constant within each site is the one to go.
    curvature = totals.gram / totals.weight + np.diag(recipe.penalty[: len(totals.gram)])
    order = np.argsort(~intercepts(design)[recipe.kept], kind="stable")
    kept = rank.independent(curvature, totals.working_weight / totals.weight, order)
    if not kept.any() and not design.family.has_thresholds:
        where = " within any risk set" if design.family.has_baseline else ""
        raise InputError(
            f"none of {', '.join(design.columns)} varies{where}, so there is nothing to estimate"
        )
    if design.family.weighs_by_outcome and not kept.all():
        _check_collinear(likelihood, kept, order)
    dropped = tuple(sorted([*recipe.dropped, *recipe.kept[~kept].tolist()]))
    likelihood = likelihood.with_recipe(dropped=dropped, **changes)
    entangled = tuple(recipe.kept[rank.entangled(curvature, kept)].tolist())
    cross = None if totals.cross is None else totals.cross[:, kept]
    totals = totals._replace(gram=totals.gram[np.ix_(kept, kept)], cross=cross)
    return Model(likelihood, totals, *first_guess(likelihood.recipe, totals), entangled)


def _check_collinear(likelihood: Likelihood, kept: np.ndarray, order: np.ndarray) -> None:
    """Weighted by the counts, a column that varies only among the small ones can pass for collinear."""
    recipe = likelihood.recipe
    plain = likelihood.federation.ask(AskTotals(recipe, with_gram=False).client_plain)
    assert plain.gram is not None
    if (varies := rank.independent(plain.gram / plain.weight, 1.0, order)).sum() > kept.sum():
        name = recipe.design.columns[recipe.kept[(varies & ~kept).argmax()]]
        raise InputError(
            f"{name} is told from the other terms only by rows whose counts are lost in rounding beside "
            f"the largest {recipe.design.outcome.name}; check those counts, "
            "and that their exposure is in an offset(…)"
        )
