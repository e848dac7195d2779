"""The complete columns from which values are imputed: all that the analysis will relate them to."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedkeel.tables.design import Design
from fedkeel.tables.families.base import Arrays
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.structure import Block, column_names
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import entries, level_codes
from fedkeel.tables.site.prepared import SITE


def complete_columns(designs: Sequence[Design], rows: Rows) -> np.ndarray:
    """Ones, then each design's outcome and its terms that need no imputed value."""
    return np.column_stack(
        [np.ones(len(rows)), *(part for design in designs for part in _parts(design, rows))]
    )


def _parts(design: Design, rows: Rows) -> Iterator[np.ndarray]:
    rows, imputed = rows.given(dict(design.pooled)), {name_key(gap.column) for gap in design.study.imputed}

    def is_complete(code: str) -> bool:
        return code != SITE and imputed.isdisjoint(map(name_key, syntax.columns_in(code)))

    def known(block: Block) -> tuple[int, ...]:
        return tuple(index for index in block.factors if is_complete(design.factors[index].code))

    def columns(factors: tuple[int, ...]) -> np.ndarray:
        block = Block("", factors, (True,) * len(factors))
        matrix = np.zeros((len(rows), len(column_names(design.factors, [block])[0])))
        for _, at, places, values in entries(replace(design, blocks=(block,)), rows) if len(rows) else ():
            matrix[at, places] = values
        return matrix

    def computed_from(node: ast.expr) -> Iterator[str]:
        """The complete parts of an expression that has an imputed one, as the height in weight / height²."""
        if is_complete(code := ast.unparse(node)):
            yield from [code] * bool(syntax.columns_in(code))
        elif not isinstance(node, ast.Compare):
            yield from (code for part in syntax.parts(node) for code in computed_from(part))

    outcome = _outcome(design, design.responses(rows), rows.table.site_codes[rows.positions])
    yield outcome
    whole = [(index,) for block in design.blocks for index in known(block)] + list(map(known, design.blocks))
    yield from map(columns, filter(None, dict.fromkeys(whole)))
    # Where a complete term changes an imputed one's slope, it changes what the outcome says of that column.
    for partners in filter(None, dict.fromkeys(known(b) for b in design.blocks if known(b) != b.factors)):
        yield from (outcome * column[:, None] for column in columns(partners).T)
    mixed = [syntax.tree(factor.code) for factor in design.factors if not is_complete(factor.code)]
    for code in dict.fromkeys(code for node in mixed for code in computed_from(node)):
        yield rows.numbers(code) if len(rows) else np.zeros(0)
    for factor in design.strata_factors:
        codes = level_codes(rows, factor.code, factor.levels) if len(rows) else np.zeros(0)
        yield codes[:, None] == np.arange(1, len(factor.levels))


def _outcome(design: Design, arrays: Arrays, sites: np.ndarray) -> np.ndarray:
    if design.outcome.kind == "levels":
        parts = [arrays.y == place for place in range(1, len(design.outcome.levels))]
    elif arrays.time is not None:  # the event and the cumulative hazard, after White and Royston (2009)
        strata = sites if arrays.strata is None else sites * len(design.strata) + arrays.strata
        parts = [arrays.y, _nelson_aalen(arrays.time, arrays.y, strata)]
    else:
        parts = [arrays.y]
    if arrays.offset is not None:
        parts += [arrays.offset] + [np.exp(arrays.offset)] * design.family.weighs_by_outcome
    return np.column_stack(parts).astype(float)


def _nelson_aalen(time: np.ndarray, event: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """At each row's own time, within its stratum."""
    times = np.unique(time, return_inverse=True)[1]
    cells, of_row = np.unique(strata.astype(np.int64) * len(time) + times, return_inverse=True)
    rows, events, stratum = np.bincount(of_row), np.bincount(of_row, event), cells // max(len(time), 1)
    first, last = np.searchsorted(stratum, stratum), np.searchsorted(stratum, stratum, "right") - 1
    steps = events / (np.cumsum(rows)[last] - np.cumsum(rows) + rows)
    return (np.cumsum(steps) - (np.cumsum(steps) - steps)[first])[of_row]
