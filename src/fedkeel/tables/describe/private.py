"""`fk.describe` with `privacy=`: one noisy sum that holds every count and moment."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.privacy.budget import Charge
from fedkeel.privacy.noise import Bounded, Private
from fedkeel.tables.describe.baseline import Baseline, Line
from fedkeel.tables.formula import syntax
from fedkeel.tables.private.bounds import Bound, Bounds
from fedkeel.tables.private.rows import BoundedRows
from fedkeel.tables.private.spending import Spending
from fedkeel.tables.site.columns import Numbers
from fedkeel.tables.site.source import Source
from fedkeel.tables.study import Study, names_of

LEAST_COUNT = 10
"""In standard deviations of its noise. The mean of fewer rows is not shown."""


@dataclass(frozen=True)
class PrivateTally(SourceTask):
    study: str
    bounds: str
    variables: tuple[str, ...]
    by: str | None
    charge: Charge

    def disclosure(self) -> Private:
        return Private(self.charge)

    def client(self, source: Source) -> Bounded:
        """A line for each group: its rows, then each variable's sums. A row adds at most 1 to each part."""
        bounds = Bounds.from_json(self.bounds)
        groups = len(bounds.find(self.by).levels) if self.by else 1
        widths = [len(bounds.find(name).levels) or 3 for name in self.variables]
        if not source.answers_for_node:
            return Bounded(np.zeros(groups * (1 + sum(widths))))
        rows = BoundedRows.of_node(source.node, Study.from_json(self.study), bounds)
        group = _places(rows, bounds.find(self.by)) if self.by else np.zeros(len(rows), int)
        used = rows.usable() & (group >= 0)
        parts = [np.bincount(group[used], minlength=groups)[:, None]]
        for bound in map(bounds.find, self.variables):
            parts.append(
                np.column_stack([np.bincount(group[used], v[used], groups) for v in _values(rows, bound)])
            )
        return Bounded(np.hstack(parts).ravel() / np.sqrt(len(parts)))


def _places(rows: BoundedRows, bound: Bound) -> np.ndarray:
    column = rows.table.column(bound.name)
    if not isinstance(column, Numbers):
        return column.codes
    matches = column.values[:, None] == bound.numbers
    return np.where(matches.any(axis=1), matches.argmax(axis=1), -1)


def _values(rows: BoundedRows, bound: Bound) -> np.ndarray:
    """A line for each level; or for a number 1, its place u in the range from −1 to 1, and 2u² − 1."""
    if bound.levels:
        return np.arange(len(bound.levels))[:, None] == _places(rows, bound)
    column = rows.table.column(bound.name)
    assert isinstance(column, Numbers)
    with np.errstate(all="ignore"):
        place = np.clip((column.values - bound.low) / (bound.high - bound.low) * 2 - 1, -1, 1)
    return np.nan_to_num([place * 0 + 1, place, 2 * place**2 - 1]) / np.sqrt(3)


def foresee_tally(
    federation: Federation, study: Study, by: str | None, variables: Any, spending: Spending, given: Any
) -> PrivateTally:
    """Raise at no cost whatever can be known beforehand. By default the variables are all with bounds."""
    study, variables = study.excluding(federation.silent), names_of(variables)
    bounds = Bounds.of(given)
    grouping = bounds.find(by) if by else None
    if grouping and not grouping.levels:
        raise InputError(f"the groups of a private table need the public levels of {by}, not a range")
    described = [
        bound for bound in (bounds.only(variables) if variables else bounds).columns if bound != grouping
    ]
    if not described:
        raise InputError("a private table needs the public range or levels of each column to describe")
    names = tuple(bound.name for bound in described)
    bounds = bounds.only([*names, *filter(None, [by]), *syntax.columns_in(study.where or "0")])
    task = PrivateTally(study.json, bounds.json, names, by, spending.charge(1))
    federation.foresee(task.client)
    return task


def private_baseline(federation: Federation, task: PrivateTally, spending: Spending) -> Baseline:
    bounds = Bounds.from_json(task.bounds)
    grouping, described = task.by and bounds.find(task.by), list(map(bounds.find, task.variables))
    sums, noise = spending.ask(task.client, task.charge)
    groups, scale = grouping.levels if grouping else (), np.sqrt(1 + len(described))
    sums, noise = sums.reshape(len(groups) or 1, -1) * scale, noise * scale
    sums = np.vstack([sums, sums.sum(axis=0)]) if groups else sums
    rows, *parts = np.split(sums.T, np.cumsum([1, *(len(bound.levels) or 3 for bound in described)])[:-1])
    lines = [Line("Rows", "", "rows", _counts(rows[0]))]
    for bound, part in zip(described, parts, strict=True):
        lines += _levels(bound, part, noise) if bound.levels else [_mean(bound, part * np.sqrt(3), noise)]
    statement = spending.statement(bounds)
    about_noise = (
        f"Each group's counts have noise with a standard deviation of {noise:.1f}. A mean of n rows has "
        f"noise of about {noise:.1f} / n times its public range."
    )
    notes = (*spending.sentences(statement), about_noise)
    return Baseline(groups, tuple(lines), 0, notes, (), federation.secure_sums, privacy=statement)


def _counts(values: np.ndarray) -> list[int]:
    return np.maximum(values.round(), 0).astype(int).tolist()


def _levels(bound: Bound, counts: np.ndarray, noise: float) -> list[Line]:
    counts = np.maximum(counts, 0)
    known = counts.sum(axis=0)
    shares = np.where(known > LEAST_COUNT * noise, 100 * counts / np.maximum(known, 1), np.nan)
    return [
        Line(bound.name, level, "level", _counts(own), percent=share.tolist())
        for level, own, share in zip(bound.levels, counts, shares, strict=True)
    ]


def _mean(bound: Bound, sums: np.ndarray, noise: float) -> Line:
    count, half = np.where(sums[0] > LEAST_COUNT * noise, sums[0], np.nan), (bound.high - bound.low) / 2
    place = np.clip(sums[1] / count, -1, 1)
    variance = (sums[2] / count + 1) / 2 - place**2
    spread = np.sqrt(np.where(variance > 3 * noise / count, variance, np.nan))  # otherwise it is mostly noise
    mean = bound.low + half * (place + 1)
    counts = _counts(np.nan_to_num(count))
    return Line(bound.name, "", "mean", counts, mean=mean.tolist(), sd=(half * spread).tolist())
