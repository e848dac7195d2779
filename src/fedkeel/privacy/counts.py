"""Counts by key as an array that adds up: an invertible Bloom table (Goodrich and Mitzenmacher, 2011).

The sum of the sites' tables depends only on the pooled counts, so it does not show who holds a key.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

PLACES = 4
"""Each piece of a key is added to one cell in each of this many parts of the table."""
NAME_BYTES, PLACE_BYTES, TEXT_BYTES, CHECK_BYTES = 12, 4, 40, 8
WORDS = (NAME_BYTES + PLACE_BYTES + TEXT_BYTES + CHECK_BYTES) // 4
"""A piece has 32 bits in each 64-bit word, so that its multiple by a count under 2³² does not wrap."""


class Overfull(Exception):
    """The table has too few cells for the keys in it."""


def to_table(counts: Counter[Any], cells: int) -> np.ndarray:
    """Keys are text, numbers, None or tuples of these, and counts are whole and not negative."""
    table = np.zeros((cells, 1 + WORDS), np.uint64)
    pieces = [(piece, count) for key, count in counts.items() if count for piece in _pieces(key)]
    if pieces:
        words = np.frombuffer(b"".join(piece for piece, _ in pieces), "<u4").reshape(-1, WORDS)
        multiples = np.array([count for _, count in pieces], np.uint64)[:, None]
        rows = np.hstack([multiples, multiples * words])
        np.add.at(table, np.array([_cells_of(piece, cells) for piece, _ in pieces]), rows[:, None])
    return table


def from_table(table: np.ndarray) -> Counter[Any]:
    """The counts, in the order of their keys' text. A cell with one piece gives it, and frees others."""
    table, waiting = table.copy(), np.flatnonzero(table[:, 0]).tolist()
    found: defaultdict[bytes, list[tuple[bytes, int]]] = defaultdict(list)
    while waiting:
        row = table[waiting.pop()].copy()
        if not row[0] or (row[1:] % row[0]).any():
            continue
        piece = (row[1:] // row[0]).astype("<u4").tobytes()
        if _checked(piece[:-CHECK_BYTES]) == piece:
            cells = _cells_of(piece, len(table))
            table[cells] -= row
            waiting += cells
            found[piece[:NAME_BYTES]].append((piece[NAME_BYTES:-CHECK_BYTES], int(row[0])))
    if table.any():
        raise Overfull
    texts = {b"".join(p[PLACE_BYTES:] for p, _ in sorted(parts)): parts[0][1] for parts in found.values()}
    return Counter({_key(json.loads(text)): texts[text] for text in sorted(texts)})


def _pieces(key: Hashable) -> Iterator[bytes]:
    text = json.dumps(key, separators=(",", ":"), default=lambda scalar: scalar.item()).encode()
    name = hashlib.sha256(text).digest()[:NAME_BYTES]
    for start in range(0, len(text), TEXT_BYTES):
        part = text[start : start + TEXT_BYTES].ljust(TEXT_BYTES)
        yield _checked(name + start.to_bytes(PLACE_BYTES, "big") + part)


def _checked(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()[:CHECK_BYTES]


def _cells_of(piece: bytes, cells: int) -> list[int]:
    digest, part = hashlib.sha256(piece).digest(), cells // PLACES
    return [i * part + int.from_bytes(digest[4 * i : 4 * i + 4]) % part for i in range(PLACES)]


def _key(value: Any) -> Hashable:
    return tuple(map(_key, value)) if isinstance(value, list) else value
