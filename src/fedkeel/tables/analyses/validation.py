"""How well a model predicts sites that it has not seen: each of its own in turn, or others."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError, Unanswered
from fedkeel.tables.agree.agreement import drafted
from fedkeel.tables.analyses.by_site import TOO_SMALL
from fedkeel.tables.analyses.calibration import calibrated, has_calibration
from fedkeel.tables.analyses.meta_analysis import random_effects
from fedkeel.tables.analyses.risk_groups import by_risk_groups
from fedkeel.tables.analyses.scoring import EVERY_SITE, ScoreApart, ScoreTogether, finished
from fedkeel.tables.design import Design
from fedkeel.tables.export import plain
from fedkeel.tables.fitting.model import Model, build_model
from fedkeel.tables.fitting.recipe import SMALL_SITES, TableRecipe
from fedkeel.tables.fitting.shared_baseline import SharedLikelihood
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.refusals import Refusals
from fedkeel.tables.study import Study

MOST_SINGLY, GROUPS = 60, 20
"""A refit for each site costs the square of the sites, so more than the first are left out in groups."""

LINES = ("calibration_slope", "calibration_intercept")


@dataclass(frozen=True, eq=False)
class Validation:
    by_site: pd.DataFrame
    """Empty where real sites were not asked for their own scores."""
    overall: pd.Series
    """Over all predicted rows. `auc` is over all pairs; `auc_within_sites` and the C-index compare rows of
    the same site."""
    calibration: pd.DataFrame | None
    """For a binomial model, by tenths of predicted risk."""
    folds: int
    """The refits: one for each site, unless there are so many that groups were left out."""
    notes: tuple[str, ...] = ()

    @property
    def all_sites(self) -> pd.DataFrame:
        """`overall` as a line to go with `by_site`."""
        line = self.overall.to_frame("all sites").T.astype({"rows": int})
        return line.assign(note="")[self.by_site.columns]

    def in_brief(self, each_site: bool = True) -> pd.DataFrame:
        """For reading: a line for each site and one for all, with intervals and errors in brackets."""
        table = (
            pd.concat([self.by_site, self.all_sites]) if each_site and len(self.by_site) else self.all_sites
        )
        brief = table.drop(columns=table.filter(regex="_(se|lower|upper)$")).assign(
            rows=table["rows"].astype(float)
        )
        forms = {"auc": "{0:.3f} ({2:.3f} to {3:.3f})"} | dict.fromkeys(LINES, "{0:.3f} ({1:.3f})")
        for name in forms.keys() & set(table):
            cells = table.filter(regex=f"^{name}").astype(float).to_numpy()
            brief[name] = [
                "-" if np.isnan(c[0]) else forms[name].format(*c).partition(" (nan")[0] for c in cells
            ]
        headers = {"auc": "AUC (95% interval)", LINES[0]: "slope (SE)", LINES[1]: "intercept (SE)"}
        brief = brief if brief["note"].any() else brief.drop(columns="note")
        return brief.rename(columns=headers).rename_axis("site").reset_index()

    @property
    def across_sites(self) -> pd.DataFrame | None:
        """The random-effects summary of each score that has errors, with an interval for a new site.

        The AUC is summarised on the logit scale, on which its τ² stays.
        """
        own, lines = self.by_site.filter(regex="auc|calibration").astype(float), {}
        if "auc" in own:
            found = random_effects(*_logits(own["auc"].to_numpy(), own["auc_se"].to_numpy()))._asdict()
            ends = ("estimate", "lower", "upper", "prediction_lower", "prediction_upper")
            lines["auc"] = found | {name: special.expit(found[name]) for name in ends}
            lines["auc"]["std_error"] *= lines["auc"]["estimate"] * (1 - lines["auc"]["estimate"])
        for name in own.columns.intersection(LINES):
            lines[name] = random_effects(own[name].to_numpy(), own[f"{name}_se"].to_numpy())._asdict()
        lines = {name: line for name, line in lines.items() if line["sites"] > 1}
        return pd.DataFrame.from_dict(lines, orient="index").rename_axis("score") if lines else None

    @property
    def pairs_compared(self) -> str:
        """Which pairs of rows the overall measure of discrimination is over, if there is one."""
        if "c_index" in self.overall:
            return "The C-index of all sites is over the pairs within a site and stratum."
        if "auc" not in self.overall:
            return ""
        within = f"Over the pairs within a site it is {self.overall['auc_within_sites']:.4f}."
        if np.isnan(self.overall["auc"]):
            return f"The AUC over all pairs is not known, as the sites are in no secure sum. {within}"
        return f"The AUC of all sites is over all pairs. {within}"

    def frames(self) -> dict[str, pd.DataFrame | None]:
        """The tables by name, each with its labels in columns."""
        across = self.across_sites
        return {
            "validation_by_site": self.by_site.reset_index(),
            "validation_overall": self.overall.to_frame().T,
            "validation_across_sites": None if across is None else across.reset_index(),
            "calibration": self.calibration,
        }

    def to_dict(self) -> dict[str, Any]:
        """As `fedkeel validate --json` prints it."""
        tables = {
            name: frame.to_dict("records") for name, frame in self.frames().items() if frame is not None
        }
        return plain({"validation": self.overall.to_dict(), **tables, "notes": self.notes})


def _logits(auc: Any, error: Any) -> tuple[Any, Any]:
    with np.errstate(all="ignore"):
        return special.logit(auc), error / (auc * (1 - auc))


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
    return replace(saved, **found)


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
    middle, error = _logits(np.float64(scores["auc"]), scores["auc_se"])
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
