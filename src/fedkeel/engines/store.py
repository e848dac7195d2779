"""The clients' rows on the device, laid out so that any client is reached by its index."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem

_ALIGNMENT = 64  # XLA's CPU client then uses the buffer as it is, without a copy
STREAMED_SHARE = 1 / 20
STREAMED_BYTES = 2**25
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Store:
    """One block of rows per client, end to end and unpadded. A site indexes only its own block."""

    objective: Objective
    blocks: Any
    starts: Any
    rows: Any
    weights: Any
    fewest: int = field(metadata=_STATIC)
    most: int = field(metadata=_STATIC)
    divisor: int = field(metadata=_STATIC)
    """The greatest number that divides every client's rows."""

    @classmethod
    def without_rows(cls, problem: Problem) -> Store:
        rows = problem.rows
        weights = problem.weights.astype(np.promote_types(problem.start.leaves[0].dtype, np.float32))
        sizes = int(rows.min()), int(rows.max()), int(np.gcd.reduce(rows))
        starts, rows, weights = jax.device_put((np.cumsum(rows) - rows, rows, weights))
        return cls(problem.objective, None, starts, rows, weights, *sizes)

    @classmethod
    def of(cls, problem: Problem) -> Store:
        """The store of all clients, whose rows are moved to the device once for all runs."""
        clients, blocks = problem.cache.get("blocks", (None, None))
        if clients is not problem.clients:
            blocks = _blocks(problem.clients, int(problem.rows.sum()))
            problem.cache["blocks"] = problem.clients, blocks
        return dataclasses.replace(cls.without_rows(problem), blocks=blocks)

    def holding(self, problem: Problem, indices: np.ndarray) -> Store:
        """A store with the rows of these clients alone, of a shape that depends only on their number."""
        held, starts = np.unique(indices), np.zeros(len(problem), np.int32)
        starts[held] = np.cumsum(problem.rows[held]) - problem.rows[held]
        blocks = _blocks([problem.clients[i] for i in held.tolist()], len(indices) * self.most)
        return dataclasses.replace(self, blocks=blocks, starts=starts)


def row_bytes(problem: Problem) -> int:
    return sum(column[:1].nbytes for column in jax.tree.leaves(problem.clients[0]))


def worth_streaming(problem: Problem, per_round: int) -> bool:
    """Whether to copy each cohort's rows as it is drawn, and so not hold all rows a second time."""
    rows = problem.rows
    few = per_round * rows.max() <= STREAMED_SHARE * rows.sum()
    return few and jax.default_backend() == "cpu" and rows.sum() * row_bytes(problem) > STREAMED_BYTES


def _blocks(clients: list[Any], room: int) -> Any:
    return jax.device_put(jax.tree.map(lambda *columns: _end_to_end(columns, room), *clients))


def _end_to_end(columns: tuple[np.ndarray, ...], room: int) -> np.ndarray:
    dtype = np.result_type(*{column.dtype for column in columns})
    dtype = jax.dtypes.canonicalize_dtype(float if dtype.kind == "O" else dtype)
    shape = (room, *columns[0].shape[1:])
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    blocks, start = raw[skip : skip + size].view(dtype).reshape(shape), 0
    for column in columns:
        blocks[start : start + len(column)] = column
        start += len(column)
    return blocks
