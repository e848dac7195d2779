"""The clients' rows on the device, laid out so that any client is reached by its index."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.vector import Array, Tree

_ALIGNMENT = 64
STREAMED_SHARE = 1 / 20
STREAMED_BYTES = 2**25
STREAMED_GROUP_BYTES = 2**22
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Store:
    """One block of rows per client, end to end and unpadded. A site indexes only its own block."""

    objective: Objective
    blocks: Tree
    starts: Array
    rows: Any
    weights: Array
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
    def of(cls, problem: Problem, meanwhile: Callable[[Store], Any] | None = None) -> Store:
        """The store of all clients, whose rows are moved to the device once for all runs.

        While another core copies them, `meanwhile` gets a store of which it may use only the shapes.
        """
        store = cls.without_rows(problem)
        clients, blocks = problem.cache.get("blocks", (None, None))
        if clients is not problem.clients:
            blocks = aligned_room(problem.clients, int(problem.rows.sum()))
            with ThreadPoolExecutor(1) as other_core:
                filled = other_core.submit(_filled, blocks, problem.clients)
                if meanwhile is not None:
                    meanwhile(dataclasses.replace(store, blocks=blocks))
            blocks = jax.device_put(filled.result())
            problem.cache["blocks"] = problem.clients, blocks
        return dataclasses.replace(store, blocks=blocks)

    def holding(self, problem: Problem, indices: np.ndarray) -> Store:
        """A store with the rows of these clients alone, of a shape that depends only on their number."""
        held, starts = np.unique(indices), np.zeros(len(problem), np.int32)
        starts[held] = np.cumsum(problem.rows[held]) - problem.rows[held]
        clients = [problem.clients[i] for i in held.tolist()]
        blocks = jax.device_put(_filled(aligned_room(clients, len(indices) * self.most), clients))
        return dataclasses.replace(self, blocks=blocks, starts=starts)


def streamed_group(problem: Problem, per_round: int) -> int | None:
    """How many clients' rows to copy at a time as each cohort is drawn, so as not to hold all rows twice.

    None where it is better to copy all rows once.
    """
    rows, row_bytes = problem.rows, sum(column[:1].nbytes for column in jax.tree.leaves(problem.clients[0]))
    few = per_round * rows.max() <= STREAMED_SHARE * rows.sum()
    if few and jax.default_backend() == "cpu" and rows.sum() * row_bytes > STREAMED_BYTES:
        return max(STREAMED_GROUP_BYTES // (int(rows.max()) * row_bytes), 1)
    return None


def aligned_room(clients: list[Any], rows: int) -> Any:
    """Empty arrays for so many rows of these clients, which reach a CPU device without a copy."""

    def empty(*columns: np.ndarray) -> np.ndarray:
        dtype = np.result_type(*{column.dtype for column in columns})
        dtype = jax.dtypes.canonicalize_dtype(float if dtype.kind == "O" else dtype)
        shape = (rows, *columns[0].shape[1:])
        size = math.prod(shape) * dtype.itemsize
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        skip = -raw.ctypes.data % _ALIGNMENT
        return raw[skip : skip + size].view(dtype).reshape(shape)

    return jax.tree.map(empty, *clients)


def _filled(room: Any, clients: list[Any]) -> Any:
    def end_to_end(block: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        np.concatenate(columns, out=block[: sum(map(len, columns))], casting="unsafe")
        return block

    return jax.tree.map(end_to_end, room, *clients)
