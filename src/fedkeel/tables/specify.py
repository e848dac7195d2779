"""From a study to the model that fits it: a design, and the kind of likelihood that it needs."""

from __future__ import annotations

from dataclasses import replace

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.firth import check_firth
from fedkeel.tables.fitting.likelihood import Likelihood
from fedkeel.tables.fitting.model import Model, build_model, likelihood_of
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.shared_baseline import SharedLikelihood
from fedkeel.tables.mixed.setup import mixed_likelihood
from fedkeel.tables.study import Study
from fedkeel.values import check_number


def specify(federation: Federation, study: Study, l2: float = 0.0, shared_baseline: bool = False) -> Model:
    """Agree on the design with the sites and ask for its totals, in three exchanges."""
    check_number("l2", l2, zero=True)
    return specify_agreed(federation, agree(federation, study), l2, shared_baseline)


def specify_agreed(federation: Federation, design: Design, l2: float, shared_baseline: bool) -> Model:
    family = design.family
    if shared_baseline and not family.has_baseline:
        raise InputError("only a Cox model, written Surv(time, event) ~ …, has a baseline to share")
    if family.has_baseline and design.site_term and not shared_baseline:
        raise InputError(
            "each site already has its own baseline hazard; site intercepts need a shared baseline"
        )
    if design.offset_codes and not family.takes_offset:
        raise InputError(f"a {family.name} model takes no offset; remove offset(…) from the formula")
    if not design.columns and not family.has_thresholds:
        raise InputError("the formula has no term to estimate; add one after the ~")
    recipe = TableRecipe(design.for_sites.json, float(l2))
    if design.study.firth:
        check_firth(recipe)
    if design.random:
        likelihood: Likelihood = mixed_likelihood(federation, recipe)
    elif shared_baseline:
        likelihood = SharedLikelihood.agreed(federation, recipe)
    else:
        likelihood = likelihood_of(federation, recipe)
    return replace(build_model(likelihood), agreed=design)
