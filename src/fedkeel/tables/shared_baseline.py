"""A Cox model with one baseline hazard for all sites.

Its risk sets span the sites, so the likelihood is no sum over them. The sites reveal their event times,
and in each exchange their sums over the rows at risk at every one of those times.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.exchange import TOTAL, UNION, Task
from fedkeel.problems.cox import Curvature, ScoreTerms, SurvivalRows
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.problems.risk_sets import Efron, EventTimes, RiskSets, Sums
from fedkeel.tables.likelihood import Appraisal, Likelihood, Total, Trend
from fedkeel.tables.recipe import TableRecipe
from fedkeel.tables.survey import Survey, Totals
from fedkeel.vector import Vector, is_finite

MOST_NUMBERS = 5 * 10**7
"""In one site's reply: 400 MB."""


class Seen(NamedTuple):
    events: Annotated[frozenset[tuple[int, float]], UNION]


class Moments(NamedTuple):
    """Sums at each event time, but for the last."""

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

    def curvature(self) -> Curvature:
        efron, size = Efron(self.counts, self.weights, self.risk), self.columns.shape[1]

        def squares(hazard: Sums) -> np.ndarray:
            lower = np.zeros((size, size))
            lower[np.tril_indices(size)] = (
                hazard.at_risk @ self.second.at_risk - hazard.tied @ self.second.tied
            )
            return lower + np.tril(lower, -1).T

        return Curvature(efron, efron.means(self.first), squares)

    def appraisal(self) -> Appraisal:
        with np.errstate(all="ignore"):
            curvature = self.curvature()
            gradient = curvature.efron.weight @ curvature.means - self.columns.sum(axis=0)
            return Appraisal(
                curvature.efron.log_risk() - self.predictor, gradient, curvature.information(), None
            )


@dataclass(frozen=True)
class ShareRisk(Task):
    recipe: TableRecipe

    shows_rows: ClassVar[str] = "a shared baseline sends event times, and sums at each of them"

    def client_times(self, source: Any) -> Seen:
        strata, times = self.recipe.rows(source).risk_sets.events
        return Seen(frozenset(zip(strata.tolist(), times.tolist(), strict=True)))

    def _at(self, source: Any, events: EventTimes, params: np.ndarray) -> tuple[SurvivalRows, RiskSets, Any]:
        rows = self.recipe.rows(source)
        if self.recipe.design.sparse:
            rows = dataclasses.replace(rows, design=rows.design.toarray())
        risk = rows.weight * np.exp(rows.predictor(params))
        return rows, RiskSets(rows.time, rows.event, rows.strata, events), risk

    def client(self, source: Any, events: EventTimes, params: np.ndarray) -> Moments:
        with np.errstate(all="ignore"):  # a trial step may overflow; Newton then cuts it
            rows, sets, risk = self._at(source, events, params)
            first = rows.scaled(risk)
            lines = [sets.sums(first[:, : j + 1] * rows.design[:, j, None]) for j in range(len(params))]
            return Moments(
                counts=sets.tied(rows.event),
                weights=sets.tied(rows.weight),
                columns=sets.tied(rows.scaled(rows.weight)),
                risk=sets.sums(risk),
                first=sets.sums(first),
                second=Sums(*map(np.hstack, zip(*lines, strict=True))),
                predictor=(rows.weight * rows.event) @ rows.predictor(params),
            )

    def client_scores(
        self, source: Any, events: EventTimes, params: np.ndarray, terms: ScoreTerms, errors: str
    ) -> Total:
        scores = terms.residuals(*self._at(source, events, params))
        scores = scores.sum(axis=0, keepdims=True) if errors == "cluster" else scores
        return Total(scores.T @ scores)


@dataclass(frozen=True)
class SharedLikelihood(Likelihood):
    events: EventTimes
    last: dict[bytes, Moments] = field(default_factory=dict, init=False)
    """The latest reply, so that the loss, gradient and Hessian at one point cost one exchange."""

    @classmethod
    def agreed(cls, federation: Federation, recipe: TableRecipe) -> SharedLikelihood:
        pairs = np.array(sorted(federation.ask(ShareRisk(recipe).client_times).events)).reshape(-1, 2)
        if recipe.wide or len(pairs) * recipe.size * (recipe.size + 4) > MOST_NUMBERS:
            raise InputError(
                f"a shared baseline needs {recipe.size}² sums at each of {len(pairs)} event times, "
                "which is too large a message; round the times, use fewer terms, or keep a baseline per site"
            )
        return cls(federation, recipe, EventTimes(pairs[:, 0].astype(int), pairs[:, 1]))

    def _moments(self, params: np.ndarray) -> Moments:
        if (key := params.tobytes()) not in self.last:
            self.last.clear()
            self.last[key] = self.federation.ask(ShareRisk(self.recipe).client, self.events, params)
        return self.last[key]

    def survey(self) -> Totals:
        totals = self.federation.ask(Survey(self.recipe, with_gram=False).client)
        with np.errstate(all="ignore"):
            at_zero = self.appraise(np.zeros(self.recipe.size))
        if not is_finite(at_zero):
            raise InputError("the offset is too large for its exponential; subtract its typical value")
        return totals._replace(gram=at_zero.hessian)

    def problem(self) -> Problem:
        """A problem whose one client is the coordinator. Its exchanges are on the federation's ledger."""
        return Problem(Pooled(self), {"all sites": ()}, np.zeros(self.recipe.size))

    def appraise(self, params: np.ndarray, errors: str = "classical") -> Appraisal:
        moments = self._moments(params)
        if errors == "classical":
            return moments.appraisal()
        terms = ScoreTerms.of(*moments.curvature()[:2])
        products = self.federation.ask(
            ShareRisk(self.recipe).client_scores, self.events, params, terms, errors
        )
        return moments.appraisal()._replace(score_products=products.value)

    def trend(self, params: np.ndarray) -> Trend:
        moments = self._moments(params)
        return Trend.of(moments.curvature(), self.events.times, moments.columns)


@dataclass(frozen=True, eq=False)
class Pooled(Objective):
    """The penalised mean loss, for which the coordinator asks the sites."""

    likelihood: SharedLikelihood

    def engine(self, problem: Any) -> str:
        return "eager"

    def count_rows(self, name: str, data: Any) -> int:
        recipe = self.likelihood.recipe
        return sum(flow.used for flow in recipe.design.sites if flow.site not in recipe.held_out)

    def _mean(self, x: Vector) -> tuple[float, np.ndarray, np.ndarray]:
        total, penalty = self.likelihood.appraise(x.tree), self.likelihood.recipe.penalty
        return total.penalised(x.tree, self.count_rows("", None), penalty)

    def loss(self, x: Vector, batch: Any, weights: None) -> Any:
        return self._mean(x)[0]

    def gradient(self, x: Vector, batch: Any, weights: None) -> Vector:
        return Vector.of(self._mean(x)[1])

    def hessian(self, x: Vector, batch: Any, weights: None) -> Any:
        return self._mean(x)[2]
