"""The server's memory of curvature: pairs (s, y) with y ≈ Hs, and the BFGS inverse that they define."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedkeel.exchange.stable_names import saved_as

Pair = tuple[np.ndarray, np.ndarray]


@saved_as("quasi_newton.Curvature")
class InverseHessian(NamedTuple):
    """Pairs as rows, oldest first, each scaled to |s| = 1."""

    steps: np.ndarray
    changes: np.ndarray
    scale: float
    """The step along a direction of which the pairs say nothing."""

    @classmethod
    def empty(cls, size: int, dtype: np.dtype, scale: float) -> InverseHessian:
        return cls(np.empty((0, size), dtype), np.empty((0, size), dtype), scale)

    def part(self, rows: slice) -> InverseHessian:
        return InverseHessian(self.steps[rows], self.changes[rows], self.scale)

    def usable(self, pairs: Iterable[Pair]) -> list[Pair]:
        """The pairs whose curvature is positive by more than rounding, scaled to |s| = 1."""
        rounding = np.finfo(self.steps.dtype).eps
        units = [(s / length, y / length) for s, y in pairs if (length := np.linalg.norm(s)) > 0]
        floor = 16 * rounding / self.scale  # under it, the direction is flat beside those seen last
        return [(s, y) for s, y in units if s @ y > max(floor, rounding**0.5 * np.linalg.norm(y))]

    def learn(self, pairs: Iterable[Pair], capacity: int) -> InverseHessian:
        """The memory with these pairs added, and the oldest dropped beyond `capacity`."""
        if not (new := self.usable(pairs)):  # the loss is straight or concave here, so dare more
            return self._replace(scale=4 * self.scale)
        kept = self.part(slice(max(len(self.steps) + len(new) - capacity, 0), None))
        steps, changes = zip(*new, strict=True)
        return InverseHessian(
            np.vstack([kept.steps, *steps], dtype=self.steps.dtype),
            np.vstack([kept.changes, *changes], dtype=self.steps.dtype),
            float(np.exp(np.mean([np.log(s @ y / (y @ y)) for s, y in new]))),
        )

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """The estimate of H⁻¹·vector, by the two-loop recursion (Nocedal and Wright, Algorithm 7.4)."""
        vector, shares = self._first_loop(vector)
        vector = self.scale * vector
        for s, y, share in zip(self.steps, self.changes, shares, strict=True):
            vector += (share - y @ vector / (s @ y)) * s
        return vector

    def unexplained(self, gradient: np.ndarray) -> np.ndarray:
        """The gradient that would be left after the best move along the remembered steps."""
        return self._first_loop(gradient)[0]

    def _first_loop(self, vector: np.ndarray) -> tuple[np.ndarray, list[float]]:
        vector, shares = vector.copy(), []
        for s, y in zip(self.steps[::-1], self.changes[::-1], strict=True):
            shares.append(s @ vector / (s @ y))
            vector -= shares[-1] * y
        return vector, shares[::-1]

    def conjugate(self, direction: np.ndarray) -> np.ndarray:
        """`direction` without its parts along the remembered steps, so that its pair leaves theirs true."""
        for s, y in zip(self.steps[::-1], self.changes[::-1], strict=True):
            direction = direction - (y @ direction / (s @ y)) * s
        return direction

    def block(self, pairs: Iterable[Pair]) -> list[Pair]:
        """Pairs of one Hessian, recombined so that BFGS holds them all and not just the last."""
        rounding = np.finfo(self.steps.dtype).eps
        block: list[Pair] = []
        for s, y in self.usable(pairs):
            whole = s @ y
            for earlier_s, earlier_y in block:
                share = earlier_y @ s / (earlier_s @ earlier_y)
                s, y = s - share * earlier_s, y - share * earlier_y
            if s @ y > rounding**0.5 * whole:
                block += self.usable([(s, y)])
        return block
