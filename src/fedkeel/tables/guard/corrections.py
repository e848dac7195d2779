"""Survival times that have changed since sums over them were first released.

Times count by their order and are no column of a design. Yet two fits or curves on either side of a
correction differ by that patient's part, so the patients whose time has changed are judged as a column.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedkeel.tables.design import Design
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.guard.columns import Columns, changed_name, time_columns
from fedkeel.tables.guard.identity import hashed
from fedkeel.tables.guard.memory import ReleaseMemory, Summed
from fedkeel.tables.site.columns import Numbers
from fedkeel.tables.site.evaluate import Rows

FIRST_TIMES = "first times of "
"""Begins the variable under which they are remembered. No request has it, so they count as no sum."""


def with_corrections(
    columns: Columns,
    design: Design,
    rows: Rows,
    patients: np.ndarray,
    memory: ReleaseMemory,
    aliases: Mapping[str, str],
) -> Columns:
    """With one more for each column of times, which is zero unless a patient's time has changed."""
    for name in time_columns(design):
        variable, now = FIRST_TIMES + aliases[name_key(name)], _fingerprints(rows, name)
        known = np.zeros(len(memory))
        for part in (part for each in memory.releases for part in each.summed if part.variable == variable):
            known[part.patients] = part.values[:, 0]
        first = known[patients]
        unseen = Summed("", variable, "", [name], patients[first == 0], now[first == 0, None], {})
        columns = columns._replace(
            terms=[*columns.terms, changed_name(name)],
            values=np.column_stack([columns.values, now * ((first != 0) & (first != now))]),
            first_times=(*columns.first_times, unseen),
        )
    return columns


def _fingerprints(rows: Rows, name: str) -> np.ndarray:
    """For each row a number from 1 to 2 that follows from its cell, be that a number or a date."""
    if not len(rows):
        return np.zeros(0)
    column = rows.value(syntax.quoted(name))
    if isinstance(column, Numbers):
        return 1 + hashed(pd.Series(column.values)) / 2.0**64
    return 1 + column.per_row(hashed(pd.Series(column.labels, dtype=object)) / 2.0**64, 0)
