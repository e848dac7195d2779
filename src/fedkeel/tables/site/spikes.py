"""Missing values written as numbers: a spike at a usual code, far outside the rest of its column."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import pandas as pd

from fedkeel.tables.counts import Counts, joined, parted, summed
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


def count_spikes(
    values: np.ndarray, node: str, sites: np.ndarray, sizes: Sequence[int]
) -> tuple[Counts, np.ndarray]:
    """A node's counts of one column, and the power sums of the values that are no code.

    `sites` has each value's site, and `sizes` the number of values of each site.
    """
    low, high = values.min(), values.max()
    hits = {code: values == code for code in CODES[(low <= CODES) & (high >= CODES)]}
    at = {(node, int(code)): count for code, hit in hits.items() if (count := int(np.count_nonzero(hit)))}
    rest = values[~np.any(list(hits.values()), axis=0)] if at else values
    below = [
        0 if edge <= low else len(rest) if edge > high else np.count_nonzero(rest < edge) for edge in BANDS
    ]
    # The first rows nearly always settle both questions, which saves two passes over a long column.
    whole = all((part == np.rint(part)).all() for part in (rest[:100], rest))
    variety = VARIED if len(set(rest[:100].tolist())) >= VARIED else min(len(pd.unique(rest)), VARIED)
    zeros = np.bincount(sites[hits[0]] if (node, 0) in at else sites[:0], minlength=len(sizes))
    patchy = any(count in (0, size) for count, size in zip(zeros, sizes, strict=True) if size >= MANY)
    traits = {
        "nodes": 1,
        "fractions": not whole,
        "variety": variety,
        "varied": variety == VARIED,
        "patchy": patchy,
    }
    counts = joined({"at": at, "bands": dict(enumerate(np.diff(np.array(below)).tolist())), "traits": traits})
    return counts, Moments.of(rest).power_sums()


def find_spike(
    column: str, counted: Counts, sums: np.ndarray, study: Study, figures: bool, counts: bool = True
) -> str:
    """The advice on a spike that the analyst has neither declared nor accepted, if the column has one.

    With `figures` it quotes moments, and `counts` if those are wanted too. Without, it tells only the code.
    """
    parts = parted(counted)
    rows_at, traits = summed((code, rows) for (_, code), rows in parts["at"].items()), parts["traits"]
    if not rows_at:
        return ""
    bands = np.array([parts["bands"][band] for band in range(len(BANDS) - 1)])
    whole, varied = (
        not traits["fractions"],
        traits["varied"] or traits["variety"] >= 3 * VARIED + traits["nodes"],
    )
    # From the outermost code inwards, so that one spike cannot hide another by widening the rest.
    for code in sorted(rows_at, key=abs, reverse=True):
        others = {other: n for other, n in rows_at.items() if other != code and not _is_sibling(other, code)}
        inner = [Fraction(sum(n * other**power for other, n in others.items())) for power in range(3)]
        rest = Moments.from_power_sums(sums + np.array(inner, object))
        if not _is_spike(code, rows_at[code], _neighbours(code, bands, others, whole), rest, bool(varied)):
            continue
        if code == 0 and not traits["patchy"] and _means_none(rows_at[code], rest, whole):
            continue
        if study.accepts(column, str(code)):
            del rows_at[code]
            continue
        where = listing([f"{rows:,} in {node}" for (node, at), rows in parts["at"].items() if at == code])
        many = (
            f"{rows_at[code]:,} rows" + f" ({where})" * (traits["nodes"] > 1)
            if figures and counts
            else "some rows"
        )
        moments = f" (mean {rest.mean:.4g}, standard deviation {rest.deviation():.3g})"
        return (
            f"column {column} is {code} in {many}, far from its other values{moments * figures}. "
            f"If {code} stands for missing, add --missing {column}={code}; "
            f"if it is a real value, add --accept {column}={code}"
        )
    return ""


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
