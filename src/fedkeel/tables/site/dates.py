"""Dates as days since 1970, so that the difference of two is a follow-up."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = r"(?:[ T](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?"
_SLASHED = re.compile(r"(?P<day>\d\d?)[/-](?P<month>\d\d?)[/-](?P<year>\d{4})" + _CLOCK)
_PLAIN = [
    re.compile(form + _CLOCK, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        rf"(?P<day>\d\d?)[- ]?(?P<month>{'|'.join(_MONTHS)})[a-z]*[- ]?(?P<year>\d{{4}})",
    )
]
_PARTS = ("year", "month", "day", "hour", "minute", "second")


class AmbiguousDates(Exception):
    """The labels do not tell whether the day or the month comes first."""


def days_of(labels: Sequence[str]) -> np.ndarray:
    """NaN for a label that is no date. A time of day is a fraction."""
    parts, slashed = np.full((len(labels), len(_PARTS)), np.nan), np.zeros(len(labels), bool)
    for place, label in enumerate(labels):
        if found := next(filter(None, (form.fullmatch(label) for form in (*_PLAIN, _SLASHED))), None):
            parts[place] = [_number(found[name] or "0") for name in _PARTS]
            slashed[place] = found.re is _SLASHED
    if slashed.any():
        month_first, day_first = parts[slashed, 1:3].max(axis=0) > 12
        if month_first == day_first:
            raise AmbiguousDates
        if month_first:
            parts[slashed, 1:3] = parts[slashed, 2:0:-1]
    known = ~np.isnan(parts[:, 0])
    midnights = pd.to_datetime(pd.DataFrame(parts[known, :3], columns=_PARTS[:3]), errors="coerce")
    days = np.full(len(labels), np.nan)
    days[known] = (midnights - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return days + parts[:, 3:] @ (3600, 60, 1) / 86_400


def _number(text: str) -> float:
    return _MONTHS.index(text.lower()) + 1 if text.isalpha() else float(text)
