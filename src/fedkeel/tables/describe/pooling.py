"""The sites' pooled tally as a baseline table."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.describe.baseline import Baseline, Line
from fedkeel.tables.describe.plan import Plan, agree_plan
from fedkeel.tables.describe.suppression import HIDDEN, SMALL
from fedkeel.tables.describe.tally import AskTally, Shown, lines_of
from fedkeel.tables.flow import listing
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study, names_of
from fedkeel.values import check_count


def describe(
    data: Any,
    by: str | None = None,
    variables: str | Iterable[str] | None = None,
    *,
    site: str | None = None,
    suppress_below: int = 5,
    **preparation: Any,
) -> Baseline:
    """A baseline table by site, or `by` a column, in two exchanges.

    `data`, `site` and the keywords that prepare rows, such as `where` and `missing`, are those of `fk.fit`.
    Counts under `suppress_below` are hidden, as are means of so few rows.
    """
    study = Study.of(**preparation)
    return describe_study(open_sites(data, site, study), study, by, variables, suppress_below)


def describe_study(
    federation: Federation, study: Study, by: str | None, variables: Any, suppress_below: int
) -> Baseline:
    check_count("suppress_below", suppress_below, least=0)
    if study.weights or study.event or study.site_intercepts:
        raise InputError(
            "a baseline table counts rows as they are: weights, event and site intercepts belong to a fit"
        )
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
    only_overall = plan.groups == (ALL_SITES,) and not by
    lines = _lines(plan, shown, slice(only_overall, None))
    groups = plan.groups[only_overall:]
    return Baseline(groups, tuple(lines), plan.least, tuple(notes), tuple(flows), federation.secure_sums)


def _lines(plan: Plan, shown: Shown, groups: slice) -> Iterator[Line]:
    # A cell is known to be small only if it is the small cell of one pool of sites, and empty at the others.
    reasons = np.where((shown.reasons == SMALL) & (shown.counts == 0), SMALL, HIDDEN)
    counts = np.where(shown.reasons < 0, reasons, shown.counts)[:, groups]
    yield Line("Rows", "", "rows", counts[0].tolist())
    for index, variable, lines in lines_of(plan):
        name, own, missing = variable.name, counts[lines][:-1], counts[lines][-1]
        if variable.levels is None:
            pooled = map(
                Moments.from_power_sums, shown.sums[index, groups] * (shown.no_mean[index, groups, None] == 0)
            )
            means, deviations = zip(
                *((m.mean if m.count else np.nan, m.deviation() if m.count > 1 else np.nan) for m in pooled),
                strict=True,
            )
            rows = np.where((shown.no_mean[index, groups] > 0) & (own[0] >= 0), HIDDEN, own[0])
            yield Line(name, "", "mean", rows.tolist(), mean=means, sd=deviations)
        else:
            known = np.where((counts[0] < 0) | (missing < 0), HIDDEN, counts[0] - missing)
            shares = np.where((own >= 0) & (known > 0), 100 * own / np.maximum(known, 1), np.nan)
            for level, rows, share in zip(variable.levels, own.tolist(), shares.tolist(), strict=True):
                yield Line(name, level, "level", rows, percent=share)
        if missing[-1]:
            yield Line(name, "missing", "missing", missing.tolist())
