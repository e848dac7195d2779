"""The cells of a design's terms, and of each pair of them, whose sums a Hessian holds."""

import ast
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.design import Design
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.guard.exposure import MOST_COLUMNS
from fedkeel.tables.guard.operands import numbers_of
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import level_codes

Grouping = tuple[np.ndarray, int]
"""Each row's group, or −1 for a row that adds nothing, and the number of groups."""


class Cells(NamedTuple):
    members: sparse.csr_array
    """Rows × cells."""
    terms: list[str]
    """Of each cell."""
    least: np.ndarray
    """For each pair of cells, the fewest people that may be in both, unless nobody is."""
    counted: np.ndarray
    """The cells of terms that hold no measure, so that their sums are mere counts."""
    reasons: Mapping[int, str] = {}
    """What to say of a small cell that is no term's."""

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Of these rows, in each pair of cells. They are capped, to show only which are small."""
        chosen = self.members[rows]
        return np.minimum((chosen.T @ chosen).toarray(), self.least)

    def small(self, counts: np.ndarray) -> np.ndarray:
        """The pairs of cells with too few people. A cell that is small by itself stands for its pairs."""
        found = (counts > 0) & (counts < self.least)
        alone = found.diagonal()
        return np.argwhere(np.diag(alone) if alone.any() else np.triu(found))

    def rows_in(self, pairs: np.ndarray) -> np.ndarray:
        return (self.members[:, pairs[:, 0]] * self.members[:, pairs[:, 1]]).sum(axis=1) > 0

    def reason(self, pairs: np.ndarray, advice: Mapping[str, str]) -> str:
        """`advice` is for the names that are no terms."""
        a, b = pairs[0]
        if a == b and a in self.reasons:
            return self.reasons[a]
        first, second = self.terms[a], self.terms[b]
        if a == b:
            cure = advice.get(first, "drop that term")
            return f"{first} has a cell of fewer than {self.least[a, a]} people; merge levels, or {cure}"
        cure = advice.get(second, f"drop {second}" if first in advice else "drop one of them")
        return f"{first} by {second} has a cell of one person; merge levels, or {cure}"


def cells_of(pool: Pool, design: Design, rows: Rows) -> Pooling[Cells]:
    """A category has a cell for each level, and so has a number with two values.

    Any other number has one cell, where it is not zero, split by the conditions from which it is computed.
    """
    outcome = Factor(
        design.outcome.name, design.outcome_code, bool(design.outcome.levels), levels=design.outcome.levels
    )
    # A balance table, and errors that allow for the weights, sum the two models' columns against each other.
    models = [design, design.weighting.model] if design.weighting else [design]
    rows = rows.given({code: moments for each in models for code, moments in each.pooled})
    terms = {b.term: [each.factors[index] for index in b.factors] for each in models for b in each.blocks}
    terms = {name: factors for name, factors in terms.items() if factors}
    terms |= {"strata()": list(design.strata_factors)} if design.strata_factors else {}
    factors = dict.fromkeys([outcome, *(factor for term in terms.values() for factor in term)])
    codes = {
        code: numbers_of(rows, code) for factor in factors if not factor.category for code in _steps(factor)
    }
    flags = yield from _two_valued(pool, codes)

    def groupings(factor: Factor) -> Iterator[Grouping]:
        if factor.category:
            yield (
                (
                    level_codes(rows, factor.code, factor.levels, spelled=True)
                    if len(rows)
                    else np.zeros(0, int)
                ),
                len(factor.levels),
            )
        elif factor.code in flags:
            yield flags[factor.code], 2
        else:
            yield -(codes[factor.code] == 0).astype(int), 1
            yield from ((flags[code], 2) for code in _steps(factor) if code in flags)

    named = [(outcome.name, [outcome]), *terms.items()]
    joint = [_joint([group for factor in term for group in groupings(factor)]) for _, term in named]
    if sum(count for _, count in joint) > MOST_COLUMNS:
        raise Refusal(f"its terms have over {MOST_COLUMNS:,} cells, which is more than can be checked")
    members = sparse.hstack([_indicators(*each) for each in joint], "csr")
    owner = np.repeat(np.arange(len(named)), [count for _, count in joint])
    # One person in two cells is enough to hide the other's values; in one, a level would name them.
    least = np.full((len(owner), len(owner)), 2)
    counted = np.array([all(f.category or f.code in flags for f in term) for _, term in named])[owner]
    # The outcome meets a term only in Σ y·x, which is a mere count unless x is a measure.
    if not design.weighting:  # one row's propensity weight is a code of all its columns
        least[np.ix_(owner == 0, counted)] = least[np.ix_(counted, owner == 0)] = 0
    np.fill_diagonal(least, pool.limits.min_cell)
    return Cells(sparse.csr_array(members), [named[index][0] for index in owner], least, counted)


def _steps(factor: Factor) -> list[str]:
    """The factor's expression, and each that is computed on the way to it."""
    inner = map(ast.unparse, syntax.walk(syntax.tree(factor.code)))
    whole = ast.unparse(syntax.tree(factor.code))
    return [factor.code, *dict.fromkeys(code for code in inner if code != whole and syntax.columns_in(code))]


def _two_valued(pool: Pool, numbers: dict[str, np.ndarray]) -> Pooling[dict[str, np.ndarray]]:
    """For each expression with at most two values at all sites together, which rows have the higher."""
    values = {code: np.unique(found) for code, found in numbers.items()}
    many = yield from pool.total(
        {code: int(len(v) > 2 or not np.isfinite(v).all()) for code, v in values.items()}
    )
    few = [code for code in values if not many[code]]
    held = yield from pool.total(Counter((code, value) for code in few for value in values[code].tolist()))
    pooled = {code: {value for other, value in held if other == code} for code in few}
    return {
        code: (numbers[code] > min(v, default=0)).astype(int) for code, v in pooled.items() if len(v) <= 2
    }


def _joint(groupings: list[Grouping]) -> Grouping:
    codes, absent = np.zeros(len(groupings[0][0]), int), np.zeros(len(groupings[0][0]), bool)
    for group, count in groupings:
        codes, absent = codes * count + group, absent | (group < 0)
    return np.where(absent, -1, codes), math.prod(count for _, count in groupings)


def _indicators(codes: np.ndarray, count: int) -> sparse.csr_array:
    rows = np.flatnonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows), int), (rows, codes[rows])), shape=(len(codes), count))
