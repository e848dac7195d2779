"""The groups of a mixed model among a table's rows. No group reaches across sites."""

import numpy as np

from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.random import Grouping
from fedkeel.tables.site.columns import Levels
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.prepared import SITE, PreparedSheet


def names_sites(table: PreparedSheet, name: str) -> bool:
    """Whether a name in a formula stands for each row's site."""
    if name == SITE or (name == "site" and not table.has(name)):
        return True
    return table.site_column is not None and table.spelling(name) == table.site_column


def group_columns(grouping: Grouping, rows: Rows) -> list[Levels]:
    names = (SITE if names_sites(rows.table, name) else name for name in grouping.columns)
    return [rows.category(syntax.quoted(name)) for name in names]


def group_codes(grouping: Grouping, rows: Rows) -> np.ndarray:
    """Each row's group, numbered from 0 in the order of the sites."""
    codes = rows.table.site_codes[rows.positions]
    for column in group_columns(grouping, rows) if len(rows) else ():
        codes = np.unique(codes * len(column.labels) + column.codes, return_inverse=True)[1]
    return codes


def group_labels(grouping: Grouping, rows: Rows) -> list[str]:
    """What each row's group is called."""
    columns = group_columns(grouping, rows) if len(rows) else []
    return list(map(":".join, zip(*([c.labels[code] for code in c.codes] for c in columns), strict=True)))
