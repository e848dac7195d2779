"""How each site turns its table into its part of a model's problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedkeel.engines.federation import Recipe
from fedkeel.problems.cox import Cox, SurvivalRows
from fedkeel.problems.linear import Linear, Rows
from fedkeel.problems.multinomial import Multinomial
from fedkeel.problems.problem import Problem
from fedkeel.tables.design import Design

MOST_FOR_HESSIAN = 1000
"""The parameters up to which a Hessian, then 8 MB, is a bearable message."""


@dataclass(frozen=True)
class TableRecipe(Recipe):
    agreed: str
    """The design, as JSON."""
    family: str
    l2: float = 0.0
    dropped: tuple[int, ...] = ()
    """The design's columns that the model does without."""
    mixes: tuple[tuple[int, tuple[float, ...]], ...] = ()
    """Places among the kept columns, each with the mix of those columns that stands there instead."""
    mean_weight: float = 1.0
    outcome_centre: float = 0.0
    outcome_scale: float = 1.0
    """A gaussian outcome is standardised too, so that steps and tolerances do not depend on its unit."""
    held_out: tuple[str, ...] = ()
    """Sites that give no rows."""

    @property
    def design(self) -> Design:
        return Design.from_json(self.agreed)

    @property
    def kept(self) -> np.ndarray:
        return np.delete(np.arange(len(self.design.columns)), self.dropped)

    @property
    def blocks(self) -> int:
        """The coefficients per column."""
        return len(self.design.outcome.levels) - 1 if self.family == "multinomial" else 1

    @property
    def size(self) -> int:
        return self.blocks * (len(self.design.columns) - len(self.dropped))

    @property
    def wide(self) -> bool:
        return self.size > MOST_FOR_HESSIAN

    @property
    def penalty(self) -> np.ndarray:
        """The ridge on each parameter."""
        if not self.l2:
            return np.zeros(self.size)
        return np.tile(np.where(intercepts(self.design), 0.0, self.l2)[self.kept], self.blocks)

    @property
    def basis(self) -> sparse.csr_array:
        """The matrix that turns the kept columns into those of the problem."""
        matrix = np.eye(len(self.kept))
        for place, mix in self.mixes:
            matrix[:, place] = mix
        return sparse.csr_array(matrix)

    def unmixed(self, values: np.ndarray) -> np.ndarray:
        """The problem's parameters, along the first axis, as those of the standardised columns."""
        return sparse.block_diag([self.basis] * self.blocks) @ values if self.mixes else values

    def objective(self, *, penalised: bool = True) -> Any:
        ridge = self.penalty if penalised and self.l2 else 0.0
        if self.family == "cox":
            return Cox(ridge)
        kind = Multinomial if self.family == "multinomial" else Linear
        return kind(self.family, ridge, self.design.sparse)

    def rows(self, source: Any) -> Any:
        """The site's rows, in the form that the objective takes. There may be none."""
        arrays = self.design.arrays(source)
        if source.name in self.held_out:
            arrays = arrays.take(slice(0))
        design = arrays.X[:, self.kept] if self.dropped else arrays.X
        design = design @ self.basis if self.mixes else design
        weight = None if arrays.weights is None else arrays.weights / self.mean_weight
        if self.family == "cox":
            assert arrays.time is not None
            count = len(arrays.y)
            weight = np.ones(count) if weight is None else weight
            strata = np.zeros(count, int) if arrays.strata is None else arrays.strata
            offset = np.zeros(count) if arrays.offset is None else arrays.offset
            return SurvivalRows(design, arrays.time, arrays.y * (weight > 0), strata, offset, weight)
        if self.family == "gaussian":
            outcome = arrays.y if arrays.offset is None else arrays.y - arrays.offset
            return Rows(design, (outcome - self.outcome_centre) / self.outcome_scale, None, weight)
        return Rows(design, arrays.y, arrays.offset, weight)

    def build(self, source: Any) -> Problem | None:
        rows = self.rows(source)
        return Problem(self.objective(), [rows], np.zeros(self.size)) if rows.design.shape[0] else None


def site_columns(design: Design) -> np.ndarray:
    """A mask of the columns that hold the sites' own intercepts."""
    return np.array([term == design.site_term for term in design.terms_of_columns], dtype=bool)


def intercepts(design: Design) -> np.ndarray:
    mask = site_columns(design)
    mask[:1] |= design.intercept
    return mask
