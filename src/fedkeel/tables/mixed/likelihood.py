"""The likelihood of a mixed model, as the analyst puts it together from the sites' sums."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy import linalg

from fedkeel.errors import InputError
from fedkeel.tables.fitting.coordinated import CoordinatedLikelihood
from fedkeel.tables.fitting.likelihood import LikelihoodTerms, shortened
from fedkeel.tables.mixed import linear
from fedkeel.tables.mixed.quadrature import Terms
from fedkeel.tables.mixed.steps import growth_step, variance_step
from fedkeel.tables.mixed.tasks import AskMixed, MixedSums

POINTS = 15
LONGEST_STEP = 3.0
"""Where the loss in Λ turns from convex to concave, Newton's step has no bound."""
FOLDED = 0.01
"""A smaller negative eigenvalue of Λ, or one at the end of a shorter step, is left as it is."""


@dataclass(frozen=True)
class MixedLikelihood(CoordinatedLikelihood):
    """Each point costs one exchange."""

    points: int = POINTS
    restricted: bool = True
    """Whether a gaussian model's likelihood is that of its residuals (REML)."""
    replies: dict[bytes, MixedSums] = field(default_factory=dict, init=False)

    coordinated: ClassVar[str] = "random effects"

    @property
    def task(self) -> AskMixed:
        return AskMixed(self.recipe, self.points if self.recipe.variances == 1 else 1)

    def sums(self, params: np.ndarray) -> MixedSums:
        if (key := params.tobytes()) not in self.replies:
            self.replies.clear()
            self.replies[key] = self.federation.ask(self.task.client, params)
        return self.replies[key]

    def steer(self, params: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        sums, layout, recipe = self.sums(params), self.task.layout, self.recipe
        scale = recipe.design.rows * recipe.mean_weight  # from the mean loss to the likelihood
        step_for = variance_step if layout.size == 1 else growth_step
        step = step_for(layout, params, scale * gradient, scale * hessian, sums.expected, sums.groups)
        if step is not None and gradient @ step < 0:
            return step if recipe.design.family.least_squares else shortened(step, LONGEST_STEP)
        longest = LONGEST_STEP * max(np.abs(params[-layout.size :]).max(), 1)
        step = shortened(super().steer(params, gradient, hessian), longest)
        # Where two eigenvalues of Λ cancel, the parameters cannot move its square every way.
        factor = layout.factor(params + step)
        folded = np.append(step[: -layout.size], layout.root(factor @ factor) - params[-layout.size :])
        far = min(-np.linalg.eigvalsh(factor)[0], np.abs(step).max()) > FOLDED
        return folded if far and gradient @ folded < 0 else step

    def degrees(self, sums: MixedSums) -> int:
        """Those of a gaussian model's σ²."""
        return int(sums.rows) - self.restricted * len(self.recipe.kept)

    def criterion(self, params: np.ndarray) -> linear.Criterion:
        sums = self.sums(params)
        assert isinstance(sums.likelihood, linear.Products)
        return linear.criterion(sums.likelihood, self.degrees(sums), self.restricted)

    @np.errstate(all="ignore")
    def evaluate(self, params: np.ndarray, errors: str) -> LikelihoodTerms:
        sums, share = self.sums(params), 1 / self.recipe.mean_weight
        if sums.overflows:
            return LikelihoodTerms(np.inf, 0 * params, np.eye(len(params)), None, overflows=1)
        if not self.recipe.held_out:
            self._check_groups(sums)
        if isinstance(sums.likelihood, Terms):
            loss, gradient, hessian = sums.likelihood
            information = hessian
        else:
            criterion, width = self.criterion(params), len(self.recipe.kept)
            loss, gradient, hessian = criterion.tethered(params[:width])
            loss += self._change_of_units(sums)
            # The coefficients' errors take the variances as known, as in lme4.
            own = sums.likelihood.columns[0][:width, :width] / criterion.variance
            information = linalg.block_diag(own, np.eye(self.recipe.variances))
        return LikelihoodTerms(
            share * loss, share * gradient, share * hessian, None, information=share * information
        )

    def _change_of_units(self, sums: MixedSums) -> float:
        """What takes a gaussian loss to the user's outcome, and under REML to the user's columns."""
        recipe = self.recipe
        columns = np.log(np.array(recipe.design.scales)[recipe.kept] / recipe.basis.diagonal()).sum()
        return self.degrees(sums) * np.log(recipe.outcome_scale) + self.restricted * columns

    def _check_groups(self, sums: MixedSums) -> None:
        design = self.recipe.design
        assert design.random is not None
        name = design.random.name
        if sums.groups < 2:
            cure = "; if the table holds several sites, name their column with --site" * (name == "site")
            raise InputError(
                f"all rows are in one group of {name}, so there is no variance between groups{cure}"
            )
        if design.family.least_squares:
            too_few = sums.rows <= sums.groups * len(self.task.layout.names)
        else:
            too_few = sums.rows == sums.groups and bool(design.outcome.levels) and not design.study.weights
        if too_few:
            raise InputError(
                f"the {sums.groups:,} groups of {name} have only {sums.rows:,} rows, too few to tell their "
                "random effects from the rows' own noise; use larger groups or fewer random effects"
            )
