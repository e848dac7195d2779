"""Logistic regression."""

import numpy as np
from scipy import special

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.row_losses import LOGISTIC
from fedkeel.tables.families.base import Arrays, Family, Scores, Totals
from fedkeel.tables.families.concordance import auc_pairs, by_risk


class Binomial(Family):
    name, title, ratio, row_loss = "binomial", "Logistic regression", "odds ratio", LOGISTIC
    kinds = ("binary", "proportion")
    metrics = ("auc", "brier", "observed", "predicted")
    about_outcome = "The event is {outcome.name} = {outcome.event}, in {events}."
    out_of_range = (
        "is not between 0 and 1. A binomial outcome must have two values, or be a proportion with its "
        "number of trials as --weights. A condition such as I(COLUMN == VALUE) says which rows are events"
    )
    biased_in_small_groups = canonical = takes_random_effects = True

    def latent_variance(self, totals: Totals) -> float:
        return np.pi**2 / 3

    def unbounded_at(self, outcome: float) -> bool:
        return not 0 < outcome < 1

    def totals(self, totals: Totals, rows: LinearRows, weight: np.ndarray, blocks: int) -> Totals:
        totals, mixed = super().totals(totals, rows, weight, blocks), rows.outcome % 1 > 0
        y, trials = rows.outcome[mixed], weight[mixed]
        ways = -np.log1p(trials) - special.betaln(trials * y + 1, trials * (1 - y) + 1)
        return totals._replace(
            constant=ways.sum(), saturated=trials @ (special.entr(y) + special.entr(1 - y))
        )

    def spread(self, rows: LinearRows, params: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The score is that for a correlation between the trials of a row, of which one trial has none."""
        y, mean = rows.outcome, self.means(rows, params)
        variance = mean * (1 - mean)
        squares = np.nan_to_num((y - mean) ** 2 / variance)
        own = np.nan_to_num((y * (1 - mean) ** 2 + (1 - y) * mean**2) / variance)
        pairs = weight @ (weight * squares - own), 2 * weight @ np.maximum(weight - 1, 0)
        return np.array([weight @ squares, *pairs, *pairs])

    def start_line(self, totals: Totals) -> tuple[float, float]:
        """Jaakkola and Jordan's bound on the curvature, about the model with an intercept alone."""
        share = np.clip(totals.outcome_sum / totals.weight, 1e-6, 1 - 1e-6)
        odds = special.logit(share)
        slope = 2 * odds / np.tanh(odds / 2) if abs(odds) > 1e-6 else 4.0
        return odds - slope * share, slope

    def scores(self, predicted: np.ndarray, rows: Arrays, weight: np.ndarray) -> Scores:
        means = super().scores(predicted, rows, weight)
        pairs = auc_pairs(*by_risk(predicted, rows.y, weight))
        # The trials of a proportion also scatter about it.
        brier = means.pop("rmse") + np.array([weight @ (rows.y * (1 - rows.y)), 0])
        return {"auc": pairs, "brier": brier, **means}
