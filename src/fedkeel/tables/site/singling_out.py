"""Counting the rows that a number sets apart from the others, so that sums over all would show them."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from fedkeel.tables.agree.spikes import CODES
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.columns import Levels
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import entries
from fedkeel.tables.site.survey import USUAL_CODES

if TYPE_CHECKING:
    from fedkeel.tables.design import Design

Counts = Iterator[tuple[str, int]]
"""Pairs of the analyst's words and the rows that they set apart, or 0."""


def as_numbers(rows: Rows, code: str) -> np.ndarray | None:
    """The expression's values unless it is text. A slip among numbers does not make it text."""
    column = rows.value(code)
    if not isinstance(column, Levels):
        return column.values
    return column.per_row(column.numbers) if not column.declared and Rows.mostly_numbers(column) else None


def by_expressions(rows: Rows, codes: Iterable[str]) -> Counts:
    """For each number that is computed on the way to these expressions."""
    for node in (node for code in codes for node in syntax.walk(syntax.tree(code))):
        code, name = ast.unparse(node), syntax.column_of(node)
        if not syntax.columns_in(code) or (syntax.scaled_in(code) and not rows.pooled):
            continue
        if (values := as_numbers(rows, code)) is None:
            continue
        if name is None:
            yield code, _rows_with_most_variation(values)
            continue
        # A column may have outliers of its own, but not be the same in all rows save a few.
        yield name, unlike_the_rest(values)
        uncoded = values[~np.isin(values, CODES)]  # the survey sends their mean
        if len(uncoded) < len(values) and not np.isin(uncoded, USUAL_CODES).all():
            yield name, len(uncoded)


def by_weights(rows: Rows, weights: np.ndarray) -> Counts:
    flag = f"--weights {rows.table.study.weights}"
    yield flag, _rows_with_most(weights)
    yield flag, int((weights == 0).sum())


def by_design(design: "Design", rows: Rows, weights: np.ndarray) -> Counts:
    """For each column of the matrix that is not a column of the table, and for the offset."""
    for term, at, columns, values in entries(design, rows):
        if not isinstance(at, slice):  # a number or a weight within each level of a category
            if not design.study.weights and (values == 1).all():
                continue
            order = np.argsort(columns, kind="stable")
            levels = np.split((values * weights[at])[order], np.flatnonzero(np.diff(columns[order])) + 1)
            yield from ((term, _rows_with_most(np.abs(level))) for level in levels)
        elif term not in (*rows.table.needed, "Intercept"):
            yield term, _rows_with_most_variation(values[weights > 0])
    offset = design.responses(rows).offset if design.offset_codes else None
    if offset is not None and not design.family.least_squares:
        # A row counts by its expected events, and with two outcomes by those of the rarer.
        exponent = -np.abs(offset) if "binary" in design.family.kinds else offset
        yield (
            f"offset({' + '.join(design.offset_codes)})",
            _rows_with_most(weights * np.exp(exponent - exponent.max())),
        )


def by_combination(design: "Design", rows: Rows) -> Counts:
    """For terms made of one column, of which a mix can be 0 in all rows but one: x + minimum(x, 100)."""
    made_of = {
        block.term: {
            name for index in block.factors for name in syntax.columns_in(design.factors[index].code)
        }
        for block in design.blocks
    }
    terms = Counter(name for names in made_of.values() if len(names) == 1 for name in names)
    for name in (name for name, count in terms.items() if count > 1):
        whole = (entry for entry in entries(design, rows) if isinstance(entry.rows, slice))
        parts = [entry.values for entry in whole if made_of[entry.term] == {name} and np.ptp(entry.values)]
        if parts:
            matrix = np.column_stack([(part - part.mean()) / part.std() for part in parts])
            vectors, sizes, _ = np.linalg.svd(matrix, full_matrices=False)
            leverage = 1 / len(rows) + (vectors[:, sizes > 1e-12 * sizes[0]] ** 2).sum(axis=1)
            if (leverage > 1 - 1e-9).any():
                yield f"a combination of the terms in {name}", 1


def unlike_the_rest(values: np.ndarray) -> int:
    """The rows that differ from the median."""
    known = values[~np.isnan(values)]
    return int((known != np.median(known)).sum()) if len(known) else 0


def _rows_with_most_variation(values: np.ndarray) -> int:
    """How many rows carry 99% of the variation, which also catches a smooth bump round one patient's age."""
    away = np.abs(np.nan_to_num(values - np.median(values))) if len(values) else values
    return _rows_with_most((away / away.max()) ** 2) if away.any() else 0


def _rows_with_most(amounts: np.ndarray) -> int:
    """The fewest rows that have 99% of the total."""
    if not amounts.any():
        return 0
    running = np.sort(amounts)[::-1].cumsum()
    return int(np.searchsorted(running, 0.99 * running[-1])) + 1
