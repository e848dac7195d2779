"""What a mixed model asks of the sites. A table's last site answers for all of its groups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.exchange.reduce import TOTAL, gather
from fedkeel.problems.gram import gram
from fedkeel.tables.agree.names import table_of
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files import RequestError
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.mixed import linear
from fedkeel.tables.mixed.groups import Groups, batches
from fedkeel.tables.mixed.quadrature import Integral, Terms
from fedkeel.tables.random_effects import Layout
from fedkeel.tables.site.source import Source
from fedkeel.vector import is_finite

MOST_POINTS = 100


class MixedSums(NamedTuple):
    likelihood: Annotated[Terms | linear.Products, TOTAL]
    change: Annotated[np.ndarray, TOTAL]
    """The derivative of the other parameters' information, in each entry of Λ."""
    expected: Annotated[np.ndarray, TOTAL]
    """The expected information on each pair of entries of ΛΛᵀ."""
    moments: Annotated[np.ndarray, TOTAL]
    """ZᵀWZ."""
    groups: Annotated[int, TOTAL] = 0
    rows: Annotated[int, TOTAL] = 0
    overflows: Annotated[int, TOTAL] = 0
    """The tables whose sums were not finite and were sent as zeros."""


@dataclass(frozen=True)
class AskMixed(SourceTask):
    recipe: TableRecipe
    points: int

    def disclosure(self, params: np.ndarray) -> Disclosure:
        return replace(self.recipe.disclosure(), models=(params,))

    def client(self, source: Source, params: np.ndarray) -> MixedSums:
        if table_of(source, self.recipe.design.study) is None:
            return self._nothing
        try:
            with np.errstate(all="ignore"):  # a trial step may go anywhere
                parts = [self._sums(groups, params) for groups in batches(self.recipe, source)]
                total = gather((part, 1) for part in [self._nothing, *parts])
        except np.linalg.LinAlgError:
            return self._nothing._replace(overflows=1)
        return total if is_finite(total) else self._nothing._replace(overflows=1)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.recipe.design)

    @cached_property
    def _nothing(self) -> MixedSums:
        size, count = self.recipe.size, self.recipe.variances
        if self.recipe.design.family.least_squares:
            likelihood: Terms | linear.Products = linear.Products.zeros(size - count, count)
        else:
            likelihood = Terms(0.0, np.zeros(size), np.zeros((size, size)))
        square, change = (len(self.layout.names),) * 2, np.zeros((count, size - count, size - count))
        return MixedSums(likelihood, change, np.zeros(square + square), np.zeros(square))

    def integral(self, groups: Groups, params: np.ndarray) -> Integral:
        """A weight stands for that many rows, so here it is not scaled."""
        if not 1 <= self.points <= (MOST_POINTS if self.recipe.variances == 1 else 1):
            raise RequestError(f"{self.points} is no number of quadrature points for this model")
        groups = replace(groups, weight=groups.weight * self.recipe.mean_weight)
        return Integral(groups, self.recipe.design.family.row_loss, self.layout, params, self.points)

    def _sums(self, groups: Groups, params: np.ndarray) -> MixedSums:
        layout, width = self.layout, self.recipe.size - self.recipe.variances
        likelihood: Terms | linear.Products
        if self.recipe.design.family.least_squares:
            likelihood, white = linear.products(groups, layout, params)
        else:  # linearised at the modes
            integral = self.integral(groups, params)
            likelihood = integral.terms()
            white = linear.Whitened.of(integral.squares, integral.cross, integral.factor)
        change = white.change(layout.derivatives(params)[0])[:, :width, :width]
        expected, moments = (
            np.einsum("gik,gjl->ijkl", white.own, white.own) / 2,
            gram(groups.Z.T, groups.weight),
        )
        return MixedSums(likelihood, change, expected, moments, len(groups), len(groups.y))
