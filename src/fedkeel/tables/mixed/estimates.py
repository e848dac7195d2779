"""A solved mixed model's variances on the user's scale, and what to tell a reader of them."""

from __future__ import annotations

import numpy as np

from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.iterate import Iterate
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.solve import Solution
from fedkeel.tables.flow import listing
from fedkeel.tables.mixed.likelihood import MixedLikelihood
from fedkeel.tables.mixed.variances import Variances

ZERO = 1e-5
"""An entry of Λ that is within ten times the fit's tolerance of zero."""
FEW_GROUPS = 5


def likelihood_at(end: Iterate) -> MixedLikelihood:
    """It holds the sums at the end of the fit, so asking for them again costs no exchange."""
    assert isinstance(end.model.likelihood, MixedLikelihood)
    return end.model.likelihood


def unit(end: Iterate) -> float:
    """The factor from Λu to the user's predictor."""
    if not end.model.design.family.least_squares:
        return 1.0
    return np.sqrt(likelihood_at(end).criterion(end.params).variance) * end.model.recipe.outcome_scale


def variances(model: Model, solution: Solution) -> Variances:
    end, grouping = solution.end, model.design.random
    assert grouping is not None
    likelihood = likelihood_at(end)
    layout = likelihood.task.layout
    factor = layout.factor(np.where(np.abs(end.params) > ZERO, end.params, 0))
    root = unit(end) * layout.mixing @ factor
    changes = (end.model.recipe.unmixed(end.model.recipe.unmixed(each).T) for each in _changes(end))
    return Variances(
        grouping=grouping.name,
        groups=int(likelihood.sums(end.params).groups),
        names=tuple(layout.names),
        covariance=_nested(root @ root.T),
        residual=unit(end) * model.recipe.mean_weight**0.5 if model.design.family.least_squares else None,
        singular=not factor.diagonal().all(),
        changes=tuple(_nested(model.rescale(model.rescale(each).T)) for each in changes),
    )


def _nested(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))


def _changes(end: Iterate) -> np.ndarray:
    """Of the covariance, which is I⁻¹ and so changes by −I⁻¹ ∂I I⁻¹."""
    likelihood, recipe = likelihood_at(end), end.model.recipe
    sums, width = likelihood.sums(end.params), recipe.size - recipe.variances
    assert end.terms.information is not None
    assert end.terms.hessian is not None
    covariance = rank.inverse(end.terms.information[:width, :width]) / recipe.mean_weight
    changes, own = -covariance @ sums.change @ covariance, []
    if recipe.design.family.least_squares:  # where σ² moves with Λ, and has an error of its own
        criterion = likelihood.criterion(end.params)
        changes = changes / criterion.variance + criterion.variance_slopes[:, None, None] * covariance
        own = [covariance * np.sqrt(2 / likelihood.degrees(sums))]
    errors = np.linalg.cholesky(rank.inverse(end.terms.hessian)[width:, width:] / recipe.mean_weight)
    padding = (0, 0), (0, recipe.variances), (0, recipe.variances)
    return np.pad([*np.tensordot(errors.T, changes, 1), *own], padding)


def intraclass_correlation(model: Model, end: Iterate) -> float:
    """The groups' share of the predictor's variance, with slopes that of a mean row (Johnson, 2014)."""
    likelihood, family, totals = likelihood_at(end), model.design.family, model.totals
    factor = likelihood.task.layout.factor(np.where(np.abs(end.params) > ZERO, end.params, 0))
    between = np.tensordot(factor @ factor.T, likelihood.sums(end.params).moments) / totals.rows
    if family.least_squares:  # in units of a mean row's variance
        return float(between / (between + 1))
    within = family.given(end.params[model.recipe.of_family]).latent_variance(totals)
    return float(between / (between + within))


def sentences(model: Model, end: Iterate, found: Variances) -> list[str]:
    points = likelihood_at(end).task.points
    how = f"adaptive quadrature with {points} points" if points > 1 else "Laplace's approximation"
    family, name = model.design.family, found.grouping
    if family.least_squares:
        how = "REML, so the log-likelihood and AIC compare only models with the same fixed terms"
    nested = " Each lies within one site." if found.groups != model.totals.sites else ""
    told = [f"The {found.groups:,} groups of {name} have random effects, fitted by {how}.{nested}"]
    if family.ratio:
        told.append(f"Each {family.ratio} compares rows of one group, or of groups with the same effects.")
    if zero := [term for term in found.names if not found.sd[term]]:
        told.append(
            f"The variance of {listing(zero)} between the groups is estimated as zero: they differ no more "
            "than chance explains, and the fit is that without this random effect."
        )
    elif found.singular:
        told.append(
            "The random effects are perfectly correlated (a singular fit): some mix of them has a variance "
            "of zero, so the data support fewer random effects than the formula has."
        )
    if found.groups < FEW_GROUPS:
        told.append(f"With only {found.groups} groups, their standard deviation is a rough estimate.")
    return told
