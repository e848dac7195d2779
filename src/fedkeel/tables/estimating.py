"""One fit of an agreed plan, with the further analyses that were asked for."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.methods.base import Method
from fedkeel.privacy.accounting import Privacy
from fedkeel.tables.analyses.absolute_risk import baseline_hazard
from fedkeel.tables.analyses.by_site import heterogeneity, own_estimates
from fedkeel.tables.analyses.curves import checked_times, curves_of, curves_study
from fedkeel.tables.analyses.effects import Effect, standardise
from fedkeel.tables.analyses.hazards import TIME_SCALES, hazards_test
from fedkeel.tables.analyses.nested import compare
from fedkeel.tables.analyses.propensity import allow_for_weights, weighted
from fedkeel.tables.analyses.validation import check_validation, leave_one_site_out
from fedkeel.tables.fitting import assumptions, inference, rank
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.fitting.tallies import tallies
from fedkeel.tables.mixed import estimates as mixed
from fedkeel.tables.mixed.own_effects import own_effects
from fedkeel.tables.plan import Plan
from fedkeel.tables.private.spending import Spending, spending_for
from fedkeel.tables.refusals import Refusals
from fedkeel.tables.results import wording
from fedkeel.tables.results.result import Fit
from fedkeel.tables.specify import specify_agreed
from fedkeel.tables.study import Study
from fedkeel.values import check_choice

PRIVATE_OPTIONS = ("privacy", "bounds", "progress")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Analysis:
    """What to estimate from a study. `fk.fit` describes the fields."""

    l2: float = 0.0
    errors: str | None = None
    firth: bool = False
    quadrature: int | None = None
    shared_baseline: bool = False
    effect: Effect | None = None
    propensity: str | None = None
    estimand: str | None = None
    impute: int | None = None
    against: str | None = None
    by_site: bool | None = False
    """None adds the sites' own estimates on files, where the model allows them."""
    validate: bool = False
    test_hazards: bool = False
    time_scale: str = "km"
    curves: Sequence[float] | None = None
    curves_by: str | Sequence[str] | None = None
    competing: str | None = None
    risk_at: Sequence[float] | None = None
    privacy: Privacy | None = None
    bounds: Any = None

    def spending(self, federation: Federation, study: Study, running: dict[str, Any]) -> Spending | None:
        """That of a private fit, which refuses all else that has been asked for."""
        asked = {name: value for name, value in vars(self).items() if value != getattr(Analysis, name)}
        others = {name: value for name, value in (asked | running).items() if name not in PRIVATE_OPTIONS}
        return spending_for(federation, study, self.privacy, self.bounds, others)


def fit_plan(
    federation: Federation,
    plan: Plan,
    analysis: Analysis,
    running: dict[str, Any],
    method: Method | None = None,
) -> Fit:
    """All but the cost, which may be shared with other imputations."""
    design, treatment, study = plan.design, None, plan.design.study
    if plan.of_treatment:
        analysis = dataclasses.replace(analysis, errors=analysis.errors or "robust")
        estimand = analysis.estimand or "ate"
        design, treatment = weighted(federation, design, plan.of_treatment, estimand, str(analysis.errors))
    model = specify_agreed(federation, design, analysis.l2, analysis.shared_baseline)
    errors = inference.chosen_errors(model, analysis.errors)
    _check(model, analysis)
    solution, refused = solve(model, method, errors, **running), Refusals()
    found, propensity = {}, None
    if solution.status == "converged":
        if treatment:
            solution, propensity = allow_for_weights(model, solution, treatment)
        found = _estimates(model, solution, analysis, errors, refused)
        if plan.compared:
            with refused.catching("effect"):
                found["standardised"] = standardise(model, solution, errors, plan.compared)

    collinear = [model.design.columns[j] for j in model.recipe.dropped]
    excluded = list(dict.fromkeys([*study.exclude_sites, *federation.excluded]))
    description = wording.description(model, errors, collinear, excluded)
    if found:
        description += mixed.sentences(model, solution.end, found["random"]) if model.design.random else []
        description += _about_analyses(model, analysis, errors, found) + refused.sentences
        description += propensity.sentences if propensity else []
        description += assumptions.cautions(model, solution.end.terms, errors)
    unbounded = _unbounded(model, solution)
    with np.errstate(all="ignore"):  # the last model of a run that blew up
        last_params = pd.Series(model.to_user_scale(solution.params), model.names)
    return Fit(
        design=model.design,
        family=model.family,
        l2=model.recipe.l2,
        status=solution.status,
        message=wording.message(model, solution, unbounded),
        description=description,
        method=type(solution.run.method).__name__.lower(),
        engine=federation.engine or solution.run.engine,
        ledger=Ledger(),
        propensity=propensity,
        last_params=last_params,
        errors=errors,
        collinear=collinear,
        unbounded=unbounded,
        excluded_sites=excluded,
        run=solution.run,
        secure_sums=federation.secure_sums,
        refused=dict(refused),
        **found,
    )


def _check(model: Model, analysis: Analysis) -> None:
    assumptions.check_small_sites(model)
    if analysis.quadrature is not None and not model.design.random:
        raise InputError("--quadrature needs a random effect in the formula, such as (1 | site)")
    check_choice("time_scale", analysis.time_scale, TIME_SCALES)
    timed = analysis.test_hazards or analysis.curves is not None or analysis.risk_at is not None
    if timed and not model.design.family.has_baseline:
        raise InputError(
            "curves, absolute risks and the test of hazards need a model written Surv(time, event) ~ …"
        )
    if (analysis.curves_by or analysis.competing) and analysis.curves is None:
        raise InputError("survival curves need their times, such as --curves 90,180,365")
    if analysis.competing and analysis.risk_at is not None:
        raise InputError(
            "--risk-at takes every other end of follow-up as censoring, so under --competing it would "
            "overstate the risk; the curves give the cumulative incidence"
        )
    if analysis.test_hazards or analysis.against or analysis.by_site:
        inference.require_errors(model, "tests and the sites' own estimates")
    if analysis.validate:
        check_validation(model)


def _estimates(
    model: Model, solution: Solution, analysis: Analysis, errors: str, refused: Refusals
) -> dict[str, Any]:
    """The fields of a fit that has reached its answer. An extra that the sites refuse joins `refused`."""
    covariance = inference.covariance(model, solution, errors) if inference.has_errors(model) else None
    found: dict[str, Any] = {
        "covariance": None if covariance is None else pd.DataFrame(covariance, model.names, model.names),
        "tallies": tallies(model.design, model.totals.tallies),
        "df": inference.degrees_of_freedom(model, errors),
        "statistics": inference.all_statistics(model, solution),
    }
    nested = False
    if model.design.random:
        found["random"] = mixed.variances(model, solution)
        found["statistics"]["ICC"] = mixed.intraclass_correlation(model, solution.end)
        nested = found["random"].groups != model.totals.sites
    if analysis.against:
        with refused.catching("against"):
            found["comparison"] = compare(model, solution, analysis.against, errors)
    possible = covariance is not None and model.totals.sites > 1 and not model.likelihood.federation.engine
    if analysis.by_site or (analysis.by_site is None and possible and not nested):
        with refused.catching("by_site"):
            if model.design.random:
                found["random_effects"] = own_effects(solution)
            if not nested:  # or a site's own fit would ignore its groups
                found["by_site"] = own_estimates(model, errors)
                found["heterogeneity"] = heterogeneity(found["by_site"])
    if analysis.test_hazards:
        with refused.catching("test_hazards"):
            found["hazards_test"] = hazards_test(model, solution.params, analysis.time_scale)
    if analysis.curves is not None:
        with refused.catching("curves"):
            study = curves_study(model.design.study, analysis.curves_by, analysis.competing)
            federation, competing = model.likelihood.federation, bool(analysis.competing)
            found["survival_curves"] = curves_of(
                federation, study, analysis.curves, competing, analysis.errors
            )
    if analysis.risk_at is not None:
        with refused.catching("risk_at"):
            times = checked_times(analysis.risk_at, "absolute risks")
            found["baseline_hazard"] = baseline_hazard(model, solution, times, "by_site" in found)
    if analysis.validate:
        with refused.catching("validation"):
            found["validation"] = leave_one_site_out(model, solution)
    return found


def _about_analyses(model: Model, analysis: Analysis, errors: str, found: dict[str, Any]) -> list[str]:
    sentences = []
    if "by_site" in found and errors != "classical":
        sentences.append("The sites' own estimates, and so their heterogeneity, have robust errors.")
    if "hazards_test" in found:
        scale = "one minus the pooled Kaplan-Meier survival" if analysis.time_scale == "km" else "time itself"
        classical = " As in R it uses the classical variance, so here its p-values may be too small."
        sentences.append(
            f"The test of hazards is for a trend in {scale}.{classical * (errors != 'classical')}"
        )
    if curves := found.get("survival_curves"):
        sentences += curves.notes
    if "baseline_hazard" in found:
        own = found["baseline_hazard"]["site"].nunique() > 1
        whose = "a row's own site, or else that of all sites together" if own else "all sites together"
        grouped = ", from grouped times" * bool(model.likelihood.federation.engine)
        sentences.append(f"Absolute risks rest on the baseline hazard of {whose}{grouped}.")
    if validation := found.get("validation"):
        sentences += filter(None, [validation.pairs_compared, *validation.notes])
    return sentences


def _unbounded(model: Model, solution: Solution) -> list[str]:
    if not solution.unbounded.size:
        return []
    names = list(itertools.compress(model.names, rank.involved(solution.unbounded)))
    # On centred columns the intercept moves with any other coefficient.
    return [name for name in names if name.rpartition(": ")[2] != "Intercept"] or names
