"""The design matrix of some rows, and its columns' moments. Cost follows the entries that are not zero."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from fedkeel.tables.files.cells import tidy
from fedkeel.tables.flow import listing
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.formula.structure import Block
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.site.altered import holding
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.keys import key_of, told_apart


class Layout(Protocol):
    """What a design says of its matrix."""

    @property
    def factors(self) -> Sequence[Factor]: ...
    @property
    def blocks(self) -> Sequence[Block]: ...
    @property
    def held(self) -> Sequence[tuple[str, str]]: ...
    @property
    def pooled(self) -> Sequence[tuple[str, Moments]]: ...
    @property
    def columns(self) -> Sequence[str]: ...
    @property
    def centres(self) -> Sequence[float]: ...
    @property
    def scales(self) -> Sequence[float]: ...
    @property
    def sparse(self) -> bool: ...


class Entries(NamedTuple):
    """At most one entry of the matrix for each row: a whole column, or the ones of a set of indicators."""

    term: str
    rows: Any  # indices, or all
    columns: Any  # one for each of those rows, or one for all
    values: np.ndarray


def level_codes(rows: Rows, code: str, levels: Sequence[str], *, spelled: bool = False) -> np.ndarray:
    """Each row's place among the agreed levels. A level that is not among them is refused.

    With `spelled`, codes that these rows tell apart stay apart even if the levels hold only one of them.
    """
    apart = told_apart(levels)
    found = rows.category(code) if apart or spelled else rows.value(code).as_levels()
    apart |= found.apart if spelled else frozenset()
    exact = found.exact or len({key_of(level, apart=apart) for level in levels}) < len(levels)
    place = {key_of(level, exact, apart): index for index, level in enumerate(levels)}
    if rows.table.study.format_1:  # such a model may have levels whose UTF-8 was taken for Windows-1252
        garbled = (
            (label, key_of(tidy(label.encode().decode("cp1252", "replace")), exact)) for label in found.labels
        )
        place = {key_of(label, exact): place[key] for label, key in garbled if key in place} | place
    codes = found.per_row(
        np.array([place.get(key_of(label, exact, apart), -1) for label in found.labels], np.intp), -1
    )
    if (codes < 0).any():
        rows.require(
            codes >= 0, code, f"is a level that the model has not seen; it knows {listing(levels, 12)}"
        )
    return codes


def numeric_columns(rows: Rows, factor: Factor) -> list[np.ndarray]:
    values = rows.numbers(factor.code)
    if factor.basis is None:
        return [values]
    basis = Basis(factor.basis)
    fault = f"is outside the bounds of {factor.name}. Widen them, or add extrapolation='extend'"
    rows.require(basis.covers(values), factor.code, fault)
    return basis.columns(values, rows.pooled.get(factor.code))


def entries(design: Layout, rows: Rows) -> Iterator[Entries]:
    """The matrix on the user's scale, a little at a time."""
    rows, start = holding(rows.given(dict(design.pooled)), design.held), 0
    for block in design.blocks:
        stride, column, present = 1, start, None
        numeric: list[list[tuple[int, np.ndarray]]] = []
        for index, reduced in zip(block.factors, block.reduced, strict=True):
            factor = design.factors[index]
            if factor.category:
                codes = level_codes(rows, factor.code, factor.levels, spelled=True)
                reference = factor.levels.index(str(factor.reference)) if reduced else len(factor.levels)
                present = (codes != reference) & (True if present is None else present)
                column = column + stride * (codes - (codes > reference))
                stride *= len(factor.levels) - reduced
            else:
                numeric.append(
                    [(stride * k, values) for k, values in enumerate(numeric_columns(rows, factor))]
                )
                stride *= len(numeric[-1])
        for chosen in itertools.product(*numeric):
            values = (
                math.prod((v for _, v in chosen[1:]), start=chosen[0][1]) if chosen else np.ones(len(rows))
            )
            columns: Any = column + sum(shift for shift, _ in chosen)
            if present is None:
                yield Entries(block.term, slice(None), columns, values)
            else:
                yield Entries(block.term, np.flatnonzero(present), columns[present], values[present])
        start += stride


def column_moments(
    design: Layout, rows: Rows, weights: np.ndarray | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """The rows' total weight, and each column's mean and sum of squares about it."""
    width = len(design.columns)
    means, squares = np.zeros(width), np.zeros(width)
    weights = np.ones(len(rows)) if weights is None else weights
    total = float(weights.sum())
    for _, at, columns, values in entries(design, rows) if total else ():
        if isinstance(at, slice):
            # Measured from one of its own values, a constant column has exactly no spread.
            away = values - values[0]
            shift = np.einsum("i,i", weights, away) / total
            away -= shift
            means[columns], squares[columns] = values[0] + shift, np.einsum("i,i,i", weights, away, away)
        else:
            mean = np.bincount(columns, weights[at] * values, width) / total
            at_zero = np.maximum(total - np.bincount(columns, weights[at], width), 0)
            squares += (
                np.bincount(columns, weights[at] * (values - mean[columns]) ** 2, width) + at_zero * mean**2
            )
            means += mean
    return total, means, squares


def standardised(design: Layout, rows: Rows) -> Any:
    """(X − centres) / scales, as a dense array or a CSR matrix."""
    shape = len(rows), len(design.columns)
    centres, scales = np.array(design.centres), np.array(design.scales)
    if design.sparse:
        every = np.arange(len(rows))
        parts = [
            np.broadcast_arrays(every[at], columns, values)
            for _, at, columns, values in entries(design, rows)
        ]
        at, columns, values = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_matrix((values / scales[columns], (at, columns)), shape=shape)
    matrix = np.empty(shape, order="F")
    indicators = np.ones(shape[1], bool)
    later = []
    for _, at, columns, values in entries(design, rows):
        if isinstance(at, slice):
            np.subtract(values, centres[columns], out=matrix[:, columns])
            matrix[:, columns] /= scales[columns]
            indicators[columns] = False
        else:
            later.append((at, columns, (values - centres[columns]) / scales[columns]))
    matrix[:, indicators] = (-centres / scales)[indicators]
    for at, columns, values in later:
        matrix[at, columns] = values
    return matrix
