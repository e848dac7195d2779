"""Poisson regression."""

import numpy as np
from scipy import special

from fedkeel.problems.linear import LinearRows
from fedkeel.problems.row_losses import LOG_LINEAR
from fedkeel.tables.families.base import Family, Totals


class Poisson(Family):
    name, title, ratio, row_loss = "poisson", "Poisson regression", "rate ratio", LOG_LINEAR
    kinds = ("number",)
    out_of_range = "is negative, which a count cannot be"
    weighs_by_outcome = canonical = takes_random_effects = True

    def latent_variance(self, totals: Totals) -> float:
        """That of a lognormal count with the mean and variance of a mean row (Nakagawa et al., 2017)."""
        return np.log1p(totals.weight / totals.outcome_sum)

    def unbounded_at(self, outcome: float) -> bool:
        return outcome == 0

    def totals(self, totals: Totals, rows: LinearRows, weight: np.ndarray, blocks: int) -> Totals:
        y, totals = rows.outcome, super().totals(totals, rows, weight, blocks)
        return totals._replace(
            constant=-weight @ special.gammaln(y + 1), saturated=weight @ (y - special.xlogy(y, y))
        )

    def working(self, rows: LinearRows, weight: np.ndarray, blocks: int) -> tuple[np.ndarray, np.ndarray]:
        """A step of reweighted least squares, from halfway between the counts and the site's overall rate."""
        y = rows.outcome
        offset = np.zeros(len(y)) if rows.offset is None else rows.offset
        exposure = np.exp(np.maximum(offset - offset.max(initial=-np.inf), -300))
        mean = (y + (y.sum() + 0.1) * exposure / exposure.sum()) / 2
        return weight * mean, (np.log(mean) + (y - mean) / mean)[None]

    def spread(self, rows: LinearRows, params: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The score is Dean and Lawless's (1989), which rows that expect almost no event do not upset."""
        y, mean = rows.outcome, self.means(rows, params)
        squares = (y - mean) ** 2
        as_rows = weight @ (squares - y), 2 * weight @ mean**2
        as_rates = weight @ (weight * squares - y), 2 * weight**2 @ mean**2
        return np.array([weight @ np.nan_to_num(squares / mean), *as_rows, *as_rates])

    def nothing_to_fit(self, totals: Totals, outcome: str) -> str:
        cause = f"the outcome {outcome} is 0 in every row, so there is nothing to fit"
        return "" if totals.outcome_sum else cause
