"""What the coordinator can ask about a likelihood that is a sum over the sites."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.exchange.reduce import TOTAL
from fedkeel.methods import newton
from fedkeel.problems.cox import Partial, RiskMoments
from fedkeel.problems.problem import Problem
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.families.base import NO_SPREAD, Totals
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.site_spread import LEAST_ROWS, SiteSpread
from fedkeel.tables.fitting.totals import AskTotals
from fedkeel.tables.site.source import Source
from fedkeel.tables.times import TimeScale, on_scale
from fedkeel.vector import Vector, is_finite

OVERFLOW = 1e30
"""Stands for a loss that is not finite, since such a reply is a fault."""


class LikelihoodTerms(NamedTuple):
    """The loss without its penalty, summed over all rows, and what inference needs at the same point."""

    loss: Annotated[float, TOTAL]
    gradient: Annotated[np.ndarray, TOTAL]
    hessian: Annotated[np.ndarray | None, TOTAL]
    score_products: Annotated[np.ndarray | None, TOTAL]
    """Over rows for robust standard errors, and over sites for clustered ones."""
    overflows: Annotated[int, TOTAL] = 0
    """The sites whose sums were not finite and were sent as zeros, since such a reply is a fault."""
    spread: Annotated[np.ndarray, TOTAL] = NO_SPREAD
    """The sums of `Family.spread`."""
    information: Annotated[np.ndarray | None, TOTAL] = None
    """What the standard errors are taken from, where that is not the Hessian."""
    correction: Annotated[float, TOTAL] = 0.0
    """The part of the loss that is no likelihood of the rows."""
    sites: Annotated[SiteSpread, TOTAL] = SiteSpread()

    def penalised(self, params: np.ndarray, rows: int, penalty: np.ndarray) -> tuple[float, np.ndarray, Any]:
        """The loss, gradient and Hessian of what a fit minimises."""
        hessian = None if self.hessian is None else self.hessian / rows + np.diag(penalty)
        return self.loss / rows + penalty @ params**2 / 2, self.gradient / rows + penalty * params, hessian


class Total(NamedTuple):
    value: Annotated[np.ndarray, TOTAL]


class Trend(NamedTuple):
    """The score for coefficients that grow in proportion to time, and the blocks of the information."""

    score: Annotated[np.ndarray, TOTAL]
    information: Annotated[np.ndarray, TOTAL]
    """Weighted by time to the powers 0, 1 and 2."""

    @classmethod
    def of(cls, moments: RiskMoments, times: np.ndarray, event_sums: np.ndarray) -> Trend:
        """`event_sums` holds the weighted columns summed over the events at each of `times`."""
        efron = moments.efron
        time = times[efron.time]
        score = times @ event_sums - (efron.weight * time) @ moments.means
        return cls(score, np.stack([moments.information(time**power) for power in range(3)]))


@dataclass(frozen=True)
class AskLikelihood(SourceTask):
    recipe: TableRecipe

    def disclosure(self, params: np.ndarray, detail: Any) -> Disclosure:
        return dataclasses.replace(
            self.recipe.disclosure(),
            models=(params,),
            clustered=isinstance(detail, str) and detail == "cluster",
        )

    def client(self, source: Source, params: np.ndarray, errors: str) -> LikelihoodTerms:
        rows, objective, x = (
            self.recipe.rows(source),
            self.recipe.objective(penalised=False),
            Vector.of(params),
        )
        square = None if self.recipe.wide else np.zeros((x.size, x.size))
        nothing = LikelihoodTerms(0.0, np.zeros(x.size), square, None if errors == "classical" else square)
        if expected := self.recipe.design.family.expected_information and square is not None:
            nothing = nothing._replace(information=square)
        if not (count := rows.design.shape[0]):
            return nothing
        with np.errstate(all="ignore"):  # a run that blew up is evaluated too
            loss, gradient = objective.loss_and_gradient(x, rows, None)
            score, products = count * gradient.tree, None
            if errors == "robust":
                products = objective.score_products(x, rows)
            elif errors == "cluster":
                products = np.outer(score, score)
            hessian = None if self.recipe.wide else count * objective.hessian(x, rows, None)
            reply = LikelihoodTerms(count * loss, score, hessian, products)
            if expected:
                reply = reply._replace(information=count * objective.information(x, rows))
            if not self.recipe.design.outcome.levels:  # a row's level alone shows no spread
                weight = np.ones(count) if rows.weight is None else rows.weight * self.recipe.mean_weight
                spread = self.recipe.design.family.spread(rows, self.recipe.completed(params, rows), weight)
                reply = reply._replace(spread=np.clip(np.nan_to_num(spread), -OVERFLOW, OVERFLOW))
            if count >= max(LEAST_ROWS, source.node.min_cell):
                reply = reply._replace(sites=self._site_spread(rows, params))
        return reply if is_finite(reply) else nothing._replace(overflows=1)

    def _site_spread(self, rows: Any, params: np.ndarray) -> SiteSpread:
        recipe, family = self.recipe, self.recipe.design.family
        if not family.takes_random_effects or recipe.design.site_term:
            return SiteSpread()
        weight = np.ones(len(rows.outcome)) if rows.weight is None else rows.weight
        weight = weight if family.least_squares or rows.weight is None else weight * recipe.mean_weight
        found = SiteSpread.of(family.row_loss.given(params[recipe.of_family]), rows, params, weight)
        return found if is_finite(found) else SiteSpread()

    def client_product(self, source: Source, params: np.ndarray, direction: np.ndarray) -> Total:
        rows = self.recipe.rows(source)
        if not (count := rows.design.shape[0]):
            return Total(np.zeros(len(params)))
        vectors = Vector.of(params), Vector.of(direction)
        return Total(
            count * self.recipe.objective(penalised=False).hessian_product(*vectors, rows, None).tree
        )


@dataclass(frozen=True)
class AskTrend(SourceTask):
    recipe: TableRecipe
    scale: TimeScale | None
    """None is time itself."""

    def disclosure(self, params: np.ndarray | None = None) -> Disclosure:
        declared, design = self.recipe.disclosure(), self.recipe.design
        if (
            self.scale is None
        ):  # the score is summed against the events' times, of which one may dwarf the rest
            timed = Disclosure(design.study, dataclasses.replace(design, sums_times=True))
            declared = dataclasses.replace(declared, others=(timed,))
        return dataclasses.replace(declared, models=() if params is None else (params,))

    def client(self, source: Source, params: np.ndarray) -> Trend:
        partial = Partial(rows := self.recipe.rows(source), params)
        times = on_scale(partial.sets.events.times, self.scale)
        return Trend.of(partial.moments(), times, partial.sets.tied(rows.scaled(rows.weight)))


@dataclass(frozen=True)
class AskLosses(SourceTask):
    recipe: TableRecipe

    def disclosure(self, points: np.ndarray) -> Disclosure:
        return self.recipe.disclosure()

    def client(self, source: Source, points: np.ndarray) -> Total:
        rows, objective = self.recipe.rows(source), self.recipe.objective(penalised=False)
        if not (count := rows.design.shape[0]):
            return Total(np.zeros(len(points)))
        with np.errstate(all="ignore"):
            losses = [count * objective.loss(Vector.of(params), rows, None) for params in points]
        return Total(np.fmin(losses, OVERFLOW))


def shortened(step: np.ndarray, longest: float | None) -> np.ndarray:
    return step if longest is None else step / max(np.abs(step).max() / longest, 1)


@dataclass(frozen=True)
class Likelihood:
    """Each method costs one exchange."""

    federation: Federation
    recipe: TableRecipe

    coordinated: ClassVar[str] = ""
    """What leaves a site with no loss of its own, if anything. The federation then carries every exchange."""

    def steer(self, params: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """The step that Newton tries. It costs no exchange."""
        return shortened(-newton.solve(hessian, gradient), self.recipe.design.family.longest_step)

    def with_recipe(self, **changes: Any) -> Likelihood:
        """The same likelihood with other fields in its recipe."""
        return dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, **changes))

    def totals(self) -> Totals:
        return self.federation.ask(AskTotals(self.recipe, with_gram=not self.recipe.wide).client)

    def problem(self) -> Problem:
        return self.federation.problem(self.recipe)

    def terms(self, params: np.ndarray, errors: str = "classical") -> LikelihoodTerms:
        return self.federation.ask(AskLikelihood(self.recipe).client, params, errors)

    def losses(self, points: np.ndarray) -> np.ndarray:
        """At each line of parameters, the loss without its penalty, summed over all rows."""
        return self.federation.ask(AskLosses(self.recipe).client, points).value

    def hessian_product(self, params: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return self.federation.ask(AskLikelihood(self.recipe).client_product, params, direction).value

    def trend(self, params: np.ndarray, scale: TimeScale | None) -> Trend:
        return self.federation.ask(AskTrend(self.recipe, scale).client, params)
