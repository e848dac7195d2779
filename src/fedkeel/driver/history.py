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
from fedkeel.exchange.spill import PIECE, pieces, spilled
from fedkeel.vector import as_float

Row = dict[str, Any]


class RunningSums(NamedTuple):
    """What is kept of the flat server models so far."""

    last: np.ndarray
    move: np.ndarray
    total: np.ndarray
    """The sum of the models after each round."""

    @classmethod
    def at(cls, start: np.ndarray) -> RunningSums:
        total_type = object if start.dtype == object else float
        return cls(start, np.zeros(start.shape, start.dtype), np.zeros(start.shape, total_type))

    def spilled(self) -> RunningSums:
        return self._replace(move=spilled(self.move), total=spilled(self.total))


class BlockRows:
    """The rows for a block of rounds. Their bits do not depend on how the run was cut into blocks."""

    def __init__(self, sums: RunningSums, done: int, block: RoundBlock) -> None:
        self.models, self.done = block.models, done
        self._total = sums.total
        self.moves: list[np.ndarray] | np.ndarray
        if len(self.models) == 1 and len(sums.move) > PIECE and sums.move.dtype != object:
            self.moves, dots = [sums.move], _moved_in_place(sums, self.models[0])
        else:
            moves = self.moves = self.models - _shifted(sums.last, self.models)
            before = _shifted(sums.move, moves)
            dots = [_dots(moves, moves), _dots(before, before), _dots(moves, before)]
        lengths, earlier = np.sqrt(dots[0]), np.sqrt(dots[1])
        cosines = dots[2] / (lengths * earlier)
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
        if len(self.models) == 1:  # it may be large, and the sum is twice as wide
            average = np.empty_like(self.models)
            for piece in pieces(self._total):
                average[0, piece] = (self._total[piece] + self.models[0, piece]) / (self.done + 1)
            return average
        counts = (self.done + 1 + np.array(lines)).astype(self.totals.dtype)
        return (self.totals[lines] / counts[:, None]).astype(self.models.dtype)

    def sums(self, line: int) -> RunningSums:
        """It uses up the earlier sums. A block of one round may be of a large model, so it adds in place."""
        if len(self.models) > 1:
            return RunningSums(self.models[line], self.moves[line], self.totals[line])
        for piece in pieces(self._total):
            self._total[piece] += self.models[0, piece]
        return RunningSums(self.models[0], self.moves[0], self._total)


def mean(total: np.ndarray, count: int, like: np.ndarray) -> np.ndarray:
    """The average of `count` models, in the type of the last, `like`. Of none, it is that one."""
    average = like.copy()
    for piece in pieces(total) if count else ():
        average[piece] = total[piece] / count
    return average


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


def _moved_in_place(sums: RunningSums, model: np.ndarray) -> list[np.ndarray]:
    """Put the new move in place of the last, and give new·new, last·last and new·last as `_dots` would."""
    dots = []
    for piece in pieces(sums.move):
        new, last = model[piece] - sums.last[piece], sums.move[piece]
        dots.append([float(np.einsum("i,i", a, b)) for a, b in ((new, new), (last, last), (new, last))])
        last[:] = new
    return [np.array([sum(parts)]) for parts in zip(*dots, strict=True)]


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == object:
        return np.array([as_float(value) for value in (a * b).sum(axis=1)])
    if a.shape[1] <= PIECE:
        return (a * b).sum(axis=1).astype(float)
    # With no array of products, and in pieces, since one long sum in float32 would lose digits.
    lines = zip(a, b, strict=True)
    return np.array(
        [sum(float(np.einsum("i,i", u[piece], v[piece])) for piece in pieces(u)) for u, v in lines]
    )


def _plain(observed: Row) -> Row:
    """Python's own numbers, so that a history holds no arrays and no fractions."""

    def plain(value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return value if value is None or isinstance(value, float | int | str) else as_float(value)

    return {name: value if type(value) is float else plain(value) for name, value in observed.items()}
