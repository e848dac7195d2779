"""Leaving one site out: each site scores the model that was fitted without it, and sends back sums."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd

from fedkeel.engines.federation import SourceTask
from fedkeel.errors import InputError, Unanswered
from fedkeel.exchange.reduce import EACH, TOTAL
from fedkeel.tables.families.base import Scores
from fedkeel.tables.families.concordance import auc_pairs
from fedkeel.tables.fitting.model import Model, build_model
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.shared_baseline import SharedLikelihood
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.results.prediction import predict
from fedkeel.tables.site.disclosure import Disclosure
from fedkeel.tables.site.source import Source

FEWEST_ROWS = 10
"""A smaller site counts towards the overall scores, but its own are not given."""

MOST_SINGLY, GROUPS = 60, 20
"""A refit for each site costs the square of the sites, so more than the first are left out in groups."""

BINS = 10


@dataclass(frozen=True, eq=False)
class Validation:
    by_site: pd.DataFrame
    overall: pd.Series
    """Over all predicted rows. `auc` is over all pairs, and NaN at real sites, which send no prediction.
    `auc_within_sites` and the C-index compare rows of the same site."""
    calibration: pd.DataFrame | None
    """For a binomial model, by tenths of predicted risk."""
    folds: int
    """The refits: one for each site, unless there are so many that groups were left out."""

    @property
    def all_sites(self) -> pd.DataFrame:
        """`overall` as a line to go with `by_site`."""
        line = self.overall.to_frame("all sites").T.astype({"rows": int})
        return line.assign(note="")[self.by_site.columns]

    @property
    def pairs_compared(self) -> str:
        """Which pairs of rows the overall measure of discrimination is over, if there is one."""
        if "c_index" in self.overall:
            return "The C-index of all sites is over the pairs within a site and stratum."
        if "auc" not in self.overall:
            return ""
        within = f"Over the pairs within a site it is {self.overall['auc_within_sites']:.4f}."
        if np.isnan(self.overall["auc"]):
            return f"No prediction left a site, so the AUC over all pairs is not known. {within}"
        return f"The AUC of all sites is over all pairs. {within}"


class SiteScores(NamedTuple):
    own: Annotated[Scores | None, EACH]
    total: Annotated[Scores, TOTAL]
    bins: Annotated[np.ndarray, TOTAL]
    """For each tenth of risk: rows, and sums of weights, predictions and outcomes."""


@dataclass(frozen=True)
class Score(SourceTask):
    recipe: TableRecipe

    def disclosure(self, *message: Any) -> Disclosure:
        return replace(self.recipe.disclosure(), apart="all")

    def client(self, source: Source, fits: dict[str, np.ndarray]) -> SiteScores:
        design, family = self.recipe.design, self.recipe.design.family
        rows, bins = design.arrays(source), np.zeros((4, BINS))
        if source.name not in fits:
            return SiteScores(None, dict.fromkeys(family.metrics, np.zeros(2)), bins)
        weight = np.ones(len(rows.y)) if rows.weights is None else rows.weights
        predicted = predict(design, fits[source.name], rows)
        sums = family.scores(predicted, rows, weight)
        if "auc" in sums:
            tenth = _tenths(predicted, source.node.min_cell)
            bins += [
                np.bincount(tenth, part, BINS) for part in (None, weight, weight * predicted, weight * rows.y)
            ]
        return SiteScores(sums if len(rows.y) >= FEWEST_ROWS else None, sums, bins)


class Risks(NamedTuple):
    weights: Annotated[Counter[tuple[float, float]], TOTAL]
    """By predicted risk and outcome."""


@dataclass(frozen=True)
class CountRisks(SourceTask):
    recipe: TableRecipe

    def disclosure(self, *message: Any) -> Disclosure:
        cause = "the AUC over all pairs sends every row's predicted risk"
        return replace(self.recipe.disclosure(), shows_rows=cause)

    def client(self, source: Source, fits: dict[str, np.ndarray]) -> Risks:
        design, weights = self.recipe.design, Counter[tuple[float, float]]()
        if source.name in fits:
            rows = design.arrays(source)
            weight = np.ones(len(rows.y)) if rows.weights is None else rows.weights
            risk = predict(design, fits[source.name], rows)
            weights.update(pd.Series(weight).groupby([risk, rows.y]).sum().to_dict())
        return Risks(weights)


def _pooled_auc(model: Model, fits: dict[str, np.ndarray]) -> float:
    federation = model.likelihood.federation
    if federation.engine is not None or not fits:
        return np.nan
    seen = federation.ask(CountRisks(model.recipe).client, fits).weights
    (risk, y), weight = np.array(list(seen)).T, np.array(list(seen.values()))
    return _finish({"auc": auc_pairs(risk, weight * y, weight * (1 - y))})["auc"]


def _tenths(risk: np.ndarray, least: int) -> np.ndarray:
    """Each row's tenth of risk; where that has under `least` rows, the nearest that has enough."""
    tenth = np.minimum(risk * BINS, BINS - 1).astype(int)
    counts = np.bincount(tenth, minlength=BINS)
    enough = np.flatnonzero(counts >= min(least, counts.max()))
    return enough[np.abs(np.arange(BINS)[:, None] - enough).argmin(axis=1)][tenth]


def check_validation(model: Model) -> None:
    if model.totals.sites < 2:
        raise InputError("leaving one site out needs at least two sites")
    if model.design.site_term:
        raise InputError(
            "a model with site intercepts cannot predict a site that it has not seen; validate without them"
        )


def leave_one_site_out(model: Model, pooled: Solution) -> Validation:
    """Refit without each site in turn."""
    flows = [flow for flow in model.design.sites if flow.used]
    folds = len(flows) if len(flows) <= MOST_SINGLY else GROUPS
    by_size = [flow.site for flow in sorted(flows, key=lambda flow: flow.used)]
    refits: dict[str, np.ndarray | str] = {}
    for fold in range(folds):
        sites = tuple(by_size[fold::folds])
        refits |= dict.fromkeys(sites, _without(model, sites, pooled))
    fits = {site: refit for site, refit in refits.items() if not isinstance(refit, str)}
    reply = model.likelihood.federation.ask(Score(model.recipe).client, fits)

    lines, metrics = {}, model.design.family.metrics
    for flow, own in zip(model.design.sites, reply.own, strict=True):
        if flow.used:
            note = "" if own else "too few rows" if flow.site in fits else refits[flow.site]
            lines[flow.site] = {"rows": flow.used, **(_finish(own) if own else {}), "note": note}
    by_site = pd.DataFrame.from_dict(lines, orient="index").reindex(columns=["rows", *metrics, "note"])
    overall = {"rows": sum(flow.used for flow in flows if flow.site in fits), **_finish(reply.total)}
    overall, calibration = {name: overall[name] for name in ("rows", *metrics)}, None
    if "auc" in metrics:
        overall |= {"auc": _pooled_auc(model, fits), "auc_within_sites": overall["auc"]}
        calibration = _calibration(reply.bins)
    return Validation(by_site.rename_axis("site"), pd.Series(overall), calibration, folds)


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
        fold = dataclasses.replace(fold, start=pooled.params)
    solution = solve(fold, progress=False)
    if solution.status != "converged":
        return f"no {'finite fit' if solution.status == 'separated' else 'fit'} without this site"
    params = pd.Series(fold.to_user_scale(solution.params), model.names)
    return params.reindex(model.design.parameter_names(model.design.columns), fill_value=0.0).to_numpy()


def _finish(totals: Scores) -> dict[str, float]:
    ratios = {name: float(top / bottom) if bottom else np.nan for name, (top, bottom) in totals.items()}
    return {name: value**0.5 if name == "rmse" else value for name, value in ratios.items()}


def _calibration(bins: np.ndarray) -> pd.DataFrame:
    used = np.flatnonzero(bins[1])
    rows, weight, predicted, observed = bins[:, used]
    return pd.DataFrame(
        {
            "lower": used / BINS,
            "upper": (used + 1) / BINS,
            "rows": rows.astype(int),
            "predicted": predicted / weight,
            "observed": observed / weight,
        }
    )
