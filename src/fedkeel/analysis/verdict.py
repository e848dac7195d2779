"""What `fk.stability` returns."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.analysis import wording
from fedkeel.analysis.guarantee import Bounds
from fedkeel.analysis.minimiser import Point
from fedkeel.analysis.spectrum import Cause, Spectrum
from fedkeel.driver.local_work import added_curvature, most_steps
from fedkeel.driver.result import Result
from fedkeel.methods.base import Method

if TYPE_CHECKING:
    import pandas as pd

    from fedkeel.analysis.stability_map import StabilityMap

SITES_SHOWN = 5
WIDTH = 100
_EXPORTED = (
    *("method", "sentence", "radius", "stable", "guaranteed", "smoothness", "dissimilarity", "cause", "rate"),
    *("tolerance", "oscillates", "period", "rounds_per_tenfold", "step", "local_steps", "eta_L"),
    *("K_eta_delta", "lowest_curvature", "flat_directions", "drift", "guarantee"),
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Verdict:
    """Three statements that are kept apart: guaranteed, stable and observed. Print it to read them.

    For a method that adapts, the radius and what follows from it are None.
    """

    method: str
    judged: Method
    """The method as it was differentiated: in floats, with a fixed step."""
    point: Point
    spectrum: Spectrum | None
    guaranteed: bool | None
    """Whether Proposition 1 holds with global bounds; None where none are known."""
    guarantee: str
    """That answer in words, with its reason."""
    bounds: Bounds | None
    fixed_point: Any
    """Where a method without controls, such as FedAvg, comes to rest."""
    drift: float | None
    """The distance from there to the minimiser."""
    notes: tuple[str, ...]
    """What the verdict covers."""
    traits: wording.Traits
    run: Result | None

    @property
    def at(self) -> Any:
        """The model at which every local value was taken."""
        return self.point.curvature.at.tree

    @property
    def radius(self) -> float | None:
        """The spectral radius of a round, memory included. A flat direction makes it at least 1."""
        return None if self.spectrum is None else self.spectrum.radius

    @property
    def rate(self) -> float | None:
        """The radius without the flat directions."""
        return None if self.spectrum is None else self.spectrum.rate

    @property
    def stable(self) -> bool | None:
        """False if a mode grows or keeps oscillating. A flat direction does not count."""
        return None if self.spectrum is None else self.spectrum.cause is None

    @property
    def cause(self) -> Cause | None:
        """Of an instability: "negative curvature" only if every growing mode leads down the loss."""
        return None if self.spectrum is None else self.spectrum.cause

    @property
    def tolerance(self) -> float | None:
        """The residual to which the radius was found; 0 where all modes were."""
        return None if self.spectrum is None else self.spectrum.tolerance

    @property
    def modes(self) -> np.ndarray:
        """The eigenvalues found, the largest first, without those of 1."""
        return np.zeros(0, complex) if self.spectrum is None else self.spectrum.modes

    @property
    def period(self) -> float | None:
        """The rounds in one swing of the leading mode."""
        return None if self.spectrum is None else self.spectrum.period

    @property
    def oscillates(self) -> bool | None:
        return None if self.spectrum is None else self.period is not None

    @property
    def rounds_per_tenfold(self) -> float | None:
        """The rounds that bring the model ten times closer; infinite if it does not come closer."""
        return None if self.spectrum is None else self.spectrum.rounds_per_tenfold

    @property
    def smoothness(self) -> float:
        """L, the largest curvature of any client. It is local: the value at `at`."""
        return self.point.curvature.smoothness

    @property
    def dissimilarity(self) -> float:
        """δ = √λmax(Σ p_i (H_i − H)²). It is local: the value at `at`."""
        return self.point.curvature.dissimilarity

    @property
    def lowest_curvature(self) -> float:
        """Of the pooled loss at `at`."""
        return self.point.curvature.pooled_lowest

    @property
    def flat_directions(self) -> int:
        """How many the pooled loss has at `at`. Without matrices, 1 stands for one or more."""
        return self.point.curvature.flat_directions

    @property
    def step(self) -> float | None:
        return getattr(self.judged, "step", None)

    @property
    def local_steps(self) -> int | None:
        """K; where it differs between clients, the largest."""
        return None if self.step is None else most_steps(self.judged, self.point.curvature.problem)

    @property
    def eta_L(self) -> float | None:
        return None if self.step is None else self.step * self.smoothness

    @property
    def K_eta_delta(self) -> float | None:
        step, local_steps = self.step, self.local_steps
        return None if step is None or local_steps is None else local_steps * step * self.dissimilarity

    @cached_property
    def sites(self) -> pd.DataFrame:
        """Each site's L, the contraction factor of one local step, and its share of δ², largest first."""
        import pandas as pd

        curvature, method = self.point.curvature, self.judged
        problem, ends = curvature.problem, np.array([curvature.lowest, curvature.highest])
        pull = added_curvature(method)
        columns = {
            "rows": problem.rows,
            "weight": problem.weights,
            "smoothness": np.abs(ends).max(axis=0),
            "contraction": np.abs(1 - (self.step or math.nan) * (ends + pull)).max(axis=0),
            "dissimilarity_share": curvature.shares,
        }
        frame = pd.DataFrame(columns, pd.Index(problem.names, name="site"))
        return frame.sort_values("dissimilarity_share", ascending=False, kind="stable")

    def map(self, steps: Any = None, local_steps: Any = None) -> StabilityMap | None:
        """This method's stability over η and K, from the curvature already measured.

        None if it has no such settings, or if the model is too large for the default grid.
        """
        from fedkeel.analysis.stability_map import has_grid, map_at

        too_large = self.point.curvature.hessians is None and steps is None and local_steps is None
        if self.spectrum is None or too_large or not has_grid(self.judged):
            return None
        return map_at(self.point, self.judged, steps, local_steps)

    @property
    def sentence(self) -> str:
        return wording.sentence(self)

    @property
    def statements(self) -> list[tuple[str, str]]:
        texts = self.guarantee, wording.stable(self), wording.observed(self)
        return list(zip(("Guaranteed", "Stable", "Observed"), texts, strict=True))

    @property
    def figures(self) -> dict[str, str]:
        return wording.figures(self)

    def summary(self) -> str:
        def wrapped(text: str, lead: str = "") -> str:
            return textwrap.fill(text, WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))

        figures, sites = self.figures, self.sites.dropna(axis="columns")
        width = max(map(len, figures))
        table = sites.head(SITES_SHOWN).reset_index().to_string(index=False, float_format="{:.4g}".format)
        which = "The sites" if len(sites) <= SITES_SHOWN else f"The first {SITES_SHOWN} of {len(sites)} sites"
        blocks = [
            [self.method, wrapped(self.sentence)],
            [wrapped(text, f"{heading + ':':<12}") for heading, text in self.statements],
            [f"{label:<{width}}  {value}" for label, value in figures.items()],
            [f"{which}, by their share of δ²:", table],
            [wrapped(note, "- ") for note in self.notes],
        ]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for those that are not finite."""

        def plain(values: dict[Any, Any]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
            }

        return plain({name: getattr(self, name) for name in _EXPORTED}) | {
            "at": self.point.place,
            "bounds": self.bounds and self.bounds._asdict(),
            "sites": list(map(plain, self.sites.reset_index().to_dict("records"))),
            "notes": list(self.notes),
        }

    __str__ = summary

    def __repr__(self) -> str:
        return f"<Verdict on {self.method}: {self.sentence}>"
