"""Where the data show that the usual estimates or their errors cannot be trusted."""

from collections import Counter

import numpy as np

from fedkeel.errors import InputError
from fedkeel.tables.fitting.inference import residual_df, statistics
from fedkeel.tables.fitting.likelihood import LikelihoodTerms
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.recipe import intercepts, site_terms

CAUTION = "Caution: "
SMALL_SITES = "small-sites"

TOO_BIASED, NOTABLE_BIAS = 0.1, 0.02
"""Shares of a coefficient. An intercept for every m rows adds about 1/(m − 1), and for pairs exactly 1."""

MANY_LEVELS = 5
"""The bias of fewer intercepts is small beside the standard errors, however few the rows."""

REFUTED, NOTABLE_DISPERSION = 3, 0.1
"""The score, in its standard deviations, and the dispersion's distance from 1, which is 5% of an error."""


def _finest_groups(model: Model) -> tuple[str, float] | None:
    """The category with the most levels and the rows for each, if its intercepts bias other coefficients."""
    design, totals, kept = model.design, model.totals, model.recipe.kept
    categories = {factor.name for factor in design.factors if factor.levels}
    terms = [design.terms_of_columns[j] for j in kept[int(design.intercept) :]]
    free = (
        terms if not model.recipe.l2 else [design.terms_of_columns[j] for j in kept[intercepts(design)[kept]]]
    )
    groups = {
        term: n + design.intercept
        for term, n in Counter(free).items()
        if term in categories and n < len(terms)
    }
    if design.study.own_intercepts:
        groups[str(design.site_term)] = totals.sites
    for term, levels in Counter(groups).most_common(1):
        if design.family.biased_in_small_groups and not design.study.firth and levels >= MANY_LEVELS:
            counts = not totals.fractional  # a whole weight stands for that many rows
            return term, (totals.weight if counts else totals.counted) / levels
    return None


def _bias(term: str, rows: float) -> str:
    return (
        f"an intercept for each level of {term}, with {rows:.3g} rows to a level, inflates the other "
        f"coefficients by roughly {1 / max(rows - 1, 1):.0%}, however many levels there are"
    )


def check_small_sites(model: Model) -> None:
    design, groups = model.design, _finest_groups(model)
    if groups is None or groups[0] not in site_terms(design) or design.study.accepts(SMALL_SITES):
        return
    if TOO_BIASED * (groups[1] - 1) < 1:
        matched = (
            f"For matched sets with one event each, Surv(1, {design.outcome.name}) ~ … without "
            "those intercepts is the conditional logistic regression, which has no such bias. "
        )
        raise InputError(
            f"the sites are too small for intercepts of their own: {_bias(*groups)}. "
            f"{matched * (design.outcome.kind == 'binary')}"
            "--errors cluster without them estimates another effect, which differences between "
            f"sites may confound. To see the biased estimates all the same, add --accept {SMALL_SITES}"
        )


def cautions(model: Model, terms: LikelihoodTerms, errors: str) -> list[str]:
    found = []
    if (groups := _finest_groups(model)) and NOTABLE_BIAS * (groups[1] - 1) < 1:
        found.append(f"these estimates are biased, as {_bias(*groups)}.")
    dispersion = statistics(model, terms).get("dispersion", 1)
    if errors == "classical" and terms.hessian is not None and _refuted(model, terms, dispersion):
        kind, size = ("over", "small") if dispersion > 1 else ("under", "large")
        found.append(
            f"the data are {kind}dispersed: the dispersion is {dispersion:.3g}, where this model assumes 1. "
            f"So these standard errors are too {size}, and the p-values, intervals and tests are not valid. "
            "Use --errors robust, or --errors cluster where there are many sites."
            + " Or use --family negative_binomial."
            * (dispersion > 1 and model.design.outcome.kind == "number")
        )
    if errors != "cluster" and (spread := terms.sites.plain_sd(model.design.family.least_squares)):
        found.append(_sites_differ(model, *spread))
    return [CAUTION + sentence for sentence in found]


def _sites_differ(model: Model, sd: float, p_value: float) -> str:
    design, site = model.design, model.design.site_column or "site"
    if model.recipe.l2 or design.study.firth:
        cure = "the term site"
    else:
        cure = f"(1 | {site if site.isidentifier() else f'`{site}`'})"
    scale = f" in the log {design.family.ratio.removesuffix(' ratio')}" if design.family.ratio else ""
    return (
        f"the sites differ in {design.outcome.name} by more than the terms and chance explain (a standard "
        f"deviation of about {sd * model.recipe.outcome_scale:.2g}{scale}, p {_p(p_value)}), and this model "
        f"ignores it. So its estimates may be confounded, and its errors too small. "
        f"Add {cure} to the formula."
    )


def _p(value: float) -> str:
    return "< 0.0001" if value < 1e-4 else f"= {value:.4f}"


def _refuted(model: Model, terms: LikelihoodTerms, dispersion: float) -> bool:
    """Whether the variance is not the family's, whatever the weights stand for."""
    scores, variances = terms.spread[1:].reshape(2, 2).T
    chance = 2 * np.sqrt(2 / max(residual_df(model), 1))
    notable = abs(dispersion - 1) > max(NOTABLE_DISPERSION, chance)
    return bool(notable and (np.abs(scores) > REFUTED * np.sqrt(variances)).all())
