"""A site's part of a sum as words, and the total from the sum of all sites' words.

A table's numbers are exact to 2⁻¹²⁸. A model's arrays take one word of their own width for each value, on a
step that the analyst chooses for each array from the sum of the sites' largest values. Compressed
values are whole numbers already, and take their own bits and those that the sum can carry over.
"""

import enum
import math
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

from fedkeel.exchange.integers import Integers, is_integers, wrapped
from fedkeel.privacy import counts, words
from fedkeel.vector import Array

FIRST_CELLS = 256
LEAST_STEPPED = 32
"""A shorter array is cheap enough to send exactly."""
GROWTH_BITS, SHRINKAGE_BITS = 3, 6
"""By how much an array may grow or shrink between two exchanges before its step must be chosen again."""


class Flaw(enum.Enum):
    """Why a site sent noise in place of its reply. Zeros would give the analyst the sum without that site."""

    NOT_FINITE = "a site replied with a value that is not finite"
    STEEP = "the sites held back their sums, as the model is so steep that one patient would carry them"
    UNSURE = "a site has too few rows to tell by itself whether the model is too steep"


class Garbled(Exception):
    def __str__(self) -> str:
        return "the masks did not cancel, so a message was altered or the sites were sent different requests"


class Slot(NamedTuple):
    """How one leaf of a reply is held. It is the same at every site."""

    kind: str  # wide, exact, narrow, words, counts or stepped
    shape: tuple[int, ...]
    dtype: str = ""  # empty where the total is a whole number or a float64, as the sites' values decide
    bits: tuple[int, int] = (0, 0)  # of a narrow value, and of its word


class Share(NamedTuple):
    template: Any
    """The reply, with a `Slot` for each leaf."""
    words: list[Array]

    @property
    def slots(self) -> list[Slot]:
        return jax.tree.leaves(self.template, is_leaf=_is_slot)

    def plus(self, other: "Share") -> "Share":
        return self._replace(words=list(map(words.add, self.words, other.words)))

    def narrowed(self) -> "Share":
        """Without the bits that no total reaches. Those that are left stay masked, and still cancel."""
        sent = list(self.words)
        for place, slot in enumerate((slot for slot in self.slots if slot.kind == "narrow"), start=3):
            sent[place] = Integers(wrapped(sent[place], slot.bits[1]), slot.bits[1])
        return self._replace(words=sent)


class Total(NamedTuple):
    value: Any
    """NaN throughout if there is a flaw, and None if the steps did not suit the arrays."""
    flaw: Flaw | None
    steps: list[int]
    """The exponent of the step that would suit each array best."""


def to_share(
    reply: Any,
    *,
    steps: Sequence[int] | None = None,
    cells: int = FIRST_CELLS,
    flaw: Flaw | None = None,
    addends: int = 1,
) -> Share:
    """Without `steps` all is exact. With too few of them, only the arrays' sizes are added.

    `addends` counts the hospitals in the whole sum.
    """
    template = jax.tree.map(
        lambda leaf: _slot(leaf, steps is not None, cells, addends), reply, is_leaf=is_integers
    )
    held = list(zip(Share(template, []).slots, jax.tree.leaves(reply, is_leaf=is_integers), strict=True))

    def of_kind(kind: str) -> list[Any]:
        return [leaf for slot, leaf in held if slot.kind == kind]

    arrays, numbers = [np.asarray(leaf) for leaf in of_kind("stepped")], list(map(np.ravel, of_kind("wide")))
    sizes = [float(np.maximum(array.max(), -array.min())) for array in arrays]
    inexact = [leaf.dtype.kind not in "biu" for leaf in numbers]
    wide = np.concatenate([sizes, inexact, *numbers], dtype=float)
    exact = [value for leaf in of_kind("exact") for value in np.ravel(leaf)]
    limit = words.largest(words.EXACT_LIMBS)  # no comparison with NaN holds
    if not (np.all(abs(wide) < words.largest(words.WIDE_LIMBS)) and all(abs(v) < limit for v in exact)):
        flaw = flaw or Flaw.NOT_FINITE
    if flaw:
        wide, exact = np.zeros_like(wide), [0] * len(exact)
    parts = [words.from_floats(wide), words.from_fractions(map(Fraction, exact))]
    parts += [np.ravel(leaf.values).astype(np.uint32) for leaf in of_kind("narrow")]
    parts += map(np.ravel, of_kind("words"))
    parts += [counts.to_table(leaf, cells).ravel() for leaf in of_kind("counts")]
    if steps is not None and len(steps) == len(arrays):
        parts += map(_on_step, arrays, steps)
    if flaw:
        parts = [np.frombuffer(secrets.token_bytes(p.nbytes), p.dtype).reshape(p.shape) for p in parts]
    # The first word must sum to zero, which shows that the masks cancelled. A flaw's word is random, so
    # that the sum does not count the sites that have it.
    marks = (secrets.randbits(64) * (flaw is each) for each in Flaw)
    return Share(template, [np.array([0, *marks], np.uint64), *parts])


def from_share(total: Share, steps: Sequence[int] = ()) -> Total:
    """Raises `Garbled`, or `counts.Overfull` where the sum must be repeated with more cells."""
    (check, *flawed), wide, exact, *others = total.words
    if check:
        raise Garbled
    structure = jax.tree.structure(total.template, is_leaf=_is_slot)
    if flaw := next((each for each, sites in zip(Flaw, flawed, strict=True) if sites), None):
        unknown = [np.full(slot.shape, np.nan, slot.dtype or float)[()] for slot in total.slots]
        return Total(jax.tree.unflatten(structure, unknown), flaw, list(steps))

    slots = {kind: [slot for slot in total.slots if slot.kind == kind] for kind in _KINDS}
    lengths = [len(slots["stepped"]), len(slots["wide"]), *(math.prod(s.shape) for s in slots["wide"])]
    sizes, inexact, *numbers = np.split(words.to_floats(wide), np.cumsum(lengths)[:-1])
    best = [_best_step(size, slot) for size, slot in zip(sizes, slots["stepped"], strict=True)]
    if len(steps) != len(best) or not all(map(_suits, steps, best, sizes)):
        return Total(None, None, best)
    narrow, others = others[: len(slots["narrow"])], others[len(slots["narrow"]) :]
    modular, others = others[: len(slots["words"])], others[len(slots["words"]) :]
    tables, arrays = others[: len(slots["counts"])], others[len(slots["counts"]) :]
    leaves: dict[str, Iterator[Any]] = {
        "wide": map(_number, numbers, inexact, slots["wide"]),
        "exact": _fractions(words.to_fractions(exact), slots["exact"]),
        "narrow": map(_integers, narrow, slots["narrow"]),
        "words": (array.reshape(slot.shape) for array, slot in zip(modular, slots["words"], strict=True)),
        "counts": (counts.from_table(table.reshape(-1, 1 + counts.WORDS)) for table in tables),
        "stepped": map(_off_step, arrays, steps, slots["stepped"]),
    }
    value = jax.tree.unflatten(structure, [next(leaves[slot.kind]) for slot in total.slots])
    return Total(
        value, None, [new if size else old for old, new, size in zip(steps, best, sizes, strict=True)]
    )


_KINDS = ("wide", "exact", "narrow", "words", "counts", "stepped")


def _is_slot(node: Any) -> bool:
    return isinstance(node, Slot)


def _slot(leaf: Any, stepped: bool, cells: int, addends: int) -> Slot:
    if isinstance(leaf, Integers):
        return Slot("narrow", leaf.shape, bits=(leaf.bits, leaf.bits + (addends - 1).bit_length()))
    if isinstance(leaf, Counter):
        return Slot("counts", (cells,))
    array = np.asarray(leaf)
    if array.dtype == object:
        return Slot("exact", array.shape)
    if array.dtype == np.uint64:  # these add modulo 2⁶⁴ as they are
        return Slot("words", array.shape)
    whole = array.dtype.kind in "biu"
    if stepped and not whole and array.size >= LEAST_STEPPED:
        return Slot("stepped", array.shape, array.dtype.name)
    return Slot("wide", array.shape, "" if whole or array.dtype == float else array.dtype.name)


def _number(values: np.ndarray, inexact: float, slot: Slot) -> Any:
    return values.astype(slot.dtype or (float if inexact else np.int64)).reshape(slot.shape)[()]


def _integers(total: Integers, slot: Slot) -> Integers:
    return Integers(wrapped(total.values, total.bits).reshape(slot.shape), slot.bits[0])


def _fractions(values: list[Fraction], slots: Iterable[Slot]) -> Iterator[Any]:
    remaining = iter(values)
    for slot in slots:
        yield np.fromiter(remaining, object, math.prod(slot.shape)).reshape(slot.shape)[()]


def _word_bytes(dtype: Any) -> int:
    return max(np.dtype(dtype).itemsize, 4)


def _best_step(size: float, slot: Slot) -> int:
    """No site's value, and no total, is larger than `size`, which is the sum of the sites' largest."""
    return math.frexp(size)[1] + GROWTH_BITS - (8 * _word_bytes(slot.dtype) - 2)


def _suits(step: int, best: int, size: float) -> bool:
    return not size or -GROWTH_BITS <= step - best <= SHRINKAGE_BITS


def _on_step(array: np.ndarray, step: int) -> np.ndarray:
    width = _word_bytes(array.dtype)
    with np.errstate(all="ignore"):  # on a step that is too fine, which the analyst sees from the sizes
        scaled = np.ldexp(array.ravel().astype(f"f{width}", copy=False), -step)
        return np.rint(scaled, out=scaled).astype(f"i{width}").view(f"u{width}")


def _off_step(array: np.ndarray, step: int, slot: Slot) -> np.ndarray:
    values = array.view(f"i{array.itemsize}").astype(f"f{array.itemsize}")
    return np.ldexp(values, step, out=values).astype(slot.dtype, copy=False).reshape(slot.shape)
