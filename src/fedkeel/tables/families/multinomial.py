"""Multinomial logistic regression, with the first level as the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.multinomial import CROSS_ENTROPY, Softmax, all_probabilities, indicators
from fedkeel.problems.row_losses import LOGISTIC
from fedkeel.tables.families.base import Arrays, Family, Scores, Totals, mean_of


class Multinomial(Family):
    name, title, ratio = "multinomial", "Multinomial logistic regression", "relative risk ratio"
    kinds = ("levels",)
    metrics = ("brier", "accuracy")
    about_outcome = "Each level of {outcome.name} is compared with {outcome.levels[0]}."
    takes_offset = False
    biased_in_small_groups = True

    def row_weights(self, predictors: np.ndarray, rows: Any) -> np.ndarray:
        """That of each class against the reference."""
        return LOGISTIC.curvature(predictors, 0).sum(axis=1)

    def blocks(self, levels: Sequence[str]) -> int:
        return len(levels) - 1

    def names(self, levels: Sequence[str], columns: Sequence[str]) -> list[str]:
        return [f"{level}: {column}" for level in levels[1:] for column in columns]

    def objective(self, ridge: float | np.ndarray, sparse: bool) -> Softmax:
        return Softmax(CROSS_ENTROPY, ridge, sparse)

    def totals(self, totals: Totals, rows: LinearRows, weight: np.ndarray, blocks: int) -> Totals:
        return totals._replace(outcome=indicators(rows.outcome, blocks) @ weight)

    def working(self, rows: LinearRows, weight: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray]:
        return weight, indicators(rows.outcome, blocks) * 1.0 - (rows.outcome == 0)

    def start_line(self, totals: Totals) -> tuple[np.ndarray, float]:
        """Böhning's bound on the curvature, for each class against the reference."""
        shares = np.clip(totals.outcome / totals.weight, 1e-6, 1 - 1e-6)
        reference = max(1 - shares.sum(), 1e-6)
        return np.log(shares / reference) - 2 * (shares - reference), 2.0

    def predict(self, predictors: np.ndarray, ancillary: np.ndarray) -> np.ndarray:
        return all_probabilities(predictors)

    def scores(self, predicted: np.ndarray, rows: Arrays, weight: np.ndarray) -> Scores:
        errors = predicted - (rows.y[:, None] == np.arange(predicted.shape[1]))
        right = predicted.argmax(axis=1) == rows.y
        return {"brier": mean_of((errors**2).sum(axis=1), weight), "accuracy": mean_of(right, weight)}
