"""A solved mixed model's variances on the user's scale, and what to tell a reader of them."""

from __future__ import annotations

import numpy as np

from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.iterate import Iterate
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.solve import Solution
from fedkeel.tables.mixed.likelihood import MixedLikelihood
from fedkeel.tables.mixed.variances import Variances, nested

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


def _factor(end: Iterate) -> np.ndarray:
    return likelihood_at(end).task.layout.factor(np.where(np.abs(end.params) > ZERO, end.params, 0))


def variances(model: Model, solution: Solution) -> Variances:
    end, grouping = solution.end, model.design.random
    assert grouping is not None
    likelihood = likelihood_at(end)
    layout = likelihood.task.layout
    factor = _factor(end)
    root = unit(end) * layout.mixing @ factor
    return Variances(
        grouping=grouping.name,
        groups=int(likelihood.sums(end.params).groups),
        names=tuple(layout.names),
        covariance=nested(root @ root.T),
        residual=unit(end) * model.recipe.mean_weight**0.5 if model.design.family.least_squares else None,
        singular=bool(np.abs(np.linalg.eigvalsh(factor)).min() <= ZERO),
        changes=tuple(nested(model.rescale(model.rescale(each).T)) for each in changes(end)),
    )


def changes(end: Iterate) -> np.ndarray:
    """Of the covariance on the standardised columns, which is I⁻¹ and so changes by −I⁻¹ ∂I I⁻¹."""
    likelihood, recipe = likelihood_at(end), end.model.recipe
    sums, width = likelihood.sums(end.params), recipe.size - recipe.variances
    assert end.terms.information is not None
    assert end.terms.hessian is not None
    covariance = rank.inverse(end.terms.information[:width, :width]) / recipe.mean_weight
    slopes, own = -covariance @ sums.change @ covariance, []
    if recipe.design.family.least_squares:  # where σ² moves with Λ, and has an error of its own
        criterion = likelihood.criterion(end.params)
        slopes = slopes / criterion.variance + criterion.variance_slopes[:, None, None] * covariance
        own = [covariance * np.sqrt(2 / likelihood.degrees(sums))]
    errors = np.linalg.cholesky(rank.inverse(end.terms.hessian)[width:, width:] / recipe.mean_weight)
    padding = (0, 0), (0, recipe.variances), (0, recipe.variances)
    padded = np.pad([*np.tensordot(errors.T, slopes, 1), *own], padding)
    return np.array([recipe.unmixed(recipe.unmixed(each).T) for each in padded])


def intraclass_correlation(model: Model, end: Iterate) -> float:
    """The groups' share of the predictor's variance, with slopes that of a mean row (Johnson, 2014)."""
    likelihood, family, totals = likelihood_at(end), model.design.family, model.totals
    factor = _factor(end)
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
    within = " Each lies within one site." if found.groups != model.totals.sites else ""
    told = [f"The {found.groups:,} groups of {name} have random effects, fitted by {how}.{within}"]
    if family.ratio:
        told.append(f"Each {family.ratio} compares rows of one group, or of groups with the same effects.")
    told += found.notes
    if found.groups < FEW_GROUPS:
        told.append(f"With only {found.groups} groups, their standard deviation is a rough estimate.")
    return told
