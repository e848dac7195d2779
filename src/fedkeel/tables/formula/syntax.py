"""The expressions that formulas and filters may hold. They are interpreted, never run as Python."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedkeel.tables.files import RequestError
from fedkeel.tables.formula.spellings import OURS, OwnForms, in_python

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
MAX_LENGTH = 5_000_000  # characters, which hold 100,000 identifiers as long as a UUID

QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)""")


def tree(code: str) -> ast.expr:
    """Parse an expression. As in pandas and R, `&` and `|` bind less tightly than a comparison."""
    if len(code) > MAX_LENGTH:
        raise RequestError(f"{code[:60]}… has {len(code):,} characters, and the limit is {MAX_LENGTH:,}")
    return (_short_tree if len(code) < 10_000 else _long_tree)(code)


def _tree(code: str) -> ast.expr:
    try:
        node = OwnForms().visit(ast.parse(f"({respelled(code, in_python)}\n)", mode="eval").body)
        ast.unparse(node)  # fails here, and not later, on an expression that is nested too deeply
    except (RecursionError, MemoryError):
        raise RequestError(f"{code[:200]} is too long a chain. List values with x in [...]") from None
    except (SyntaxError, ValueError):
        hint = (
            "Compare with ==, put text and codes such as 071 in 'quotes', "
            "and put a name such as class or body mass in `backticks`"
        )
        raise RequestError(f"{code[:200]} is not an expression. {hint}") from None
    return node


# A long-lived site would otherwise hold every list of patients that it was ever sent.
_short_tree, _long_tree = functools.lru_cache(32_768)(_tree), functools.lru_cache(2)(_tree)


def respelled(code: str, respell: Callable[[str], str] = str) -> str:
    """The code with `Q(…)` for each name in backticks, and `respell` applied to all that is not quoted."""
    pieces = QUOTED.split(code)
    pieces[::2] = map(respell, pieces[::2])
    pieces[1::2] = (f" {quoted(piece[1:-1])} " if piece[0] == "`" else piece for piece in pieces[1::2])
    return "".join(pieces)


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
    if function in OURS:
        raise RequestError(f"{ast.unparse(node)[:200]} cannot be used here. Write {OURS[function]}")
    raise RequestError(
        f"{ast.unparse(node)[:200]} is not allowed here: a formula or filter cannot run code. "
        "It may use columns, arithmetic, comparisons, and, or, not, in [...], and the functions "
        f"{', '.join(['I', *FUNCTIONS, *SCALINGS, *PRESENCE])}. "
        "C, poly, bs, cr, cc, offset, strata and cluster each stand as a factor of their own"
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
