"""What a cell's text means: a missing mark, a number, a truth value or a level."""

import functools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice

# `None` is not here: it is an ordinary level, as in "pupils reacting: None".
MISSING_MARKS = frozenset(
    {"", "?", ".", "NA", "N/A", "n/a", "n.a.", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "#NULL!", "\\N"}
)
# Missing among numbers, but a level among texts, where "-" is the opposite of "+" and Na is sodium.
MISSING_AMONG_NUMBERS = frozenset({"-", "--", "–", "—", "..", "na", "n/a", "nan", "null"})
TRUTH = {"false": 0.0, "true": 1.0}
PROOFS = 5_000  # cells that settle a decimal mark; a later one that disagrees is refused

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))
_PLAIN = str.maketrans("−－．，", "--.,")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[ '’{group}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def tidy(cell: object) -> str:
    """A cell as text, without invisible characters or stray spaces."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else number_label(cell)
    return " ".join(unicodedata.normalize("NFC", str(cell)).translate(_INVISIBLE).split())


def number_label(value: float) -> str:
    """A number as a level: 2 and 2.0 are both `2`."""
    return str(int(value)) if value.is_integer() and abs(value) < 1e16 else repr(float(value))


@functools.lru_cache(maxsize=4096)  # the columns of a wide table have the same few levels
def to_number(text: str, decimal: str | None = ".") -> float:
    """The number that tidy text spells, or NaN. With no known decimal mark, `1,234` spells none."""
    text = text.translate(_PLAIN)
    if decimal is None and is_ambiguous(text):
        return math.nan
    for mark in decimal or ".,":
        if _NUMBER[mark].fullmatch(text):
            return float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return math.nan


def is_ambiguous(text: str) -> bool:
    """Whether the text is a number both with a decimal mark and with a thousands mark, as `1,234` is."""
    return bool(_EITHER_WAY.fullmatch(text))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that most of these cells prove, if any does."""
    proofs = (
        math.isnan(to_number(cell, ",")) - math.isnan(to_number(cell, "."))
        for cell in cells
        if "." in cell or "," in cell
    )
    lead = sum(islice(filter(None, proofs), PROOFS))
    return None if lead == 0 else "." if lead > 0 else ","


def level_key(label: str) -> str:
    """What is left of a level when case, spacing and Unicode forms are ignored."""
    return "".join(unicodedata.normalize("NFKC", label).casefold().split())


@functools.lru_cache(maxsize=65_536)
def name_key(name: str) -> str:
    """What is left of a column's name when case and the separators between words are ignored.

    Some separators carry meaning: `Q1_1` is not `Q11`, and REDCap's `sym____1` is choice −1, not `sym___1`.
    """
    text = re.sub(r"[ .]+", "_", unicodedata.normalize("NFKC", tidy(name)).casefold().strip(" ."))
    return re.sub(r"(?<=[^_\d])_(?=[^_])|(?<=\d)_(?=[^_\d])", "", text)


def matching(name: str, names: Collection[str]) -> list[str]:
    """The names that mean `name`: itself if it is there, or else those that differ in case and spacing."""
    if name in names:
        return [name]
    key = name_key(name)
    return [other for other in names if name_key(other) == key]
