"""What a request would reveal of a node's rows, in the terms that a site's guard decides on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fedkeel.tables.families import FAMILIES
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.site import singling_out
from fedkeel.tables.site.evaluate import SITE, Rows
from fedkeel.tables.site.table import Table

if TYPE_CHECKING:
    from fedkeel.tables.design import Design


@dataclass(frozen=True)
class Disclosure:
    """Counts and the analyst's own words, with no cell values. Rows are those of the whole node."""

    purpose: str  # survey, moments, fit, curves or describe
    columns: tuple[str, ...]
    where: str | None
    expressions: tuple[str, ...]
    rows: int
    parameters: int  # in a survey, which comes before the levels are agreed, the least there can be
    cells: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the sizes of a term's non-empty cells
    singled_out: dict[str, int] = field(default_factory=dict)  # rows that each expression sets apart, or 0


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
    weights = _weights(rows)
    counted = weights > 0  # a row of no weight hides nobody
    cells, counts = hospital_cells(table), list(set_apart_by_choice(table).items())
    if len(rows):
        groups = {
            factor: _groups(rows, factor, factor.column in categories) for term in terms for factor in term
        }
        if study.family and "levels" in FAMILIES[study.family].kinds:
            groups[formula.outcome] = rows.category(formula.outcome.code).codes
        cells |= _cells(terms, groups, counted)
        counts += singling_out.by_expressions(rows, codes)
        if not counted.all():
            counts += singling_out.by_expressions(Rows(table, rows.positions[counted], rows.pooled), codes)
        if study.weights:
            counts += singling_out.by_weights(rows, weights)
        if design is not None:
            counts += [
                *singling_out.by_design(design, rows, weights),
                *singling_out.by_combination(design, rows),
            ]
    if study.site_intercepts and table.site_column is not None:
        cells["--site-intercepts"] = tuple(sorted(filter(None, table.per_site(table.complete.positions))))
    singled_out: dict[str, int] = {}
    for words, count in counts:
        singled_out[words] = min(filter(None, [singled_out.get(words), count]), default=0)
    classes = len(design.outcome.levels) - 1 if design is not None and design.outcome.kind == "levels" else 1
    intercepts = int(formula.intercept and not formula.time)
    least = intercepts + sum(math.prod(map(_width, term)) for term in formula.terms)
    parameters = least if design is None else len(design.columns) * classes
    named = tuple(dict.fromkeys(name for name in columns if name != SITE))
    size = int(counted.sum()) or len(rows)
    return Disclosure(purpose, named, study.where, expressions, size, parameters, cells, singled_out)


def set_apart_by_choice(table: Table) -> dict[str, int]:
    """The rows that each choice of rows sets apart, which two requests that differ in it would reveal."""
    study, counts = table.study, {}
    eligible, chosen = len(table.eligible), len(table.chosen)
    if study.where:
        counts[study.where] = min(chosen, eligible - chosen)
    if study.exclude_sites:
        counts["--exclude-site"] = min(eligible, int((table.site_codes >= 0).sum()) - eligible)
    for rule, changed in table.changed.items():
        count = int(changed[table.chosen.positions].sum())
        counts[str(rule)] = min(count, chosen - count)
    return counts


def hospital_cells(table: Table) -> dict[str, tuple[int, ...]]:
    """Each hospital's count of rows is sent, so a choice of rows by value tells of a tiny one's patients."""
    choices = [f'--where "{table.study.where}"'] if table.study.where else []
    choices += [str(rule) for rule, rows in table.changed.items() if rule.new is None and rows.any()]
    if len(table.sites) == 1 or not choices:
        return {}
    sizes = tuple(sorted(filter(None, table.per_site(table.eligible.positions))))
    return {f"the count by hospital under {choice}": sizes for choice in choices}


def cell_sizes(groupings: Sequence[np.ndarray], counted: np.ndarray) -> tuple[int, ...]:
    """Sorted, so that a size cannot be matched to its level. Unweighted counts are sent too."""
    cells = np.column_stack(groupings)
    parts = [cells] if counted.all() else [cells, cells[counted]]
    return tuple(sorted(int(n) for part in parts for n in np.unique(part, axis=0, return_counts=True)[1]))


def _cells(
    terms: Sequence[tuple[Factor, ...]], groups: Mapping[Factor, np.ndarray | None], counted: np.ndarray
) -> dict[str, tuple[int, ...]]:
    """Those of each term, and those between the cuts of one column, as in I(age > 70) + I(age > 71)."""
    cells = {}
    for term in terms:
        if grouped := [group for factor in term if (group := groups[factor]) is not None]:
            cells[":".join(factor.name for factor in term)] = cell_sizes(grouped, counted)
    cuts: dict[str, dict[str, np.ndarray]] = {}
    for factor, group in groups.items():
        if group is not None and len(names := set(syntax.columns_in(factor.code))) == 1:
            cuts.setdefault(names.pop(), {})[factor.name] = group
    for cut in cuts.values():
        if len(cut) > 1:
            cells[" with ".join(cut)] = cell_sizes(list(cut.values()), counted)
    return cells


def _groups(rows: Rows, factor: Factor, category: bool) -> np.ndarray | None:
    """Each row's group if the factor is a category or a number with two values."""
    if factor.basis or (syntax.scaled_in(factor.code) and not rows.pooled):
        return None
    if category or factor.category or (numbers := singling_out.as_numbers(rows, factor.code)) is None:
        return rows.category(factor.code).codes
    values, codes = np.unique(numbers, return_inverse=True)
    return codes if len(values) <= 2 else None


def _weights(rows: Rows) -> np.ndarray:
    name = rows.table.study.weights
    return np.abs(rows.numbers(syntax.quoted(name))) if name and len(rows) else np.ones(len(rows))


def _width(factor: Factor) -> int:
    """The columns that a factor has at least. A polynomial's moments could give a few rows away."""
    return len(Basis(factor.basis).suffixes) if factor.basis else 1
