"""A site's rows of a baseline table: the group of each, and its line under each variable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.describe.plan import NO_VALUE, RARE, Plan, Variable
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.keys import key_of, told_apart
from fedkeel.tables.site.table import Table


class Grouped(NamedTuple):
    rows: Rows
    """In the order of their groups. One of no weight hides nobody, and is left out."""
    groups: np.ndarray
    weights: np.ndarray | None

    def sets(self, plan: Plan, codes: np.ndarray, lines: ArrayLike, groups: ArrayLike) -> np.ndarray:
        """The table's rows × the cells at these lines and groups; with weights, also as those scale them."""
        members = (codes[:, None] == lines) & (
            (self.groups[:, None] == groups) | np.equal(groups, len(plan.groups))
        )
        if self.weights is not None:
            members = np.hstack([members, members * self.weights[:, None]])
        sets = np.zeros((len(self.rows.table.site_codes), members.shape[1]), members.dtype)
        sets[self.rows.positions] = members
        return sets


def grouped(plan: Plan, table: Table) -> Grouped:
    rows, weights = table.chosen, None
    if not len(rows):
        return Grouped(rows, np.zeros(0, int), np.zeros(0) if plan.study.weights else None)
    if plan.by:
        groups = _places(rows, plan.by, plan.groups, NO_VALUE, -1)
    else:
        place = {group: index for index, group in enumerate(plan.groups)}
        pooled = place.get(table.name, place.get(ALL_SITES, 0))
        groups = np.array([place.get(site, pooled) for site in table.sites])[table.site_codes[rows.positions]]
    order = np.argsort(groups.astype(np.uint16 if plan.by else int), kind="stable")
    order = order[groups[order] >= 0]
    if plan.study.weights:
        weights = rows.numbers(code := syntax.quoted(plan.study.weights))
        rows.require(weights >= 0, code, "is negative, which a weight cannot be")
        weights = weights[order := order[weights[order] > 0]]
    return Grouped(Rows(table, rows.positions[order]), groups[order], weights)


def line_codes(rows: Rows, variable: Variable) -> np.ndarray:
    """Each row's line among the variable's. A table without the column has no value of it in any row."""
    table, name, levels = rows.table, variable.name, variable.levels
    if not len(rows) or not table.has(name) or (variable.strict and table.spelling(name) != name):
        return np.full(len(rows), 1 if levels is None else len(levels))
    if levels is None:
        return rows.value(syntax.quoted(name)).missing().astype(np.intp)
    return _places(rows, name, (*levels, ""), "", len(levels))


def _places(rows: Rows, name: str, labels: Sequence[str], missing: str, unknown: int) -> np.ndarray:
    column, apart = rows.category(syntax.quoted(name)), told_apart(labels)
    place = {key_of(label, column.exact, apart): index for index, label in enumerate(labels)}
    other = labels.index(RARE) if RARE in labels else unknown
    known = [place.get(key_of(tidy(label), column.exact, apart), other) for label in column.labels]
    return column.per_row(np.array(known, np.intp), labels.index(missing) if missing in labels else other)
