"""The scale on which a number is imputed, so that every term of the formula is defined for the result."""

import ast
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.terms import Factor

LOGARITHMS = {"log": 0.0, "log2": 0.0, "log10": 0.0, "log1p": 1.0}


class Scale(NamedTuple):
    shift: float | None = None
    """Where the formula takes log(x + shift), that logarithm is what is normal."""
    lower: float = -math.inf
    upper: float = math.inf

    @property
    def stand_in(self) -> float:
        """A value that depends on the formula alone."""
        lower = max(self.lower, -math.inf if self.shift is None else -self.shift)
        return 1.5 if lower < 1.5 < self.upper else min(lower + 1.5, (lower + self.upper) / 2)

    def forward(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return values if self.shift is None else np.log(np.maximum(values + self.shift, 0))

    def back(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values if self.shift is None else np.exp(values) - self.shift, self.lower, self.upper)

    def drawn(self, means: np.ndarray, deviation: float, uniform: np.ndarray) -> np.ndarray:
        """From the normal distribution, cut off at the bounds."""
        bounds = self.forward(np.array([self.lower, self.upper]))
        low, high = special.ndtr((bounds[:, None] - means) / deviation)
        normal = special.ndtri(np.clip(low + uniform * (high - low), 1e-15, 1 - 1e-15))
        return np.clip(means + deviation * normal, *bounds)


def scale_of(factors: Iterable[Factor], column: str) -> Scale:
    shifts, lower, upper = [], -math.inf, math.inf
    for factor in factors:
        if factor.basis and name_key(factor.column or "") == name_key(column):
            basis = Basis(factor.basis)
            if not basis.covers(np.array([math.inf]))[0]:
                lower, upper = (
                    max(lower, basis.options["lower_bound"]),
                    min(upper, basis.options["upper_bound"]),
                )
        for node in syntax.walk(syntax.tree(factor.code)):
            if (function := syntax.function_of(node)) in (*LOGARITHMS, "sqrt"):
                found = [
                    shift for name, shift in _positive(syntax.parts(node)[0]) if name == name_key(column)
                ]
                if function == "sqrt":
                    lower = max([lower, *(-shift for shift in found)])
                else:
                    shifts += [shift + LOGARITHMS[str(function)] for shift in found]
    return Scale(min(shifts, default=None), lower, upper)


def _positive(node: ast.expr) -> Iterator[tuple[str, float]]:
    """The columns that keep an expression positive if each, plus its shift, is."""
    match node:
        case _ if name := syntax.column_of(node):
            yield name_key(name), 0.0
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, ast.Constant(value=int(n) | float(n))):
            if name := syntax.column_of(left):
                yield name_key(name), n if isinstance(sign, ast.Add) else -n
        case ast.BinOp(ast.Constant(), ast.Add(), right):
            yield from _positive(ast.BinOp(right, node.op, node.left))
        case ast.BinOp(left, ast.Mult() | ast.Div(), right):
            yield from (*_positive(left), *_positive(right))
        case ast.BinOp(left, ast.Pow()):
            yield from _positive(left)


def is_linear(factor: Factor, column: str, scale: Scale) -> bool:
    """Whether a term is a straight line in the column, on the scale on which that is imputed."""

    def degree(node: ast.expr) -> float:
        if name_key(column) not in map(name_key, syntax.columns_in(ast.unparse(node))):
            return 0
        function, parts = syntax.function_of(node), list(map(degree, syntax.parts(node)))
        match node:
            case _ if syntax.column_of(node):
                return 1 if scale.shift is None else math.inf
            case _ if function in LOGARITHMS:
                return math.inf if scale.shift is None else 1
            case ast.BinOp(op=ast.Mult()):
                return sum(parts)
            case ast.BinOp(op=ast.Div()) if not parts[1]:
                return parts[0]
            case ast.BinOp(op=ast.Add() | ast.Sub()) | ast.UnaryOp(op=ast.USub()):
                return max(parts)
        return parts[0] if function in ("I", *syntax.SCALINGS) else math.inf

    return not factor.basis and degree(syntax.tree(factor.code)) <= 1
