"""Logistic regression."""

import numpy as np
from scipy import special

from fedkeel.problems.row_losses import LOGISTIC
from fedkeel.tables.families.base import Arrays, Family, Scores, Totals
from fedkeel.tables.families.concordance import concordance


class Binomial(Family):
    name, title, ratio, row_loss = "binomial", "Logistic regression", "odds ratio", LOGISTIC
    kinds = ("binary",)
    metrics = ("auc", "brier", "observed", "predicted")
    about_outcome = "The event is {outcome.name} = {outcome.event}, in {events}."

    def start_line(self, totals: Totals) -> tuple[float, float]:
        """Jaakkola and Jordan's bound on the curvature, about the model with an intercept alone."""
        share = np.clip(totals.outcome_sum / totals.weight, 1e-6, 1 - 1e-6)
        odds = special.logit(share)
        slope = 2 * odds / np.tanh(odds / 2) if abs(odds) > 1e-6 else 4.0
        return odds - slope * share, slope

    def scores(self, predicted: np.ndarray, rows: Arrays, weight: np.ndarray) -> Scores:
        means = super().scores(predicted, rows, weight)
        pairs = concordance(predicted, np.zeros(len(weight)), rows.y, weight)
        return {"auc": pairs, "brier": means.pop("rmse"), **means}
