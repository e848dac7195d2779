"""All that the rest of the code knows of a family. The defaults are those of a generalised linear model."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from fedkeel.exchange.reduce import TOTAL
from fedkeel.problems.gram import gram
from fedkeel.problems.linear import Linear, LinearRows
from fedkeel.problems.objective import Objective
from fedkeel.problems.row_losses import RowLoss


class Arrays(NamedTuple):
    """One site's rows. They are shared with the site's cache, so leave them as they are."""

    X: Any  # standardised, dense or CSR
    y: np.ndarray  # the number, 1 for the event, or the level's index
    offset: np.ndarray | None
    weights: np.ndarray | None
    strata: np.ndarray | None  # indices into `Design.strata`
    time: np.ndarray | None
    entry: np.ndarray | None = None
    clusters: np.ndarray | None = None  # codes, of which no two sites share one

    def take(self, rows: slice) -> "Arrays":
        return self._replace(**{name: v[rows] for name, v in self._asdict().items() if v is not None})


class Totals(NamedTuple):
    """Sums over rows, with the weights as the user gave them."""

    sites: Annotated[int, TOTAL]
    """Those that have rows."""
    rows: Annotated[int, TOTAL]
    counted: Annotated[int, TOTAL]
    """The rows whose weight is above zero."""
    weight: Annotated[float, TOTAL]
    fractional: Annotated[int, TOTAL]
    """The sites at which some weight is no whole number."""
    outcome: Annotated[np.ndarray | float, TOTAL] = 0.0
    """Its sum, or the weight of each level."""
    within: Annotated[float, TOTAL] = 0.0
    """Squares of a measured outcome about its site's mean."""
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
    tallies: Annotated[np.ndarray | None, TOTAL] = None
    """From which come the rows and events at each level of a term."""

    @property
    def mean_weight(self) -> float:
        return float(self.weight / self.rows)

    @property
    def outcome_sum(self) -> float:
        return float(np.sum(self.outcome))


NO_SPREAD = np.zeros(5)

Scores = dict[str, np.ndarray]
"""For each measure of prediction, a numerator and a denominator that add up over sites."""


class Family:
    name: str
    title: str
    ratio: str | None = None
    """What the exponential of a coefficient is called."""
    kinds: tuple[str, ...]
    """The kinds of `Outcome` that it takes."""
    row_loss: RowLoss
    metrics: tuple[str, ...] = ("rmse", "observed", "predicted")
    about_outcome = ""
    """A sentence for the summary, with the fields `outcome`, `events` and `order`."""
    out_of_range = ""
    """What is wrong with a number that `row_loss` does not allow."""
    separation = "predict the outcome perfectly"
    unbounded_ancillary = ""
    """What it means that only the family's own parameters have no finite estimate."""

    least_squares = False
    """The loss is quadratic, so no estimate is infinite, and the residuals give the variance."""
    has_baseline = False
    """A baseline hazard takes the place of intercepts."""
    has_thresholds = False
    """The ancillary parameters cut the predictor's scale into ordered levels, in place of an intercept."""
    canonical = False
    """One predictor is the natural parameter, so the Hessian does not depend on the outcome."""
    expected_information = False
    """The standard errors come from `Linear.information`, and not from the Hessian."""
    longest_step: float | None = None
    """Of Newton, where the loss levels off beyond its minimum."""
    takes_offset = True
    takes_random_effects = False
    """It is least squares, or it has a `latent_variance` and a loss with a third derivative."""
    weights_are_sampling = False
    """Fractional weights make the errors robust by default."""
    biased_in_small_groups = False
    """An intercept for every few rows inflates the other coefficients (Neyman and Scott, 1948)."""
    weighs_by_outcome = False
    """The working weights follow the outcome, so a few rows may outweigh the rest by far."""

    def blocks(self, levels: Sequence[str]) -> int:
        """The coefficients of each column."""
        return 1

    def names(self, levels: Sequence[str], columns: Sequence[str]) -> list[str]:
        """Of the columns' coefficients, block by block."""
        return list(columns)

    def ancillary(self, levels: Sequence[str]) -> list[str]:
        """Parameters of no column, such as a shape. They come last and have no penalty."""
        return []

    def ancillary_origin(self, count: int) -> np.ndarray:
        """Their values where the problem's own parameters are zero."""
        return np.zeros(count)

    def ancillary_start(self, totals: Totals, count: int) -> np.ndarray:
        """Newton's start for them, measured from that origin."""
        return np.zeros(count)

    def measures(self, ancillary: np.ndarray) -> dict[str, float]:
        """What the fit's statistics say of their estimates."""
        return {}

    def latent_variance(self, totals: Totals) -> float:
        """That of a row about its group on the predictor's scale, for the intraclass correlation."""
        raise NotImplementedError

    def given(self, ancillary: np.ndarray) -> Self:
        """The family whose `row_loss` has these ancillary parameters, measured from their origin."""
        if not len(ancillary):
            return self
        family = copy.copy(self)
        family.row_loss = self.row_loss.given(ancillary)
        return family

    def objective(self, ridge: float | np.ndarray, sparse: bool) -> Objective:
        return Linear(self.row_loss, ridge, sparse)

    def rows(self, arrays: Arrays, centre: float, scale: float) -> Any:
        """The rows in the form that the objective takes, given the result of `outcome_units`."""
        return LinearRows(arrays.X, arrays.y, arrays.offset, arrays.weights)

    def unbounded_at(self, outcome: float) -> bool:
        """Whether rows that all have this outcome have an infinite intercept. A text is NaN."""
        return not self.least_squares

    def row_weights(self, predictors: np.ndarray, rows: Any) -> np.ndarray:
        """Each row's weight in the Hessian, from a column of predictors for each block."""
        weights = self.row_loss.curvature(predictors[:, 0], rows.outcome)
        return weights if rows.weight is None else weights * rows.weight

    def uninformative(self, y: np.ndarray) -> str:
        """Why a site with these outcomes has no estimates of its own, if it has none."""
        return "only one outcome value" * bool(np.ptp(y) == 0)

    def totals(self, totals: Totals, rows: Any, weight: np.ndarray, blocks: int) -> Totals:
        """A site's totals with the family's own sums. `blocks` counts the levels after the first."""
        return totals._replace(outcome=np.array([weight @ rows.outcome]))

    def working(self, rows: Any, weight: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and a line of responses for each block, whose least squares give the start."""
        return weight, rows.outcome[None]

    def with_gram(self, totals: Totals, rows: Any, weight: np.ndarray, blocks: int) -> Totals:
        weight, responses = self.working(rows, weight, blocks)
        offset = np.zeros(len(weight)) if rows.offset is None else rows.offset
        cross = (np.vstack([responses, np.ones(len(weight)), offset]) * weight) @ rows.design
        return totals._replace(working_weight=weight.sum(), gram=gram(rows.design, weight), cross=cross)

    def start_line(self, totals: Totals) -> tuple[np.ndarray | float, float]:
        """The a and b that put a working response z on the predictor's scale, as a + b·z."""
        return 0.0, 1.0

    def nothing_to_fit(self, totals: Totals, outcome: str) -> str:
        """Why these totals allow no fit, if they do not."""
        return ""

    def outcome_units(self, totals: Totals, intercept: bool) -> tuple[float, float]:
        """A centre and a scale for the outcome, so that steps and tolerances do not depend on its unit."""
        return 0.0, 1.0

    def spread(self, rows: Any, params: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Where the mean fixes the variance: Pearson's χ², then a score for extra variance and its variance.

        The last two come twice: with a weight as that many rows, and as the size of what the row averages.
        """
        return NO_SPREAD

    def means(self, rows: LinearRows, params: np.ndarray) -> np.ndarray:
        return self.row_loss.mean(rows.design @ params + (0 if rows.offset is None else rows.offset))

    def statistics(self, loss: float, totals: Totals) -> dict[str, float]:
        """The measures of a fit with this loss, in the user's units, under weights scaled to a mean of 1."""
        loss *= totals.mean_weight
        return {"log-likelihood": totals.constant - loss, "deviance": 2 * (loss - totals.saturated)}

    def predict(self, predictors: np.ndarray, ancillary: np.ndarray) -> np.ndarray:
        """From a line of predictors for each block: the mean outcome, or a column for each level."""
        return self.row_loss.mean(predictors[0])

    def scores(self, predicted: np.ndarray, rows: Arrays, weight: np.ndarray) -> Scores:
        values = (predicted - rows.y) ** 2, rows.y, predicted
        return dict(zip(Family.metrics, (mean_of(each, weight) for each in values), strict=True))


def mean_of(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.array([weight @ values, weight.sum()])
