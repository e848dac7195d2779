"""The value of an expression on some rows of one table."""

import ast
import functools
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.tables.files import SiteError
from fedkeel.tables.files.cells import is_ambiguous, tidy, to_number
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import rescale
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.columns import DOUBTFUL, Column, Levels, Numbers, key_of

if TYPE_CHECKING:
    from fedkeel.tables.site.table import Table

SITE = "__site__"  # each row's site, whatever the table's own columns are called
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*")


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a table. A missing input makes any expression of it missing."""

    table: "Table"
    positions: np.ndarray
    pooled: Mapping[str, Moments] = field(default_factory=dict)  # for the arguments of `scale`

    def __len__(self) -> int:
        return len(self.positions)

    def value(self, code: str) -> Column:
        with np.errstate(all="ignore"):
            return self.of(syntax.tree(code))

    def numbers(self, code: str) -> np.ndarray:
        """The expression as finite numbers, on rows where no input is missing."""
        with np.errstate(all="ignore"):
            values = self._numbers(syntax.tree(code))
        if not math.isfinite(values.sum()):
            fault = (
                "is not a finite number" if syntax.column_of(syntax.tree(code)) else f"makes {code} undefined"
            )
            cure = "Declare it with --missing, or leave such rows out with --where"
            self.require(np.isfinite(values), code, f"{fault}. {cure}")
        return values

    def require(self, good: np.ndarray, code: str, fault: str) -> None:
        """Refuse the first row that is not good, showing its value of the expression's first column."""
        if not good.all():
            raise self.refusal(int(good.argmin()), code, fault)

    def refusal(self, row: int, code: str, fault: str) -> SiteError:
        names = syntax.columns_in(code)
        if not names:
            return self.table.sheet.fault(f"{code} {fault}")
        column, position = self.table.column(names[0]), self.positions[row]
        value = (
            column.values[position] if isinstance(column, Numbers) else column.labels[column.codes[position]]
        )
        place = "as a site" if names[0] == SITE else f"in column {names[0]}"
        return self.table.sheet.bad_cell(position, tidy(value), f"{place} {fault}")

    @functools.cached_property
    def _selection(self) -> Any:
        whole = np.array_equal(self.positions, np.arange(len(self.table.sheet.frame)))
        return slice(None) if whole else self.positions

    @functools.cached_property
    def _latest(self) -> dict[str, Column]:
        """The last column that was gathered. Holding them all would double the table's memory."""
        return {}

    def of(self, node: ast.expr) -> Column:
        if (name := syntax.column_of(node)) is not None:
            if name not in self._latest:
                self._latest.clear()
                self._latest[name] = self.table.column(name).take(self._selection)
            return self._latest[name]
        match node:
            case ast.Constant(value=str(text)):
                return Levels(np.zeros(len(self), np.intp), [tidy(text)])
            case ast.Constant() | ast.Name():
                return Numbers(np.full(len(self), min(syntax.literal(node), sys.float_info.max), float))
            case ast.BinOp(left, operator, right):
                return Numbers(syntax.OPERATORS[type(operator)](self._numbers(left), self._numbers(right)))
            case ast.UnaryOp(ast.Not(), operand):
                return Numbers(1 - self._truth(operand), truth=True)
            case ast.UnaryOp(operator, operand):
                return Numbers(self._numbers(operand) * (-1 if isinstance(operator, ast.USub) else 1))
            case ast.BoolOp(operator, values):
                return _join([self._truth(value) for value in values], decisive=isinstance(operator, ast.Or))
            case ast.Compare(left, [ast.In() | ast.NotIn() as operator], [listed]):
                found = self._among(left, syntax.literal(listed))
                return Numbers(found if isinstance(operator, ast.In) else 1 - found, truth=True)
            case ast.Compare(left, operators, rest):
                return _join(list(map(self._compare, [left, *rest], operators, rest)), decisive=False)
        assert isinstance(node, ast.Call)
        return self._call(node)

    def _call(self, node: ast.Call) -> Column:
        function, arguments = str(syntax.function_of(node)), syntax.parts(node)
        if function == "I":
            return self.of(arguments[0])
        if function in syntax.PRESENCE:
            return Numbers(
                (self.of(arguments[0]).missing() == (function == "isna")).astype(float), truth=True
            )
        if function in syntax.SCALINGS:
            return Numbers(rescale(node, self._numbers(arguments[0]), self.pooled[ast.unparse(arguments[0])]))
        return Numbers(syntax.FUNCTIONS[function][0](*map(self._numbers, arguments)))

    def _numbers(self, node: ast.expr) -> np.ndarray:
        column = self.of(node)
        if isinstance(column, Numbers):
            return column.values
        values = column.per_row(column.numbers)
        wrong = np.isnan(values) & ~column.missing()
        if wrong.any():
            label = column.labels[column.codes[wrong.argmax()]]
            fault = "is not a number. Correct it, declare it --missing, or make it a category with C(…)"
            if label.endswith(DOUBTFUL) and is_ambiguous(tidy(label)):
                fault = "could have a decimal mark or a thousands mark. Give the decimal mark with --decimal"
            raise self.refusal(int(wrong.argmax()), ast.unparse(node), fault)
        return values

    def _truth(self, node: ast.expr) -> np.ndarray:
        return np.sign(np.abs(self._numbers(node)))

    def _among(self, node: ast.expr, wanted: Any) -> np.ndarray:
        column = self.of(node)
        if isinstance(column, Numbers):
            found = np.isin(column.values, [to_number(key_of(tidy(level))) for level in wanted])
            return np.where(column.missing(), np.nan, found)
        if not any(isinstance(level, str) for level in wanted) and self.mostly_numbers(column):
            self._numbers(node)  # a typo must not pass for "not equal"
        return column.per_row(
            sum((column.is_level(tidy(level)) for level in wanted), np.zeros(len(column.labels))) > 0
        )

    @staticmethod
    def mostly_numbers(column: Levels) -> bool:
        counts, spelled = column.counts(), ~np.isnan(column.numbers)
        return are_typos(int(counts[~spelled].sum()), int(counts[spelled].sum()), int(spelled.sum()))

    def _compare(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> np.ndarray:
        compare = syntax.COMPARISONS[type(operator)]
        if isinstance(operator, ast.Eq | ast.NotEq):
            for one, other in ((left, right), (right, left)):
                if isinstance(other, ast.Constant):
                    return np.abs(self._among(one, [other.value]) - isinstance(operator, ast.NotEq))
        a, b = self.of(left), self.of(right)
        if isinstance(a, Levels) and isinstance(b, Levels):
            dates = all(_DATE.fullmatch(label) for label in a.labels + b.labels)
            if dates or isinstance(operator, ast.Eq | ast.NotEq):
                # Dates written year first sort as their text does.
                keys = [key_of(label, a.exact or b.exact) for label in a.labels + b.labels]
                ranks = np.unique(keys, return_inverse=True)[1].astype(float)
                x, y = a.per_row(ranks[: len(a.labels)]), b.per_row(ranks[len(a.labels) :])
                return np.where(np.isnan(x + y), np.nan, compare(x, y))
        for one, other, text in ((left, right, b), (right, left, a)):
            if isinstance(other, ast.Constant) and isinstance(text, Levels) and math.isnan(text.numbers[0]):
                cure = "List the levels with `in [...]`"
                if _DATE.fullmatch(text.labels[0]):
                    cure = f"The table must hold every value of {ast.unparse(one)} as such a date"
                raise self.table.sheet.fault(
                    f"{ast.unparse(one)} cannot be ordered against {ast.unparse(other)}: only numbers, and "
                    f"dates written as 2024-01-31, have an order. {cure}"
                )
        x, y = self._numbers(left), self._numbers(right)
        return np.where(np.isnan(x) | np.isnan(y), np.nan, compare(x, y))

    def given(self, pooled: Mapping[str, Moments]) -> "Rows":
        return replace(self, pooled=pooled)


def are_typos(texts: int, numbers: int, distinct_numbers: int) -> bool:
    """Whether the text cells of a column are slips among its numbers, and not levels such as 1/2, 3 and 4."""
    return numbers > 0 and (texts <= min(2, numbers) or texts < numbers / 4 or distinct_numbers > 12)


def _join(truths: list[np.ndarray], decisive: bool) -> Numbers:
    """`or` where one true decides, `and` where one false does; otherwise unknown if any part is unknown."""
    stacked = np.stack(truths)
    otherwise = np.where(np.isnan(stacked).any(axis=0), np.nan, not decisive)
    return Numbers(np.where((stacked == decisive).any(axis=0), decisive, otherwise), truth=True)
