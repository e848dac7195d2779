"""The parts from which a design's columns are computed. The guard counts them as columns too.

Σ a·b is a sum of b over the column a, however the request spells it: as an interaction, or as an expression
whose mean or variance is released. So a is judged with the columns of other requests.
"""

import ast
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from fedkeel.tables.design import Design
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.site.columns import Numbers
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import level_codes, numeric_columns
from fedkeel.tables.study import EVERY_COLUMN

Named = tuple[str, np.ndarray]


def numbers_of(rows: Rows, code: str) -> np.ndarray:
    """NaN for text."""
    if not len(rows):
        return np.zeros(0)
    column = rows.value(code)
    if not isinstance(column, Numbers) and isinstance(column.coded, Numbers):
        column = column.coded
    return column.values if isinstance(column, Numbers) else column.per_row(column.numbers)


def operands(design: Design, rows: Rows) -> Iterator[Named]:
    """Each with the name of the term that it is part of, as rows × columns."""
    rows = rows.given(dict(design.pooled))
    times = list(filter(None, [design.time_code, design.entry_code]))
    named = [(factor.name, factor.code) for factor in (*design.factors, *design.strata_factors)]
    named += [(design.outcome.name, design.outcome_code), *((code, code) for code in times)]
    named += [(f"offset({code})", code) for code in design.offset_codes]
    for name, code in named:
        yield from ((name, _finite(rows, part)) for part in _joined_in(code))
    for code in times:
        yield from ((code, column) for column in _reorderings(rows, code))
    yield from _margins(design, rows)


def _reorderings(rows: Rows, code: str) -> Iterator[np.ndarray]:
    """Times count by their order, so one that moves a single patient in it shows that patient's part."""
    steps = [node for node in syntax.walk(syntax.tree(code)) if syntax.columns_in(ast.unparse(node))]
    if not all(map(_is_linear, steps)):  # in an order, a very long time is no more than the last
        yield from (np.arcsinh(_finite(rows, step)) for step in dict.fromkeys(map(ast.unparse, steps)))
    names = set(map(name_key, (EVERY_COLUMN, *syntax.columns_in(code))))
    for rule in rows.table.study.rules:
        if rule.new is not None and name_key(rule.column) in names:
            changed = rows.table.changed.get(rule, False) | np.zeros(len(rows.table.site_codes), bool)
            yield 1.0 * changed[rows.positions, None]


def _is_linear(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            return True
        case ast.BinOp(op=ast.Mult() | ast.Div(), right=ast.Constant()) | ast.BinOp(
            ast.Constant(), ast.Mult()
        ):
            return True
    return syntax.column_of(node) is not None or syntax.function_of(node) == "I"


def _finite(rows: Rows, code: str) -> np.ndarray:
    return np.nan_to_num(numbers_of(rows, code), posinf=0, neginf=0)[:, None]


def _joined_in(code: str) -> Iterator[str]:
    """All the steps of an expression that joins columns, since exp(log(a) + log(b)) is a product too."""
    if len(syntax.columns_in(code)) > 1:
        _, *steps = map(ast.unparse, syntax.walk(syntax.tree(code)))
        yield from filter(syntax.columns_in, dict.fromkeys(steps))


def _margins(design: Design, rows: Rows) -> Iterator[Named]:
    """The lower terms of each interaction, where the formula has left them out."""
    seen = {frozenset(block.factors) for block in design.blocks}
    for block in design.blocks:
        for size in range(1, len(block.factors)):
            for margin in itertools.combinations(block.factors, size):
                if frozenset(margin) not in seen:
                    seen.add(frozenset(margin))
                    parts = (_in_full(rows, design.factors[index]) for index in margin)
                    yield block.term, functools.reduce(_products, parts)


def _in_full(rows: Rows, factor: Factor) -> np.ndarray:
    if not len(rows):
        return np.zeros((0, len(Basis(factor.basis).suffixes) if factor.basis else len(factor.levels) or 1))
    if factor.category:
        codes = level_codes(rows, factor.code, factor.levels, spelled=True)
        return 1.0 * (codes[:, None] == np.arange(len(factor.levels)))
    return np.column_stack(numeric_columns(rows, factor))


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[:, :, None] * b[:, None]).reshape(len(a), a.shape[1] * b.shape[1])
