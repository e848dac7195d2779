"""`fk.fit`: the pooled analysis of tables that stay at their sites."""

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
from fedkeel.methods.auto import Auto
from fedkeel.methods.base import Method
from fedkeel.methods.lbfgs import LBFGS
from fedkeel.methods.newton import Newton
from fedkeel.tables.analyses.by_site import heterogeneity, own_estimates
from fedkeel.tables.analyses.curves import curves_for
from fedkeel.tables.analyses.hazards import hazards_test
from fedkeel.tables.analyses.nested import likelihood_ratio
from fedkeel.tables.analyses.validation import check_validation, leave_one_site_out
from fedkeel.tables.fitting import inference, rank
from fedkeel.tables.fitting.model import Model, specify
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.results import wording
from fedkeel.tables.results.result import Fit
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study

RUN_OPTIONS = ("rounds", "seed", "clients_per_round", "checkpoint", "checkpoint_every", "progress")
METHODS_BY_NAME = {"newton": Newton, "auto": Auto, "lbfgs": LBFGS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Analysis:
    """What to estimate from a study. `fit` describes the fields."""

    l2: float = 0.0
    errors: str = "classical"
    shared_baseline: bool = False
    against: str | None = None
    by_site: bool | None = False
    """None adds the sites' own estimates where the model allows them."""
    validate: bool = False
    test_hazards: bool = False
    curves: Sequence[float] | None = None
    curves_by: str | Sequence[str] | None = None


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
    errors: str = "classical",
    shared_baseline: bool = False,
    against: str | None = None,
    by_site: bool = False,
    validate: bool = False,
    test_hazards: bool = False,
    curves: Sequence[float] | None = None,
    curves_by: str | Sequence[str] | None = None,
    **options: Any,
) -> Fit:
    """Fit a model to all the sites' rows without pooling them.

    Args:
        formula: such as "disease ~ age + C(cp)" or "Surv(time, event) ~ age + strata(sex)".
        data: a path or DataFrame per site, as a list or a dict; one table, with `site`; or a federation.
        family: "gaussian", "binomial", "poisson", "multinomial" or "cox"; by default the outcome decides.
        site: the column that names each row's site.
        method: such as `fk.Scaffold(step=1, local_steps=10)`. By default Newton, or Auto for a wide model.
        l2: a ridge penalty on the mean loss over standardised columns. It spares intercepts.
        where: a filter on rows, such as "age >= 18".
        missing: codes that mean missing, such as {"chol": 0}.
        rename: column names to replace, such as {"thalch": "thalach"}.
        weights: the column of row weights.
        errors: "classical", "robust", or "cluster" for errors clustered by site.
        shared_baseline: one Cox baseline hazard for all sites, which reveals their event times.
        against: a smaller formula to test this one against. Both then use the rows complete for both.
        by_site: add each site's own estimates and their heterogeneity.
        validate: predict each site from a fit without it.
        test_hazards: test a Cox model's proportional hazards.
        curves: the times at which to add Kaplan–Meier curves, for the groups in the columns `curves_by`.
        options: other ways to prepare and read the tables (`recode`, `accept`, `event`, `site_intercepts`,
            `exclude_sites`, `columns`, `sheet`, …), and `rounds`, `seed`, `clients_per_round`,
            `checkpoint`, `checkpoint_every` and `progress` as in `fk.run`.
    """
    running = {name: options.pop(name) for name in RUN_OPTIONS if name in options}
    preparing = {"where": where, "missing": missing, "rename": rename, "weights": weights, **options}
    study = Study.of(formula, family=family, common_with=against, **preparing)
    analysis = Analysis(
        l2=l2,
        errors=errors,
        shared_baseline=shared_baseline,
        against=against,
        by_site=by_site,
        validate=validate,
        test_hazards=test_hazards,
        curves=curves,
        curves_by=curves_by,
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
    model = specify(federation, study, analysis.l2, analysis.shared_baseline)
    _check(model, analysis)
    solution = solve(model, method, analysis.errors, **running)
    runs = [solution]
    found = _estimates(model, solution, analysis, runs) if solution.status == "converged" else {}

    ledger = Ledger(*(now - then for now, then in zip(federation.ledger, before, strict=True)))
    if not model.shared_baseline:  # whose runs reach the sites through the federation
        for each in runs:
            ledger = ledger.plus(each.ledger)
    collinear = [model.design.columns[j] for j in model.recipe.dropped]
    excluded = list(dict.fromkeys([*study.exclude_sites, *getattr(federation, "excluded", ())]))
    description = wording.description(model, analysis.errors, collinear, excluded)
    if "validation" in found and (folds := found["validation"].folds) < model.totals.sites:
        description.append(f"The sites are many, so validation left them out in {folds} groups, not singly.")
    unbounded = _unbounded(model, solution)
    with np.errstate(all="ignore"):  # the last model of a run that blew up
        last_params = pd.Series(model.to_user_scale(solution.params), model.names)
    return Fit(
        design=model.design,
        family=model.family,
        l2=model.recipe.l2,
        status=solution.status,
        message=wording.message(model, solution, unbounded, ledger.exchanges),
        description=description,
        method=type(solution.run.method).__name__.lower(),
        engine=federation.engine or solution.run.engine,
        ledger=ledger,
        last_params=last_params,
        errors=analysis.errors,
        collinear=collinear,
        unbounded=unbounded,
        excluded_sites=excluded,
        run=solution.run,
        **found,
    )


def _check(model: Model, analysis: Analysis) -> None:
    inference.check_errors(model, analysis.errors)
    if not model.design.family.has_baseline and (analysis.test_hazards or analysis.curves is not None):
        raise InputError("survival curves and the test of hazards need a model written Surv(time, event) ~ …")
    if analysis.curves_by and analysis.curves is None:
        raise InputError("survival curves need their times, such as --curves 90,180,365")
    if analysis.test_hazards or analysis.against or analysis.by_site:
        inference.require_errors(model, "tests and the sites' own estimates")
    if analysis.validate:
        check_validation(model)


def _estimates(model: Model, solution: Solution, analysis: Analysis, runs: list[Solution]) -> dict[str, Any]:
    """The fields of a fit that has reached its answer. Any further runs join `runs`."""
    covariance = inference.covariance(model, solution, analysis.errors)
    found: dict[str, Any] = {
        "covariance": None if covariance is None else pd.DataFrame(covariance, model.names, model.names),
        "df": inference.degrees_of_freedom(model, analysis.errors),
        "statistics": inference.statistics(model, solution.end.terms),
    }
    if analysis.against:
        found["comparison"] = likelihood_ratio(model, solution, analysis.against, runs)
    possible = covariance is not None and model.totals.sites > 1
    if analysis.by_site or (analysis.by_site is None and possible):
        found["by_site"] = own_estimates(model)
        found["heterogeneity"] = heterogeneity(found["by_site"])
    if analysis.test_hazards:
        found["hazards_test"] = hazards_test(model, solution.params)
    if analysis.curves is not None:
        found["curves"] = curves_for(model, analysis.curves, analysis.curves_by)
    if analysis.validate:
        found["validation"] = leave_one_site_out(model, solution, runs)
    return found


def _unbounded(model: Model, solution: Solution) -> list[str]:
    if not solution.unbounded.size:
        return []
    names = list(itertools.compress(model.names, rank.involved(solution.unbounded)))
    # On centred columns the intercept moves with any other coefficient.
    return [name for name in names if name.rpartition(": ")[2] != "Intercept"] or names
