"""Telling from the history that a run has become unstable.

A stable run's loss may rise at first, and an unstable one's may stay below its start, so the rules look
first at the server's moves. `studies/false_alarms.py` measures them.
"""

import functools
import math
from statistics import median

import numpy as np

from fedkeel.driver.history import Row
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, as_float

OPENING = 3  # rounds whose moves set the scale
BLOW_UP, RUNAWAY = 1e6, 1e14
TURNING = 0.7  # the mean cosine between successive moves, below which they swing
SHORT, LONG = 5, 12  # the fewest rounds in the windows that show growth, and a cycle
SLOWEST_DECAY = 0.9997  # a round; a tenfold gain would take 7,700 of them


class Watch:
    """Reads the rows in order, from row 0. Its verdict depends on them alone, so a resumed run can replay them."""

    def __init__(self, problem: Problem, method: Method, start: Vector, sampled: bool) -> None:
        method = getattr(method, "method", method)
        batches = [getattr(method, name, None) for name in ("batch_size", "control_batch_size")]
        self.guarded = method.adaptive
        self.noisy = sampled or any(size is not None and size < problem.rows.max() for size in batches)
        self.convex = problem.has_formulas
        # Moves as small as rounding swing for ever, and mean nothing.
        self.rounding = 1e-10 if problem.double or problem.exact else 1e-4
        self.scale = max(as_float(start.norm()), 1e-2)
        self.opening = 0.0
        self.moves: list[float] = []
        self.cosines: list[float] = []
        self.drifts: list[float] = []
        self.staleness: list[float] = []
        self.losses: dict[int, float] = {}
        self.least_loss = math.inf
        self._next_look = 3 * LONG

    def alarm(self, row: Row) -> str | None:
        """What shows, by this row, that the run has diverged; None if nothing does."""
        if (loss := row.get("loss")) is not None:
            self.losses[row["round"]], self.least_loss = loss, min(loss, self.least_loss)
        if not row["round"]:
            return None
        move, cosine = row["move"], row["move_cosine"]
        self.moves.append(move)
        self.cosines.append(1.0 if math.isnan(cosine) else cosine)
        self.drifts.append(row.get("drift", move))
        self.staleness.append(row.get("K_eta_delta", math.nan))
        self.scale = max(self.scale, move)
        if len(self.moves) <= OPENING:
            self.opening = max(*self.moves, self.rounding * self.scale)
            return None
        if (
            move > RUNAWAY * self.opening
            and self.cosines[-1] > 0
            and not (loss or 0) > self.losses.get(0, math.inf)
        ):
            return "the model runs off in one direction, so the loss may have no minimum"
        if self.guarded or move <= self.rounding * self.scale:
            return None
        return self._blow_up(loss) or self._growth() or self._collapse() or self._cycle()

    def _blow_up(self, loss: float | None) -> str | None:
        worse = self.cosines[-1] < 0 or (loss is not None and loss > self.losses.get(0, math.inf))
        if worse and self.moves[-1] > BLOW_UP * self.opening:
            return "the server's moves have grown a millionfold"
        return None

    def _growth(self) -> str | None:
        """An oscillation that has grown steadily, to far above the first moves."""
        doubtful = self.noisy or not self.convex
        if len(self.moves) < 3 * SHORT or self.moves[-1] < (30 if doubtful else 10) * self.opening:
            return None
        first, second, third = self._levels(SHORT)
        if third > 1.5 * second > 1.5**2 * first > 0 and self._turning(SHORT) and not self._gaining(SHORT):
            return _growing((third / second) ** (1 / SHORT))
        return None

    def _cycle(self) -> str | None:
        """An oscillation that has not shrunk over the last three quarters of the run. Noise would pass for one."""
        if len(self.moves) < self._next_look or self.noisy or not (self.convex or self.losses):
            return None
        width = max(len(self.moves) // 4, LONG)
        self._next_look = len(self.moves) + width // 3
        first, second, third = self._levels(width)
        holds = SLOWEST_DECAY**width
        steady = third >= holds * second and third >= holds**2 * first and second > 0
        if not (steady and self._turning(width)) or self._gaining(width):
            return None
        if third > 1.2 * second > 1.2**2 * first:
            return _growing((third / second) ** (1 / width))
        return f"the server's model is caught in an oscillation whose moves, of about {third:.3g}, no longer shrink"

    def _collapse(self) -> str | None:
        """Under noise or on a network: the clients stray ever farther, and the loss gives back what it gained."""
        rounds = len(self.moves)
        if rounds < OPENING + SHORT or (self.convex and not self.noisy) or (rounds > 32 and rounds % 8):
            return None
        width = min(max(rounds // 4, SHORT), 64)
        strays = median(self.drifts[-width:]) / (self.drifts[0] or math.inf)
        if strays < 1.4 or median(self.moves[-width:]) < 0.6 * self.opening:
            return None
        recent = self._losses(rounds - width, rounds)
        if len(recent) < 3 or 0 not in self.losses:
            stale = median(self.staleness[-width:])
            if not self.convex and stale > 4:
                return f"the clients stray {strays:.2g} times as far as at first, with stale controls (Kηδ ≈ {stale:.2g})"
            return None
        start, least, now = self.losses[0], self.least_loss, median(recent)
        # A run that began near the answer has gained nothing, and noise alone lifts its loss.
        gained = start - least > abs(start) / 10
        if now - least > max((start - least) / 2, abs(least) / 10) and (gained or strays > 4):
            return (
                f"the loss has climbed back from {least:.4g} to about {now:.4g}, "
                f"while the clients stray {strays:.2g} times as far as at first"
            )
        return None

    def _levels(self, width: int) -> list[float]:
        """The typical move in each of the last three windows, tapered so that a swing's phase does not count."""
        moves = np.reshape(self.moves[-3 * width :], (3, width)) / self.scale
        return (self.scale * np.sqrt(moves**2 @ _taper(width))).tolist()

    def _turning(self, width: int) -> bool:
        return sum(self.cosines[-width:]) < TURNING * width

    def _gaining(self, width: int) -> bool:
        """Whether the loss still falls through the oscillation, as a network's does at the edge of stability."""
        rounds = len(self.moves)
        before, now = self._losses(rounds - 2 * width, rounds - width), self._losses(rounds - width, rounds)
        if self.convex or not (before and now):
            return False
        return min(now) < min(before) - 1e-3 * abs(min(before)) and min(now) == self.least_loss

    def _losses(self, after: int, last: int) -> list[float]:
        return [self.losses[number] for number in range(after + 1, last + 1) if number in self.losses]


def _growing(factor: float) -> str:
    return f"the server's model is in an oscillation that grows by a factor of about {factor:.3g} each round"


@functools.lru_cache(maxsize=16)
def _taper(width: int) -> np.ndarray:
    weights = np.hanning(width + 2)[1:-1]
    return weights / weights.sum()
