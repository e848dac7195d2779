"""The values of one column of a formula, which the design does not hold if that column is a number."""

import ast
from dataclasses import replace
from typing import NamedTuple

from fedkeel.engines.federation import Federation
from fedkeel.tables.agree.agreement import surveyed
from fedkeel.tables.agree.draft import draft, variables
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import Factor
from fedkeel.tables.site.keys import in_order, key_of
from fedkeel.tables.study import ROW_LOSS, Study


class Values(NamedTuple):
    levels: tuple[str, ...]
    """Empty for a measurement."""
    category: bool
    """Whether the column alone, outside C(…), is a category."""
    notes: tuple[str, ...]


def reads(factor: Factor, column: str) -> bool:
    return name_key(column) in map(name_key, syntax.columns_in(factor.code))


def values_of(federation: Federation, study: Study, factors: list[Factor], column: str) -> Values:
    """As the `factors` use it, on the study's rows. It takes one exchange, and no sum leaves the sites."""
    used = [factor for factor in factors if reads(factor, column)]
    wrapped = [factor for factor in used if factor.category and factor.column]
    code = syntax.quoted(column)
    terms = [code] * (len(wrapped) < len(used)) + [f"C({code})"] * any(_tells_levels(f, column) for f in used)
    alone = replace(
        study,
        formula=f"{study.formula.partition('~')[0]} ~ {' + '.join(terms)}",
        common_with=(study.formula, *study.common_with),
        accept=(*study.accept, ROW_LOSS),
        site_intercepts=False,
        own_intercepts=False,
    )
    task, survey, flows = surveyed(federation, alone)
    design = draft(Study.from_json(task.study), task.formula, survey, flows)
    facts = next(facts for factor, facts in variables(task.formula, survey) if factor in task.formula.factors)
    codes = in_order(list({key_of(value): value for value in facts.codes}.values()))
    few = () if facts.uncoded or len(codes) > 4 else tuple(codes)
    return Values(design.factors[-1].levels or few, design.factors[0].category, design.notes)


def _tells_levels(factor: Factor, column: str) -> bool:
    """Whether it treats the column's values as names, which a value in between would not match."""
    if factor.column:
        return factor.category
    return any(
        isinstance(node, ast.Compare)
        and isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn)
        and any(
            name_key(syntax.column_of(side) or "") == name_key(column)
            for side in [node.left, *node.comparators]
        )
        for node in syntax.walk(syntax.tree(factor.code))
    )
