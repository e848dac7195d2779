"""Admitting a design: on all its rows if that exposes nobody, or else with a few of them withheld."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkeel.privacy.leverage import EXPOSED, own_leverage
from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import WITHIN
from fedkeel.tables.guard.cells import Cells
from fedkeel.tables.guard.columns import ROWS_USED, Columns, advice_for
from fedkeel.tables.guard.exposure import Exposure, exposure
from fedkeel.tables.guard.groups import by_size, too_few
from fedkeel.tables.guard.memory import COMMON, ReleaseMemory, Summed
from fedkeel.tables.site.evaluate import Rows

MOST_TRIES = 40
GROWTH = 1.5
MOST_WITHHELD = 0.15
"""The share of the rows. With more withheld, the result would be of another study."""


class Trial(NamedTuple):
    reason: str
    """Why the rows tried would be refused, if they would."""
    exposed: np.ndarray
    """The patients here that are the cause."""
    new: list[Summed]


@dataclass
class Admission:
    """The tests of one design on `rows`, which are the patients `patients`."""

    pool: Pool
    memory: ReleaseMemory
    design: Design
    rows: Rows
    patients: np.ndarray
    columns: Columns
    cells: Cells
    label: str
    variables: dict[str, str]

    @property
    def parameters(self) -> int:
        return len(self.design.parameter_names(self.design.columns))

    def trial(self, kept: np.ndarray, apart: dict[str, np.ndarray] | None = None) -> Pooling[Trial]:
        """Counts come first, so that a plain attempt ends before anything finer is summed."""
        counted = kept & self.columns.counted
        sized = by_size(self.design, self.rows, counted)
        own = int(counted.sum()), self.cells.counts(counted), sized.sum(axis=1)
        rows, counts, of_sizes = yield from self.pool.total(own)
        self.pool.limits.check_rows(rows, self.parameters, "it")
        exposed = np.zeros(len(self.memory), bool)
        if self.pool.limits.min_cell <= 1:
            return Trial("", exposed, [])
        if len(small := self.cells.small(counts)):
            exposed[self.patients[kept & self.cells.rows_in(small)]] = True
            return Trial(self.cells.reason(small, advice_for(self.design)), exposed, [])
        if few := too_few(self.design, of_sizes, self.pool.limits.min_cell):
            exposed[self.patients[sized[few[0]]]] = True
            return Trial(few[1], exposed, [])
        request, values = self.pool.context.hex()[:16], self.columns.values[kept]
        offered = Summed(
            request, COMMON, self.label, self.columns.terms, self.patients[kept], values, apart or {}
        )
        found = yield from exposure(self.pool, self.memory, [offered], self.variables)
        return Trial(
            _reason(found, advice_for(self.design)) if found.variables else "", found.here, found.new
        )

    def withholding(self, first: Trial) -> Pooling[tuple[np.ndarray, Trial] | None]:
        """Rows without which the design passes, if a few will do.

        An exposed patient who is used is left out. One who is in another request and not in this is hidden
        among rows drawn by secret lots. They are not chosen for being like that patient, since their sums
        would then show what the patient is like. Unusual rows are likelier, to cover rare levels.
        """
        chances, total = yield from self._chances()
        lots = self.memory.lots()[self.patients]
        before = np.concatenate([np.zeros(0, np.intp), *(each.withheld for each in self.memory.releases)])
        dropped, drawn, spared = (np.zeros(len(self.patients), bool) for _ in range(3))
        trial, draws = first, 0.0
        for _ in range(MOST_TRIES):
            exposed = trial.exposed[self.patients]
            used, chance = exposed & ~(dropped | drawn), exposed & drawn & ~dropped
            if (yield from self.pool.total(int(trial.exposed.sum() - used.sum() - chance.sum()))):
                draws = max(draws * GROWTH, 2)
            dropped, spared = dropped | used, spared | chance
            # Rows that were withheld before come first, so that like requests have the same rows.
            drawn = ((lots < draws * chances) | (np.isin(self.patients, before) & (draws > 0))) & ~spared
            if (yield from self.pool.total(int((dropped | drawn).sum()))) > MOST_WITHHELD * total:
                break
            try:
                trial = yield from self.trial(~(dropped | drawn))
            except Refusal:  # too few rows are left
                break
            if not trial.reason:
                return dropped | drawn, trial
        return None

    def _chances(self) -> Pooling[tuple[np.ndarray, int]]:
        """Each row's share of the draws, and the pooled rows. The outcome has no say, to avoid a bias."""
        values = self.columns.predictors
        rows, sums = yield from self.pool.total((len(values), values.sum(axis=0)))
        squares = (values - sums / rows) ** 2
        pooled = yield from self.pool.total(squares.sum(axis=0))
        varies = pooled > 0
        return (1 / rows + (squares[:, varies] / pooled[varies]).sum(axis=1)) / (1 + varies.sum()), rows

    def stands_alone(self, own: np.ndarray) -> bool:
        """Whether a hospital's own rows would pass by themselves."""
        limits, counted = self.pool.limits, own & self.columns.counted
        if 0 < counted.sum() < max(limits.min_cell, limits.min_rows_per_parameter * self.parameters):
            return False
        if limits.min_cell <= 1 or not own.any():
            return True
        return (
            not len(self.cells.small(self.cells.counts(counted)))
            and own_leverage(self.columns.values[own])[0].max() <= EXPOSED
        )


def _reason(found: Exposure, advice: Mapping[str, str]) -> str:
    terms = [term for term in found.terms if term not in (ROWS_USED, "Intercept")][:3]
    if found.earlier and not found.other_rows and COMMON not in found.variables:
        columns = dict.fromkeys(name.partition(WITHIN)[0] for name in found.variables)
        return (
            f"with the earlier request {found.earlier} it would give one patient's "
            f"{' and '.join(columns)}; use that request's filter and groups, or coarser terms"
        )
    if found.earlier and (found.other_rows or not terms):
        return (
            f"its rows differ from those of the earlier request {found.earlier} by so few patients that "
            "one's values would follow by subtraction; use that request's filter and columns"
        )
    earlier = f", with the earlier request {found.earlier}," if found.earlier else ""
    if not terms:
        return "one patient would carry a sum; widen --where"
    droppable = [f"drop {term}, or make it coarser" for term in terms if term not in advice]
    cure = droppable[0] if droppable else advice[terms[0]]
    return f"{' with '.join(terms)}{earlier} would set one patient apart; {cure}"
