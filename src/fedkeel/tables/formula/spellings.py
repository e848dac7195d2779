"""R's and pandas' ways of writing what the language of formulas has its own words for."""

import ast
import re

_OPERATORS = {"&": " and ", "|": " or ", "^": "**", "~": " not ", "!": " not ", "%in%": " in ", "%%": "%"}
_RENAMED = {
    **{"factor": "C", "as_factor": "C", "is_na": "isna"},
    **{"pmin": "minimum", "pmax": "maximum", "ifelse": "where", "ceiling": "ceil", "asinh": "arcsinh"},
}
_SPLINE = "cr(x, knots=[…], lower_bound=…, upper_bound=…), a natural cubic spline"
_NUMBER = "the column itself if it holds numbers, or I(x == 'yes')"
_ORDERED = "C(x, levels=[…]), which compares each level with the first"
OURS = {
    **dict.fromkeys(("ns", "rcs", "pspline", "s"), _SPLINE),
    **dict.fromkeys(("as_numeric", "as_integer", "as_double"), _NUMBER),
    **dict.fromkeys(("ordered", "as_ordered", "as_character"), _ORDERED),
    **dict.fromkeys(
        ("cut", "pd.cut", "findInterval"), "C((x > 50) + (x > 65)), with a comparison for each break"
    ),
    "relevel": "C(x, Treatment('a')), with the reference level in quotes",
    "interaction": "a:b",
    "min": "minimum(x, y)",
    "max": "maximum(x, y)",
    "mean": "center(x), for x minus its mean",
    "sd": "scale(x)",
}
"""What to write in place of a function that has no exact counterpart."""


def in_python(code: str) -> str:
    """Code with no quotes in it, with R's operators and keyword-like names as Python writes them."""
    code = re.sub(r"\b(as|is)\.(?=\w+\s*\()", r"\1_", code)
    return re.sub(
        r"&&?|\|\|?|\^|~|!(?!=)|%in%|%%",
        lambda found: _OPERATORS.get(found[0]) or _OPERATORS[found[0][0]],
        code,
    )


class OwnForms(ast.NodeTransformer):
    """Rewrites calls such as `x.isin([…])`, `pmin(x, 1)` and `factor(x)` as the language's own."""

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(column, "isin"), [listed], []):
                return ast.Compare(column, [ast.In()], [listed])
            case ast.Call(ast.Attribute(column, "between"), [low, high], []):
                return ast.Compare(low, [ast.LtE(), ast.LtE()], [column, high])
            case ast.Call(ast.Attribute(column, "isna" | "isnull" | "notna" | "notnull" as method), [], []):
                return _call(method.replace("null", "na"), [column], [])
            case ast.Call(ast.Name("c"), items, []):
                return ast.List(items, ast.Load())
            case ast.Call(ast.Name(name), arguments, keywords) if name in _RENAMED:
                return _call(_RENAMED[name], arguments, keywords)
            # R takes a number for the level's position, so only a text is safe to translate.
            case ast.Call(ast.Name("relevel"), [column, ast.Constant(str()) as level], []) | ast.Call(
                ast.Name("relevel"), [column], [ast.keyword("ref", ast.Constant(str()) as level)]
            ):
                reference = ast.keyword("reference", level)
                match column:
                    case ast.Call(ast.Name("C"), arguments, keywords):
                        return _call("C", arguments, [*keywords, reference])
                return _call("C", [column], [reference])
        return node


def _call(function: str, arguments: list[ast.expr], keywords: list[ast.keyword]) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), arguments, keywords)
