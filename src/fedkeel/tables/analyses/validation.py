"""How well a model predicts sites that it has not seen: each of its own in turn, or others."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError, Unanswered
from fedkeel.tables.agree.agreement import drafted
from fedkeel.tables.analyses.by_site import TOO_SMALL
from fedkeel.tables.analyses.calibration import calibrated, has_calibration
from fedkeel.tables.analyses.risk_groups import by_risk_groups
from fedkeel.tables.analyses.scoring import EVERY_SITE, ScoreApart, ScoreTogether, finished
from fedkeel.tables.analyses.validation_result import LINES, Validation, logits
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.model import Model, build_model
from fedkeel.tables.fitting.recipe import SMALL_SITES, TableRecipe
from fedkeel.tables.fitting.shared_baseline import SharedLikelihood
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.refusals import Refusals
from fedkeel.tables.study import Study

MOST_SINGLY, GROUPS = 60, 20
"""A refit for each site costs the square of the sites, so more than the first are left out in groups."""


def check_validation(model: Model) -> None:
    if model.totals.sites < 2:
        raise InputError("leaving one site out needs at least two sites")
    _check_design(model.design)


def _check_design(design: Design) -> None:
    if design.site_term:
        raise InputError(
            "a model with site intercepts cannot predict a site that it has not seen; validate without them"
        )


def leave_one_site_out(model: Model, pooled: Solution) -> Validation:
    """Refit without each site in turn. Hospitals that may not be shown apart are left out together."""
    federation, recipe = model.likelihood.federation, TableRecipe(model.recipe.agreed)
    known = [
        own for own in federation.ask(ScoreApart(recipe).client).own if own.site in model.design.site_names
    ]
    by_size = [own.site for own in sorted(known, key=lambda own: own.rows or 0) if own.rows]
    count = len(by_size) if len(by_size) <= MOST_SINGLY else GROUPS
    folds = [tuple(by_size[fold::count]) for fold in range(count)]
    many = f"The sites are many, so validation left them out in {count} groups, not singly."
    notes = [many] * (count < len(by_size))
    if small := sum(own.rows is None for own in known):
        folds.append((SMALL_SITES,))
        notes.append(f"Validation left out together the {small} sites that have {TOO_SMALL} to stand alone.")
    refits: dict[str, np.ndarray | str] = {}
    for sites in folds:
        refits |= dict.fromkeys(sites, _without(model, sites, pooled))
    fits = {site: refit for site, refit in refits.items() if not isinstance(refit, str)}
    reasons = {site: refit for site, refit in refits.items() if isinstance(refit, str)}
    by_site = _own_scores(federation, ScoreApart.of(recipe, fits), model.design, reasons)
    return replace(_scored(federation, ScoreTogether.of(recipe, fits), by_site, notes), folds=len(folds))


def _without(model: Model, sites: tuple[str, ...], pooled: Solution) -> np.ndarray | str:
    """The coefficients of all the design's columns without the sites' rows, or the reason for none."""
    likelihood = model.likelihood.with_recipe(held_out=sites)
    try:
        if model.shared_baseline:  # their event times go with them
            likelihood = SharedLikelihood.agreed(likelihood.federation, likelihood.recipe)
        fold = build_model(likelihood)
    except Unanswered:
        raise
    except InputError:
        return "the other sites cannot fit the model"
    if fold.recipe.dropped != model.recipe.dropped:
        return "a term can be estimated only with this site"
    if not model.design.family.least_squares:  # whose own start is exact
        fold = replace(fold, start=pooled.params)
    solution = solve(fold, progress=False)
    if solution.status != "converged":
        return f"no {'finite fit' if solution.status == 'separated' else 'fit'} without this site"
    params = pd.Series(fold.to_user_scale(solution.params), model.names)
    return params.reindex(model.design.parameter_names(model.design.columns), fill_value=0.0).to_numpy()


def design_elsewhere(federation: Federation, saved: Design, given: Study) -> Design:
    """A model's design on the rows that `given` chooses and prepares, after its own renaming and rules."""
    _check_design(saved)
    own = saved.study
    study = replace(
        own,
        rules=(*own.rules, *given.rules),
        rename=(*own.rename, *given.rename),
        accept=given.accept,
        weights=given.weights or own.weights,
        where=given.where,
        exclude_sites=given.exclude_sites,
        reading=given.reading,
        common_with=(),
        kept_levels=(),
        imputed=(),
    )
    draft = drafted(federation, study)  # which checks the new tables as those of a fit are checked
    found = {name: getattr(draft, name) for name in ("study", "sites", "pooled_sites", "unplaced", "notes")}
    return replace(saved, **found, weighting=None)  # the patients there are scored as they come


def at_other_sites(federation: Federation, design: Design, params: np.ndarray, by_site: bool) -> Validation:
    """Score one model everywhere, which needs no site's own figures unless `by_site`."""
    recipe, fits, refused = TableRecipe(design.for_sites.json), {EVERY_SITE: params}, Refusals()
    lines = _own_scores(None, ScoreApart(recipe), design, {})
    if by_site or federation.engine is None:
        with refused.catching("by_site"):
            lines = _own_scores(federation, ScoreApart.of(recipe, fits), design, {})
    left = f"{design.rows_dropped:,} rows were left out by the filter, or for a missing value."
    notes = [*design.notes, *[left] * bool(design.rows_dropped), *refused.sentences]
    return _scored(federation, ScoreTogether.of(recipe, fits), lines, notes)


def _own_scores(
    federation: Federation | None, task: ScoreApart, design: Design, reasons: dict[str, str]
) -> pd.DataFrame:
    lines, names = {}, set(design.site_names)
    for site, rows, scores in federation.ask(task.client).own if federation else ():
        if site in names and rows != 0:
            note = TOO_SMALL if rows is None else "" if scores else reasons.get(site, "too few rows")
            lines[site] = {"rows": rows, **_with_interval(scores), "note": note}
    return (
        pd.DataFrame.from_dict(lines, orient="index")
        .reindex(columns=[*_scores_of(design), "note"])
        .rename_axis("site")
    )


def _scores_of(design: Design) -> list[str]:
    names = ["rows", *design.family.metrics]
    names[2:2] = ["auc_se", "auc_lower", "auc_upper"] * ("auc" in names)
    lines = LINES[: 2 - design.family.has_baseline] if has_calibration(design) else ()
    return [*names, *(name + end for name in lines for end in ("", "_se"))]


def _with_interval(scores: dict[str, float]) -> dict[str, float]:
    if "auc" not in scores:
        return scores
    middle, error = logits(np.float64(scores["auc"]), scores["auc_se"])
    lower, upper = special.expit(middle + special.ndtri([0.025, 0.975]) * error)
    return scores | {"auc_lower": lower, "auc_upper": upper}


def _scored(
    federation: Federation, task: ScoreTogether, by_site: pd.DataFrame, notes: list[str]
) -> Validation:
    design, (rows, sums) = task.design, federation.ask(task.client)
    scores, within, calibration = {"rows": rows, **finished(sums)}, {}, None
    if "auc" in scores:
        within["auc_within_sites"] = scores["auc"]
        scores["auc"], scores["auc_se"], calibration = by_risk_groups(federation, task)
        if rows and calibration is None:
            notes.append("The sites hid the tenths of risk, which differ from earlier ones by one patient.")
    if rows and has_calibration(design):
        with (refused := Refusals()).catching("the calibration slope"):
            scores |= calibrated(design.family, lambda lines: federation.ask(task.client_lines, lines))
        notes += refused.sentences
    overall = pd.Series(_with_interval(scores) | within).reindex([*_scores_of(design), *within])
    return Validation(by_site, overall, calibration, 0, tuple(notes))
