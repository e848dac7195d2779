"""Cox's proportional hazards."""

from typing import Any

import numpy as np

from fedkeel.problems.cox import Cox, Partial, SurvivalRows
from fedkeel.problems.row_losses import LOGISTIC
from fedkeel.tables.families.base import Arrays, Family, Scores, Totals
from fedkeel.tables.families.concordance import concordance


class ProportionalHazards(Family):
    name, title, ratio, kinds = "cox", "Cox proportional hazards", "hazard ratio", ("survival",)
    metrics = ("c_index",)
    about_outcome = "The event is {outcome.name} = {outcome.event}, in {events}. Ties follow Efron."
    separation = "order the events perfectly"
    has_baseline = weights_are_sampling = True

    def row_weights(self, predictors: np.ndarray, rows: Any) -> np.ndarray:
        """Rows weigh by their rivals in a risk set. This bound falls off with the predictor as theirs do."""
        return LOGISTIC.curvature(predictors, 0).sum(axis=1)

    def objective(self, ridge: float | np.ndarray, sparse: bool) -> Cox:
        return Cox(ridge)

    def rows(self, arrays: Arrays, centre: float, scale: float) -> SurvivalRows:
        assert arrays.time is not None
        count = len(arrays.y)
        weight = np.ones(count) if arrays.weights is None else arrays.weights
        strata = np.zeros(count, int) if arrays.strata is None else arrays.strata
        offset = np.zeros(count) if arrays.offset is None else arrays.offset
        events = arrays.y * (weight > 0)
        return SurvivalRows(
            arrays.X, arrays.time, events, strata, offset, weight, arrays.entry, arrays.clusters
        )

    def uninformative(self, y: np.ndarray) -> str:
        return "" if y.any() else "no events"

    def totals(self, totals: Totals, rows: SurvivalRows, weight: np.ndarray, blocks: int) -> Totals:
        events = weight @ rows.event
        return totals._replace(outcome=np.array([events]), working_weight=events)

    def with_gram(self, totals: Totals, rows: SurvivalRows, weight: np.ndarray, blocks: int) -> Totals:
        return totals._replace(gram=Partial(rows, np.zeros(rows.design.shape[1])).moments().information())

    def nothing_to_fit(self, totals: Totals, outcome: str) -> str:
        cause = f"no row at any site has an event in {outcome}; a Cox model needs events"
        return "" if totals.outcome_sum else cause

    def statistics(self, loss: float, totals: Totals) -> dict[str, float]:
        # Scaling the weights back also scales the sum over each event's risk set.
        return {
            "log-likelihood": -loss * totals.mean_weight - totals.outcome_sum * np.log(totals.mean_weight)
        }

    def predict(self, predictors: np.ndarray, ancillary: np.ndarray) -> np.ndarray:
        return np.exp(predictors[0])

    def scores(self, predicted: np.ndarray, rows: Arrays, weight: np.ndarray) -> Scores:
        assert rows.time is not None
        strata = np.zeros(len(weight)) if rows.strata is None else rows.strata
        columns = np.array([predicted, rows.time, rows.y, weight, strata])
        if rows.entry is not None:  # a row censored at its entry, with the opposite weight, undoes its pairs
            columns = np.hstack([columns, [predicted, rows.entry, 0 * weight, -weight, strata]])
        columns = columns[:, np.argsort(columns[-1], kind="stable")]
        groups = np.split(columns[:-1], np.flatnonzero(np.diff(columns[-1])) + 1, axis=1)
        pairs = [concordance(*group) for group in groups]
        return {"c_index": np.sum(pairs, 0)}
