"""Cox's proportional hazards model with Efron ties, each client being its own stratum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from fedkeel.problems.gram import gram
from fedkeel.problems.objective import Objective
from fedkeel.problems.risk_sets import REACH, DelayedRiskSets, Efron, EventTimes, Placed, RiskSets, Sums, Ties
from fedkeel.vector import Vector


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SurvivalRows:
    """One client's rows. `strata` and `clusters` hold whole-number codes."""

    design: Any
    time: np.ndarray
    event: np.ndarray
    strata: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    entry: np.ndarray | None = None
    clusters: np.ndarray | None = None

    @cached_property
    def risk_sets(self) -> RiskSets:
        return self.at_risk(None, lambda times: times)

    def at_risk(self, events: EventTimes | None, moved: Callable[[np.ndarray], np.ndarray]) -> RiskSets:
        """At any event times, with the rows' own times `moved`."""
        ends = moved(self.time), self.event, self.strata, events
        return RiskSets(*ends) if self.entry is None else DelayedRiskSets(moved(self.entry), *ends)

    def by_cluster(self, values: np.ndarray) -> np.ndarray:
        """Lines of values, added within each cluster."""
        if self.clusters is None or not len(values):
            return values
        codes = self.clusters - self.clusters.min()
        return Placed(codes, codes >= 0, codes.max() + 1).sum(values)

    @cached_property
    def ties(self) -> Ties:
        return Ties(self.risk_sets.tied(self.event), self.risk_sets.tied(self.weight))

    def predictor(self, coefficients: np.ndarray) -> np.ndarray:
        return self.design @ coefficients + self.offset

    def scaled(self, factors: np.ndarray) -> Any:
        """The design with each row multiplied by its factor."""
        design = self.design
        return design.multiply(factors[:, None]) if sparse.issparse(design) else design * factors[:, None]


class RiskMoments(NamedTuple):
    """What the information matrix is made of."""

    efron: Efron
    means: np.ndarray
    """For each of Efron's terms, the mean of the columns over its risk set."""
    squares: Callable[[Sums], np.ndarray]
    """Σ over rows of risk × integrated hazard × x xᵀ, for given increments of the hazard."""

    def information(self, times: np.ndarray | float = 1.0) -> np.ndarray:
        """The sum of the columns' covariances in each risk set, each multiplied by `times`."""
        return self.squares(self.efron.hazard(times)) - gram(self.means, self.efron.weight * times)


class ScoreTerms(NamedTuple):
    """What a row's score residual needs to know of the other rows, at each event time."""

    hazard: Sums
    weighted_means: Sums
    event_means: np.ndarray

    @classmethod
    def of(cls, efron: Efron, means: np.ndarray) -> "ScoreTerms":
        return cls(efron.hazard(), efron.hazard(means), efron.average(means))

    def residuals(self, rows: SurvivalRows, sets: RiskSets, risk: np.ndarray) -> np.ndarray:
        """Each row's share of the score, given its weighted risk."""
        events = rows.weight * rows.event
        own = rows.scaled(events - risk * sets.integrate(self.hazard))
        others = events[:, None] * sets.at_event(self.event_means)
        return np.asarray(own - (others - risk[:, None] * sets.integrate(self.weighted_means)))


class Partial:
    """The partial likelihood of one client's rows at given coefficients."""

    def __init__(self, rows: SurvivalRows, coefficients: np.ndarray) -> None:
        self.rows = rows
        self.sets, self.predictor = rows.risk_sets.rescaled(rows.predictor(coefficients), rows.weight)
        self.risk = rows.weight * np.exp(self.predictor)
        self.events = rows.weight * rows.event
        self.efron = Efron(rows.ties, self.sets.sums(self.risk))

    def loss(self) -> float:
        if isinstance(self.sets, DelayedRiskSets) and self.predictor.min(initial=0) < -REACH:
            return self.sets.far_loss(self.rows.ties, self.predictor, self.rows.weight)
        return self.efron.log_risk() - self.events @ self.predictor

    def expected(self, hazard: Sums) -> np.ndarray:
        return self.risk * self.sets.integrate(hazard)

    def gradient(self) -> np.ndarray:
        return (self.expected(self.efron.hazard()) - self.events) @ self.rows.design

    def moments(self) -> RiskMoments:
        means = self.efron.means(self.sets.sums(self.rows.scaled(self.risk)))
        return RiskMoments(self.efron, means, lambda hazard: gram(self.rows.design, self.expected(hazard)))

    def information_product(self, direction: np.ndarray) -> np.ndarray:
        along = self.rows.design @ direction
        means = self.efron.means(self.sets.sums((self.risk * along)[:, None]))[:, 0]
        spread = self.expected(self.efron.hazard()) * along - self.expected(self.efron.hazard(means))
        return spread @ self.rows.design


@dataclass(frozen=True)
class Cox(Objective):
    """Minus the log partial likelihood per row, plus ½ Σ l2_j w_j²."""

    l2: float | np.ndarray = 0

    def engine(self, problem: Any) -> str:
        return "eager"  # risk sets couple the rows, so they can be neither padded nor summed in chunks

    def loss(self, x: Vector, batch: SurvivalRows, weights: None) -> Any:
        return self._loss(Partial(batch, x.tree), x)

    def gradient(self, x: Vector, batch: SurvivalRows, weights: None) -> Vector:
        return self._gradient(Partial(batch, x.tree), x)

    def _loss(self, partial: Partial, x: Vector) -> Any:
        return partial.loss() / len(partial.risk) + (self.l2 * x.tree**2).sum() / 2

    def _gradient(self, partial: Partial, x: Vector) -> Vector:
        return Vector.of(partial.gradient() / len(partial.risk) + self.l2 * x.tree)

    def loss_and_gradient(self, x: Vector, batch: SurvivalRows, weights: None) -> tuple[Any, Vector]:
        partial = Partial(batch, x.tree)
        return self._loss(partial, x), self._gradient(partial, x)

    def hessian_product(self, x: Vector, direction: Vector, batch: SurvivalRows, weights: None) -> Vector:
        product = Partial(batch, x.tree).information_product(direction.tree)
        return Vector.of(product / len(batch.time) + self.l2 * direction.tree)

    def hessian(self, x: Vector, batch: SurvivalRows, weights: None) -> Any:
        return Partial(batch, x.tree).moments().information() / len(batch.time) + self.l2 * np.eye(x.size)

    def score_products(self, x: Vector, batch: SurvivalRows) -> np.ndarray:
        """Σ s sᵀ over the scores of the rows, or of their clusters: the middle of a sandwich estimate."""
        partial = Partial(batch, x.tree)
        terms = ScoreTerms.of(partial.efron, partial.moments().means)
        scores = batch.by_cluster(terms.residuals(batch, partial.sets, partial.risk))
        return scores.T @ scores
