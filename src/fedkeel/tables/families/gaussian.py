"""Linear regression."""

import numpy as np

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.row_losses import SQUARED
from fedkeel.tables.families.base import Arrays, Family, Totals


class Gaussian(Family):
    name, title, kinds, row_loss = "gaussian", "Linear regression", ("number",), SQUARED
    least_squares = takes_random_effects = True

    def rows(self, arrays: Arrays, centre: float, scale: float) -> LinearRows:
        outcome = arrays.y if arrays.offset is None else arrays.y - arrays.offset
        return LinearRows(arrays.X, (outcome - centre) / scale, None, arrays.weights)

    def totals(self, totals: Totals, rows: LinearRows, weight: np.ndarray, blocks: int) -> Totals:
        totals = super().totals(totals, rows, weight, blocks)
        mean = totals.outcome_sum / (totals.weight or 1)
        return totals._replace(
            within=weight @ (rows.outcome - mean) ** 2,
            between=totals.weight * mean**2,
            constant=np.log(weight[weight > 0]).sum() / 2,
        )

    def outcome_units(self, totals: Totals, intercept: bool) -> tuple[float, float]:
        between = totals.between - totals.outcome_sum**2 / totals.weight
        between = between if between > 1e-12 * totals.between else 0  # smaller, it is only rounding
        scale = float(np.sqrt((totals.within + between) / totals.weight)) or 1.0
        return float(totals.outcome_sum / totals.weight) if intercept else 0.0, scale

    def statistics(self, loss: float, totals: Totals) -> dict[str, float]:
        loss *= totals.mean_weight
        with np.errstate(divide="ignore"):  # a perfect fit
            per_row = (np.log(4 * np.pi * loss / totals.counted) + 1) / 2
        return {"log-likelihood": totals.constant - totals.counted * per_row, "deviance": 2 * loss}
