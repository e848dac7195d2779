"""A table's part of all the imputations, which advance together. It never leaves the table's site."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedkeel.tables.agree.scales import Scale, scale_of
from fedkeel.tables.design import Design
from fedkeel.tables.files import RequestError
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.imputation.equation import Equation, Sums
from fedkeel.tables.imputation.predictors import complete_columns
from fedkeel.tables.site.altered import lacking_rows
from fedkeel.tables.site.columns import Column, Levels, Numbers
from fedkeel.tables.site.matrix import level_codes
from fedkeel.tables.site.source import TableStore
from fedkeel.tables.study import Gap

SWEEPS = 10
MOST_EXCHANGES = 60
"""For the sweeps, and each column's survey of two. Past it, several columns are drawn in one exchange."""
ROWS_PER_PREDICTOR = 2
MOST_NUMBERS = 5_000_000
"""In one exchange: 160 MB in a secure sum."""


def schedule(gaps: Sequence[Gap]) -> list[list[int]]:
    """The columns that each exchange draws."""
    groups = int(np.clip((MOST_EXCHANGES - 2 * len(gaps)) // SWEEPS, 1, len(gaps)))
    return [list(range(first, len(gaps), groups)) for first in range(groups)] * SWEEPS


@dataclass
class Variable:
    gap: Gap
    scale: Scale
    span: slice
    """Its columns among the predictors: a number's one, or one for each level after the first."""
    known: np.ndarray
    """A mask of the rows that have a value."""
    lacking: np.ndarray
    drawn: np.ndarray
    """A line for each imputation: the numbers on their scale, or the levels' places."""

    def columns(self, values: np.ndarray) -> np.ndarray:
        return values[:, None] == np.arange(1, len(self.gap.levels)) if self.gap.levels else values[:, None]


class Chain:
    """`designs` are those of the analysis, which have the same gaps. The first has the most rows."""

    def __init__(
        self, node: TableStore, designs: Sequence[Design], imputations: int, secret: bytes, name: bytes
    ) -> None:
        self.rows = rows = designs[0].used_rows(node)
        self.table = node.table(designs[0].study)
        self.imputations, self.secret, self.name = imputations, secret, name
        self.hospitals = rows.table.site_codes[rows.positions]
        self.within_sites = any(design.compares_within_sites for design in designs)
        self.steps, self.taken = schedule(designs[0].study.imputed), 0
        parts, self.variables = [complete_columns(designs, rows)], []
        if self.within_sites:  # so that the hospitals' differences cannot pass for a slope
            sizes = np.bincount(self.hospitals)[self.hospitals]
            for column in parts[0].T[1:]:
                column -= np.bincount(self.hospitals, column)[self.hospitals] / sizes
        for gap in designs[0].study.imputed:
            scale, code = (
                scale_of([f for d in designs for f in d.factors], gap.column),
                syntax.quoted(gap.column),
            )
            known, start = (
                ~lacking_rows(rows.table, gap.column)[rows.positions],
                sum(p.shape[1] for p in parts),
            )
            values = np.zeros(0)
            if len(rows):
                values = (
                    level_codes(rows, code, gap.levels) if gap.levels else scale.forward(rows.numbers(code))
                )
                rows.require(
                    np.isfinite(values), code, "has no logarithm, on whose scale it would be imputed"
                )
            drawn = np.zeros((imputations, (~known).sum()), np.int8 if gap.levels else float)
            span = slice(start, start + (len(gap.levels) - 1 if gap.levels else 1))
            self.variables.append(
                variable := Variable(gap, scale, span, known, np.flatnonzero(~known), drawn)
            )
            parts.append(variable.columns(values) * known[:, None])
        self.X = np.asfortranarray(np.hstack(parts))
        widths = [sum((self._lines(j) * self.X.shape[1]) ** 2 for j in step) for step in self.steps]
        if imputations * max(widths) > MOST_NUMBERS:
            raise RequestError(
                "the imputations' models are too large to pool; use fewer terms, levels or imputations"
            )
        self.equations: list[list[Equation]] = []

    def _lines(self, index: int) -> int:
        span = self.variables[index].span
        return span.stop - span.start

    @property
    def finished(self) -> bool:
        return self.taken > len(self.steps)

    def _random(self, *labels: object) -> np.random.Generator:
        return np.random.default_rng(
            int.from_bytes(hashlib.sha256(self.secret + repr(labels).encode()).digest())
        )

    def sums(self) -> list[Sums] | np.ndarray:
        """For the next step. The first needs each column's count, sum and sum of squares."""
        if not self.taken:
            counts = np.full(self.X.shape[1], float(len(self.X)))
            for variable in self.variables:
                counts[variable.span] = variable.known.sum()
            return np.array([counts, self.X.sum(axis=0), np.einsum("ij,ij->j", self.X, self.X)])
        found = []
        for imputation, equations in enumerate(self.equations):
            self._load(imputation)
            random = self._random(self.name, "weights", self.taken, imputation)
            for index in self.steps[self.taken - 1]:
                weights = random.standard_exponential(len(self.X)) * self.variables[index].known
                found.append(equations[index].sums(self.X, self.hospitals, self._values(index), weights))
        return found

    def _values(self, index: int) -> np.ndarray:
        variable = self.variables[index]
        values = self.X[:, variable.span].T
        unit = self.scales[variable.span, None], self.centres[variable.span, None]
        return values * unit[0] + unit[1] if variable.gap.levels else values

    def advance(self, total: list[Sums] | np.ndarray) -> None:
        """Take the step, given the sum of all sites' `sums`."""
        if isinstance(total, np.ndarray):
            self._start(*total)
        else:
            sums = iter(total)
            for imputation, equations in enumerate(self.equations):
                self._load(imputation)
                for index in self.steps[self.taken - 1]:
                    equations[index].advance(next(sums))
                    self._draw(imputation, index)
        self.taken += 1

    def _start(self, counts: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
        for variable in self.variables:
            if (counts[variable.span] < ROWS_PER_PREDICTOR * len(counts)).any():
                raise RequestError(
                    f"too few rows have {variable.gap.column} to impute it from {len(counts)} columns; take "
                    "it out, or use fewer terms"
                )
        self.centres = sums / counts
        self.scales = np.sqrt(np.maximum(squares / counts - self.centres**2, 0))
        self.scales[self.scales <= 1e-7 * np.abs(self.centres)] = 1
        self.centres[0] = 0
        self.X -= self.centres
        self.X /= self.scales
        self.equations = [list(map(self._first_equation, self.variables)) for _ in range(self.imputations)]
        for imputation, index in np.ndindex(self.imputations, len(self.variables)):
            self._draw(imputation, index)

    def _first_equation(self, variable: Variable) -> Equation:
        """That of the column's own distribution, with no predictor."""
        predictors, shares = np.ones(self.X.shape[1], bool), self.centres[variable.span]
        predictors[variable.span] = False
        coefficients = np.zeros((len(shares), len(predictors)))
        if variable.gap.levels:
            coefficients[:, 0] = np.log(np.maximum(shares, 1e-6) / max(1 - shares.sum(), 1e-6))
        intercepts = np.zeros((len(shares), len(self.table.sites))) if self.within_sites else None
        return Equation(predictors, coefficients, not variable.gap.levels, intercepts)

    def _draw(self, imputation: int, index: int) -> None:
        variable, equation = self.variables[index], self.equations[imputation][index]
        random = self._random(self.name, "values", self.taken, imputation, index)
        if self.taken:
            equation.draw_intercepts(self.X, self.hospitals, self._values(index), variable.known, random)
        X, hospitals = self.X[variable.lacking], self.hospitals[variable.lacking]
        uniform = random.random(len(X))
        if variable.gap.levels:
            variable.drawn[imputation] = equation.levels(X, hospitals, uniform)
        else:
            if self.taken > len(self.steps) - len(self.steps) // SWEEPS:
                uniform = self._lasting(variable, imputation)
            centre, scale = self.centres[variable.span], self.scales[variable.span]
            means = centre + scale * equation.scores(X, hospitals)[0]
            variable.drawn[imputation] = variable.scale.drawn(
                means, scale[0] * np.sqrt(equation.variance), uniform
            )
        self._write(imputation, variable)

    def _lasting(self, variable: Variable, imputation: int) -> np.ndarray:
        """A row's last noise is the same in every study, so that no series of studies can average it away."""
        table, column = self.table, variable.gap.column
        place = table.names.index(str(table.spelling(column))) if table.has(column) else name_key(column)
        return self._random(place, imputation).random(len(table.site_codes))[
            self.rows.positions[variable.lacking]
        ]

    def _load(self, imputation: int) -> None:
        for variable in self.variables:
            self._write(imputation, variable)

    def _write(self, imputation: int, variable: Variable) -> None:
        columns, span = variable.columns(variable.drawn[imputation]), variable.span
        self.X[variable.lacking, span] = (columns - self.centres[span]) / self.scales[span]

    def completed(self, imputation: int) -> dict[str, Column]:
        """The table's columns in one imputation. A row outside the study keeps its gap."""
        columns: dict[str, Column] = {}
        for variable in self.variables:
            gap, drawn, table = variable.gap, variable.drawn[imputation], self.table
            lacking, places = lacking_rows(table, gap.column), self.rows.positions[variable.lacking]
            if gap.levels:
                levels = table.category(gap.column)
                codes = np.where(lacking, -1, levels.codes)
                codes[places] = drawn
                columns[gap.column] = Levels(codes, levels.labels, levels.declared, levels.exact)
            else:
                values = np.where(lacking, np.nan, table.column(gap.column).values)  # type: ignore[union-attr]
                values[places] = variable.scale.back(drawn)
                columns[gap.column] = Numbers(values)
        return columns
