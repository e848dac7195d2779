"""The value of an expression on some rows of one table."""

import ast
import functools
import math
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedkeel.tables.files import SiteError
from fedkeel.tables.files.cells import is_ambiguous, tidy
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import rescale
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.columns import DOUBTFUL, Column, Levels, Numbers
from fedkeel.tables.site.dates import AmbiguousDates
from fedkeel.tables.site.keys import key_of
from fedkeel.tables.site.prepared import SITE, PreparedSheet

_DATE = re.compile(r"\d{4}-\d\d-\d\d.*")
_CURES = {
    r"[<>≤≥＜＞]|\d+\+$|(below|above|under|over|less than|more than|trace)\b"
    r"|([bul]?lo[dq]|bdl|n\.?d|(not |un)detect\w+)\b": (
        "It is a real value beyond a limit, so keep its row: choose a number for it with --recode"
    ),
    r"\d{1,4}([-/.])(\d\d?|[a-z]{3,9})\1\d{1,4}|\d\d?:\d\d|\d\d? ?[a-z]{3,9} ?\d{4}": (
        "It is a date or a time: the difference of two dates, as in I(end - start), is a number of days"
    ),
    r"[-+~$€£( ]*\d": "Correct it, or --recode it to the bare number, in the same unit as the other cells",
}


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a table. A missing input makes any expression of it missing."""

    table: PreparedSheet
    positions: np.ndarray
    pooled: Mapping[str, Moments] = field(default_factory=dict)  # for the arguments of `scale`

    def __len__(self) -> int:
        return len(self.positions)

    def value(self, code: str) -> Column:
        with np.errstate(all="ignore"):
            return self.of(syntax.tree(code))

    def category(self, code: str) -> Levels:
        """The expression as levels, which keep the spelling of a column's codes."""
        name = syntax.column_of(syntax.tree(code))
        return (
            self.value(code).as_levels() if name is None else self.table.category(name).take(self._selection)
        )

    def numbers(self, code: str) -> np.ndarray:
        """The expression as finite numbers, on rows where no input is missing."""
        with np.errstate(all="ignore"):
            values = self._numbers(syntax.tree(code))
        if not math.isfinite(values.sum()):
            fault = (
                "is not a finite number" if syntax.column_of(syntax.tree(code)) else f"makes {code} undefined"
            )
            cure = (
                "Correct it if it is wrong; otherwise use an expression that is defined for every real value"
            )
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
            case ast.BinOp(left, ast.Sub(), right) if (pair := self._two_dates(left, right)) is not None:
                return Numbers(pair[0] - pair[1])
            case ast.BinOp(left, operator, right):
                return Numbers(syntax.OPERATORS[type(operator)](self._numbers(left), self._numbers(right)))
            case ast.UnaryOp(ast.Not(), operand):
                return Numbers(1 - self._truth(operand), truth=True)
            case ast.UnaryOp(operator, operand):
                return Numbers(self._numbers(operand) * (-1 if isinstance(operator, ast.USub) else 1))
            case ast.BoolOp(operator, values):
                return _join(map(self._truth, values), decisive=isinstance(operator, ast.Or))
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
        if isinstance(column, Levels) and isinstance(column.coded, Numbers):
            column = column.coded
        if isinstance(column, Numbers):
            return column.values
        values = column.per_row(column.numbers)
        wrong = np.isnan(values) & ~column.missing()
        if wrong.any():
            label = column.labels[column.codes[wrong.argmax()]]
            self.require(~wrong, ast.unparse(node), _no_number(label))
        return values

    def days(self, code: str) -> np.ndarray | None:
        """The expression as days since 1970, if it is a date."""
        return self._days(syntax.tree(code))

    def _days(self, node: ast.expr) -> np.ndarray | None:
        if (function := syntax.function_of(node)) in ("minimum", "maximum"):
            pair = self._two_dates(*syntax.parts(node))
            return None if pair is None else syntax.FUNCTIONS[function][0](*pair)
        is_text = isinstance(node, ast.Constant) or syntax.column_of(node) is not None
        if not is_text or not isinstance(column := self.of(node), Levels):
            return None
        try:
            days = column.per_row(column.days)
        except AmbiguousDates:
            raise self.table.sheet.fault(
                f"the dates in {ast.unparse(node)} do not tell whether the day or the month comes first; "
                "save them as 2024-01-31"
            ) from None
        if np.isnan(column.days).all():
            return None
        fault = "is not a date, as the other cells are. Correct it, or if it is unknown declare it --missing"
        self.require(~np.isnan(days) | column.missing(), ast.unparse(node), fault)
        return days

    def _two_dates(self, *nodes: ast.expr) -> tuple[np.ndarray, np.ndarray] | None:
        first = self._days(nodes[0])
        second = None if first is None else self._days(nodes[1])
        return None if first is None or second is None else (first, second)

    def _truth(self, node: ast.expr) -> np.ndarray:
        return np.sign(np.abs(self._numbers(node)))

    def _among(self, node: ast.expr, wanted: Any) -> np.ndarray:
        """A number is compared by value, and a text or a very long code by its spelling."""
        column = self.of(node)
        numbers = [level for level in wanted if isinstance(level, int | float) and abs(level) < 1e15]
        texts = [tidy(level) for level in wanted if not isinstance(level, int | float) or abs(level) >= 1e15]
        valued = column.coded if isinstance(column, Levels) and column.coded else column
        if isinstance(valued, Numbers):
            found = np.isin(valued.values, numbers)
        else:
            if not texts and self.mostly_numbers(valued):
                self._numbers(node)  # a typo must not pass for "not equal"
            found = valued.per_row(replace(valued, apart=frozenset()).among(map(tidy, numbers)), False)
        if texts:
            is_column = syntax.column_of(node) is not None
            levels = self.category(ast.unparse(node)) if is_column else column.as_levels()
            found |= levels.per_row(levels.among(texts), False)
            if levels.coded:  # a text that is no label may be a code
                codes, labels = levels.coded.as_levels(), set(map(key_of, levels.labels))
                found |= codes.per_row(codes.among(t for t in texts if key_of(t) not in labels), False)
        return np.where(column.missing(), np.nan, found)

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
        if (
            not isinstance(operator, ast.Eq | ast.NotEq)
            and (pair := self._two_dates(left, right)) is not None
        ):
            return np.where(np.isnan(pair[0] + pair[1]), np.nan, compare(*pair))
        a, b = self.of(left), self.of(right)
        if isinstance(a, Levels) and isinstance(b, Levels):
            dates = all(_DATE.fullmatch(label) for label in a.labels + b.labels)
            if dates or isinstance(operator, ast.Eq | ast.NotEq):
                # Dates written year first sort as their text does.
                keys = [key_of(label, a.exact or b.exact, a.apart | b.apart) for label in a.labels + b.labels]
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


def _no_number(label: str) -> str:
    """Why a cell is no number, with a cure that loses no real value."""
    if label.endswith(DOUBTFUL):
        if is_ambiguous(tidy(label)):
            return "could have a decimal mark or a thousands mark. Give the decimal mark with --decimal"
        return "is not a number with the decimal mark of the other cells. Correct it, or --recode it"
    cure = next((cure for form, cure in _CURES.items() if re.match(form, label, re.IGNORECASE)), None)
    return "is not a number. " + (
        cure
        or "Correct it or --recode it. Only if it means that there is no value, declare it --missing; "
        "if the column holds levels, write C(…)"
    )


def are_typos(texts: int, numbers: int, distinct_numbers: int) -> bool:
    """Whether the text cells of a column are slips among its numbers, and not levels such as 1/2, 3 and 4."""
    return numbers > 0 and (texts <= min(2, numbers) or texts < numbers / 4 or distinct_numbers > 12)


def _join(truths: Iterable[np.ndarray], decisive: bool) -> Numbers:
    """`or` where one true decides, `and` where one false does; otherwise unknown if any part is unknown."""
    decided = unknown = np.zeros(1, bool)
    for truth in truths:
        decided, unknown = decided | (truth == decisive), unknown | np.isnan(truth)
    return Numbers(np.where(decided, decisive, np.where(unknown, np.nan, not decisive)), truth=True)
