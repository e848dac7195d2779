"""`fk.fit`: the pooled analysis of tables that stay at their sites."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.methods.auto import Auto
from fedkeel.methods.base import Method
from fedkeel.methods.lbfgs import LBFGS
from fedkeel.methods.newton import Newton
from fedkeel.privacy.accounting import Privacy
from fedkeel.tables.analyses.effects import Effect
from fedkeel.tables.combinations import check_combinations
from fedkeel.tables.estimating import Analysis, fit_plan
from fedkeel.tables.imputation.pooling import imputed_fit
from fedkeel.tables.plan import planned
from fedkeel.tables.private.fit import private_fit
from fedkeel.tables.results.result import Fit
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study
from fedkeel.values import check_number

RUN_OPTIONS = ("rounds", "seed", "clients_per_round", "checkpoint", "checkpoint_every", "progress")
METHODS_BY_NAME = {"newton": Newton, "auto": Auto, "lbfgs": LBFGS}


def fit(
    formula: str,
    data: Any,
    family: str | None = None,
    site: str | None = None,
    method: Method | str | None = None,
    l2: float = 0.0,
    where: str | None = None,
    missing: Any = None,
    rename: Any = None,
    weights: str | None = None,
    *,
    errors: str | None = None,
    firth: bool = False,
    quadrature: int | None = None,
    shared_baseline: bool = False,
    effect: Effect | None = None,
    propensity: str | None = None,
    estimand: str | None = None,
    impute: int | None = None,
    against: str | None = None,
    by_site: bool = False,
    validate: bool = False,
    test_hazards: bool = False,
    time_scale: str = "km",
    curves: Sequence[float] | None = None,
    curves_by: str | Sequence[str] | None = None,
    competing: str | None = None,
    risk_at: Sequence[float] | None = None,
    privacy: Privacy | None = None,
    bounds: Any = None,
    **options: Any,
) -> Fit:
    """Fit a model to all the sites' rows without pooling them.

    Args:
        formula: such as "disease ~ age + C(cp) + (1 | site)" or "Surv(time, event) ~ age + strata(sex)".
        data: a path or DataFrame per site, as a list or a dict; one table, with `site`; or a federation.
        family: "gaussian", "binomial", "poisson", "negative_binomial", "multinomial", "ordinal" or "cox";
            by default the outcome decides.
        site: the column that names each row's site.
        method: such as `fk.Scaffold(step=1, local_steps=10)`. By default Newton, or Auto for a wide model.
        l2: a ridge penalty on the mean loss over standardised columns. It spares intercepts.
        where: a filter on rows, such as "age >= 18".
        missing: codes that mean missing, such as {"chol": 0}.
        rename: column names to replace, such as {"thalch": "thalach"}.
        weights: the column of row weights.
        errors: "classical", "robust", or "cluster" for errors clustered by site. They apply to every test and
            curve. The default is classical, but robust for survival with fractional weights, as in R.
        firth: Firth's correction, which keeps a binomial or Poisson fit finite under separation.
        quadrature: the points over a single random effect, by default 15. One is Laplace's approximation.
        shared_baseline: one Cox baseline hazard for all sites, which reveals their event times.
        effect: a column, such as "arm", or one with values, such as {"age": [55, 75]}: add the standardised
            mean at each, with their differences and ratios.
        propensity: a model of treatment, such as "arm ~ age + sex", by which to weigh the rows.
        estimand: whose effect those weights give: "ate", the default, "att" or "overlap".
        impute: the number of imputations of the terms' missing values, such as 20.
        against: a smaller formula to test this one against. Both then use the rows complete for both.
        by_site: add each site's own estimates and their heterogeneity.
        validate: predict each site from a fit without it.
        test_hazards: test a Cox model's proportional hazards.
        time_scale: that of the test of hazards: "km" for one minus survival, or "identity".
        curves: the times at which to add Kaplan–Meier curves, for the groups in the columns `curves_by`.
            Their medians and log-rank tests come with them.
        competing: a condition for the rows that met a competing event. The curves are then of incidence.
        risk_at: the times at which a Cox model is to predict absolute risks, with `fit.risk`.
        privacy: such as `fk.Privacy(epsilon=1, delta=1e-6)`, for a differentially private fit.
        bounds: for that, the public range or levels of each column: {"age": (18, 100), "sex": ["F", "M"]}.
        options: other ways to prepare and read the tables (`recode`, `accept`, `event`, `site_intercepts`,
            `exclude_sites`, `missing_as_level`, `columns`, `sheet`, …), and `rounds`, `seed`,
            `clients_per_round`, `checkpoint`, `checkpoint_every` and `progress` as in `fk.run`.
    """
    running = {name: options.pop(name) for name in RUN_OPTIONS if name in options}
    preparing = {"where": where, "missing": missing, "rename": rename, "weights": weights, **options}
    study = Study.of(formula, family=family, common_with=against, **preparing)
    analysis = Analysis(
        l2=l2,
        errors=errors,
        firth=firth,
        quadrature=quadrature,
        shared_baseline=shared_baseline,
        effect=effect,
        propensity=propensity,
        estimand=estimand,
        impute=impute,
        against=against,
        by_site=by_site,
        validate=validate,
        test_hazards=test_hazards,
        time_scale=time_scale,
        curves=curves,
        curves_by=curves_by,
        competing=competing,
        risk_at=risk_at,
        privacy=privacy,
        bounds=bounds,
    )
    return fit_study(open_sites(data, site=site, study=study), study, analysis, _method(method), **running)


def _method(method: Method | str | None) -> Method | None:
    if not isinstance(method, str):
        return method
    if method.lower() not in METHODS_BY_NAME:
        raise InputError(
            f"method is one of {', '.join(METHODS_BY_NAME)}, or a value with its settings, such as "
            f"fk.Scaffold(step=1, local_steps=10); not {method!r}"
        )
    return METHODS_BY_NAME[method.lower()]()


def fit_study(
    federation: Federation, study: Study, analysis: Analysis, method: Method | None = None, **running: Any
) -> Fit:
    """`fit` for sites that are open already. With `against`, the study's `common_with` must hold it."""
    before = federation.ledger
    study = dataclasses.replace(study, firth=analysis.firth, quadrature=analysis.quadrature)
    study = study.excluding(federation.silent)
    if spending := analysis.spending(federation, study, {**running, "method": method}):
        return private_fit(federation, study, spending, analysis.bounds)
    check_number("l2", analysis.l2, zero=True)
    check_combinations(federation, study, {**vars(analysis), **running, "method": method})
    plan = planned(federation, study, analysis.effect, analysis.propensity, bool(analysis.impute))
    if plan.gaps and plan.gaps.lacking:
        analysis, seed = dataclasses.replace(analysis, by_site=False), running.pop("seed", 0)
        analyse = functools.partial(fit_plan, analysis=analysis, running={**running, "progress": False})
        found = imputed_fit(federation, plan, analyse, int(analysis.impute or 0), seed)
    else:
        found = fit_plan(federation, plan, analysis, running, method)
        found.description.extend(["No column has enough missing values to impute."] * bool(plan.gaps))
    ledger = federation.ledger.since(before)
    message = f"{found.message}; {ledger.exchanges} exchanges in all." if found.reached else found.message
    return dataclasses.replace(found, ledger=ledger, message=message)
