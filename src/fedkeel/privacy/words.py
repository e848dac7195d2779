"""Numbers as words that add up modulo a power of two, so that a uniform mask hides them wholly.

A flat array holds one word for each number. In a matrix each row is one long number, in 32-bit limbs from
the lowest up, with the point in the middle.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from fedkeel.exchange.integers import Integers
from fedkeel.vector import Array

LIMB_BITS = 32
WIDE_LIMBS = 8
"""128 bits on each side of the point, which hold a table's sums at any sensible unit."""
EXACT_LIMBS = 72
"""The whole range of a float, for the power sums from which pooled moments follow without cancellation."""
_EXACT_POINT = EXACT_LIMBS * LIMB_BITS // 2
SPARE_BITS = 16
"""Left free at the top of a long number, for the sum over the sites and its sign."""


def largest(limbs: int) -> int:
    return 2 ** (limbs * LIMB_BITS // 2 - SPARE_BITS)


def carried(limbs: np.ndarray) -> np.ndarray:
    """Long numbers from signed 64-bit limbs, which are used up. Limbs summed apart would show more."""
    for place in range(limbs.shape[1] - 1):
        limbs[:, place + 1] += limbs[:, place] >> LIMB_BITS
    return limbs.astype(np.uint32)


def add(a: Array, b: Array) -> Array:
    if isinstance(a, Integers):
        return Integers(a.values + b.values, a.bits)
    return a + b if a.ndim == 1 else carried(a.astype(np.int64) + b)


def add_to(total: Array, part: Array) -> Array:
    """`add`, in the memory of `total` where that saves a copy of a model."""
    flat = isinstance(total, np.ndarray) and total.ndim == 1
    return np.add(total, part, out=total) if flat else add(total, part)


def _units() -> np.ndarray:
    return 2.0 ** (LIMB_BITS * (np.arange(WIDE_LIMBS) - WIDE_LIMBS // 2))


def from_floats(values: np.ndarray) -> np.ndarray:
    left, limbs = np.abs(values), np.empty((len(values), WIDE_LIMBS), np.int64, order="F")
    for place, unit in reversed(list(enumerate(_units()))):
        digit = np.floor(left / unit)
        left -= digit * unit
        limbs[:, place] = np.copysign(digit, values)
    return carried(limbs)


def to_floats(words: np.ndarray) -> np.ndarray:
    signs = np.where(words[:, -1] >> (LIMB_BITS - 1), -1, 1)
    sizes = carried(words * signs[:, None])
    return signs * sum(sizes[:, place] * unit for place, unit in enumerate(_units()))


def from_fractions(values: Iterable[Fraction]) -> np.ndarray:
    def whole(value: Fraction) -> int:
        units, rest = divmod(int(value.numerator) << _EXACT_POINT, int(value.denominator))
        return round(value * 2**_EXACT_POINT) if rest else units

    packed = b"".join(whole(value).to_bytes(4 * EXACT_LIMBS, "little", signed=True) for value in values)
    return np.frombuffer(packed, "<u4").reshape(-1, EXACT_LIMBS)


def to_fractions(words: np.ndarray) -> list[Fraction]:
    def fraction(units: int) -> Fraction:
        # Without the zeros at its end, which would make reducing it slow.
        zeros = min((units & -units).bit_length() - 1, _EXACT_POINT) if units else _EXACT_POINT
        return Fraction(units >> zeros, 1 << _EXACT_POINT - zeros)

    rows = np.ascontiguousarray(words, "<u4").view(f"V{4 * EXACT_LIMBS}").ravel().tolist()
    return [fraction(int.from_bytes(row, "little", signed=True)) for row in rows]
