"""The sites' pooled tally as a baseline table."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.privacy.accounting import Privacy
from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.describe.baseline import Baseline, Line
from fedkeel.tables.describe.differences import of_means, of_shares
from fedkeel.tables.describe.plan import NO_VALUE, RARE, Plan, agree_plan
from fedkeel.tables.describe.private import foresee_tally, private_baseline
from fedkeel.tables.describe.quartiles import ask_quartiles
from fedkeel.tables.describe.suppression import HIDDEN, SMALL, ranges
from fedkeel.tables.describe.tally import AskTally, Shown, lines_of
from fedkeel.tables.flow import listing
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.private.spending import spending_for
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study, names_of
from fedkeel.values import check_count

MOST_COMPARED = 10
"""Groups. The mean standardised difference over the pairs of more would say little."""


def describe(
    data: Any,
    by: str | None = None,
    variables: str | Iterable[str] | None = None,
    *,
    site: str | None = None,
    suppress_below: int = 5,
    privacy: Privacy | None = None,
    bounds: Any = None,
    seed: int = 0,
    **preparation: Any,
) -> Baseline:
    """A baseline table by site, or `by` a column, in three exchanges.

    `data`, `site` and the keywords that prepare rows, such as `where` and `weights`, are those of `fk.fit`.
    Counts under `suppress_below` are hidden, as are means of so few rows. With `privacy` and the columns'
    public `bounds`, as in `fk.fit`, every figure has noise instead; `seed` fixes that of a simulation.
    """
    study = Study.of(**preparation)
    federation = open_sites(data, site, study)
    if spending := spending_for(federation, study, privacy, bounds, {"seed": seed}):
        task = foresee_tally(federation, study, by, variables, spending, bounds)
        return private_baseline(federation, task, spending)
    return describe_study(federation, study, by, variables, suppress_below)


def describe_study(
    federation: Federation, study: Study, by: str | None, variables: Any, suppress_below: int
) -> Baseline:
    check_count("suppress_below", suppress_below, least=0)
    if study.event or study.site_intercepts:
        raise InputError("a baseline table has no outcome: event and site intercepts belong to a fit")
    study = study.excluding(federation.silent)
    plan, flows, notes = agree_plan(federation, study, by, names_of(variables), suppress_below)
    shown: Shown = federation.ask(AskTally(plan.json).client)
    notes += [f"{advice[0].upper()}{advice[1:]}." for advice in shown.spikes]
    if hidden := [
        each.name for each, exposing in zip(plan.variables, shown.exposing, strict=True) if exposing
    ]:
        notes.append(
            f"The sites hid {listing(hidden, 40)}: with what they have answered before, those figures would "
            "give away a patient. Ask for the same rows and groups as then, or for ones that differ by more."
        )
    by_variable = dict(_lines(plan, shown, bool(federation.engine)))
    means = {index: lines[0] for index, lines in by_variable.items() if lines and lines[0].kind == "mean"}
    found, unknown = ask_quartiles(federation, plan, means, notes), np.full(3, np.nan)
    for index, line in means.items():
        q1, median, q3 = np.transpose(
            [found.get((index, g), unknown) for g in range(len(line.mean))]
        ).tolist()
        by_variable[index][0] = replace(line, q1=q1, median=median, q3=q3)
    if study.weights:
        notes.append(
            f"All figures are weighted by {study.weights}. Cells are hidden by their numbers of rows."
        )
    first = int(plan.groups == (ALL_SITES,) and not by)  # which is all rows again
    lines = tuple(line.from_group(first) for own in by_variable.values() for line in own)
    differences = _differences(plan, by_variable) if by else {}
    about = tuple(notes), tuple(flows), federation.secure_sums, differences
    return Baseline(plan.groups[first:], lines, plan.least, *about)


def _lines(plan: Plan, shown: Shown, at_real_sites: bool) -> Iterator[tuple[int, list[Line]]]:
    """Those of each variable, after the one of all rows."""
    # A cell is known to be small only if it is the small cell of one pool of sites, and empty at the others.
    reasons = np.where((shown.reasons == SMALL) & (shown.counts == 0), SMALL, HIDDEN)
    counts = np.where(shown.reasons < 0, reasons, shown.counts)
    weights = np.where((counts < 0) | ((counts > 0) & (shown.weights == 0)), np.nan, shown.weights)

    def line(name: str, level: str, kind: str, place: int, **figures: Any) -> Line:
        weight = weights[place].tolist() if plan.study.weights else ()
        return Line(name, level, kind, counts[place].tolist(), weight=weight, **figures)

    yield -1, [line("Rows", "", "rows", 0)]
    for index, variable, places in lines_of(plan):
        name, first, missing = variable.name, places.start, places.stop - 1
        if variable.levels is None:
            rows = np.where(counts[first] < 0, counts[0], counts[first]).tolist()
            pooled = map(Moments.from_power_sums, shown.sums[index] * (shown.no_mean[index, :, None] == 0))
            means, deviations = zip(
                *map(_mean_and_deviation, pooled, rows, repeat(shown.fractional)), strict=True
            )
            count = np.where(
                (shown.no_mean[index] > 0) & (counts[first] >= 0), HIDDEN, counts[first]
            ).tolist()
            lines = [replace(line(name, "", "mean", first, mean=means, sd=deviations), count=count)]
        else:
            ranged = at_real_sites and not plan.study.weights
            figures = _shares(counts[places], counts[0], weights[places], weights[0], plan.least * ranged)
            lines = [
                line(name, level, "level", first + k, **{name: v[k].tolist() for name, v in figures.items()})
                for k, level in enumerate(variable.levels)
            ]
        yield index, lines + [line(name, "missing", "missing", missing)] * bool(counts[missing, -1])


def _shares(
    counts: np.ndarray, rows: np.ndarray, weights: np.ndarray, whole: np.ndarray, least: int
) -> dict[str, np.ndarray]:
    """Of a variable's lines, of which the last is the missing.

    Given `least`, a large cell that is hidden only to protect a small one gets the range that the rest imply.
    """
    low, high = ranges(counts, rows, least) if least and (counts < 0).any() else (weights, weights)
    near, middle = (counts == HIDDEN) & (low >= least) & (high < 2 * low), (low + high) / 2
    known = np.where(whole - middle[-1] > 1e-9 * whole, whole - middle[-1], np.nan)
    shares = np.where((counts >= 0) | near, 100 * middle / known, np.nan)
    return {
        "percent": shares,
        "at_least": np.where(near, low, np.nan),
        "at_most": np.where(near, high, np.nan),
    }


def _mean_and_deviation(moments: Moments, rows: int, fractional: int) -> tuple[float, float]:
    """Whole weights count as that many rows, and others as shares of the rows that there are."""
    if not moments.count:
        return np.nan, np.nan
    size = rows if fractional else moments.count
    return moments.mean, moments.deviation(0) * (size / (size - 1)) ** 0.5 if size > 1 else np.nan


def _differences(plan: Plan, by_variable: dict[int, list[Line]]) -> dict[str, float]:
    compared = [place for place, group in enumerate(plan.groups) if group not in (NO_VALUE, RARE)]
    found = {}
    for index, variable in enumerate(plan.variables if 1 < len(compared) <= MOST_COMPARED else ()):
        lines = [line for line in by_variable[index] if line.kind != "missing"]
        if variable.levels is None:
            found[variable.name] = of_means(
                np.array(lines[0].mean)[compared], np.array(lines[0].sd)[compared]
            )
        elif lines:
            found[variable.name] = of_shares(np.array([line.percent for line in lines]).T[compared] / 100)
    return found
