"""The finest intervals of a number in which no count is small, found from pooled counts.

Sites count their values in fixed narrow bins, and add those counts in a sum that only they read. Bins are
then joined into cells, which end at round numbers. No request has a say in where, so asking again at a
neighbouring value shows nothing new.
"""

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedkeel.tables.counts import Counts

SIGNIFICANT, WHOLE_BELOW = 3, 1e5
"""Bins have three significant digits, but up to the second number they are no wider than 1, as days need."""

MANTISSA_BITS = 20
"""A weight is counted in units of a power of two. The counts of 4,096 sites then stay under 2³²."""


class Cell(NamedTuple):
    """The values above `low` and up to `high`, or the one value where those are equal."""

    low: float
    high: float
    amounts: np.ndarray
    """The rows, and then any other sums over them."""


def bins_of(
    values: np.ndarray, finest: int = -300, coarsest: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of each value's bin, within limits to its power of ten. A value on an edge is its own bin."""
    digits = np.floor(np.log10(np.where(values == 0, 1, np.abs(values)))) + 1 - SIGNIFICANT
    widest = np.where(values < WHOLE_BELOW, 0, digits) if coarsest is None else coarsest
    exponents = np.clip(digits, finest, widest)
    # Whole powers of ten are exact, so a decimal such as 0.3 comes back as it was read.
    times, over = 10.0 ** np.maximum(exponents, 0), 10.0 ** np.maximum(np.negative(exponents), 0)
    steps = values * over / times
    on_edge = np.abs(steps - np.rint(steps)) < 1e-7
    high = np.where(on_edge, np.rint(steps), np.ceil(steps))
    return (high - ~on_edge) * times / over + 0.0, high * times / over + 0.0


def count_bins(
    keys: Sequence[np.ndarray], low: np.ndarray, high: np.ndarray, *others: np.ndarray | None
) -> Counts:
    """By keys and bin: the rows, and the sums of their weights and any `others`, as whole counts."""
    order = np.lexsort([high, low, *keys[::-1]])
    columns = [np.asarray(column)[order] for column in (*keys, low, high)]
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    starts = np.flatnonzero(np.r_[True, changes][: len(order)])
    bins = list(zip(*(column[starts].tolist() for column in columns), strict=True))
    rows = np.diff(starts, append=len(order)).tolist()
    counts = Counter({(*each, 0, 0): count for each, count in zip(bins, rows, strict=True)})
    for place, amounts in enumerate(others, 1):
        if amounts is not None and bins:
            mantissas, exponents = np.frexp(np.add.reduceat(np.asarray(amounts, float)[order], starts))
            wholes = np.rint(np.ldexp(mantissas, MANTISSA_BITS)).astype(int).tolist()
            for each, exponent, whole in zip(bins, (exponents - MANTISSA_BITS).tolist(), wholes, strict=True):
                counts[*each, place, exponent] = whole
    return +counts


def bins_from(counts: Counts) -> dict[tuple[int, ...], list[Cell]]:
    """By keys, from a sum of `count_bins`. Where there were no weights, they are the rows."""
    bins = defaultdict[tuple[int, ...], dict[tuple[float, float], np.ndarray]](dict)
    weighted = any(key[-2] == 1 for key in counts)
    for (*keys, low, high, place, exponent), count in counts.items():
        amounts = bins[tuple(keys)].setdefault((low, high), np.zeros(3))
        amounts[place if weighted or place else slice(2)] += math.ldexp(count, exponent)
    return {keys: [Cell(*ends, amounts) for ends, amounts in own.items()] for keys, own in bins.items()}


def rounded_out(low: float, high: float) -> tuple[float, float]:
    """Round ends around these, which tell no end to better than half the distance between them."""
    if low == high:
        return low, high
    step = min(step for step in _steps(high - low)[:7] if step >= (high - low) / 2)
    return _multiple(math.floor(low / step - 1e-9), step), _multiple(math.ceil(high / step - 1e-9), step)


def safe_cells(
    bins: list[Cell], least: int, within: tuple[float, float], ranks: Sequence[float] | None = None
) -> list[Cell]:
    """Cells of at least `least` rows, unless there are fewer in all. `within` holds every value.

    Given `ranks`, in rows from the lowest, only the cells that hold one of them are as fine as they can be.
    """
    bins = sorted(bins, key=lambda each: (each.high, each.low))
    highs, amounts = [each.high for each in bins], np.array([each.amounts for each in bins], float)
    passed = [0, *itertools.accumulate(amounts[:, 0].tolist())]
    cells, waiting = [], [(0, len(bins), *within)]
    while waiting:
        first, end, low, high = waiting.pop()
        if ranks is not None and not any(passed[first] <= rank <= passed[end] for rank in ranks):
            cells.append(Cell(low, high, amounts[first:end].sum(axis=0)))
        elif (cut := _cut(highs, passed, first, end, least)) is None:
            cells += _joined(bins[first:end], amounts[first:end], low, high, least)
        else:
            middle = bisect.bisect_right(highs, cut)
            waiting += [(middle, end, cut, high), (first, middle, low, cut)]
    return cells


def _cut(highs: list[float], passed: list[float], first: int, end: int, least: int) -> float | None:
    """The roundest number that leaves `least` rows on each side, if as many lie within a step of it."""
    if passed[end] - passed[first] < 2 * least:
        return None
    lowest = highs[bisect.bisect_left(passed, passed[first] + least) - 1]
    beyond = highs[bisect.bisect_right(passed, passed[end] - least) - 1]
    if lowest >= beyond:
        return None
    for step in _steps(max(abs(lowest), abs(beyond)), (5, 1)):
        start = math.ceil(lowest / step - 1e-9)
        if not lowest <= _multiple(start, step) < beyond:
            continue
        for cut in itertools.takewhile(beyond.__gt__, (_multiple(n, step) for n in itertools.count(start))):
            near = [passed[bisect.bisect_right(highs, cut + way * step, first, end)] for way in (-1, 1)]
            if near[1] - near[0] >= least:
                return cut
        break
    return None


def _joined(bins: list[Cell], amounts: np.ndarray, low: float, high: float, least: int) -> list[Cell]:
    """Bins between which no cut is safe."""
    total, mode = amounts.sum(axis=0), int(amounts[:, 0].argmax())
    low = min(low, bins[0].low)
    if total[0] < least:
        return [Cell(low, high, total)]
    if len(bins) == 1:
        return [Cell(bins[0].low, bins[0].high, total)]
    # A common value stands apart from a few strays, to which it lends enough rows to hide among.
    if (kept := min(amounts[mode, 0], total[0] - least)) >= least:
        common = amounts[mode] / amounts[mode, 0] * kept
        common[0] = kept
        return [Cell(low, high, total - common), Cell(bins[mode].low, bins[mode].high, common)]
    ends = rounded_out(bins[0].low, bins[-1].high)
    return [Cell(max(low, ends[0]), min(high, ends[1]), total)]


def _steps(size: float, leading: tuple[int, ...] = (5, 2, 1)) -> tuple[float, ...]:
    """Round numbers, from above `size` down to the limit of precision."""
    return _steps_from(math.ceil(math.log10(size)), leading)


@functools.cache
def _steps_from(top: int, leading: tuple[int, ...]) -> tuple[float, ...]:
    return tuple(float(f"{digit}e{power}") for power in range(top, top - 14, -1) for digit in leading)


@functools.lru_cache(maxsize=2**14)
def _multiple(times: int, step: float) -> float:
    return float(f"{times * step:.14g}")
