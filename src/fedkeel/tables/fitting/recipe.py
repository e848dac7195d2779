"""How each site turns its table into its part of a model's problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedkeel.engines.federation import Recipe
from fedkeel.problems.problem import Problem
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.families.base import Arrays
from fedkeel.tables.fitting.profile import Profile
from fedkeel.tables.site.prepared import SITE
from fedkeel.tables.site.source import Source
from fedkeel.vector import Vector

MOST_FOR_HESSIAN = 1000
"""The parameters up to which a Hessian, then 8 MB, is a bearable message."""

SMALL_SITES = "the small sites together"


@dataclass(frozen=True)
class TableRecipe(Recipe):
    agreed: str
    """The design, as JSON."""
    l2: float = 0.0
    dropped: tuple[int, ...] = ()
    """The design's columns that the model does without."""
    mixes: tuple[tuple[int, tuple[float, ...]], ...] = ()
    """Places among the kept columns, each with the mix of those columns that stands there instead."""
    mean_weight: float = 1.0
    outcome_centre: float = 0.0
    outcome_scale: float = 1.0
    held_out: tuple[str, ...] = ()
    """Sites that give no rows. Those that may not be shown apart go only together, as `SMALL_SITES`."""
    variances: int = 0
    """The parameters of the random effects, which come last."""

    @property
    def design(self) -> Design:
        return Design.from_json(self.agreed)

    @property
    def kept(self) -> np.ndarray:
        return np.delete(np.arange(len(self.design.columns)), self.dropped)

    @property
    def blocks(self) -> int:
        """The coefficients per column."""
        return self.design.family.blocks(self.design.outcome.levels)

    @property
    def ancillary(self) -> int:
        """The parameters that follow the coefficients."""
        return len(self.design.family.ancillary(self.design.outcome.levels))

    @property
    def size(self) -> int:
        return self.blocks * (len(self.design.columns) - len(self.dropped)) + self.ancillary + self.variances

    @property
    def of_family(self) -> slice:
        """The places of the ancillary parameters."""
        return slice(self.size - self.variances - self.ancillary, self.size - self.variances)

    def for_parameters(self, matrix: Any) -> Any:
        """A matrix over the kept columns as one over all parameters, which leaves the others alone."""
        return sparse.block_diag(
            [matrix] * self.blocks + [sparse.eye(self.ancillary + self.variances)], "csr"
        )

    @property
    def wide(self) -> bool:
        return self.size > MOST_FOR_HESSIAN

    @property
    def penalty(self) -> np.ndarray:
        """The ridge on each parameter."""
        if not self.l2:
            return np.zeros(self.size)
        ridge = np.where(intercepts(self.design), 0.0, self.l2)[self.kept]
        return np.pad(np.tile(ridge, self.blocks), (0, self.ancillary))

    @property
    def basis(self) -> sparse.csr_array:
        """The matrix that turns the kept columns into those of the problem."""
        matrix = np.eye(len(self.kept))
        for place, mix in self.mixes:
            matrix[:, place] = mix
        return sparse.csr_array(matrix)

    def unmixed(self, values: np.ndarray) -> np.ndarray:
        """The problem's parameters, along the first axis, as those of the standardised columns."""
        return self.for_parameters(self.basis) @ values if self.mixes else values

    def objective(self, *, penalised: bool = True) -> Any:
        ridge = self.penalty if penalised and self.l2 else 0.0
        if not self.design.study.own_intercepts:
            return self.design.family.objective(ridge, self.design.sparse)
        own = np.pad(np.tile(self.own_columns, self.blocks), (0, self.ancillary))
        ridges = np.zeros(len(own))
        ridges[~own] = ridge
        return Profile(self.design.family.objective(ridges, False), tuple(own.tolist()))

    @property
    def own_columns(self) -> np.ndarray:
        """A mask of the columns of `rows` whose coefficients each site keeps to itself. They come last."""
        return np.arange(len(self.kept) + self.design.study.own_intercepts) >= len(self.kept)

    def completed(self, params: np.ndarray, rows: Any) -> np.ndarray:
        """The parameters that go with a site's `rows`, its own included."""
        if not self.design.study.own_intercepts:
            return params
        if not len(rows.design):
            return np.zeros(self.size + self.blocks)
        return self.objective(penalised=False).completed(Vector.of(params), rows).tree

    def rows(self, source: Source) -> Any:
        """The site's rows, in the form that the objective takes. There may be none."""
        arrays = self.design.arrays(source)
        if self.held_out and self.label(source) in self.held_out:
            arrays = arrays.take(slice(0))
        design = arrays.X[:, self.kept] if self.dropped else arrays.X
        design = design @ self.basis if self.mixes else design
        if self.design.study.own_intercepts:
            design = np.column_stack([design, np.ones(len(design))])
        weight = None if arrays.weights is None else arrays.weights / self.mean_weight
        arrays = arrays._replace(X=design, weights=weight)
        return self.design.family.rows(arrays, self.outcome_centre, self.outcome_scale)

    def shows(self, source: Source) -> bool:
        """Whether the site's own figures may be given. That a real one has no rows would be such a figure."""
        return source.stands_alone and (source.node.min_cell <= 1 or len(self.design.arrays(source).y) > 0)

    def label(self, source: Source) -> str:
        return source.name if self.shows(source) else SMALL_SITES

    def disclosure(self) -> Disclosure:
        return Disclosure(self.design.study, self.design, self, apart="some" if self.held_out else None)

    def stand_in(self) -> Problem:
        one = np.ones(1)
        design = np.zeros((1, len(self.own_columns)))
        arrays = Arrays(
            sparse.csr_matrix(design) if self.design.sparse else design, 0 * one, None, None, None, one
        )
        return Problem(self.objective(), [self.design.family.rows(arrays, 0.0, 1.0)], np.zeros(self.size))

    def build(self, source: Source) -> Problem | None:
        rows = self.rows(source)
        return Problem(self.objective(), [rows], np.zeros(self.size)) if rows.design.shape[0] else None


def site_columns(design: Design) -> np.ndarray:
    """A mask of the columns that hold the sites' own intercepts."""
    return np.array([term == design.site_term for term in design.terms_of_columns], dtype=bool)


def site_terms(design: Design) -> list[str]:
    """The terms that give each site an intercept, whether the formula or `site_intercepts` asked for them."""
    named = [f for f in design.factors if f.code == SITE or f.column in ("site", design.site_column or SITE)]
    terms = [f.name for f in named if f.category and f.name in design.terms_of_columns]
    return terms or list(filter(None, [design.site_term]))


def intercepts(design: Design) -> np.ndarray:
    mask = site_columns(design)
    mask[:1] |= design.intercept
    return mask
