"""The clients' rows on the device, laid out so that any client is reached by its index."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem

_ALIGNMENT = 64  # XLA's CPU client then uses the buffer as it is, without a copy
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
    def of(cls, problem: Problem) -> Store:
        """The problem's store, whose arrays are moved to the device once."""
        rows, dtype = problem.rows, problem.start.leaves[0].dtype
        held = problem.cache.get("store")
        if held is None or held[0] is not problem.clients or held[1] is not problem.sizes:
            blocks = jax.tree.map(lambda *columns: _end_to_end(columns), *problem.clients)
            arrays = (
                blocks,
                np.cumsum(rows) - rows,
                rows,
                problem.weights.astype(np.promote_types(dtype, "f4")),
            )
            sizes = int(rows.min()), int(rows.max()), int(np.gcd.reduce(rows))
            held = problem.cache["store"] = problem.clients, problem.sizes, (*jax.device_put(arrays), *sizes)
        return cls(problem.objective, *held[2])


def _end_to_end(columns: tuple[np.ndarray, ...]) -> np.ndarray:
    dtype = np.result_type(*{column.dtype for column in columns})
    dtype = jax.dtypes.canonicalize_dtype(float if dtype.kind == "O" else dtype)
    shape = (sum(map(len, columns)), *columns[0].shape[1:])
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    blocks, start = raw[skip : skip + size].view(dtype).reshape(shape), 0
    for column in columns:
        blocks[start : start + len(column)] = column
        start += len(column)
    return blocks
