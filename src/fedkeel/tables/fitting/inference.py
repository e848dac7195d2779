"""Standard errors and measures of fit, from the sums of a model's last exchange."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.errors import InputError
from fedkeel.tables.fitting import rank
from fedkeel.tables.fitting.likelihood import LikelihoodTerms
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.recipe import site_terms
from fedkeel.tables.fitting.solve import Solution
from fedkeel.values import check_choice, check_number

ERRORS = ("classical", "robust", "cluster")


def chosen_errors(model: Model, errors: str | None) -> str:
    """Those asked for, once they are checked, or else the model's default."""
    if errors is None:
        sampled = model.design.family.weights_are_sampling and model.totals.fractional
        return "robust" if (sampled or model.design.cluster_code) and has_errors(model) else "classical"
    check_choice("errors", errors, ERRORS)
    if errors != "classical" and model.design.random:
        raise InputError(f"a mixed model's errors already allow for its groups; leave out --errors {errors}")
    size, sites = model.parameters - own_levels(model), model.totals.sites
    if errors != "classical":
        require_errors(model, f"{errors} standard errors")
    if errors == "cluster" and sites <= size:
        raise InputError(
            f"errors clustered by site need more sites than parameters, but there are {sites} sites and "
            f"{size} parameters; site intercepts with robust errors allow for sites that differ in level"
        )
    return errors


def own_levels(model: Model) -> int:
    """The parameters that give each site its own level. A site's scores for them sum to zero."""
    return model.totals.sites * model.recipe.blocks * bool(site_terms(model.design))


def has_errors(model: Model) -> bool:
    return not (model.recipe.l2 or model.recipe.wide)


def require_errors(model: Model, wanted: str) -> None:
    if model.recipe.l2:
        raise InputError(f"{wanted} need a fit without a penalty; leave out one or the other")
    if model.recipe.wide:
        raise InputError(
            f"{wanted} need the Hessian, which with {model.recipe.size:,} parameters is too large to send"
        )


def residual_df(model: Model) -> int:
    return model.totals.counted - model.parameters


def error_variance(model: Model, terms: LikelihoodTerms) -> float:
    """The factor from the inverse of the evaluated Hessian to the classical covariance."""
    if not model.design.family.least_squares or model.recipe.variances:
        return 1 / model.recipe.mean_weight
    return 2 * terms.loss / residual_df(model) if residual_df(model) > 0 else np.nan


def _unmixed(solution: Solution, covariance: np.ndarray) -> np.ndarray:
    recipe = solution.end.model.recipe
    return recipe.unmixed(recipe.unmixed(covariance).T)


def standardised_covariance(
    model: Model, solution: Solution, errors: str, bread: np.ndarray | None = None
) -> np.ndarray:
    """Of `solution.params`. `bread` replaces the inverse of the Hessian."""
    terms = solution.end.terms
    information = terms.hessian if terms.information is None else terms.information
    assert information is not None
    bread = rank.inverse(information) if bread is None else bread
    if errors == "classical":
        return _unmixed(solution, bread * error_variance(model, terms))
    if residual_df(model) <= 0:  # every residual is zero, whatever the noise
        return bread * np.nan
    sandwich = bread @ terms.score_products @ bread
    if errors == "cluster":
        sites = model.totals.sites
        # Intercepts that are nested in the clusters use up none of the variation between them.
        fitted = 1 if own_levels(model) else (model.totals.counted - 1) / residual_df(model)
        sandwich *= sites / (sites - 1) * fitted
    return _unmixed(solution, sandwich)


def covariance(model: Model, solution: Solution, errors: str, bread: np.ndarray | None = None) -> np.ndarray:
    """Of the coefficients on the user's scale."""
    return model.rescale(model.rescale(standardised_covariance(model, solution, errors, bread)).T)


def degrees_of_freedom(model: Model, errors: str) -> int | None:
    """The degrees of freedom of t, or None where the normal distribution serves."""
    if errors == "cluster":
        return model.totals.sites - 1
    return residual_df(model) if model.design.family.least_squares and not model.design.random else None


def statistics(model: Model, terms: LikelihoodTerms) -> dict[str, float]:
    totals, recipe = model.totals, model.recipe
    if recipe.variances:  # whose loss is its likelihood's, but for the constant of counts
        residual = model.design.family.least_squares
        likelihood = float((0 if residual else totals.constant) - terms.loss * recipe.mean_weight)
        return {"log-likelihood": likelihood, "AIC": 2 * (model.parameters + residual - likelihood)}
    loss = (terms.loss - terms.correction) * recipe.outcome_scale**2
    measures = model.design.family.statistics(loss, totals)
    if not recipe.l2:
        measures["AIC"] = 2 * model.parameters - 2 * measures["log-likelihood"]
    if terms.spread.any() and not recipe.l2 and residual_df(model) > 0:
        measures["dispersion"] = terms.spread[0] / residual_df(model)
    # Under propensity weights the rows are no sample from the model, so it has no likelihood.
    return {name: float(value) for name, value in measures.items() if not model.design.weighting}


def all_statistics(model: Model, solution: Solution) -> dict[str, float]:
    """With those of the family's own parameters."""
    ancillary = model.to_user_scale(solution.params)[model.recipe.of_family]
    return statistics(model, solution.end.terms) | model.design.family.measures(ancillary)


def wald(estimate: pd.Series, error: pd.Series, df: np.ndarray | float | None, alpha: float) -> pd.DataFrame:
    """Two-sided tests of zero and 1 − alpha intervals, from t with `df` degrees of freedom or the normal."""
    check_number("alpha", alpha, below=1)
    statistic = estimate / error
    tail = special.ndtr(-statistic.abs()) if df is None else special.stdtr(df, -statistic.abs())
    reach = -error * (special.ndtri(alpha / 2) if df is None else special.stdtrit(df, alpha / 2))
    return pd.DataFrame(
        {
            "estimate": estimate,
            "std_error": error,
            "statistic": statistic,
            "p_value": 2 * tail,
            "lower": estimate - reach,
            "upper": estimate + reach,
        }
    )
