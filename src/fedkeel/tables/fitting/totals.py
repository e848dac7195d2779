"""A model's first exchange: the sums that show collinear columns, and give Newton a good start."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.problems.gram import gram
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.families.base import Totals
from fedkeel.tables.fitting import tallies
from fedkeel.tables.fitting.profile import elimination
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.random_effects import Layout
from fedkeel.tables.site.source import Source


@dataclass(frozen=True)
class AskTotals(SourceTask):
    recipe: TableRecipe
    with_gram: bool

    def disclosure(self) -> Disclosure:
        return self.recipe.disclosure()

    def client(self, source: Source) -> Totals:
        family, rows, blocks = self.recipe.design.family, self.recipe.rows(source), self.recipe.blocks
        count = rows.design.shape[0]
        weight = np.ones(count) if rows.weight is None else rows.weight
        totals = Totals(int(count > 0), count, int((weight > 0).sum()), weight.sum(), int((weight % 1).any()))
        totals = family.totals(totals, rows, weight, max(len(self.recipe.design.outcome.levels) - 1, 1))
        totals = totals._replace(
            tallies=tallies.summed(self.recipe.design, self.recipe.design.arrays(source))
        )
        return self._shared(family.with_gram(totals, rows, weight, blocks)) if self.with_gram else totals

    def client_plain(self, source: Source) -> Totals:
        """With XᵀWX under the user's own weights."""
        rows = self.recipe.rows(source)
        weight = np.ones(rows.design.shape[0]) if rows.weight is None else rows.weight
        return self._shared(self.client(source)._replace(gram=gram(rows.design, weight)))

    def _shared(self, totals: Totals) -> Totals:
        """What is left of the sums of products once the site's own columns are eliminated."""
        if totals.gram is None or not (own := self.recipe.own_columns).any():
            return totals
        matrix = elimination(totals.gram, own)
        cross = None if totals.cross is None else totals.cross @ matrix.T
        return totals._replace(gram=matrix @ totals.gram @ matrix.T, cross=cross)


def first_guess(recipe: TableRecipe, totals: Totals) -> tuple[np.ndarray, np.ndarray]:
    """A start for Newton, and a positive definite curvature of the mean loss to compare later ones with.

    The start is least squares on a working response a + b·z. For classes that is a step from the model
    with intercepts alone, under a bound on the curvature, so it cannot overshoot as Newton's step does.
    """
    assert totals.gram is not None
    family = recipe.design.family
    level, slope = family.start_line(totals)
    curvature = totals.gram / (totals.weight * slope) + np.diag(recipe.penalty[: len(totals.gram)])
    start = np.zeros(recipe.size)
    start[recipe.of_family] = family.ancillary_start(totals, recipe.ancillary)
    if recipe.variances:
        start[-recipe.variances :] = Layout.of(recipe.design).start
    if totals.cross is not None:
        responses, (ones, offset) = totals.cross[:-2], totals.cross[-2:]
        responses = (responses - recipe.outcome_centre * ones) / recipe.outcome_scale
        target = (np.outer(level, ones) + slope * responses - offset) / (totals.weight * slope)
        start[: target.size] = np.linalg.solve(curvature, target.T).T.ravel()
    return start, recipe.for_parameters(curvature).toarray()
