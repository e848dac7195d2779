"""Randomness as a pure function of (seed, round, exchange, client), the same in NumPy and in a trace.

Nothing here has state, so a site needs only its key to draw the batches that a simulation would,
and many rounds can be compiled into one call.
"""

import math
from typing import Any

import jax
import numpy as np

from fedkeel.vector import namespace

# Two rows keep their distance with probability 2**-SHUFFLE_ROUNDS.
SHUFFLE_ROUNDS = 12
_GOLDEN = np.uint32(0x9E3779B9)
_DROPOUT = 2**31  # far from the numbers that exchanges and methods fold into a round's key


def _scramble(h: Any) -> Any:
    """MurmurHash3's finaliser: a bijection of 32-bit words in which every bit affects every other."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


def seed_key(seed: int) -> np.uint32:
    return np.random.SeedSequence(seed).generate_state(1)[0]


def fold(key: Any, number: Any) -> Any:
    """A new 32-bit key from `key` and a whole number, or an array of them."""
    xp = namespace(key, number)
    with np.errstate(over="ignore"):
        return _scramble(
            xp.asarray(key, np.uint32) + _scramble(xp.asarray(number).astype(np.uint32) + _GOLDEN)
        )


def below(key: Any, count: Any) -> Any:
    """A whole number in [0, count), from one rounded product, which every engine computes alike."""
    xp = namespace(key, count)
    uniform = (key >> 8).astype(np.float32) * np.float32(2.0**-24)
    return xp.minimum((uniform * xp.asarray(count, np.float32)).astype(np.int32), count - 1)


def coins(key: Any, shape: tuple[int, ...], chance: float = 0.5) -> Any:
    """An array of independent draws, each True with this chance."""
    bits = fold(key, namespace(key).arange(math.prod(shape), dtype=np.uint32))
    return (bits >> 8 < round(chance * 2**24)).reshape(shape)


def shuffled(key: Any, rows: Any, positions: Any) -> Any:
    """The rows at `positions` of an endless stream that holds each row once per epoch, in a new order.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). It finds any position's row
    without building the permutation, so a batch costs its own size, whatever the client's.
    """
    xp = namespace(key, rows, positions)
    rows = xp.asarray(rows, np.int32)
    epoch = positions // rows

    def swap_or_not(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, row = carry
        state = _scramble(state + _GOLDEN)
        partner = below(state, rows) - row
        partner = xp.where(partner < 0, partner + rows, partner)
        coin = _scramble(state ^ xp.maximum(row, partner).astype(np.uint32)) >> 31
        return state, xp.where(coin == 1, partner, row)

    carry = fold(key, epoch), (positions - epoch * rows).astype(np.int32)
    if xp is not np:
        return jax.lax.fori_loop(0, SHUFFLE_ROUNDS, swap_or_not, carry)[1]
    for turn in range(SHUFFLE_ROUNDS):
        carry = swap_or_not(turn, carry)
    return carry[1]


def cohort(seed: int, round_: int, clients: int, size: int) -> np.ndarray:
    """The clients that take part in a round, in increasing order."""
    return np.sort(np.random.default_rng([seed, round_]).choice(clients, size, replace=False, shuffle=False))


def replying(seed: int, round_: int, drawn: np.ndarray, dropout: float) -> np.ndarray:
    """Those of the drawn clients that reply. Whether one does never depends on who else was drawn."""
    key = fold(fold(seed_key(seed), round_), _DROPOUT)
    return drawn[fold(key, drawn) >> 8 >= round(dropout * 2**24)]
