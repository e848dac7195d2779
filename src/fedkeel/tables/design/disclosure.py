"""What a request would reveal of a node's rows, in the terms that a site's guard decides on."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fedkeel.tables.design import syntax
from fedkeel.tables.design.columns import Levels
from fedkeel.tables.design.evaluate import SITE, Rows
from fedkeel.tables.design.formula import Factor
from fedkeel.tables.design.matrix import entries
from fedkeel.tables.design.table import Table

if TYPE_CHECKING:
    from fedkeel.tables.design.design import Design


@dataclass(frozen=True)
class Disclosure:
    """Counts and the analyst's own words, with no cell values. Rows are those of the whole node."""

    purpose: str  # survey, moments, fit or describe
    columns: tuple[str, ...]
    where: str | None
    expressions: tuple[str, ...]
    rows: int
    parameters: int  # in a survey, which comes before the levels are agreed, the least there can be
    cells: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the sizes of a term's non-empty cells
    singled_out: dict[str, int] = field(
        default_factory=dict
    )  # the rows that each expression sets apart, or 0


def disclose(
    purpose: str, rows: Rows, design: "Design | None" = None, categories: Sequence[str] = ()
) -> Disclosure:
    """What fitting the table's study on these rows would reveal."""
    table, study = rows.table, rows.table.study
    formula = table.formula
    terms = [(formula.outcome,), *formula.terms, *([formula.strata] if formula.strata else [])]
    codes = [*formula.codes, *([syntax.quoted(study.weights)] if study.weights else [])]
    if design is not None:
        # The design comes from the server, so it is judged by what it computes and not by its formula.
        blocks = (tuple(design.factors[index] for index in block.factors) for block in design.blocks)
        terms += [term for term in (*blocks, design.strata_factors) if term]
        codes += [factor.code for term in terms for factor in term]
        codes += [design.outcome_code, *design.offset_codes, *filter(None, [design.time_code])]
    codes = list(dict.fromkeys(codes))
    expressions = tuple(code for code in codes if syntax.column_of(syntax.tree(code)) is None)
    columns = [
        *table.needed,
        *(name for code in [*codes, study.where or "0"] for name in syntax.columns_in(code)),
    ]
    cells, apart = {}, selection(table)
    if len(rows):
        groups = {
            factor: _groups(rows, factor, factor.column in categories) for term in terms for factor in term
        }
        if study.family == "multinomial":
            groups[formula.outcome] = rows.value(formula.outcome.code).as_levels().codes
        for term in terms:
            if grouped := [group for factor in term if (group := groups[factor]) is not None]:
                cells[":".join(factor.name for factor in term)] = cell_sizes(grouped)
        apart |= _set_apart(rows, codes)
        for name, at, _, values in entries(design, rows) if design is not None else ():
            if isinstance(at, slice) and name not in (*columns, "Intercept"):
                apart[name] = min(filter(None, [apart.get(name), _outstanding(values)]), default=0)
    classes = len(design.outcome.levels) - 1 if design is not None and design.outcome.kind == "levels" else 1
    least = len(formula.terms) + (formula.intercept and not formula.time)
    parameters = least if design is None else len(design.columns) * classes
    named = tuple(dict.fromkeys(name for name in columns if name != SITE))
    return Disclosure(purpose, named, study.where, expressions, len(rows), parameters, cells, apart)


def selection(table: Table) -> dict[str, int]:
    """The rows that each choice of rows sets apart, which two requests that differ in it would reveal."""
    study, apart = table.study, {}
    eligible, chosen = len(table.eligible), len(table.chosen)
    if study.where:
        apart[study.where] = min(chosen, eligible - chosen)
    if study.exclude_sites:
        apart["--exclude-site"] = min(eligible, int((table.site_codes >= 0).sum()) - eligible)
    for rule, changed in table.changed.items():
        count = int(changed[table.chosen.positions].sum())
        apart[str(rule)] = min(count, chosen - count)
    return apart


def cell_sizes(groupings: Sequence[np.ndarray]) -> tuple[int, ...]:
    """Sorted, so that a size cannot be matched to its level."""
    return tuple(sorted(np.unique(np.column_stack(groupings), axis=0, return_counts=True)[1].tolist()))


def _groups(rows: Rows, factor: Factor, category: bool) -> np.ndarray | None:
    """Each row's group if the factor is a category or a number with two values."""
    if factor.basis or (syntax.scaled_in(factor.code) and not rows.pooled):
        return None
    column, category = rows.value(factor.code), category or factor.category
    if isinstance(column, Levels):
        if not (category or column.declared) and Rows.mostly_numbers(column):
            return None
        return column.codes
    values, codes = np.unique(column.values, return_inverse=True)
    return codes if category or len(values) <= 2 else None


def _set_apart(rows: Rows, codes: Iterable[str]) -> dict[str, int]:
    """For each number that is computed on the way to these expressions, the rows that stand out in it."""
    apart = {}
    for node in (node for code in codes for node in syntax.walk(syntax.tree(code))):
        code, name = ast.unparse(node), syntax.column_of(node)
        if not syntax.columns_in(code) or (syntax.scaled_in(code) and not rows.pooled):
            continue
        column = rows.value(code)
        if isinstance(column, Levels):
            continue
        if name is None:
            apart[code] = _outstanding(column.values)
        else:  # a column may have outliers of its own, but not be the same in all rows save a few
            apart[name] = int((column.values != np.median(column.values)).sum())
    return apart


def _outstanding(values: np.ndarray) -> int:
    """How many rows carry 99% of the variation, which also catches a smooth bump round one patient's age."""
    away = np.abs(np.nan_to_num(values - np.median(values))) if len(values) else values
    if not away.any():
        return 0
    squares = np.sort((away / away.max()) ** 2)[::-1].cumsum()
    return int(np.searchsorted(squares, 0.99 * squares[-1])) + 1
