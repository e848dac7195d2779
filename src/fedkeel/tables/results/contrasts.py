"""Contrasts, and tests of whole terms, from a fit's coefficients and their covariance alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.agree.values import reads
from fedkeel.tables.analyses.effects import is_spare
from fedkeel.tables.design import Design
from fedkeel.tables.files import Reading, read_table
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.fitting import inference
from fedkeel.tables.fitting.recipe import site_columns
from fedkeel.tables.flow import listing
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.structure import Block
from fedkeel.tables.results.estimates import Estimates
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import entries
from fedkeel.tables.site.prepared import SITE
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import Study

Patient = Mapping[str, str | float]


def contrast(fit: Estimates, first: Patient, second: Patient, alpha: float) -> pd.Series | pd.DataFrame:
    if not (isinstance(first, Mapping) and isinstance(second, Mapping) and first):
        raise InputError('a contrast is between two sets of values, such as {"age": 75} and {"age": 55}')
    if odd := set(first) ^ set(second):
        raise InputError(
            f"only one side of the contrast has {listing(sorted(odd))}; give both the same columns"
        )
    design = fit.design
    for column in first:
        if not any(reads(factor, column) for factor in design.factors):
            raise InputError(
                f"no term has a column {column}; they use {listing(inputs(design, design.blocks), 40)}"
            )
    changed = [column for column in first if first[column] != second[column]]
    blocks = blocks_of(design, changed)
    if open_columns := [
        name for name in inputs(design, blocks) if name_key(name) not in map(name_key, first)
    ]:
        raise InputError(
            f"this contrast depends on {listing(open_columns)}, which shares a term with {listing(changed)}; "
            "give its value on both sides"
        )
    rows = columns_at(design, blocks, pd.DataFrame([first, second]))
    table = combined(fit, rows[:1] - rows[1:], alpha)
    return table.iloc[0].rename("contrast") if len(table) == 1 else table.droplevel(1)


def blocks_of(design: Design, columns: Sequence[str]) -> list[Block]:
    """Those that change with any of these columns of the table."""
    changing = {i for i, factor in enumerate(design.factors) if any(reads(factor, name) for name in columns)}
    return [block for block in design.blocks if changing.intersection(block.factors)]


def inputs(design: Design, blocks: Sequence[Block]) -> list[str]:
    codes = (design.factors[index].code for block in blocks for index in block.factors)
    return list(dict.fromkeys(name for code in codes for name in syntax.columns_in(code) if name != SITE))


def columns_at(design: Design, blocks: Sequence[Block], values: pd.DataFrame) -> np.ndarray:
    """The design's rows for these values, as the model knows them after recoding. Other terms are zero."""
    study = Study(case_sensitive=design.study.case_sensitive)
    table = Table(read_table(values, Reading(), label="the contrast"), study, "", None)
    terms = {block.term for block in blocks}
    places = np.flatnonzero([term in terms for term in design.terms_of_columns])
    part = replace(design, blocks=tuple(block for block in design.blocks if block.term in terms))
    matrix = np.zeros((len(values), len(design.columns)))
    for _, at, columns, found in entries(part, Rows(table, np.arange(len(values)))):
        matrix[at, places[columns]] = found
    return matrix


def combined(fit: Estimates, rows: np.ndarray, alpha: float) -> pd.DataFrame:
    """Each row of the design times the coefficients, with its test and interval, for each class in turn."""
    design, params = fit.design, fit.params
    if fit.covariance is None:
        raise InputError(
            "this fit has no standard errors, being penalised or too wide; so it has no contrasts"
        )
    for name, column in zip(design.columns, rows.T, strict=True):
        if name in fit.collinear and column.any() and not is_spare(design, name):
            raise InputError(f"this contrast needs {name}, which was dropped as empty or collinear")
    blocks = design.family.blocks(design.outcome.levels)
    mixes = pd.DataFrame(np.kron(np.eye(blocks), rows), columns=design.coefficient_names(design.columns))
    mixes = mixes.reindex(columns=params.index, fill_value=0.0).to_numpy()
    index = pd.MultiIndex.from_product([design.outcome.levels[1:] if blocks > 1 else [""], range(len(rows))])
    estimate, error = (
        pd.Series(each, index) for each in (mixes @ params.to_numpy(), fit.uncertainty.errors(mixes))
    )
    table = inference.wald(estimate, error, fit.uncertainty.degrees(mixes), alpha)
    if fit.ratio_name:
        with np.errstate(over="ignore"):
            table[["ratio", "ratio_lower", "ratio_upper"]] = np.exp(table[["estimate", "lower", "upper"]])
    return table


def term_tests(fit: Estimates, together: Sequence[str] = ()) -> pd.DataFrame:
    """A test of each term; or one of all the terms that are named, or that use a column that is."""
    design, params = fit.design, fit.params
    if fit.covariance is None:
        raise InputError("this fit has no standard errors, being penalised or too wide; so it has no tests")
    groups: dict[str, list[str]] = {}
    for column, term in zip(design.columns, design.terms_of_columns, strict=True):
        groups.setdefault(term, []).append(column)
    groups.pop("Intercept", None)
    if together:
        found = {name: [b.term for b in blocks_of(design, [name])] or [name] for name in together}
        if unknown := [name for name, terms in found.items() if terms[0] not in groups]:
            raise InputError(
                f"there is no term or column {unknown[0]}; the terms are {listing(list(groups), 40)}"
            )
        chosen = dict.fromkeys(term for terms in found.values() for term in terms)
        groups = {" + ".join(chosen): [column for term in chosen for column in groups[term]]}
    elif (
        fit.errors != "classical" and site_columns(design).any()
    ):  # a sandwich says little of one site's rows
        del groups[str(design.site_term)]
    lines, known = {}, fit.bse.notna().to_numpy()
    for term, columns in groups.items():
        if len(places := np.flatnonzero(params.index.isin(design.coefficient_names(columns)))):
            test = (
                fit.uncertainty.test(params.to_numpy(), places) if known[places].all() else (np.nan, np.nan)
            )
            lines[term] = test[0], len(places), test[1]
    return pd.DataFrame.from_dict(lines, "index", columns=["chi_square", "df", "p_value"]).rename_axis("term")
