"""A Cox model with one baseline hazard for all sites.

Its risk sets span the sites, so the likelihood is no sum over them. The sites reveal their event times,
and in each exchange their sums over the rows at risk at every one of those times.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import MAX, TOTAL, UNION
from fedkeel.problems.cox import RiskMoments, ScoreTerms, SurvivalRows
from fedkeel.problems.problem import Problem
from fedkeel.problems.risk_sets import REACH, Efron, EventTimes, RiskSets, Sums, Ties
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.families.base import Totals
from fedkeel.tables.fitting.coordinated import CoordinatedLoss
from fedkeel.tables.fitting.likelihood import Likelihood, LikelihoodTerms, Total, Trend
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.totals import AskTotals
from fedkeel.tables.site.source import Source
from fedkeel.tables.times import TimeScale, merge_ties, on_scale, slack

MOST_NUMBERS = 5 * 10**7
"""In one site's reply: 400 MB."""


class EventsSeen(NamedTuple):
    events: Annotated[frozenset[tuple[int, float]], UNION]


class RiskSums(NamedTuple):
    """Sums at each event time, but for the last two fields."""

    counts: Annotated[np.ndarray, TOTAL]
    weights: Annotated[np.ndarray, TOTAL]
    columns: Annotated[np.ndarray, TOTAL]
    """Over the events, weighted."""
    risk: Annotated[Sums, TOTAL]
    first: Annotated[Sums, TOTAL]
    second: Annotated[Sums, TOTAL]
    """The lower triangle of risk × x xᵀ."""
    predictor: Annotated[float, TOTAL]
    """Over all events, weighted."""
    units: Annotated[np.ndarray, MAX]
    """Those of log risk that these parameters need. The sums count only if they were asked for in them."""

    def moments(self) -> RiskMoments:
        efron, size = Efron(Ties(self.counts, self.weights), self.risk), self.columns.shape[1]

        def squares(hazard: Sums) -> np.ndarray:
            lower = np.zeros((size, size))
            lower[np.tril_indices(size)] = (
                hazard.at_risk @ self.second.at_risk - hazard.tied @ self.second.tied
            )
            return lower + np.tril(lower, -1).T

        return RiskMoments(efron, efron.means(self.first), squares)

    def terms(self) -> LikelihoodTerms:
        moments = self.moments()
        gradient = moments.efron.weight @ moments.means - self.columns.sum(axis=0)
        return LikelihoodTerms(
            moments.efron.log_risk() - self.predictor, gradient, moments.information(), None
        )


@dataclass(frozen=True)
class ShareRisk(SourceTask):
    recipe: TableRecipe

    def disclosure(self, *message: Any) -> Disclosure:
        cause = "--shared-baseline, unlike the default of one for each site, sends sums at every event time"
        return replace(self.recipe.disclosure(), shows_rows=cause)

    def client_times(self, source: Source) -> EventsSeen:
        strata, times = self.recipe.rows(source).risk_sets.events
        return EventsSeen(frozenset(zip(strata.tolist(), times.tolist(), strict=True)))

    def _at(
        self, source: Source, events: EventTimes, units: np.ndarray, params: np.ndarray
    ) -> tuple[SurvivalRows, RiskSets, np.ndarray]:
        """The rows, their risk sets, and their log risks in `units`."""
        rows = self.recipe.rows(source)
        if self.recipe.design.sparse:
            rows = dataclasses.replace(rows, design=rows.design.toarray())
        sets = rows.at_risk(events, lambda times: times + slack(times, events.times))
        sets, predictor = sets.in_units(units, rows.predictor(params), rows.weight)
        return rows, sets, np.minimum(predictor, REACH)  # more only where the units are wrong

    def client(self, source: Source, events: EventTimes, units: np.ndarray, params: np.ndarray) -> RiskSums:
        rows, sets, predictor = self._at(source, events, units, params)
        risk = rows.weight * np.exp(predictor)
        first = rows.scaled(risk)
        lines = [sets.sums(first[:, : j + 1] * rows.design[:, j, None]) for j in range(len(params))]
        return RiskSums(
            counts=sets.tied(rows.event),
            weights=sets.tied(rows.weight),
            columns=sets.tied(rows.scaled(rows.weight)),
            risk=sets.sums(risk),
            first=sets.sums(first),
            second=Sums(*map(np.hstack, zip(*lines, strict=True))),
            predictor=(rows.weight * rows.event) @ predictor,
            units=sets.units(rows.predictor(params), rows.weight),
        )

    def client_scores(
        self,
        source: Source,
        events: EventTimes,
        units: np.ndarray,
        params: np.ndarray,
        terms: ScoreTerms,
        errors: str,
    ) -> Total:
        rows, sets, predictor = self._at(source, events, units, params)
        scores = terms.residuals(rows, sets, rows.weight * np.exp(predictor))
        scores = scores.sum(axis=0, keepdims=True) if errors == "cluster" else rows.by_cluster(scores)
        return Total(scores.T @ scores)


@dataclass(frozen=True)
class SharedLikelihood(Likelihood):
    events: EventTimes
    last: dict[bytes, RiskSums] = field(default_factory=dict, init=False)
    """The latest reply, so that the loss, gradient and Hessian at one point cost one exchange."""

    coordinated: ClassVar[str] = "a shared baseline"

    @classmethod
    def agreed(cls, federation: Federation, recipe: TableRecipe) -> SharedLikelihood:
        pairs = np.array(sorted(federation.ask(ShareRisk(recipe).client_times).events)).reshape(-1, 2)
        if recipe.wide or len(pairs) * recipe.size * (recipe.size + 4) > MOST_NUMBERS:
            raise InputError(
                f"a shared baseline needs {recipe.size}² sums at each of {len(pairs)} event times, "
                "which is too large a message; keep a baseline for each site"
            )
        return cls(federation, recipe, EventTimes.distinct(pairs[:, 0].astype(int), merge_ties(pairs[:, 1])))

    def _sums(self, params: np.ndarray) -> RiskSums:
        if (key := params.tobytes()) not in self.last:
            client, units = ShareRisk(self.recipe).client, np.zeros(len(self.events.times))
            sums = self.federation.ask(client, self.events, units, params)
            if sums.units.any():  # a far outlier, whose risk overflows or drowns the others'
                sums = self.federation.ask(client, self.events, sums.units, params)
            self.last.clear()
            self.last[key] = sums
        return self.last[key]

    def totals(self) -> Totals:
        totals = self.federation.ask(AskTotals(self.recipe, with_gram=False).client)
        return totals._replace(gram=self.terms(np.zeros(self.recipe.size)).hessian)

    def losses(self, points: np.ndarray) -> np.ndarray:
        return np.array([self.terms(params).loss for params in points])

    def problem(self) -> Problem:
        """A problem whose one client is the coordinator. Its exchanges are on the federation's ledger."""
        design, held_out = self.recipe.design, self.recipe.held_out
        rows = design.rows - sum(flow.used for flow in design.sites if flow.site in held_out)
        return Problem(CoordinatedLoss(self, rows), {"all sites": ()}, np.zeros(self.recipe.size))

    def terms(self, params: np.ndarray, errors: str = "classical") -> LikelihoodTerms:
        sums = self._sums(params)
        if errors == "classical":
            return sums.terms()
        terms = ScoreTerms.of(*sums.moments()[:2])
        products = self.federation.ask(
            ShareRisk(self.recipe).client_scores, self.events, sums.units, params, terms, errors
        )
        return sums.terms()._replace(score_products=products.value)

    def trend(self, params: np.ndarray, scale: TimeScale | None) -> Trend:
        sums = self._sums(params)
        times = on_scale(self.events.times, scale)
        return Trend.of(sums.moments(), times, sums.columns)
