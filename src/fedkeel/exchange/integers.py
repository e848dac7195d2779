"""Whole numbers that take only a few bits each on a network."""

import math
from dataclasses import dataclass, field

import jax
import numpy as np

from fedkeel.vector import Array

CHUNK = 2**20  # values packed at a time, since each bit takes a byte on the way


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integers:
    """Signed values of `bits` bits. They are held as int32, so that engines add them like any array."""

    values: Array
    bits: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> tuple[np.dtype, int]:
        return self.values.dtype, self.bits

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.values.shape) * self.bits / 8)


def is_integers(node: object) -> bool:
    return isinstance(node, Integers)


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """The lowest `bits` of each value, end to end."""
    octets = np.ascontiguousarray(values, "<i4").reshape(-1, 1).view(np.uint8)
    if bits % 8 == 0:
        return octets[:, : bits // 8].ravel()
    chunks = np.split(octets, range(CHUNK, len(octets), CHUNK))
    lines = (np.unpackbits(chunk, axis=1, count=bits, bitorder="little") for chunk in chunks)
    return np.concatenate([np.packbits(line, bitorder="little") for line in lines])


def unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The inverse of `pack`, for values that fit."""
    if not 0 < bits <= 32 or packed.shape != (math.ceil(count * bits / 8),):
        raise ValueError("packed integers have the wrong length")
    octets = np.zeros((count, 4), np.uint8)
    for start in range(0, count, CHUNK):
        lines = octets[start : start + CHUNK, : math.ceil(bits / 8)]
        own = packed[start * bits // 8 : (start + CHUNK) * bits // 8]
        if bits % 8:
            own = np.unpackbits(own, count=len(lines) * bits, bitorder="little").reshape(-1, bits)
            own = np.packbits(own, axis=1, bitorder="little")
        lines[:] = own.reshape(lines.shape)
    return wrapped(octets.view("<i4")[:, 0], bits)


def wrapped(values: np.ndarray, bits: int) -> np.ndarray:
    """Each value modulo 2**bits, as the signed number of that width."""
    return (values.astype(np.int32) << (32 - bits)) >> (32 - bits)
