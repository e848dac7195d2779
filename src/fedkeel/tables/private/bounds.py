"""The public ranges and levels of a private request, and a made-up table that has them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.files import RequestError
from fedkeel.tables.files.cells import name_key, tidy, to_number
from fedkeel.tables.record import Record
from fedkeel.tables.site.keys import key_of
from fedkeel.values import is_number

FORMS = 'bounds={"age": (18, 100), "sex": ["F", "M"]}, or --bounds age=18:100 --bounds sex=F,M'
MOST_LEVELS = 200
MADE_UP_ROWS, CORNERS = 600, 64


@dataclass(frozen=True)
class Bound:
    """A column's range, into which its values are moved, or its levels, outside which it is missing."""

    name: str
    low: float = 0
    high: float = 0
    levels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(set(map(key_of, self.levels))) < len(self.levels) or len(self.levels) > MOST_LEVELS:
            raise RequestError(f"list each level of {self.name} once, and at most {MOST_LEVELS} of them")
        if not self.levels and not -math.inf < self.low < self.high < math.inf:
            raise RequestError(f"the range of {self.name} needs two finite numbers, the lower one first")

    @property
    def numbers(self) -> np.ndarray:
        """That which each level spells, or NaN."""
        return np.array([to_number(key_of(level)) for level in self.levels])

    @property
    def is_numeric(self) -> bool:
        return not np.isnan(self.numbers).any()

    def made_up(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        if self.levels:
            return rng.permutation(np.resize(self.numbers if self.is_numeric else self.levels, rows))
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        values = np.linspace(self.low, self.high, rows - CORNERS)
        ends = rng.permutation(np.resize([self.low, self.high], CORNERS))
        return np.concatenate([ends, rng.permutation(values.round() if whole else values)])

    def __str__(self) -> str:
        return f"{self.name} " + (
            f"in {', '.join(self.levels)}" if self.levels else f"{self.low} to {self.high}"
        )


@dataclass(frozen=True)
class Bounds(Record):
    columns: tuple[Bound, ...] = ()

    @classmethod
    def of(cls, given: Any) -> Self:
        """From a dict, with a tuple for a range and a list for levels, or from the texts of `--bounds`."""
        if not isinstance(given, Mapping):
            texts = [given] if isinstance(given, str) else given or ()
            given = dict(map(_parsed, texts))
        return cls(tuple(_bound(tidy(name), value) for name, value in given.items()))

    def find(self, name: str) -> Bound:
        for bound in self.columns:
            if name_key(bound.name) == name_key(name):
                return bound
        raise RequestError(f"a private request needs the public range or levels of {name}, as in {FORMS}")

    def only(self, names: Iterable[str]) -> "Bounds":
        return Bounds(tuple(dict.fromkeys(map(self.find, names))))

    def made_up(self) -> pd.DataFrame:
        """It stands in for the sites' rows wherever levels, centres and scales are needed."""
        rng = np.random.default_rng(0)
        rows = max([MADE_UP_ROWS, *(20 * len(bound.levels) for bound in self.columns)])
        return pd.DataFrame({bound.name: bound.made_up(rng, rows) for bound in self.columns})


def _parsed(text: Any) -> tuple[str, Any]:
    name, _, values = str(text).partition("=")
    ends = [to_number(end.strip()) for end in values.split(":")]
    if len(ends) == 2 and not np.isnan(ends).any():
        return name, tuple(int(end) if "." not in values and end.is_integer() else end for end in ends)
    return name, values.split(",") if values else None


def _bound(name: str, value: Any) -> Bound:
    if isinstance(value, tuple) and len(value) == 2 and all(map(is_number, value)):
        return Bound(name, *(np.asarray(end).item() for end in value))
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping) and (levels := list(value)):
        return Bound(name, levels=tuple(map(tidy, levels)))
    raise InputError(f"the bounds of {name} are neither a range nor levels; write them as in {FORMS}")
