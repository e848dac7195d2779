"""A fit's terms as a paper lists them: a line for each level and reference, and a curve for a spline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.recipe import site_terms
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.structure import Block, labels
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.results.contrasts import blocks_of, columns_at, combined, inputs, term_tests
from fedkeel.tables.results.estimates import Estimates

POINTS, MOST_CURVES = 101, 6
NUMBERS = ["rows", "events", "estimate", "lower", "upper", "p_value"]


class Curve(NamedTuple):
    """The predictor along one variable, less that at `reference`."""

    variable: str
    reference: float
    terms: list[str]
    """Those that it shows in full."""
    table: pd.DataFrame
    """The columns `group`, `value`, `estimate`, `lower` and `upper`."""


def shown_name(factor: Factor) -> str:
    """The column's own name, for C(x) and for a spline of x."""
    return factor.column or (factor.code if factor.basis else factor.name)


def term_lines(fit: Estimates) -> pd.DataFrame:
    """A line's `kind` is heading, level, reference, curve or term. Intercepts have none.

    Estimates are on the scale of the coefficients. The p of a heading or a curve is that of its whole term.
    """
    design, table = fit.design, fit.table().reindex(columns=NUMBERS)
    tests = term_tests(fit)["p_value"] if fit.covariance is not None else pd.Series(dtype=float)
    drawn = {term for curve in curves(fit) for term in curve.terms}
    columns: dict[str, list[str]] = {}
    for column, term in zip(design.columns, design.terms_of_columns, strict=True):
        columns.setdefault(term, []).append(column)
    classes = design.outcome.levels[1:] if design.family.blocks(design.outcome.levels) > 1 else [""]

    def line(kind: str, label: str, name: str = "", /, **more: float) -> dict[str, Any]:
        return {"kind": kind, "label": label, **(table.loc[name] if name in table.index else {}), **more}

    def lines(term: str, prefix: str) -> Iterator[dict[str, Any]]:
        blocks = [block for block in design.blocks if block.term == term]
        factors = [design.factors[index] for index in blocks[0].factors]
        title = prefix + " × ".join(map(shown_name, factors))
        names = [name for name in columns[term] if prefix + name in table.index]
        whole = {"p_value": tests.get(term, np.nan) if len(names) * len(classes) > 1 else np.nan}
        if term in drawn:
            yield line("curve", title if factors[0].basis else prefix + term, p_value=tests.get(term, np.nan))
        elif len(factors) == 1 and (levels := _levels(fit, factors[0], blocks[0])):
            yield line("heading", title, **whole)
            for level, name in levels.items():
                counts = _counts(fit, name, list(filter(None, levels.values())))
                yield line("level" if name else "reference", level, prefix + name, **counts)
        elif len(columns[term]) == 1:
            yield from (line("term", prefix + name, prefix + name) for name in names)
        elif names:
            yield line("heading", title, **whole)
            yield from (line("level", name, prefix + name) for name in names)

    terms = [term for term in columns if term not in ("Intercept", *site_terms(design))]
    found = [
        each for outcome in classes for term in terms for each in lines(term, outcome and f"{outcome}: ")
    ]
    return pd.DataFrame(found, columns=["kind", "label", *NUMBERS]).astype(dict.fromkeys(NUMBERS, float))


def _levels(fit: Estimates, factor: Factor, block: Block) -> dict[str, str]:
    """Each level's column, which is empty for the reference. A number that is only 0 or 1 has levels too."""
    if not factor.category:
        counted = fit.tallies is not None and factor.name in fit.tallies.index
        return {"0": "", "1": factor.name} if counted else {}
    names = iter(labels(factor, block.reduced[0]))
    return {
        level: "" if block.reduced[0] and level == factor.reference else next(names)
        for level in factor.levels
    }


def _counts(fit: Estimates, column: str, others: list[str]) -> dict[str, float]:
    if fit.tallies is None:
        return {}
    own = fit.tallies.loc[column] if column else fit.tallies.iloc[0] - fit.tallies.loc[others].sum()
    return own.to_dict()


def curves(fit: Estimates) -> list[Curve]:
    """One for each spline or polynomial, and for each number that several terms bend, as x + I(x**2) do."""
    design = fit.design
    found: list[Curve] = []
    if fit.covariance is None:
        return []
    for block in (block for block in design.blocks if len(block.factors) == 1):
        factor, place = design.factors[block.factors[0]], design.terms_of_columns.index(block.term)
        if factor.category or not (factor.basis or factor.column):
            continue
        # A spline of an expression is drawn along that expression, which then stands for a column.
        name = shown_name(factor)
        own = [replace(f, code=syntax.quoted(name)) if f == factor else f for f in design.factors]
        pooled = (
            *design.pooled,
            *((syntax.quoted(name), m) for code, m in design.pooled if code == factor.code),
        )
        stand_in = replace(design, factors=tuple(own), pooled=pooled)
        alone = [b for b in blocks_of(stand_in, [name]) if inputs(stand_in, [b]) == [name]]
        if (factor.basis or len(alone) > 1) and name not in (curve.variable for curve in found):
            with np.errstate(all="ignore"):
                try:
                    found.append(_curve(fit, stand_in, name, alone, *_range(design, factor, place)))
                except InputError:  # some term is undefined in that range, so the coefficients are listed
                    continue
    return found


def _range(design: Design, factor: Factor, place: int) -> tuple[float, float, float]:
    """The ends and the reference: a spline's bounds and middle knot, or else the mean ± 2 deviations."""
    options = Basis(factor.basis).options if factor.basis else {}
    if "lower_bound" in options:
        low, high, knots = options["lower_bound"], options["upper_bound"], options["knots"]
        return low, high, knots[len(knots) // 2] if knots else (low + high) / 2
    moments = dict(design.pooled).get(factor.code)
    mean, spread = (
        (moments.mean, moments.deviation(0)) if moments else (design.centres[place], design.scales[place])
    )
    return mean - 2 * spread, mean + 2 * spread, round(mean, 1 - int(np.floor(np.log10(spread))))


def _curve(
    fit: Estimates, design: Design, name: str, alone: list[Block], low: float, high: float, at: float
) -> Curve:
    """With a line for each level of a category that it interacts with. Other partners are at zero."""
    blocks, values = blocks_of(design, [name]), np.append(at, np.linspace(low, high, POINTS))
    groups: dict[str, dict[str, str]] = {"": {}}
    partners = [column for column in inputs(design, blocks) if column != name]
    by = next((f for f in design.factors if f.category and [f.column] == partners), None)
    if by and len(by.levels) <= MOST_CURVES:
        groups = {f"{by.column} = {level}": {str(by.column): level} for level in by.levels}
    else:
        blocks = alone
    parts = []
    for group, held in groups.items():
        rows = columns_at(design, blocks, pd.DataFrame({name: values, **held}))
        for outcome, table in combined(fit, rows[1:] - rows[0], 0.05).groupby(level=0, sort=False):
            label = ", ".join(filter(None, [outcome, group]))
            parts.append(table[["estimate", "lower", "upper"]].assign(group=label, value=values[1:]))
    return Curve(name, at, [block.term for block in blocks], pd.concat(parts, ignore_index=True))
