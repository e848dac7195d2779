"""The history of a run, and what is worked out from the server's models alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedkeel.engines.rounds import RoundBlock
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.vector import as_float

Row = dict[str, Any]
PIECE = 2**15


class RunningSums(NamedTuple):
    """What is kept of the flat server models so far."""

    last: np.ndarray
    move: np.ndarray
    total: np.ndarray
    """The sum of the models after each round."""

    @classmethod
    def at(cls, start: np.ndarray) -> RunningSums:
        zero = np.zeros_like(start)
        return cls(start, zero, zero if start.dtype == object else zero.astype(float))


class BlockRows:
    """The rows for a block of rounds. Their bits do not depend on how the run was cut into blocks."""

    def __init__(self, sums: RunningSums, done: int, block: RoundBlock) -> None:
        self.models, self.done = block.models, done
        self.moves = self.models - _shifted(sums.last, self.models)
        self._total = sums.total

        before = _shifted(sums.move, self.moves)
        lengths, earlier = np.sqrt(_dots(self.moves, self.moves)), np.sqrt(_dots(before, before))
        cosines = _dots(self.moves, before) / (lengths * earlier)
        lines = zip(block.observed, block.ledgers, lengths.tolist(), cosines.tolist(), strict=True)
        self.rows: list[Row] = [
            {"round": number, **_plain(observed), "move": length, "move_cosine": cosine, **ledger._asdict()}
            for number, (observed, ledger, length, cosine) in enumerate(lines, done + 1)
        ]

    @functools.cached_property
    def totals(self) -> np.ndarray:
        totals, total = np.empty(self.models.shape, self._total.dtype), self._total
        for model, line in zip(self.models, totals, strict=True):
            total = np.add(total, model, out=line)
        return totals

    def averages(self, lines: list[int]) -> np.ndarray:
        counts = (self.done + 1 + np.array(lines)).astype(self.totals.dtype)
        return (self.totals[lines] / counts[:, None]).astype(self.models.dtype)

    def sums(self, line: int) -> RunningSums:
        """It uses up the earlier sums. A block of one round may be of a large model, so it adds in place."""
        in_place = len(self.models) == 1
        total = np.add(self._total, self.models[0], out=self._total) if in_place else self.totals[line]
        return RunningSums(self.models[line], self.moves[line], total)


def mean(total: np.ndarray, count: int, like: np.ndarray) -> np.ndarray:
    """The average of `count` models, in the type of the last, `like`. Of none, it is that one."""
    return np.divide(total, count, out=np.empty_like(like), casting="unsafe") if count else like.copy()


def first_row() -> Row:
    return {"round": 0, **Ledger()._asdict()}


def wants_result(callback: Callable[..., Any]) -> bool:
    try:
        return "result" in list(inspect.signature(callback).parameters)[2:]
    except ValueError:  # a built-in function has no signature
        return False


def from_callback(returned: Any, row: Row) -> Row:
    """The columns that a callback adds to `row`. It may hand back the row itself with them."""
    added = {}
    for name, value in returned.items() if isinstance(returned, Mapping) else ():
        if name not in row:
            added[name] = value.tolist() if hasattr(value, "tolist") else value
        elif value is not row[name]:
            raise InputError(f"the callback returned {name!r}, a column of the run's own; use another name")
    return added


def _shifted(first: np.ndarray, lines: np.ndarray) -> np.ndarray:
    return first[None] if len(lines) == 1 else np.concatenate([first[None], lines[:-1]])


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == object:
        return np.array([as_float(value) for value in (a * b).sum(axis=1)])
    if a.shape[1] <= PIECE:
        return (a * b).sum(axis=1).astype(float)
    # With no array of products, and in pieces, since one long sum in float32 would lose digits.
    pieces = [slice(start, start + PIECE) for start in range(0, a.shape[1], PIECE)]
    lines = zip(a, b, strict=True)
    return np.array([sum(float(np.einsum("i,i", u[piece], v[piece])) for piece in pieces) for u, v in lines])


def _plain(observed: Row) -> Row:
    """Python's own numbers, so that a history holds no arrays and no fractions."""

    def plain(value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return value if value is None or isinstance(value, float | int | str) else as_float(value)

    return {name: value if type(value) is float else plain(value) for name, value in observed.items()}
