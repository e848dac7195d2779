"""The expressions that formulas and filters may hold. They are interpreted, never run as Python."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedkeel.tables.files import RequestError

FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), 1) for name in ("log", "log2", "log10", "log1p", "exp", "exp2", "expm1")},
    **{name: (getattr(np, name), 1) for name in ("abs", "sign", "floor", "ceil", "round", "square", "sqrt")},
    **{name: (getattr(np, name), 1) for name in ("sin", "cos", "tan", "tanh", "arcsinh")},
    **{name: (getattr(np, name), 2) for name in ("minimum", "maximum", "power")},
    "clip": (np.clip, 3),
    "where": (lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)), 3),
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
}
COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
SCALINGS = {"scale": ("center", "scale", "ddof"), "center": (), "standardize": ("center", "rescale", "ddof")}
PRESENCE = ("isna", "notna")
TRUTH_NAMES = ("TRUE", "FALSE")  # as R writes them
MAX_LENGTH = 20_000

QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)""")
_SPELLINGS = {"&": " and ", "|": " or ", "^": "**", "~": " not ", "!": " not "}


@functools.lru_cache(maxsize=32_768)
def tree(code: str) -> ast.expr:
    """Parse an expression. As in pandas and R, `&` and `|` bind less tightly than a comparison."""
    pieces = QUOTED.split(code)
    for index, piece in enumerate(pieces):
        if piece.startswith("`") and index % 2:
            pieces[index] = f" {quoted(piece[1:-1])} "
        elif not index % 2:
            pieces[index] = re.sub(r"&&?|\|\|?|\^|~|!(?!=)", lambda found: _SPELLINGS[found[0][0]], piece)
    try:
        node = ast.parse(f"({''.join(pieces)[: MAX_LENGTH + 1]}\n)", mode="eval").body
        node = _PandasMethods().visit(node)
        ast.unparse(node)  # fails here, and not later, on an expression that is nested too deeply
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        hint = (
            "Compare with ==, put text in 'quotes', and put a name such as class or body mass in `backticks`"
        )
        raise RequestError(f"{code[:200]} is not an expression. {hint}") from None
    return node


class _PandasMethods(ast.NodeTransformer):
    """Read `x.isin([…])`, `x.between(a, b)`, `x.isna()` and `x.notna()` as the language's own forms."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(column, "isin"), [listed], []):
                return ast.Compare(column, [ast.In()], [listed])
            case ast.Call(ast.Attribute(column, "between"), [low, high], []):
                return ast.Compare(low, [ast.LtE(), ast.LtE()], [column, high])
            case ast.Call(ast.Attribute(column, "isna" | "isnull" | "notna" | "notnull" as method), [], []):
                return ast.Call(ast.Name(method.replace("null", "na"), ast.Load()), [column], [])
        return node


def quoted(column: str) -> str:
    """The expression for a column of any name."""
    return f"Q({column!r})"


def column_of(node: ast.expr) -> str | None:
    """The column's name if the expression is nothing more than a column."""
    match node:
        case ast.Name(id=name) if name not in TRUTH_NAMES:
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=part) if column_of(owner):
            return f"{column_of(owner)}.{part}"  # R's names, such as ph.ecog
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    return None


def function_of(node: ast.expr) -> str | None:
    """The name of the function that the expression calls, if it is a call."""
    if not isinstance(node, ast.Call) or column_of(node) is not None:
        return None
    return ast.unparse(node.func).removeprefix("np.").removeprefix("numpy.")


def literal(node: ast.expr) -> Any:
    """The value of an option such as `knots=[40, 60]`, which cannot depend on the rows."""
    if isinstance(node, ast.Name) and node.id in TRUTH_NAMES:
        return node.id == "TRUE"
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise RequestError(
            f"{ast.unparse(node)} must be written out as a number, a text or a list of them"
        ) from None


def options(call: ast.Call, names: tuple[str, ...]) -> dict[str, Any]:
    """The literal options that follow a call's first argument."""
    given = dict(zip(names, call.args[1:], strict=False)) | {word.arg: word.value for word in call.keywords}
    if not call.args or len(call.args) > len(names) + 1 or not given.keys() <= set(names):
        form = ", ".join(["x", *(f"{name}=" for name in names)])
        raise RequestError(f"{ast.unparse(call)} is not of the form {function_of(call)}({form})")
    return {str(name): literal(value) for name, value in given.items()}


def parts(node: ast.expr) -> list[ast.expr]:
    """The expressions that this one is computed from. Anything outside the language is refused."""
    function = function_of(node)
    match node:
        case _ if column_of(node) is not None:
            return []
        case ast.Constant(value=int() | float() | str()) | ast.Name():
            return []
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return [left, right]
        case ast.UnaryOp(operand=operand):
            return [operand]
        case ast.BoolOp(values=values):
            return values
        case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.List() | ast.Tuple() | ast.Set() as listed]):
            literal(listed)
            return [left]
        case ast.Compare(left, operators, rest) if all(
            type(operator) in COMPARISONS for operator in operators
        ):
            return [left, *rest]
        case ast.Call(args=[argument], keywords=[]) if function in ("I", *PRESENCE):
            return [argument]
        case ast.Call(args=arguments, keywords=[]) if function in FUNCTIONS:
            if len(arguments) != FUNCTIONS[function][1]:
                raise RequestError(
                    f"in {ast.unparse(node)}, {function} takes {FUNCTIONS[function][1]} argument(s)"
                )
            return arguments
        case ast.Call() if function in SCALINGS:
            if not all(
                isinstance(value, int | float) for value in options(node, SCALINGS[function]).values()
            ):
                raise RequestError(f"the options in {ast.unparse(node)} must be numbers, True or False")
            return node.args[:1]
    raise RequestError(
        f"{ast.unparse(node)[:200]} is not allowed here: a formula or filter cannot run code. "
        "It may use columns, arithmetic, comparisons, and, or, not, in [...], and the functions "
        f"{', '.join(['I', *FUNCTIONS, *SCALINGS, *PRESENCE])}. "
        "C, poly, bs, cr, cc, offset and strata each stand as a factor of their own"
    )


def walk(node: ast.expr) -> Iterator[ast.expr]:
    """The expression and all that it is computed from."""
    yield node
    for part in parts(node):
        yield from walk(part)


@functools.lru_cache(maxsize=32_768)
def columns_in(code: str) -> tuple[str, ...]:
    """The columns that an expression reads."""
    return tuple(dict.fromkeys(name for node in walk(tree(code)) if (name := column_of(node)) is not None))


def scaled_in(code: str) -> list[str]:
    """The arguments of `scale` and its kin in an expression, whose moments must be pooled first."""
    return [ast.unparse(parts(node)[0]) for node in walk(tree(code)) if function_of(node) in SCALINGS]
