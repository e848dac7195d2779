"""What `fk.stability` returns."""

from __future__ import annotations

import math
import textwrap
from functools import cached_property
from typing import Any

from fedkeel.analysis import wording
from fedkeel.analysis.coverage import coverage
from fedkeel.analysis.figures import Figures
from fedkeel.analysis.minimiser import Subject
from fedkeel.analysis.stability_map import StabilityMap, has_grid, map_of
from fedkeel.display import Displayed
from fedkeel.driver.plan import Plan
from fedkeel.driver.result import Result

SITES_SHOWN = 5
WIDTH = 100
_EXPORTED = (
    *("method", "sentence", "radius", "stable", "guaranteed", "smoothness", "dissimilarity", "cause", "rate"),
    *("tolerance", "oscillates", "period", "rounds_per_tenfold", "step", "local_steps", "eta_L"),
    *("K_eta_delta", "lowest_curvature", "flat_directions", "drift", "guarantee"),
    *("locally_stable", "bursts", "noise_floor", "noise_parts"),
)


class Verdict(Figures, Displayed):
    """Three statements that are kept apart: guaranteed, stable and observed. Print it to read them.

    For a method that adapts, the radius and what follows from it are None.
    """

    def __init__(
        self, subject: Subject, plan: Plan, tolerance: float | None = None, run: Result | None = None
    ) -> None:
        super().__init__(subject, plan, tolerance, run)
        # Now, while the user's model is as it was given and the sites are connected.
        _ = self.stable, plan.problem.simulated or (self.drift, self.noise_floor, self.guarantee)

    def map(self, steps: Any = None, local_steps: Any = None) -> StabilityMap | None:
        """This method's stability over η and K, from the curvature already measured.

        None if it has no such settings, if real sites gave only totals, or if the model is too large for
        the default grid.
        """
        too_large = self.curvature.hessians is None and steps is None and local_steps is None
        if self.rate is None or too_large or self.curvature.pooled_only or not has_grid(self.judged):
            return None
        return map_of(self, steps, local_steps)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the verdict covers."""
        return coverage(self)

    @property
    def sentence(self) -> str:
        return wording.sentence(self)

    @property
    def statements(self) -> list[tuple[str, str]]:
        texts = self.guarantee, wording.stable(self), wording.floor(self), wording.observed(self)
        headings = "Guaranteed", "Stable", "Floor", "Observed"
        return [(heading, text) for heading, text in zip(headings, texts, strict=True) if text]

    @property
    def figures(self) -> dict[str, str]:
        return wording.figures(self)

    def summary(self) -> str:
        def wrapped(text: str, lead: str = "") -> str:
            return textwrap.fill(text, WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))

        figures, by_site = self.figures, []
        width = max(map(len, figures))
        if self.training is None and len(sites := self.sites.dropna(axis="columns")):
            table = sites.head(SITES_SHOWN).reset_index().to_string(index=False, float_format="{:.4g}".format)
            which = (
                "The sites" if len(sites) <= SITES_SHOWN else f"The first {SITES_SHOWN} of {len(sites)} sites"
            )
            by_site = [f"{which}, by their share of δ²:", table]
        blocks = [
            [self.method, wrapped(self.sentence)],
            [wrapped(text, f"{heading + ':':<12}") for heading, text in self.statements],
            [f"{label:<{width}}  {value}" for label, value in figures.items()],
            by_site,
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
            "clients_per_round": self.plan.cohort_size,
            "dropout": self.plan.settings.dropout,
            "advised_step": self.advice and self.advice.step,
            "quieter_step": self.quieter and self.quieter.step,
            "at": self.point.place,
            "bounds": self.bounds and self.bounds._asdict(),
            "sites": list(map(plain, self.sites.reset_index().to_dict("records"))),
            "notes": list(self.notes),
        }

    __str__ = summary

    def __repr__(self) -> str:
        return f"<Verdict on {self.method}: {self.sentence}>"
