"""Missing values written as numbers: a spike at a usual code, far outside the rest of its column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.flow import listing
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.study import Study

_LARGE = (9, 77, 88, 98, 99, 777, 888, 998, 999, 8888, 9998, 9999, 99999, 999999)
CODES = np.array(sorted([0, -1, -7, -8, *_LARGE, *(-code for code in _LARGE)]), float)
# Other values are counted in bands round the codes, never sent.
# Up to 15, whole numbers are a count or a score.
BANDS = np.array(
    [-np.inf, -5e4, -5e3, -500, -50, -4, 0, 5.5, 15.5, 50, 150, 500, 1500, 5e3, 15e3, 5e4, np.inf]
)
MANY = 30  # rows, from which a site with no zero, or with nothing else, differs from one with many
VARIED = 10  # distinct values, from which a column is a measurement and not a set of codes


@dataclass(frozen=True)
class Spikes:
    """What a node says of one numeric column."""

    at: dict[str, int]  # rows at each usual code that occurs
    rest: Moments
    bands: tuple[int, ...]  # the other rows, by band
    whole: bool
    variety: int  # distinct other values, counted up to VARIED
    patchy: bool  # some site has only zeros, or none

    @classmethod
    def of(cls, values: np.ndarray, sites: np.ndarray, sizes: Sequence[int]) -> "Spikes":
        """`sites` has each value's site, and `sizes` the number of values of each site."""
        low, high = (values.min(), values.max()) if len(values) else (0, 0)
        hits = {code: values == code for code in CODES if low <= code <= high}
        at = {f"{code:.0f}": count for code, hit in hits.items() if (count := int(np.count_nonzero(hit)))}
        rest = values[~np.any(list(hits.values()), axis=0)] if at else values
        below = [
            0 if edge <= low else len(rest) if edge > high else np.count_nonzero(rest < edge)
            for edge in BANDS
        ]
        # The first rows nearly always settle both questions, which saves two passes over a long column.
        whole = all((part == np.rint(part)).all() for part in (rest[:100], rest))
        varied = any(len(pd.unique(part)) >= VARIED for part in (rest[:100], rest))
        variety = VARIED if varied else len(pd.unique(rest))
        zeros = np.bincount(sites[hits[0]] if "0" in at else sites[:0], minlength=len(sizes))
        patchy = any(count in (0, size) for count, size in zip(zeros, sizes, strict=True) if size >= MANY)
        return cls(at, Moments.of(rest), tuple(np.diff(np.array(below)).tolist()), whole, variety, patchy)


def check_spikes(column: str, by_node: Mapping[str, Spikes], study: Study, counted: bool = True) -> None:
    """Refuse the column if it has a spike that the analyst has neither declared nor accepted."""
    parts = list(by_node.values())
    counts = {float(code): sum(part.at.get(code, 0) for part in parts) for part in parts for code in part.at}
    bands = np.sum([part.bands for part in parts], axis=0)
    whole, variety = all(part.whole for part in parts), sum(part.variety for part in parts)
    varied = max(part.variety for part in parts) >= VARIED or variety >= 3 * VARIED + len(parts)
    # From the outermost code inwards, so that one spike cannot hide another by widening the rest.
    for code in sorted(counts, key=abs, reverse=True):
        family = [other for other in counts if other == code or _is_sibling(other, code)]
        inner = [Moments(n, other, (0.0,)) for other, n in counts.items() if other not in family]
        rest = Moments.pool([*(part.rest for part in parts), *inner])
        near = _neighbours(
            code, bands, {other: n for other, n in counts.items() if other not in family}, whole
        )
        label = f"{code:.0f}"
        if not _is_spike(code, counts[code], near, rest, varied):
            continue
        if code == 0 and not any(part.patchy for part in parts) and _means_none(counts[code], rest, whole):
            continue
        if study.accepts(column, label):
            del counts[code]
            continue
        where = listing(
            [f"{part.at[label]:,} in {node}" for node, part in by_node.items() if label in part.at]
        )
        many = (
            f"{counts[code]:,} rows" + (f" ({where})" if len(by_node) > 1 else "") if counted else "some rows"
        )
        raise InputError(
            f"column {column} is {label} in {many}, far from its other values "
            f"(mean {rest.mean:.4g}, standard deviation {rest.deviation():.3g}). "
            f"If {label} stands for missing, add --missing {column}={label}; "
            f"if it is a real value, add --accept {column}={label}"
        )


def _means_none(zeros: int, rest: Moments, whole: bool) -> bool:
    """Whether zeros that every site has are so many as to be an amount: no dose, or no days at home."""
    small_count = whole and rest.mean < 40
    return zeros / (zeros + rest.count) >= (0.1 if small_count else 1 / 3)


def _is_sibling(other: float, code: float) -> bool:
    """Codes come in sets, such as 77, 88 and 99, whose members are no evidence against one another."""
    return abs(code) > 1 and 0.7 < other / code < 1.3


def _neighbours(code: float, bands: np.ndarray, others: Mapping[float, int], whole: bool) -> int:
    """The rows whose values would make this code an ordinary member of the column."""
    if code == 0:
        low, high = -np.inf, 15.5 if whole else 0
    elif code < 0:
        low, high = -np.inf, 0 if code > -50 else BANDS[np.searchsorted(BANDS, code)]
    else:
        low, high = BANDS[np.searchsorted(BANDS, code) - 1], np.inf
    inside = (BANDS[:-1] >= low) & (BANDS[1:] <= high)
    return int(bands[inside].sum()) + sum(count for other, count in others.items() if low <= other < high)


def _is_spike(code: float, count: int, near: int, rest: Moments, varied: bool) -> bool:
    if rest.count < 10:
        return False
    distance, spread = abs(code - rest.mean), rest.deviation()
    if code in (0, -1):
        # A handful of zeros in a large trial moves nothing, and 0 and −1 are ordinary in scores and codes.
        enough = count >= max(3, rest.count / 200)
        return enough and varied and near < min(rest.count / 100, count / 3) and distance > 3 * spread
    if abs(code) >= 777:
        return near <= count / 10 and distance > 5 * spread and (count > 1 or distance > 20 * spread > 0)
    if code < 0:
        return count >= 2 and near == 0
    return count >= 3 and near <= count / 10 and distance > 5 * spread > 0
