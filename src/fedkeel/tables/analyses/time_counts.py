"""What sites send of their survival times: on files each row's, and at real sites cells of a safe grid."""

import ast
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.exchange.reduce import EACH, TOTAL
from fedkeel.tables.agree.names import Counted
from fedkeel.tables.analyses.life_table import CENSORED, COMPETING, ENTERED, EVENT, Cells
from fedkeel.tables.counts import Counts
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.grid import Cell, bins_from, bins_of, count_bins, rounded_out, safe_cells
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.source import Source
from fedkeel.tables.study import EVERY_COLUMN

MOVABLE = (
    "the time must be a column or the difference of two, in any unit and with no --recode. Other "
    "expressions could move the grid of times little by little"
)


class EachTime(NamedTuple):
    cells: Annotated[Cells | None, EACH]


class SafeCells(NamedTuple):
    amounts: Annotated[Counts, TOTAL]
    """By group, fate, the cell's two ends, and the place among rows, weight and risk."""

    @classmethod
    def of(cls, cells: dict[tuple[int, ...], list[Cell]]) -> "SafeCells":
        amounts: Counts = Counter()
        for key, own in cells.items():
            for low, high, values in own:
                amounts.update({(*key, low, high, place): v for place, v in enumerate(values.tolist()) if v})
        return cls(amounts)


def unscaled(code: str) -> tuple[str, float]:
    """An expression without its unit, and the factor that it was multiplied by."""
    match node := syntax.tree(code):
        case ast.Call(args=[inner]) if syntax.function_of(node) == "I":
            return unscaled(ast.unparse(inner))
        case ast.BinOp(
            inner, ast.Div() | ast.Mult() as how, ast.Constant(value=int() | float() as by)
        ) | ast.BinOp(ast.Constant(value=int() | float() as by), ast.Mult() as how, inner) if by > 0:
            core, factor = unscaled(ast.unparse(inner))
            return core, factor / by if isinstance(how, ast.Div) else factor * by
    return code, 1.0


def _is_fixed(design: Design, code: str) -> bool:
    node = syntax.tree(unscaled(code)[0])
    parts = (
        [node.left, node.right] if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) else [node]
    )
    recoded = {name_key(rule.column) for rule in design.study.rules if rule.new is not None}
    names = map(name_key, (EVERY_COLUMN, *syntax.columns_in(code)))
    return all(map(syntax.column_of, parts)) and recoded.isdisjoint(names)


@dataclass(frozen=True)
class CountTimes(SourceTask):
    agreed: str
    """The design, whose strata are the groups."""
    grouped: bool = True
    competing: bool = False
    """Whether the last of the strata's factors is no group, but marks the rows that met a competing event."""
    exact: bool = False

    @property
    def design(self) -> Design:
        return Design.from_json(self.agreed)

    @property
    def _codes(self) -> list[str]:
        return list(filter(None, [self.design.time_code, self.design.entry_code]))

    def disclosure(self) -> Disclosure:
        design = self.design
        cause = "" if all(_is_fixed(design, code) for code in self._codes) else MOVABLE
        return Disclosure(
            design.study, design, shows_rows="it sends every row's time" if self.exact else cause
        )

    def own_cells(self, rows: Rows) -> Cells:
        """A cell for each row, and then one for each row's entry."""
        design, arrays = self.design, self.design.responses(rows)
        assert arrays.time is not None
        group = arrays.strata if self.grouped and arrays.strata is not None else np.zeros(len(rows), int)
        fate, time = np.where(arrays.y > 0, EVENT, CENSORED), arrays.time
        if self.competing and len(rows):
            marks = design.strata_factors[-1]
            group = group // len(marks.levels)
            fate[(fate == CENSORED) & (rows.numbers(marks.code) != 0)] = COMPETING
        weight = np.ones(len(rows)) if arrays.weights is None else arrays.weights
        return Cells(group, fate, time, time, 1.0 * (weight > 0), weight, 0 * weight).with_entries(
            arrays.entry
        )

    def units(self, fate: np.ndarray) -> np.ndarray:
        factors = [unscaled(code)[1] for code in self._codes]
        return np.where(fate == ENTERED, factors[-1], factors[0])

    def _cells(self, source: Source) -> Cells | None:
        if not source.answers_for_node:
            return None
        return self.own_cells(self.design.used_rows(source.node))

    def client(self, source: Source) -> EachTime | Counted:
        cells = self._cells(source)
        cells = cells and cells.take(cells.weight > 0)
        return EachTime(cells) if self.exact else Counted(Counter() if cells is None else self._binned(cells))

    def _binned(self, cells: Cells) -> Counts:
        ends, weight = (
            bins_of(cells.high / self.units(cells.fate)),
            cells.weight if self.design.study.weights else None,
        )
        return count_bins([cells.group, cells.fate], *ends, weight, cells.risk)

    def released(self, total: Any, min_cell: int) -> Any:
        if self.exact:
            return total
        bins = bins_from(total.counts)
        longest = rounded_out(0, max((each.high for own in bins.values() for each in own), default=0))[1]
        return SafeCells.of({key: self._safe(own, min_cell, longest) for key, own in bins.items()})

    def _safe(self, bins: list[Cell], min_cell: int, longest: float) -> list[Cell]:
        return safe_cells(bins, min_cell, (0, longest))

    def in_units(self, safe: SafeCells) -> Cells:
        keys = sorted({key[:4] for key in safe.amounts})
        group, fate, low, high = map(np.array, zip(*keys, strict=True))
        amounts = (np.array([safe.amounts[*key, place] for key in keys], float) for place in range(3))
        return Cells(group, fate, low * self.units(fate), high * self.units(fate), *amounts)

    def suited(self, federation: Federation) -> "CountTimes":
        return replace(self, exact=federation.engine is None)

    def ask(self, federation: Federation) -> Cells:
        reply = federation.ask(self.client)
        if self.exact:
            return Cells(*map(np.concatenate, zip(*filter(None, reply.cells), strict=True)))
        return self.in_units(reply)
