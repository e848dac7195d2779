"""Proportional odds, with the signs of R's `polr`: logit P(y ≤ k) = threshold k − predictor."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.row_losses import softplus
from fedkeel.problems.shaped import ByShape, Shaped, ShapedLoss
from fedkeel.tables.families.base import Arrays, Family, Scores, Totals
from fedkeel.tables.families.multinomial import Multinomial

NEVER = 1e300
"""The threshold beyond the first level and the last."""


def even_thresholds(count: int) -> np.ndarray:
    """Those that make all levels equally likely."""
    return special.logit(np.arange(1, count + 1) / (count + 1))


def _variance(odds: np.ndarray) -> np.ndarray:
    return special.expit(odds) * special.expit(-odds)


def _skew(odds: np.ndarray) -> np.ndarray:
    return -_variance(odds) * np.tanh(odds / 2)


class CumulativeLogit(ShapedLoss):
    """The shape is the thresholds' distance from even ones, so that zero is a valid start.

    With a and b a level's thresholds less the predictor, its probability is σ(b) σ(−a) (1 − exp(a − b)).
    """

    name = "ordinal"

    @property
    def _cuts(self) -> np.ndarray:
        return np.r_[-NEVER, even_thresholds(len(self.shape)) + self.shape, NEVER]

    def _ends(self, predictor: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level = y.astype(int)
        return self._cuts[level] - predictor, self._cuts[level + 1] - predictor

    def loss(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        below, above = self._ends(predictor, y)
        return softplus(below) + softplus(-above) - np.log(-np.expm1(-np.diff(self._cuts)))[y.astype(int)]

    def slope(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        below, above = self._ends(predictor, y)
        return special.expit(-above) - special.expit(below)

    def curvature(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.add(*map(_variance, self._ends(predictor, y)))

    def third(self, predictor: np.ndarray, y: np.ndarray) -> np.ndarray:
        return -np.add(*map(_skew, self._ends(predictor, y)))

    @property
    def _narrowness(self) -> np.ndarray:
        """For each level, the derivative of log(1 − exp(−gap)) in the gap between its thresholds."""
        return 1 / np.expm1(np.minimum(np.diff(self._cuts), 700))

    def _lines(self, y: np.ndarray, of_below: np.ndarray, of_above: np.ndarray) -> np.ndarray:
        lines, level, rows = np.zeros((len(self.shape) + 2, len(y))), y.astype(int), np.arange(len(y))
        lines[level, rows], lines[level + 1, rows] = of_below, of_above
        return lines[1:-1]

    def by_shape(self, predictor: np.ndarray, y: np.ndarray) -> ByShape:
        (below, above), narrow = self._ends(predictor, y), self._narrowness[y.astype(int)]
        return ByShape(
            self._lines(y, special.expit(below) + narrow, -special.expit(-above) - narrow),
            self._lines(y, -_variance(below), -_variance(above)),
            self._lines(y, _skew(below), _skew(above)),
        )

    def shape_curvature(self, predictor: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        narrow, gaps = self._narrowness, np.diff(np.eye(len(self.shape) + 2), axis=0)[:, 1:-1]
        of_gaps = np.bincount(y.astype(int), weight, len(narrow)) * narrow * (1 + narrow)
        return np.diag(self._lines(y, *map(_variance, self._ends(predictor, y))) @ weight) + (
            gaps.T * of_gaps @ gaps
        )


class Ordinal(Family):
    name, title, ratio, kinds = "ordinal", "Proportional odds regression", "odds ratio", ("levels",)
    row_loss: CumulativeLogit = CumulativeLogit()
    metrics = Multinomial.metrics
    about_outcome = (
        "The levels of {outcome.name} are in the order {order}. An odds ratio above 1 favours the later ones."
    )
    separation = "order the outcome perfectly"
    has_thresholds = biased_in_small_groups = takes_random_effects = True

    def latent_variance(self, totals: Totals) -> float:
        return np.pi**2 / 3

    def ancillary(self, levels: Sequence[str]) -> list[str]:
        return [f"{low}|{high}" for low, high in itertools.pairwise(levels)]

    def ancillary_origin(self, count: int) -> np.ndarray:
        return even_thresholds(count)

    def ancillary_start(self, totals: Totals, count: int) -> np.ndarray:
        return special.logit(np.cumsum(totals.outcome)[:-1] / totals.weight) - even_thresholds(count)

    def objective(self, ridge: float | np.ndarray, sparse: bool) -> Shaped:
        return Shaped(self.row_loss, ridge, sparse)

    def totals(self, totals: Totals, rows: LinearRows, weight: np.ndarray, blocks: int) -> Totals:
        return totals._replace(outcome=np.bincount(rows.outcome.astype(int), weight, blocks + 1) * 1.0)

    def working(self, rows: LinearRows, weight: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients start at zero."""
        return weight, np.zeros((1, len(weight)))

    def start_line(self, totals: Totals) -> tuple[float, float]:
        return 0.0, 3.0  # a row's mean curvature tends to a third as the levels grow many

    def nothing_to_fit(self, totals: Totals, outcome: str) -> str:
        cause = f"a level of {outcome} has no rows, so its thresholds cannot be told apart; do not list it"
        return "" if np.all(totals.outcome) else cause

    def predict(self, predictors: np.ndarray, ancillary: np.ndarray) -> np.ndarray:
        return np.diff(special.expit(np.r_[-np.inf, ancillary, np.inf] - predictors[0][:, None]), axis=1)

    def scores(self, predicted: np.ndarray, rows: Arrays, weight: np.ndarray) -> Scores:
        return Multinomial().scores(predicted, rows, weight)
