"""How the compiled engine splits clients into groups. It is chosen from shapes, never from timings."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from fedkeel.engines.compiler import Tuning
from fedkeel.engines.engine import CORES
from fedkeel.problems.problem import Problem
from fedkeel.vector import Array

CPU_VALUES = 2**17  # the values that clients run side by side may touch, so that they stay in a core's cache
ACCELERATOR_VALUES = 2**26
THREADED_WORK = 3e6  # multiply-adds in an exchange from which threads repay their start
CHEAP_PADDING = 2**13  # values of padding that cost less than another compiled shape
LEAST_CHUNK = 256
KERNEL_USES = 100  # about how often a convolution uses each weight on one row


class Shape(NamedTuple):
    """What is compiled: `turns` times, `width` clients side by side, each summed `chunk` rows at a time."""

    turns: int
    width: int
    chunk: int
    single_chunk: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Group:
    """The clients of one compiled call, filled up with absent copies of the last."""

    indices: Array
    present: Array
    shape: Shape = field(metadata={"static": True})


class Schedule:
    """Groups for exchanges in which `per_round` clients each take about `steps` gradients of a batch.

    With exact gradients, clients of like size share a bucket and are padded to its largest. So the cost
    follows the total rows, and there is one compilation per bucket.
    """

    def __init__(
        self,
        problem: Problem,
        per_round: int,
        batch_size: int | None,
        steps: float,
        largest_group: int | None = None,
    ) -> None:
        rows, size = problem.rows, problem.start.size
        row_values = sum(math.prod(column.shape[1:]) for column in jax.tree.leaves(problem.clients[0]))
        on_cpu = jax.default_backend() == "cpu"
        budget = CPU_VALUES if on_cpu else ACCELERATOR_VALUES
        longest_chunk = max(budget // max(row_values, size // 64), LEAST_CHUNK)
        used = np.minimum(rows, batch_size or rows.max())
        convolves = problem.objective.convolves
        self.work = (
            float(used.mean()) * per_round * steps * max(size, row_values) * (KERNEL_USES if convolves else 1)
        )
        self.threaded = on_cpu and CORES > 1 and per_round > 1 and self.work >= THREADED_WORK
        closed_form = batch_size is None and not problem.objective.jittable
        self.tuning = Tuning.ONE_CORE if self.threaded else Tuning.QUICK if closed_form else Tuning.USUAL

        one_at_a_time = 2 * size > budget // 2 or (convolves and on_cpu)
        if one_at_a_time or batch_size is not None:
            tops = np.array([rows.max()])
        else:
            tops = _bucket_tops(rows, longest_chunk, CHEAP_PADDING / row_values * len(rows) / per_round)
        self.bucket = np.searchsorted(tops, rows)
        self.shapes = []
        for bucket, top in enumerate(tops.tolist()):
            members = rows[self.bucket == bucket]
            typical = top if batch_size is None or top <= 2 * members.mean() else int(2 * members.mean())
            chunk = _even_split(typical, longest_chunk)
            values = 2 * size + min(batch_size or chunk, top) * row_values
            count = math.ceil(len(members) * per_round / len(rows) / (CORES if self.threaded else 1))
            count = _even_split(count, largest_group or count)
            alone = one_at_a_time or (on_cpu and batch_size is None and top > chunk)
            width = 1 if alone else _even_split(count, max(budget // values, 1))
            self.shapes.append(Shape(math.ceil(count / width), width, chunk, top <= chunk))
        self.rows = rows

    def groups(self, cohort: np.ndarray) -> list[Group]:
        groups = []
        for bucket, shape in enumerate(self.shapes):
            members, capacity = cohort[self.bucket[cohort] == bucket], shape.turns * shape.width
            if shape.width > 1:  # clients side by side all wait for the one with the most epochs' steps
                members = members[np.argsort(self.rows[members], kind="stable")]
            for start in range(0, len(members), capacity):
                at = np.arange(start, start + capacity)
                indices = members[np.minimum(at, len(members) - 1)].astype(np.int32)
                groups.append(Group(indices, at < len(members), shape))
        return groups


def _even_split(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `total`."""
    return math.ceil(total / math.ceil(total / most))


def _bucket_tops(rows: np.ndarray, longest_chunk: int, cheap_rows: float) -> np.ndarray:
    """The largest client of each bucket: powers of two, merged upwards while the padding is cheap."""
    octave = np.ceil(np.log2(rows)).astype(int)
    octave[rows > longest_chunk] = 64
    tops: list[int] = []
    for level in np.unique(octave)[::-1]:
        members = rows[octave == level]
        padding = (min(tops[-1], longest_chunk) - members).sum() if tops else math.inf
        if padding > max(cheap_rows, rows.sum() / 8):
            tops.append(int(members.max()))
    return np.array(tops[::-1])
