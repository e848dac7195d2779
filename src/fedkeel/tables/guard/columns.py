"""The columns against which a fit sums: those of its design, as the rows' weights scale them."""

from typing import NamedTuple

import numpy as np

from fedkeel.tables.design import Design
from fedkeel.tables.formula import syntax
from fedkeel.tables.guard.gaps import leave_out_lacking, pattern_name, patterns
from fedkeel.tables.guard.groups import within_groups
from fedkeel.tables.guard.memory import Summed
from fedkeel.tables.guard.operands import operands
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import entries

ROWS_USED, LINEAR_TIME = "the choice of rows", "--time-scale identity"


class Columns(NamedTuple):
    terms: list[str]
    values: np.ndarray
    predictors: np.ndarray
    """The design matrix alone, on the user's scale."""
    counted: np.ndarray
    """The rows whose weight is above zero. The others hide nobody."""
    first_times: tuple[Summed, ...] = ()
    """The survival times that the sites have yet to remember."""


def time_columns(design: Design) -> list[str]:
    codes = filter(None, [design.time_code, design.entry_code])
    return list(dict.fromkeys(name for code in codes for name in syntax.columns_in(code)))


def changed_name(column: str) -> str:
    return f"a changed value of {column}"


def advice_for(design: Design) -> dict[str, str]:
    """What a refusal advises for each of those columns that is no term, and so cannot be dropped."""
    outcome = filter(None, [design.outcome.name, design.time_code, design.entry_code])
    return {
        **dict.fromkeys(outcome, "use another outcome"),
        **dict.fromkeys(map(changed_name, time_columns(design)), "keep to the earlier times"),
        LINEAR_TIME: "use --time-scale km",
        f"--weights {design.study.weights}": "fit without those weights",
        **{pattern_name(gap.column): leave_out_lacking(gap.column) for gap in design.study.imputed},
    }


def columns_of(design: Design, rows: Rows) -> Columns:
    predictors = np.zeros((len(rows), len(design.columns)))
    for _, at, columns, values in entries(design, rows) if len(rows) else ():
        predictors[at, columns] = values
    arrays, outcome = design.responses(rows), design.outcome
    classes = np.arange(1, len(outcome.levels)) if outcome.kind == "levels" else None
    blocks = [
        ([ROWS_USED], np.ones((len(rows), 1))),
        (list(design.terms_of_columns), predictors),
        ([outcome.name], arrays.y[:, None])
        if classes is None
        else ([outcome.name] * len(classes), arrays.y[:, None] == classes),
    ]
    blocks += [([pattern_name(name)], mask[:, None]) for name, mask in patterns(design, rows).items()]
    if arrays.offset is not None:
        blocks.append(([f"offset({' + '.join(design.offset_codes)})"], arrays.offset[:, None]))
    if design.sums_times and arrays.time is not None:
        blocks.append(([LINEAR_TIME], (arrays.time * arrays.y)[:, None]))
    if arrays.strata is not None:  # a design of strata alone is that of curves, which count each fate apart
        cells = arrays.strata[:, None] == np.arange(len(design.strata))
        cells = cells if design.columns else np.hstack([cells, cells * arrays.y[:, None]])
        blocks.append(
            ([" by ".join(factor.name for factor in design.strata_factors)] * cells.shape[1], cells)
        )
    terms, values = [term for names, _ in blocks for term in names], np.hstack([part for _, part in blocks])
    weights = np.ones(len(rows)) if arrays.weights is None else arrays.weights
    if design.study.site_intercepts:  # each hospital takes out its own means
        hospitals = rows.table.site_codes[rows.positions]
        within = values[:, 1:].copy()
        for hospital in np.unique(hospitals[weights > 0]):
            own = hospitals == hospital
            within[own] -= np.average(within[own], axis=0, weights=weights[own])
        terms, values = [*terms, *terms[1:]], np.hstack([values, within])
    if design.random:
        within = within_groups(design, rows, predictors, weights, values[:, 1:])
        terms, values = [*terms, *terms[1:]], np.hstack([values, within])
    if parts := list(operands(design, rows)):
        terms += [name for name, part in parts for _ in part.T]
        values = np.hstack([values, *(part for _, part in parts)])
    if arrays.weights is not None:  # the rows are also counted without their weights
        # Σ w·v is also a sum of the table's column w over v.
        plain = [ROWS_USED, *terms[1:]] if design.study.weights else [ROWS_USED]
        terms[0] = "the propensity weights" if design.weighting else f"--weights {design.study.weights}"
        terms, values = [*terms, *plain], np.hstack([values * weights[:, None], values[:, : len(plain)]])
    return Columns(terms, values, predictors, weights > 0)
