"""A finding's figures, under the names by which a user reads them from a verdict."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.analysis.finding import Finding
from fedkeel.analysis.spectrum import rounds_per_tenfold
from fedkeel.analysis.suggestions import Suggestion, quieter_step, stable_step
from fedkeel.driver.stopping import has_baseline

if TYPE_CHECKING:
    import pandas as pd


class Figures(Finding):
    @property
    def method(self) -> str:
        return self.plan.method.label

    @property
    def at(self) -> Any:
        """The model at which every local value was taken."""
        return self.curvature.at.tree

    @property
    def radius(self) -> float | None:
        """The factor on a typical run's small error in a round. A flat direction makes it at least 1."""
        if self.local.growth is not None:
            return max(self.local.growth.rate, float(self.flat_directions > 0))
        return None if self.local.spectrum is None else self.local.spectrum.radius

    @property
    def bursts(self) -> bool | None:
        """Whether a typical run settles while rare streaks of bad luck make the error's mean square grow."""
        if (growth := self.local.growth) is None:
            return None if self.rate is None else False
        return None if growth.root_mean_square is None else growth.bursts

    @property
    def floor_share(self) -> float:
        """The noise floor over the fall from a model that knows nothing to the minimum; 0 without either."""
        if not (self.noise_floor and self.can_pilot and has_baseline(self.plan.problem)):
            return 0.0
        return self.noise_floor / (self.subject.blind_loss - self.subject.least_loss or math.inf)

    @cached_property
    def advice(self) -> Suggestion | None:
        """For a setting that is not stable, a smaller step that is; None if none was found."""
        return stable_step(self)

    @cached_property
    def quieter(self) -> Suggestion | None:
        """A smaller step with at most half the noise floor; None if there is no floor, or none was found."""
        return quieter_step(self)

    @property
    def guaranteed(self) -> bool | None:
        """Whether Proposition 1 holds with global bounds; None where none are known."""
        return None if self.training else self._guarantee[0]

    @property
    def guarantee(self) -> str:
        """That answer in words, with its reason."""
        return "unknown. Proposition 1 is about convex losses." if self.training else self._guarantee[1]

    @property
    def fixed_point(self) -> Any:
        """Where a method without controls, such as FedAvg, comes to rest if there is no noise."""
        return self._rest[0]

    @property
    def drift(self) -> float | None:
        """The distance from there to the minimiser."""
        return self._rest[1]

    @property
    def modes(self) -> np.ndarray:
        """The eigenvalues found, the largest first, without those of 1."""
        return np.zeros(0, complex) if self.local.spectrum is None else self.local.spectrum.modes

    @property
    def period(self) -> float | None:
        """The rounds in one swing of the leading mode."""
        return None if self.local.spectrum is None else self.local.spectrum.period

    @property
    def oscillates(self) -> bool | None:
        return None if self.local.spectrum is None else self.period is not None

    @property
    def rounds_per_tenfold(self) -> float | None:
        """The rounds that bring the model ten times closer; infinite if it does not come closer."""
        if self.local.growth is not None:
            return rounds_per_tenfold(self.local.growth.rate)
        return None if self.local.spectrum is None else self.local.spectrum.rounds_per_tenfold

    @property
    def smoothness(self) -> float | None:
        """L, the largest curvature of any client, at `at`. Totals do not show it."""
        return None if self.curvature.pooled_only else self.curvature.smoothness

    @property
    def dissimilarity(self) -> float:
        """δ = √λmax(Σ p_i (H_i − H)²). It is local: the value at `at`."""
        return self.curvature.dissimilarity

    @property
    def lowest_curvature(self) -> float:
        """Of the pooled loss at `at`."""
        return self.curvature.pooled_lowest

    @property
    def flat_directions(self) -> int:
        """How many the pooled loss has at `at`. Without matrices, 1 stands for one or more."""
        return self.curvature.flat_directions

    @property
    def step(self) -> float | None:
        step = work.fixed_step if (work := self.judged.local_work) else None
        return None if step is None else float(step)

    @property
    def local_steps(self) -> int | None:
        """K; where it differs between clients, the largest."""
        work, problem = self.plan.work, self.curvature.problem
        if self.step is None or (work.local_epochs and work.batch_size and not problem.sizes_known):
            return None
        return work.steps_for(int(problem.rows.max()))

    @property
    def eta_L(self) -> float | None:
        return None if self.step is None or self.smoothness is None else self.step * self.smoothness

    @property
    def K_eta_delta(self) -> float | None:
        step, local_steps = self.step, self.local_steps
        return None if step is None or local_steps is None else local_steps * step * self.dissimilarity

    @cached_property
    def sites(self) -> pd.DataFrame:
        """Each site's L, the contraction factor of one local step, and its share of δ², largest first.

        It is empty where real sites gave only totals.
        """
        import pandas as pd

        curvature, pull = self.curvature, self.plan.work.added_curvature
        problem, ends = curvature.problem, np.array([curvature.lowest, curvature.highest])
        columns = {
            "rows": problem.rows,
            "weight": problem.weights,
            "smoothness": np.abs(ends).max(axis=0),
            "contraction": np.abs(1 - (self.step or math.nan) * (ends + pull)).max(axis=0),
            "dissimilarity_share": curvature.shares,
        }
        frame = pd.DataFrame(columns, pd.Index(problem.names, name="site"))
        frame = frame[:0] if curvature.pooled_only else frame
        return frame.sort_values("dissimilarity_share", ascending=False, kind="stable")
