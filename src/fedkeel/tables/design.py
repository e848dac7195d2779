"""What the sites have agreed: enough for each to build its own rows of the pooled design matrix."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from fedkeel.errors import InputError
from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.families import family_of
from fedkeel.tables.families.base import Arrays, Family
from fedkeel.tables.files import read_table
from fedkeel.tables.files.formats import Data, table_name
from fedkeel.tables.flow import Flow
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.formula.random import Grouping
from fedkeel.tables.formula.structure import Block
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.record import Record
from fedkeel.tables.site.altered import with_missing_levels
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.follow_up import follow_up
from fedkeel.tables.site.matrix import level_codes, standardised
from fedkeel.tables.site.prepared import SITE
from fedkeel.tables.site.source import Source, TableStore
from fedkeel.tables.site.table import Table
from fedkeel.tables.site.weighting import Propensities
from fedkeel.tables.study import Study, reading_of
from fedkeel.tables.times import merge_ties

NEGATIVE_COUNT = "makes the successes or the failures negative. cbind takes those two, and not the trials"


@dataclass(frozen=True)
class Outcome:
    kind: str  # number, binary, proportion, levels or survival
    name: str  # for survival, the status
    levels: tuple[str, ...] = ()
    event: str | None = None


class NewRows(NamedTuple):
    frame: pd.DataFrame  # every row, as it was read
    complete: np.ndarray  # which of them have every input; the arrays hold only those
    X: Any
    offset: np.ndarray | None
    rows: Rows
    strata: np.ndarray | None = None
    sites: np.ndarray | None = None  # for a survival model, the name of each row's site


@dataclass(frozen=True)
class Design(Record):
    """Holds only aggregates, so it may be saved with a model. A site is sent `for_sites`."""

    study: Study
    outcome: Outcome
    outcome_code: str
    time_code: str | None
    offset_codes: tuple[str, ...]
    factors: tuple[Factor, ...]
    strata_factors: tuple[Factor, ...]
    blocks: tuple[Block, ...]
    pooled: tuple[tuple[str, Moments], ...]  # of the arguments of scale() and poly()
    columns: tuple[str, ...]
    terms_of_columns: tuple[str, ...]
    sites: tuple[Flow, ...]
    site_column: str | None
    unplaced: int  # rows that name no site
    notes: tuple[str, ...]
    sparse: bool
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    pooled_sites: tuple[str, ...] = ()  # all that take part, where a flow stands for several
    trials_code: str | None = None  # of cbind(successes, failures), whose outcome is then their share
    entry_code: str | None = None
    cluster_code: str | None = None
    sums_times: bool = False  # a request also sums against the times of the events
    held: tuple[tuple[str, str], ...] = ()  # columns that have one value in every row of the matrix
    weighting: "Weighting | None" = None
    random: Grouping | None = None

    @property
    def family(self) -> Family:
        return family_of(self.study.family, self.outcome.kind)

    @property
    def title(self) -> str:
        return self.family.title + " with random effects" * bool(self.random)

    def coefficient_names(self, columns: Sequence[str]) -> list[str]:
        return self.family.names(self.outcome.levels, columns)

    def parameter_names(self, columns: Sequence[str]) -> list[str]:
        """Of a model with these columns: their coefficients, then the family's own parameters."""
        return [*self.coefficient_names(columns), *self.family.ancillary(self.outcome.levels)]

    @property
    def intercept(self) -> bool:
        """Whether column 0 is the intercept."""
        return bool(self.blocks) and not self.blocks[0].factors

    def unstandardised(
        self, coefficients: np.ndarray, kept: Any = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those of the `kept` standardised columns, along the last axis, in the columns' own units.

        The second value is what centring had taken from each predictor, which an intercept has taken up.
        """
        coefficients = coefficients / np.array(self.scales)[kept]
        centring = coefficients @ np.array(self.centres)[kept]
        if self.intercept:
            coefficients[..., 0] -= centring
        return coefficients, centring

    @property
    def absorbs_constants(self) -> bool:
        """Whether a constant in every row's predictor is lost in an intercept, a baseline or thresholds."""
        family = self.family
        return self.intercept or family.has_baseline or family.has_thresholds or self.study.own_intercepts

    @property
    def compares_within_sites(self) -> bool:
        return bool(self.site_term or self.random) or self.family.has_baseline

    @property
    def site_term(self) -> str | None:
        """The term that holds the sites' own intercepts, if there is one."""
        own = "site intercepts" if self.study.own_intercepts else None  # which have no columns
        return next((factor.name for factor in self.factors if factor.code == SITE), own)

    @functools.cached_property
    def rows(self) -> int:
        return sum(flow.used for flow in self.sites)

    @property
    def rows_withheld(self) -> int:
        return sum(flow.withheld for flow in self.sites)

    @property
    def site_names(self) -> list[str]:
        """The sites that gave rows. A secure sum does not say which of its sites had none."""
        return list(self.pooled_sites) or [flow.site for flow in self.sites if flow.used]

    @functools.cached_property
    def for_sites(self) -> "Design":
        """With no site's counts and no notes: only the total of rows, and which sites are set aside."""
        aside = (Flow(flow.site, 0, 0, 0, 0, {}, flow.set_aside) for flow in self.sites if flow.set_aside)
        total = Flow(ALL_SITES, self.rows, 0, 0, self.rows, {})
        return replace(self, sites=(total, *aside), unplaced=0, notes=(), pooled_sites=())

    @property
    def rows_dropped(self) -> int:
        """All rows that were read and not used, for whatever reason."""
        return sum(flow.read for flow in self.sites) + self.unplaced - self.rows

    @functools.cached_property
    def strata(self) -> tuple[str, ...]:
        """A label for each combination of the levels in strata()."""
        labels = [[f"{factor.name}={level}" for level in factor.levels] for factor in self.strata_factors]
        return tuple(map(", ".join, itertools.product(*labels))) if labels else ()

    def used_rows(self, node: TableStore) -> Rows:
        """A table's rows of the study, in the order of its sites, less any that its guard withholds."""
        rows = self.eligible_rows(node)
        return replace(rows, positions=rows.positions[~node.withheld(self.study)[rows.positions]])

    def eligible_rows(self, node: TableStore) -> Rows:
        table = node.table(self.study)
        positions = table.complete.positions
        aside = table.at_sites(flow.site for flow in self.sites if flow.set_aside)
        return Rows(table, positions[~aside[positions]], dict(self.pooled))

    def arrays(self, source: Source) -> Arrays:
        """One site's rows of the design."""
        return source.node.cached("arrays", self.json, lambda: self._arrays(source.node))[source.index]

    def _arrays(self, node: TableStore) -> list[Arrays]:
        rows = self.used_rows(node)
        whole = self.responses(rows)._replace(X=self._matrix(rows))
        if whole.time is not None and whole.entry is not None:
            entry, time = np.split(merge_ties(np.append(whole.entry, whole.time)), 2)
            whole = whole._replace(entry=entry, time=time)
        elif whole.time is not None:
            whole = whole._replace(time=merge_ties(whole.time))
        if len(rows.table.sites) == 1:
            return [whole]
        ends = itertools.accumulate(rows.table.per_site(rows.positions), initial=0)
        cuts = itertools.starmap(slice, itertools.pairwise(ends))
        return [whole.take(cut) for cut in cuts]

    def _matrix(self, rows: Rows) -> Any:
        if len(rows):
            return standardised(self, rows)
        return (csr_matrix if self.sparse else np.zeros)((0, len(self.columns)))

    def responses(self, rows: Rows) -> Arrays:
        """The arrays without X."""
        entry, time = follow_up(rows, self.entry_code, self.time_code) if self.time_code else (None, None)
        return Arrays(
            X=None,
            y=self._outcome(rows) if len(rows) else np.zeros(0),
            weights=self._weights(rows),
            time=time,
            entry=entry,
            clusters=self.clusters(rows) if self.cluster_code else None,
            offset=self._offset(rows),
            strata=self._strata(rows),
        )

    def _weights(self, rows: Rows) -> np.ndarray | None:
        column = self.study.weights
        weights = _at_least_zero(rows, syntax.quoted(column), "weight") if column else None
        if self.weighting:
            own = self.weighting.of(rows)
            weights = (own.population if self.held else own.weights) * (1 if weights is None else weights)
        if self.trials_code is None:
            return weights
        return _at_least_zero(rows, self.trials_code, "number of trials") * (
            1 if weights is None else weights
        )

    def clusters(self, rows: Rows) -> np.ndarray:
        """A code for each value of cluster()'s column at each site, in the order of the sites."""
        if not len(rows):
            return np.zeros(0, np.intp)
        ids = rows.category(str(self.cluster_code))
        return np.unique(
            rows.table.site_codes[rows.positions] * len(ids.labels) + ids.codes, return_inverse=True
        )[1]

    def _outcome(self, rows: Rows) -> np.ndarray:
        outcome, code = self.outcome, self.outcome_code
        if not outcome.levels:
            values = rows.numbers(code)
            fault = NEGATIVE_COUNT if self.trials_code else self.family.out_of_range
            rows.require(self.family.row_loss.allows(values), code, fault)
            return values
        codes = level_codes(rows, code, outcome.levels)
        return (
            codes if outcome.kind == "levels" else codes == outcome.levels.index(str(outcome.event))
        ) * 1.0

    def _offset(self, rows: Rows) -> np.ndarray | None:
        if not self.offset_codes:
            return None
        return sum((rows.numbers(code) for code in self.offset_codes if len(rows)), np.zeros(len(rows)))

    def _strata(self, rows: Rows) -> np.ndarray | None:
        if not self.strata_factors:
            return None
        codes = np.zeros(len(rows), np.intp)
        for factor in self.strata_factors if len(rows) else ():
            codes = codes * len(factor.levels) + level_codes(rows, factor.code, factor.levels)
        return codes

    def new_rows(self, data: Data, **reading: Any) -> NewRows:
        """The design of rows to predict for, after the study's renaming, missing codes and recoding.

        The study's filter is not applied. Keywords replace the study's options for reading a file.
        """
        if self.study.own_intercepts:
            raise InputError(
                "this model cannot predict: each site kept its own intercept, which is a figure of that site "
                "alone. For a model to predict with, fit it without --site-intercepts"
            )
        given = {name: value for name, value in vars(reading_of(**reading)).items() if value}
        sheet = read_table(data, replace(self.study.reading, **given), verbatim=True)
        name = "the new rows" if isinstance(data, pd.DataFrame) else table_name(data)
        table = Table(sheet, self.study, name, None)
        if self.site_term or self.time_code or any(rule.site for rule in self.study.rules):
            site_column = self.site_column or "site"
            named_after_a_site = name in (*self.pooled_sites, *(flow.site for flow in self.sites))
            if table.has(site_column) and (self.site_column or not named_after_a_site):
                table = Table(sheet, self.study, name, site_column)
            elif self.site_term and not named_after_a_site:
                raise sheet.fault(
                    f"the model has an intercept for each site, so it needs a column {site_column}"
                )
        codes = [*(factor.code for factor in (*self.factors, *self.strata_factors)), *self.offset_codes]
        table, complete = with_missing_levels(table), np.ones(len(sheet.frame), bool)
        for column in dict.fromkeys(column for code in codes for column in syntax.columns_in(code)):
            complete &= ~table.column(column).missing()
        rows = Rows(table, np.flatnonzero(complete), dict(self.pooled))
        frame = data if isinstance(data, pd.DataFrame) else sheet.frame.reset_index(drop=True)
        sites = np.array([*table.sites, ""])[table.site_codes[rows.positions]] if self.time_code else None
        return NewRows(
            frame, complete, self._matrix(rows), self._offset(rows), rows, self._strata(rows), sites
        )


@dataclass(frozen=True)
class Weighting:
    """A fitted model of treatment, from which each site works out its rows' propensity weights."""

    model: Design
    coefficients: tuple[float, ...]  # of its standardised columns
    estimand: str

    def of(self, rows: Rows) -> Propensities:
        X = self.model._matrix(rows)
        treated = self.model._outcome(rows) if len(rows) else np.zeros(0)
        return Propensities(self.estimand, X, treated, X @ self.coefficients)


def _at_least_zero(rows: Rows, code: str, what: str) -> np.ndarray:
    values = rows.numbers(code) if len(rows) else np.zeros(0)
    rows.require(values >= 0, code, f"is negative, which a {what} cannot be")
    return values
