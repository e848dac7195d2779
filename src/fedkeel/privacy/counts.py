"""Counts by key as an array that adds up: an invertible Bloom table (Goodrich and Mitzenmacher, 2011).

The sum of the sites' tables depends only on the pooled counts, so it does not show who holds a key.
"""

import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

PLACES = 4
"""Each piece of a key is added to one cell in each of this many parts of the table."""
NAME_BYTES, PLACE_BYTES, TEXT_BYTES, CHECK_BYTES = 12, 4, 40, 8
WORDS = (NAME_BYTES + PLACE_BYTES + TEXT_BYTES + CHECK_BYTES) // 4
"""A piece has 32 bits in each 64-bit word, so that its multiple by a count under 2³² does not wrap."""
_JSON = json.JSONEncoder(separators=(",", ":"), default=lambda scalar: scalar.item(), check_circular=False)


class Overfull(Exception):
    """The table has too few cells for the keys in it."""


class Keyed(Counter[Any]):
    """Counts that no longer change, so that tables of several sizes need their keys hashed only once."""

    @functools.cached_property
    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """For each piece, what it adds to a cell, and the hashes that choose its cells."""
        pieces = [(piece, count) for key, count in self.items() if count for piece in _pieces(key)]
        words = np.frombuffer(b"".join(piece for piece, _ in pieces), "<u4").reshape(-1, WORDS)
        multiples = np.array([count for _, count in pieces], np.uint64)[:, None]
        return np.hstack([multiples, multiples * words]), _hashes(piece for piece, _ in pieces)


def to_table(counts: Counter[Any], cells: int) -> np.ndarray:
    """Keys are text, numbers, None or tuples of these, and counts are whole and not negative."""
    lines, hashes = (counts if isinstance(counts, Keyed) else Keyed(counts)).lines
    return _added(lines, _cells_of(hashes, cells), cells)


def from_table(table: np.ndarray) -> Counter[Any]:
    """The counts, in the order of their keys' text. A cell with one piece gives it, and frees others."""
    table, changed = table.copy(), np.arange(len(table))
    found: dict[bytes, int] = {}
    while (lone := _lone_pieces(table[changed])).keys() - found.keys():
        cells = _cells_of(_hashes(lone), len(table))
        counts = np.array(list(lone.values()), np.uint64)[:, None]
        words = np.frombuffer(b"".join(lone), "<u4").reshape(-1, WORDS)
        changed, places = np.unique(cells, return_inverse=True)
        table[changed] -= _added(
            np.hstack([counts, counts * words]), places.reshape(cells.shape), len(changed)
        )
        found |= lone
    if table.any():
        raise Overfull
    texts = {}
    for _, group in itertools.groupby(sorted(found), lambda piece: piece[:NAME_BYTES]):
        pieces = list(group)
        texts[b"".join([piece[NAME_BYTES + PLACE_BYTES : -CHECK_BYTES] for piece in pieces])] = found[
            pieces[0]
        ]
    return Counter({_key(json.loads(text.decode())): texts[text] for text in sorted(texts)})


def _lone_pieces(cells: np.ndarray) -> dict[bytes, int]:
    """Those of these cells that hold one piece, each with its count."""
    cells = cells[cells[:, 0] > 0]
    words, rests = np.divmod(cells[:, 1:], cells[:, :1])
    whole = ~rests.any(axis=1)
    pieces = words[whole].astype("<u4").view(f"V{4 * WORDS}").ravel().tolist()
    counts = dict(zip(pieces, cells[whole, 0].tolist(), strict=True))
    return {piece: count for piece, count in counts.items() if _checked(piece[:-CHECK_BYTES]) == piece}


def _added(lines: np.ndarray, places: np.ndarray, cells: int) -> np.ndarray:
    """A table in which each line has been added at each of its places."""
    table = np.zeros((1 + WORDS, cells), np.uint64)
    for sums, words in zip(table, lines.T, strict=True):  # NumPy is quick at this only in one dimension
        np.add.at(sums, places.ravel(), np.repeat(words, PLACES))
    return np.ascontiguousarray(table.T)


def _pieces(key: Hashable) -> Iterator[bytes]:
    text = _JSON.encode(key).encode()
    name = hashlib.sha256(text).digest()[:NAME_BYTES]
    for start in range(0, len(text), TEXT_BYTES):
        part = text[start : start + TEXT_BYTES].ljust(TEXT_BYTES)
        yield _checked(name + start.to_bytes(PLACE_BYTES, "big") + part)


def _checked(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()[:CHECK_BYTES]


def _hashes(pieces: Iterable[bytes]) -> np.ndarray:
    digests = b"".join([hashlib.sha256(piece).digest() for piece in pieces])
    return np.frombuffer(digests, ">u4").reshape(-1, 8)[:, :PLACES].astype(np.int64)


def _cells_of(hashes: np.ndarray, cells: int) -> np.ndarray:
    part = cells // PLACES
    return hashes % part + part * np.arange(PLACES)


def _key(value: Any) -> Hashable:
    return tuple([_key(v) if type(v) is list else v for v in value]) if type(value) is list else value
