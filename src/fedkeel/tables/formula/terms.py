"""A formula taken apart into the expressions that a site evaluates. formulaic does the algebra of terms."""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from fedkeel.tables.files import RequestError
from fedkeel.tables.files.cells import matching, tidy
from fedkeel.tables.formula import random, syntax
from fedkeel.tables.formula.bases import BASES, Basis
from fedkeel.tables.formula.random import Grouping

MAX_TERMS = 20_000
MAX_ORDER = 6
_MARK = "\u200bǂ"  # ends a name that formulaic would misread, until it has parsed the formula
_ONE = f"1{_MARK}"  # a column called 1, which it would take for the intercept


@dataclass(frozen=True)
class Factor:
    name: str  # as it appears in the names of coefficients
    code: str  # the expression that a site evaluates
    category: bool = False
    basis: str | None = None  # the call that turns the expression into several columns
    reference: str | None = None
    levels: tuple[str, ...] = ()  # as the formula states them, and later as the sites agree them

    @property
    def column(self) -> str | None:
        return syntax.column_of(syntax.tree(self.code))


@dataclass(frozen=True)
class Formula:
    outcome: Factor  # for a survival model, the status
    time: str | None
    terms: tuple[tuple[Factor, ...], ...]
    intercept: bool
    offsets: tuple[str, ...]
    strata: tuple[Factor, ...]
    dot: tuple[str, ...] = ()  # the columns that `.` stood for
    trials: str | None = None  # of cbind(successes, failures), whose outcome is then their share
    entry: str | None = None  # the time after which a row is at risk
    cluster: str | None = None
    random: Grouping | None = None

    @functools.cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def variables(self) -> tuple[Factor, ...]:
        return (self.outcome, *self.factors, *self.strata)

    @functools.cached_property
    def codes(self) -> tuple[str, ...]:
        """Every expression that a row needs."""
        roles = filter(None, [self.entry, self.time, self.cluster])
        return (*roles, *(factor.code for factor in self.variables), *self.offsets)

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        names = (name for code in self.codes for name in syntax.columns_in(code))
        return tuple(dict.fromkeys([*names, *(self.random.columns if self.random else ())]))

    def pooled_orders(self) -> dict[str, int]:
        """The expressions whose pooled moments the design needs, each with the highest order needed."""
        orders = {argument: 2 for code in self.codes for argument in syntax.scaled_in(code)}
        for factor in self.factors:
            if factor.basis and (order := Basis(factor.basis).order):
                orders[factor.code] = max(order, orders.get(factor.code, 0))
        for code in [*orders, *(factor.code for factor in (*self.factors, *self.strata) if factor.category)]:
            if syntax.scaled_in(code):
                raise RequestError(
                    f"{code} cannot stand inside scale, poly or C: state its centre and scale as numbers"
                )
        return orders


@functools.lru_cache(maxsize=32)
def parse_formula(text: str, available: tuple[str, ...] = ()) -> Formula:
    """Parse `outcome ~ terms`. A `.` stands for those of `available` that have no other role."""
    plain = _parse(text, ())
    if not has_dot(text):
        return plain
    roles = replace(plain, terms=()).columns
    taken = {match for name in roles for match in matching(name, available)}
    # `. - ID` must also remove a column that this site calls `id`.
    spelled = {match: name for name in mentioned(text) for match in matching(name, available)}
    dot = tuple(spelled.get(name, name) for name in available if name not in taken)
    formula = _parse(text, dot)
    used = set(formula.columns)
    return replace(formula, dot=tuple(name for name in dot if name in used))


def has_dot(text: str) -> bool:
    return any(token.token == "." for token in tokenize(text))


def mentioned(text: str) -> list[str]:
    """The bare names in a formula, those after a minus included."""
    return [token.token for token in tokenize(text) if token.kind is token.Kind.NAME and token.token != "."]


def _parse(text: str, dot: tuple[str, ...]) -> Formula:
    fixed, parts = random.split(text)
    formula = _parse_fixed(fixed, dot)
    names = {frozenset(term): ":".join(factor.name for factor in term) for term in formula.terms}

    def terms_of(effects: str) -> list[str]:
        own = _parse_fixed(f"y ~ {effects or 0}", ())
        if own.offsets:
            raise RequestError(
                f"an offset has no coefficient that could vary; take it out of ({effects} | …)"
            )
        for term in own.terms:
            if frozenset(term) not in names and (dot or not has_dot(fixed)):
                name = ":".join(factor.name for factor in term)
                raise RequestError(
                    f"a random slope varies about a mean slope: add {name} as a term of its own too"
                )
        return [random.INTERCEPT] * own.intercept + [names.get(frozenset(t), str(t)) for t in own.terms]

    return replace(formula, random=random.grouping(parts, terms_of))


def _parse_fixed(text: str, dot: tuple[str, ...]) -> Formula:
    try:
        _check_size(text, len(dot))
        available = {"__formulaic_variables_available__": [_ONE if name == "1" else name for name in dot]}
        parsed = formulaic.Formula(_marked(text), _context=available)
    except RequestError:
        raise
    except (FormulaicError, SyntaxError, ValueError, RecursionError, StopIteration) as error:
        reason = re.sub(rf"\x1b\[[\d;]*m|{_MARK}", "", str(error))
        if isinstance(error, SyntaxError):
            reason = f"{error.msg}. Put a name such as class or body mass in `backticks`"
        raise RequestError(f'the formula "{text[:200]}" cannot be parsed: {reason}') from None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not isinstance(left, formulaic.SimpleFormula) or len(left) != 1 or len(left[0].factors) != 1:
        raise RequestError(
            f'the formula "{text}" needs one outcome, then ~, then its terms, as in "y ~ age + sex"'
        )
    if not isinstance(right, formulaic.SimpleFormula):
        raise RequestError(f'the formula "{text}" has a |. A random effect stands in brackets, {random.FORM}')
    terms, offsets, strata, intercept = [], [], [], False
    clusters: list[str] = []
    entry: list[str] = []
    for term in right:
        first = term.factors[0]
        role = syntax.function_of(syntax.tree(_code(first))) if len(term.factors) == 1 else None
        if term == "1":
            intercept = True
        elif role == "offset":
            offsets += _arguments(_code(first), "offset(x)", 1)
        elif role == "cluster":
            clusters += _arguments(_code(first), "cluster(id)", 1)
        elif role == "strata":
            strata += [
                replace(_factor(_shown(code), code), category=True)
                for code in _arguments(_code(first), "strata(a, b)")
            ]
        elif len(term.factors) > MAX_ORDER:
            raise RequestError(
                f"{str(term).replace(_MARK, '')} is an interaction of more than {MAX_ORDER} factors, "
                "which is the limit"
            )
        else:
            terms.append(tuple(_factor(factor.expr, _code(factor)) for factor in term.factors))
    response, time = left[0].factors[0], None
    code = _code(response)
    if syntax.function_of(syntax.tree(code)) == "Surv":
        *entry, time, code = _arguments(code, "Surv(time, event) or Surv(start, stop, event)", 2, 3)
    elif strata or clusters:
        raise RequestError(
            f"{'strata' if strata else 'cluster'}() belongs in a survival model, Surv(time, event) ~ …"
        )
    if len(clusters) > 1 or not all(syntax.column_of(syntax.tree(each)) for each in clusters):
        raise RequestError("a formula takes one cluster(), of one column, such as cluster(id)")
    trials = None
    if syntax.function_of(syntax.tree(code)) == "cbind":
        successes, failures = _arguments(code, "cbind(successes, failures)", 2)
        trials = f"({successes}) + ({failures})"
        code = f"({successes}) / maximum({trials}, 1e-300)"  # a row of no trials has no weight
    outcome = _factor(_shown(code) if time else response.expr, code)
    if outcome.basis:
        raise RequestError(f"{outcome.name} has several columns and cannot be an outcome")
    formula = Formula(outcome, time, tuple(terms), intercept, tuple(offsets), tuple(strata))
    formula = replace(
        formula, trials=trials, entry=next(iter(entry), None), cluster=next(iter(clusters), None)
    )
    formula.pooled_orders()  # visits every expression, and so refuses any that is outside the language
    for code in formula.codes:
        if any(syntax.function_of(node) in syntax.PRESENCE for node in syntax.walk(syntax.tree(code))):
            raise RequestError(f"{code} belongs in --where: in a formula, a missing input drops the row")
    return formula


def _marked(text: str) -> str:
    """The formula with a mark on each name in backticks that formulaic would lose.

    Inside a call it drops the backticks of `class`, and puts those of `a` round every a in the call.
    """

    def mark(found: re.Match[str]) -> str:
        return f"`{found[0][1:-1]}{_MARK}`" if found[0][0] == "`" else found[0]

    text = re.sub(r"\b(splines|survival)::(?=\w+\()", "", text)  # R's packages
    for token in reversed(list(tokenize(text))):
        if token.kind is token.Kind.PYTHON:
            start, code = text.index(token.token, token.source_start), _reformattable(token.token)
            text = text[:start] + syntax.QUOTED.sub(mark, code) + text[start + len(token.token) :]
    return text.replace("`1`", f"`{_ONE}`")


def _reformattable(code: str) -> str:
    """The code in a form that keeps its meaning when formulaic reformats it as Python.

    To Python the brackets of `(a + b)^2` are needless, and `as.factor(x)` is no expression.
    """
    meant = ast.unparse(syntax.tree(code))
    try:
        reformatted = ast.unparse(ast.parse(syntax.respelled(code).strip(), mode="eval"))
    except SyntaxError:
        return meant
    return code if ast.unparse(syntax.tree(reformatted)) == meant else meant


def _check_size(text: str, dot: int) -> None:
    """Refuse a formula whose expansion would be past the limit, before expanding it."""
    tokens = [token.token for token in tokenize(text)]
    names = dot + len(mentioned(text))
    sizes, product, powers = [names, dot ** min(tokens.count("."), 9)], 2, iter(tokens[1:])
    for token, following in zip(tokens, powers, strict=False):
        product = product * 2 if token == "*" else 2 if token == "+" else product
        sizes.append(product)
        if token in ("**", "^") and following.isdecimal():
            sizes.append(names ** min(int(following), 30) // 50)
    if max(sizes) > MAX_TERMS:
        raise RequestError(f"the formula expands to more terms than the limit of {MAX_TERMS:,}")


def _code(factor: formulaic.parser.types.Factor) -> str:
    if factor.eval_method.value == "literal" and factor.expr != "1":
        raise RequestError(f"a term cannot be multiplied by {factor.expr}; write I({factor.expr} * x)")
    written = factor.expr.replace(_MARK, "")
    return syntax.quoted(written) if factor.eval_method.value == "lookup" else written


def _shown(code: str) -> str:
    return syntax.column_of(syntax.tree(code)) or code


def _arguments(code: str, form: str, *counts: int) -> list[str]:
    call = syntax.tree(code)
    assert isinstance(call, ast.Call)
    if call.keywords or not call.args or (counts and len(call.args) not in counts):
        raise RequestError(f"{code} is not of the form {form}")
    return [ast.unparse(argument) for argument in call.args]


def _factor(name: str, code: str) -> Factor:
    name, call = name.replace(_MARK, ""), syntax.tree(code)
    function = syntax.function_of(call)
    if function in BASES:
        return Factor(name, Basis(code).argument, basis=code)
    if function != "C":
        return Factor(name, code)
    assert isinstance(call, ast.Call)
    given = dict(_category_options(call, name))
    levels = given.get("levels", ())
    if not isinstance(levels, list | tuple) or not call.args:
        raise RequestError(f"{name} is not of the form C(column, levels=[…])")
    reference = tidy(given["reference"]) if given.get("reference") is not None else None
    return Factor(name, ast.unparse(call.args[0]), True, None, reference, tuple(map(tidy, levels)))


def _category_options(call: ast.Call, name: str) -> Iterator[tuple[str, object]]:
    for option, node in [
        *(("contrasts", node) for node in call.args[1:]),
        *((k.arg, k.value) for k in call.keywords),
    ]:
        coding = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        if option in ("levels", "reference"):
            yield option, syntax.literal(node)
        elif option != "contrasts" or coding not in ("Treatment", "contr.treatment"):
            raise RequestError(
                f"{name}: levels are coded against a reference, "
                "as in C(x, Treatment('a')) or C(x, levels=[…])"
            )
        elif isinstance(node, ast.Call):
            for value in [*node.args, *(word.value for word in node.keywords)]:
                yield "reference", syntax.literal(value)
