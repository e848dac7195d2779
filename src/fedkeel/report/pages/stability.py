"""The page of a stability verdict."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fedkeel.analysis.wording import HIGH_FLOOR, NEGLIGIBLE_DRIFT
from fedkeel.report.pages.page import Page, Tone, worded
from fedkeel.report.pages.run import add_run
from fedkeel.report.plots.stability import (
    MOST_BARS,
    plot_contraction,
    plot_floor,
    plot_modes,
    plot_stability_map,
)
from fedkeel.report.plots.style import LARGEST

if TYPE_CHECKING:
    from fedkeel.analysis.stability_map import StabilityMap
    from fedkeel.analysis.verdict import Verdict
    from fedkeel.driver.result import Result


def stability_report(
    verdict: Verdict,
    path: str | PathLike[str],
    map: StabilityMap | None = None,
    run: Result | None = None,
    notes: Iterable[str] = (),
    exchange_cost: float = 100,
) -> Path:
    """Write the page of a verdict, with a map and a run of the same method where they are given."""
    return stability_page(verdict, map, run, notes, exchange_cost).write(path)


def stability_page(
    verdict: Verdict,
    map: StabilityMap | None = None,
    run: Result | None = None,
    notes: Iterable[str] = (),
    exchange_cost: float = 100,
) -> Page:
    verdict = copy.copy(verdict)
    verdict.run = run or verdict.run
    page = Page("Stability", verdict.method, verdict.sentence, _tone(verdict))
    page.statements(verdict.statements)
    page.facts(verdict.figures)
    page.notes([*verdict.notes, *notes])
    # A run that starts at the minimiser may stay there, and then has nothing to show.
    if verdict.training is None and verdict.approach is not None and (verdict.approach.excess > 0).any():
        page.heading("From the start")
        page.figure(plot_floor(verdict), "Trial runs of this setting, and of any step that is advised.")
    if verdict.run is not None:
        add_run(page, verdict.run)
    if map is not None:
        page.heading("Stability map", "The same method with other steps and other numbers of local steps.")
        mark = (verdict.step, verdict.local_steps) if verdict.step and verdict.local_steps else None
        add_map(page, map, mark, exchange_cost)
    if verdict.training is None:
        _add_local(page, verdict)
    return page


def add_map(
    page: Page, map: StabilityMap, mark: tuple[float, int] | None = None, exchange_cost: float = 100
) -> None:
    caption = "Stability is local to the model at which it was taken. "
    if map.guaranteed_steps is not None:
        caption += "The guarantee rests on global bounds: it is sufficient, and not necessary."
    page.figure(plot_stability_map(map, mark, exchange_cost), caption)


def _add_local(page: Page, verdict: Verdict) -> None:
    if len(verdict.modes) and abs(verdict.modes[0]) < LARGEST:
        page.heading("Modes")
        caption = "The leading eigenvalues of one round, memory included. One outside the circle grows."
        page.figure(plot_modes(verdict), caption)
    if not len(sites := verdict.sites):
        return
    lead = "Every site's own step can contract while the round as a whole does not."
    page.heading("Sites", "" if verdict.step is None else lead)
    which = "The sites" if len(sites) <= MOST_BARS else f"The first {MOST_BARS} of {len(sites):,} sites"
    page.figure(
        plot_contraction(verdict), f"{which}, by their share of the dissimilarity. The values are local."
    )
    page.table(worded(sites.reset_index()))


def _tone(verdict: Verdict) -> Tone:
    """Good only for rounds that come to rest at a minimiser, and bad only for a fault of the method."""
    if verdict.stable is False and verdict.cause != "negative curvature":
        return "bad"
    if verdict.training is not None:
        return "good" if verdict.stable else "neutral"
    astray = (verdict.drift or 0) > NEGLIGIBLE_DRIFT or verdict.point.place == "the best model found"
    astray = astray or bool(verdict.bursts) or verdict.floor_share >= HIGH_FLOOR
    return "good" if verdict.stable and not astray else "neutral"
