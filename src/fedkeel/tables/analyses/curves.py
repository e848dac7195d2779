"""Kaplan–Meier curves and cumulative incidence: exact on files, and on a safe grid at real sites."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.display import Displayed
from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.problems.arrays import numeric
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.analyses.curve_errors import SquareInfluences, robust_variances
from fedkeel.tables.analyses.life_table import CENSORED, COMPETING, EVENT, LifeTable
from fedkeel.tables.analyses.log_rank import log_rank
from fedkeel.tables.analyses.time_counts import CountTimes
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.inference import ERRORS
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import parse_formula
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study
from fedkeel.values import check_choice

MOST_POINTS, MOST_STEPS = 10**7, 2000
GROUPED = "grouped times"

Groups = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Curves(Displayed):
    """Of survival, or under competing risks of the event's cumulative incidence."""

    table: pd.DataFrame
    """A line for each group and time asked for."""
    steps: pd.DataFrame
    """The whole curves, to draw: each value holds from its time on. Long ones are thinned."""
    medians: pd.DataFrame | None
    """By group: its size, its events, and the median survival with a 95% interval; NaN where not reached."""
    log_rank: pd.DataFrame | None
    """Over all rows, and stratified by site. Under competing risks it compares the event's own hazards."""
    clustered: bool = False

    @property
    def title(self) -> str:
        kind = "Kaplan-Meier survival" if "survival" in self.table else "Cumulative incidence"
        return kind + f", from {GROUPED}" * ("note" in self.table)

    @property
    def notes(self) -> list[str]:
        grouped = (
            "The sites gave their times in the finest intervals that hold no small count. The curves are "
            "interpolated within those, and the numbers at risk count an interval at its middle."
        )
        bounds = "The exact estimate lies between 'at least' and 'at most', and the intervals span both."
        competing = "Under competing risks the model and the log-rank test are of the event's own hazard."
        notes = {"note": grouped, "at_least": bounds, "incidence": competing}
        found = [note for column, note in notes.items() if column in self.table]
        unclustered = "The log-rank test takes no account of clusters, so its p-value may be too small."
        return found + [unclustered] * (self.clustered and self.log_rank is not None)


def survival_curves(
    survival: str,
    data: Any,
    times: Sequence[float],
    by: Groups = None,
    site: str | None = None,
    *,
    competing: str | None = None,
    errors: str | None = None,
    **options: Any,
) -> Curves:
    """Survival over all sites with 95% intervals, its medians, and log-rank tests between the groups.

    Args:
        survival: such as "Surv(time, event)" or "Surv(start, stop, event)".
        times: those of the table.
        by: a column, or several, whose levels each get a curve.
        competing: a condition, such as "status == 2", for the rows whose follow-up another event ended.
            The curves are then of the event's cumulative incidence.
        data, site, errors, options: as in `fk.fit`.
    """
    if "~" in survival:
        raise InputError('give only the outcome, such as "Surv(time, event)", and the groups with by=')
    study = Study.of(_formula(survival, by, competing), **options)
    return curves_of(open_sites(data, site=site, study=study), study, times, bool(competing), errors)


def kaplan_meier(
    survival: str,
    data: Any,
    times: Sequence[float],
    by: Groups = None,
    site: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """The `table` of `fk.survival_curves`: survival at each of `times`, with 95% intervals, over all sites.

    At real sites the times are grouped, and the columns `at_least` and `at_most` bound the exact estimate.
    """
    return survival_curves(survival, data, times, by, site, **options).table


def curves_study(study: Study, by: Groups, competing: str | None) -> Study:
    """That of the curves of the rows that a Cox model uses."""
    formula = _formula(study.formula.partition("~")[0], by, competing)
    if cluster := parse_formula(study.formula).cluster:
        formula += f" + cluster({cluster})"
    return dataclasses.replace(study, formula=formula, common_with=(study.formula, *study.common_with))


def _formula(survival: str, by: Groups, competing: str | None) -> str:
    strata = [f"`{name}`" for name in ([by] if isinstance(by, str) else by or [])]
    if competing:
        syntax.columns_in(competing)  # refuses what is no expression, in the user's own words
        strata.append(f"I(1 * ({competing}))")
    return f"{survival} ~ " + (f"strata({', '.join(strata)})" if strata else "1")


def checked_times(times: Sequence[float], what: str) -> np.ndarray:
    asked = np.unique(numeric(times, f"the times of {what}").astype(float))
    if not asked.size or asked[0] < 0:
        raise InputError(f"{what} need one or more times, none of them negative")
    return asked


def counting_for(federation: Federation, design: Design, competing: bool) -> CountTimes:
    if design.outcome.kind != "survival":
        raise InputError("survival curves need an outcome written Surv(time, event)")
    if competing and not set(design.strata_factors[-1].levels) <= {"0", "1"}:
        raise InputError('--competing takes a column of 0 and 1, or a condition such as "status == 2"')
    return CountTimes(design.for_sites.json, competing=competing).suited(federation)


def curves_of(
    federation: Federation, study: Study, times: Sequence[float], competing: bool, errors: str | None
) -> Curves:
    check_choice("errors", errors or "classical", ERRORS)
    asked, design = checked_times(times, "survival curves"), agree(federation, study)
    factors = design.strata_factors[: len(design.strata_factors) - competing]
    labels = ([f"{factor.name}={level}" for level in factor.levels] for factor in factors)
    names = [", ".join(each) or "all" for each in itertools.product(*labels)]
    if len(asked) * len(names) > MOST_POINTS:
        raise InputError(f"the curves would have over {MOST_POINTS:,} points; take fewer groups")
    counting = counting_for(federation, design, competing)
    cells = counting.ask(federation)
    tables = {names[group]: LifeTable(own, np.append(0, asked)) for group, own in cells.by_group().items()}

    fractional = bool((np.abs(cells.weight - np.rint(cells.weight)) > 1e-9).any())
    variances, quantile = [table.variance for table in tables.values()], special.ndtri(0.975)
    if errors in ("robust", "cluster") or (errors is None and (fractional or design.cluster_code)):
        task = SquareInfluences(counting, errors == "cluster")
        variances, quantile = robust_variances(
            federation, task, cells, np.append(0, asked), list(tables.values())
        )
    curves = [
        _Curve(name, table, competing, quantile * np.sqrt(variance))
        for (name, table), variance in zip(tables.items(), variances, strict=True)
    ]
    bounded = not (counting.exact or competing or design.entry_code)
    table = pd.concat([curve.at(asked, bounded) for curve in curves], ignore_index=True)
    return Curves(
        table if counting.exact else table.assign(note=GROUPED),
        pd.concat([curve.steps() for curve in curves], ignore_index=True),
        None if competing else pd.DataFrame([curve.median() for curve in curves]).set_index("group"),
        None if fractional else log_rank(federation, counting, cells),
        errors == "cluster" or bool(design.cluster_code),
    )


class _Curve:
    def __init__(self, name: str, table: LifeTable, competing: bool, half_width: np.ndarray) -> None:
        self.name, self.table, self.kind = name, table, "incidence" if competing else "survival"
        self.estimate = np.where(table.known, table.incidence if competing else table.survival, np.nan)
        with np.errstate(all="ignore"):  # the interval is symmetric on the log(−log) scale
            self.reach = np.exp(half_width / (self.estimate * -np.log(self.estimate)))
        self.reach[(self.estimate == 0) & competing] = 1
        self.lower, self.upper = self.estimate**self.reach, self.estimate ** (1 / self.reach)

    def _frame(self, times: np.ndarray, moments: np.ndarray) -> pd.DataFrame:
        values = {self.kind: self.estimate, "lower": self.lower, "upper": self.upper}
        return pd.DataFrame({"group": self.name, "time": times} | {k: v[moments] for k, v in values.items()})

    def at(self, times: np.ndarray, bounded: bool) -> pd.DataFrame:
        moments, (at_risk, left) = self.table.moments(times), self.table.numbers(times)
        frame, since = self._frame(times, moments), np.diff(left, prepend=0)
        frame.insert(2, "at_risk", at_risk)
        frame.insert(3, "events", since[EVENT])
        if self.kind == "incidence":
            frame.insert(4, "competing", since[COMPETING])
        if not bounded:
            return frame
        least, most = np.where(
            self.table.known[moments], np.transpose(list(map(self.table.bounds, times))), np.nan
        )
        reach = self.reach[moments]
        return frame.assign(lower=least**reach, upper=most ** (1 / reach), at_least=least, at_most=most)

    def steps(self) -> pd.DataFrame:
        last = np.flatnonzero(self.table.at_risk)[-1]
        moments = np.append(np.arange(1, last, 2), last)
        changes = np.flatnonzero(np.diff(self.estimate[moments])) + 1
        moments = moments[np.union1d(changes[:: -(len(changes) // MOST_STEPS + 1)], [0, len(moments) - 1])]
        times = self.table.knots[moments // 2]
        return self._frame(times, moments).assign(at_risk=self.table.numbers(times)[0])

    def median(self) -> dict[str, Any]:
        table, curves = self.table, {"median": self.estimate, "lower": self.lower, "upper": self.upper}
        cells = table.cells
        sizes = {
            "rows": cells.weight[cells.fate <= CENSORED].sum(),
            "events": cells.weight[cells.fate == EVENT].sum(),
        }
        return {"group": self.name, **sizes} | {name: table.crossing(v, 0.5) for name, v in curves.items()}
