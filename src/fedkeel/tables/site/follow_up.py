"""The times between which each row is at risk."""

import numpy as np

from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.times import merge_ties


def follow_up(rows: Rows, entry_code: str | None, time_code: str) -> tuple[np.ndarray | None, np.ndarray]:
    """Each row's entry, if there is one, and its time. Two columns of dates are days of the calendar."""
    if not len(rows):
        return (None if entry_code is None else np.zeros(0)), np.zeros(0)
    if entry_code is None:
        time = rows.numbers(time_code)
        rows.require(time >= 0, time_code, "is negative, which a survival time cannot be")
        return None, time
    days = [found for code in (entry_code, time_code) if (found := rows.days(code)) is not None]
    entry, time = days if len(days) == 2 else (rows.numbers(entry_code), rows.numbers(time_code))
    rows.require(
        entry >= 0, entry_code, "is negative, which a survival time cannot be; add a constant to both"
    )
    rows.require(
        np.less(*np.split(merge_ties(np.append(entry, time)), 2)),
        time_code,
        "belongs to a row that does not end after its start. Correct it; or, if it is right, add a small "
        f'amount to every end, or leave such rows out with --where "{time_code} > {entry_code}"',
    )
    return entry, time
