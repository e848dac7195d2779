"""Shrinking the steps once the server's model only circles, after Pesme, Dieuleveut and Flammarion (2020)."""

from __future__ import annotations

from typing import NamedTuple

from fedkeel.exchange.stable_names import saved_as
from fedkeel.vector import Vector

SHORTEST_WINDOW = 6
# The squared distance covered in a window, over the sum of its squared moves. A random walk gives 1.
CIRCLING, TRAVELLING = 0.5, 2.0


@saved_as("settling.Settling")
class Settling(NamedTuple):
    """Windows lengthen with the run, so around a minimiser the gain falls about as 1/rounds."""

    travel: Vector
    squares: float = 0.0
    moves: int = 0
    gain: float = 1.0
    """The factor on the steps."""

    def after(self, move: Vector, rounds: int) -> Settling:
        travel, squares = self.travel + move, self.squares + float(move.square())
        if self.moves + 1 < max(SHORTEST_WINDOW, rounds / 6):
            return Settling(travel, squares, self.moves + 1, self.gain)
        distance = travel.square()
        factor = 0.5 if distance < CIRCLING * squares else 1.25 if distance > TRAVELLING * squares else 1.0
        return Settling(travel.zeros(), gain=min(self.gain * factor, 1.0))
