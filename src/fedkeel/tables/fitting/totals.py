"""A model's first exchange: the sums that show collinear columns, and give Newton a good start."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from scipy import special

from fedkeel.exchange.reduce import TOTAL
from fedkeel.exchange.task import Task
from fedkeel.problems.cox import Partial
from fedkeel.problems.gram import gram
from fedkeel.problems.multinomial import indicators
from fedkeel.tables.fitting.recipe import TableRecipe


class Totals(NamedTuple):
    """Sums over rows, with the weights as the user gave them."""

    rows: Annotated[int, TOTAL]
    counted: Annotated[int, TOTAL]
    """The rows whose weight is above zero."""
    weight: Annotated[float, TOTAL]
    outcome: Annotated[np.ndarray, TOTAL]
    """One sum for each class but the reference; for other families, one in all."""
    within: Annotated[float, TOTAL] = 0.0
    """Squares of a gaussian outcome about its site's mean."""
    between: Annotated[float, TOTAL] = 0.0
    """Squares of those means."""
    constant: Annotated[float, TOTAL] = 0.0
    """The part of the log-likelihood that the loss leaves out."""
    saturated: Annotated[float, TOTAL] = 0.0
    """The loss of a perfect fit."""
    working_weight: Annotated[float, TOTAL] = 0.0
    gram: Annotated[np.ndarray | None, TOTAL] = None
    """XᵀWX under the working weights; for Cox, the information at zero. None for a wide model."""
    cross: Annotated[np.ndarray | None, TOTAL] = None
    """XᵀW times the working responses, then ones, then the offset: a line for each."""


@dataclass(frozen=True)
class AskTotals(Task):
    recipe: TableRecipe
    with_gram: bool

    def client(self, source: Any) -> Totals:
        rows = self.recipe.rows(source)
        count = rows.design.shape[0]
        weight = np.ones(count) if rows.weight is None else rows.weight
        totals = Totals(count, int((weight > 0).sum()), weight.sum(), np.zeros(1))
        return (self._survival if self.recipe.family == "cox" else self._linear)(totals, rows, weight)

    def _survival(self, totals: Totals, rows: Any, weight: np.ndarray) -> Totals:
        events = weight @ rows.event
        zero = np.zeros(self.recipe.size)
        information = Partial(rows, zero).curvature().information() if self.with_gram else None
        return totals._replace(outcome=np.array([events]), working_weight=events, gram=information)

    def _linear(self, totals: Totals, rows: Any, weight: np.ndarray) -> Totals:
        family, y = self.recipe.family, rows.outcome
        responses = indicators(y, self.recipe.blocks) * 1.0 if family == "multinomial" else y[None]
        totals = totals._replace(outcome=responses @ weight)
        if family == "gaussian":
            mean = totals.outcome[0] / (totals.weight or 1)
            totals = totals._replace(
                within=weight @ (y - mean) ** 2,
                between=totals.weight * mean**2,
                constant=np.log(weight[weight > 0]).sum() / 2,
            )
        offset = np.zeros(len(y)) if rows.offset is None else rows.offset
        if family == "poisson":
            totals = totals._replace(
                constant=-weight @ special.gammaln(y + 1), saturated=weight @ (y - special.xlogy(y, y))
            )
            mean = _poisson_means(y, offset, weight)  # for a step of reweighted least squares
            weight, responses = weight * mean, (np.log(mean) + (y - mean) / mean)[None]
        if not self.with_gram:
            return totals
        cross = (np.vstack([responses, np.ones(len(y)), offset]) * weight) @ rows.design
        return totals._replace(working_weight=weight.sum(), gram=gram(rows.design, weight), cross=cross)


def _poisson_means(counts: np.ndarray, offset: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Positive means halfway between the counts and what the site's overall rate would give."""
    exposure = np.exp(np.maximum(offset - offset.max(initial=-np.inf), -300))
    expected = (counts.sum() + 0.1) * exposure / exposure.sum()
    return (counts + expected) / 2


def outcome_scale(totals: Totals) -> float:
    """About the standard deviation of a gaussian outcome, or 1 if it has none."""
    between = totals.between - totals.outcome[0] ** 2 / totals.weight
    between = between if between > 1e-12 * totals.between else 0  # smaller, it is only rounding
    return float(np.sqrt((totals.within + between) / totals.weight)) or 1.0


def first_guess(recipe: TableRecipe, totals: Totals) -> tuple[np.ndarray, np.ndarray]:
    """A start for Newton, and a positive definite curvature of the mean loss to compare later ones with.

    The start is least squares on a working response a + b·y. For classes that is a step from the model
    with intercepts alone, under a bound on the curvature, so it cannot overshoot as Newton's step does.
    """
    assert totals.gram is not None
    level, slope = np.zeros(recipe.blocks), 1.0
    shares = np.clip(totals.outcome / totals.weight, 1e-6, 1 - 1e-6)
    if recipe.family == "binomial":  # Jaakkola and Jordan's bound
        odds = special.logit(shares[0])
        slope = 2 * odds / np.tanh(odds / 2) if abs(odds) > 1e-6 else 4.0
        level = odds - slope * shares
    elif recipe.family == "multinomial":  # Böhning's bound, for each class against the reference
        slope, reference = 2.0, max(1 - shares.sum(), 1e-6)
        level = np.log(shares / reference) - slope * (shares - reference)
    curvature = totals.gram / (totals.weight * slope) + np.diag(recipe.penalty[: len(totals.gram)])
    start = np.zeros(recipe.size)
    if totals.cross is not None:
        responses, (ones, offset) = totals.cross[:-2], totals.cross[-2:]
        if recipe.family == "multinomial":
            responses = responses - (ones - responses.sum(axis=0))
        responses = (responses - recipe.outcome_centre * ones) / recipe.outcome_scale
        target = (np.outer(level, ones) + slope * responses - offset) / (totals.weight * slope)
        start = np.linalg.solve(curvature, target.T).T.ravel()
    return start, np.kron(np.eye(recipe.blocks), curvature)
