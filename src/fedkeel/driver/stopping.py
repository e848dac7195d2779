"""Telling from the history that a run has become unstable.

A stable run's loss may rise at first, and an unstable one's may stay below its start, so the rules look
first at the server's moves. `studies/false_alarms.py` measures them.
"""

import functools
import math
from collections.abc import Callable
from statistics import median

import numpy as np

from fedkeel.driver.history import Row
from fedkeel.methods.base import Method
from fedkeel.methods.local_work import LocalWork
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.problems.quadratic import Quadratic
from fedkeel.vector import Vector, as_float

OPENING = 3  # rounds whose moves set the scale
BLOW_UP, RUNAWAY = 1e6, 1e14
TURNING = 0.7  # the mean cosine between successive moves, below which they swing
SHORT, LONG = 5, 12  # the fewest rounds in the windows that show growth, and a cycle
SLOWEST_DECAY = 0.9997  # a round; a swing that is sinking onto a cycle shrinks more slowly
SLOWEST_QUADRATIC_DECAY = 0.99999  # a quadratic loss has no cycle to sink onto
STALE = 2.5  # Kηδ, from which lagged and fresh controls begin to fail
FALLING, GROWING = 0.7, 2  # the ratios between windows from which a noisy level is taken to change
BURST = 22  # rounds that a streak of unlucky cohorts may take to die down
VISITS = 8  # of each client


class DivergenceMonitor:
    """Reads the rows in order, from row 0. It goes by them alone, so a resumed run can replay them."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        start: Vector,
        turnout: float = 1,
        blind_loss: Callable[[], float] = lambda: -math.inf,
    ) -> None:
        """`turnout` is the share of clients in a round. `blind_loss()` is that of the problem's own start."""
        work = method.local_work or LocalWork()
        self.trusts_loss = not method.robust  # the pooled loss counts the clients that such a method ignores
        self.guarded, self.convex = method.adaptive, problem.has_closed_form_hessian
        self.sampled = turnout < 1 or (work.selects_client and len(work.among or problem.names) > 1)
        batched = any(not problem.simulated or size < problem.rows.max() for size in work.batch_sizes)
        self.noisy = self.sampled or batched
        # Adam hovers by design. A user's method, or a loss with dropout, may add noise without saying so.
        self.may_hover = (
            work.server_optimizer is not None
            or work.local_optimizer != "sgd"
            or not is_built_in(method.unwrapped)
            or problem.objective.takes_state
        )
        self.comes_to_rest = self.convex and work.controls is not None and not (batched or self.may_hover)
        self.blind_loss = functools.cache(blind_loss) if has_baseline(problem) else None
        # Controls are stale until each client has been seen a few times, and the loss may be high till then.
        self.settled_by = VISITS / turnout if work.controls else 0
        self.slowest_decay = SLOWEST_QUADRATIC_DECAY if is_quadratic(problem.objective) else SLOWEST_DECAY
        # Moves as small as rounding swing for ever, and mean nothing.
        self.rounding = 1e-10 if problem.double or problem.exact else 1e-4
        self.scale, self.opening = max(as_float(start.norm()), 1e-2), 0.0
        self.moves: list[float] = []
        self.cosines: list[float] = []
        self.drifts: list[float] = []
        self.staleness: list[float] = []
        self.losses: dict[int, float] = {}
        self.least_loss = math.inf
        self.rounds, self._opened, self._next_look = 0, 0, 3 * LONG

    def alarm(self, row: Row) -> str | None:
        """What shows, by this row, that the run has diverged; None if nothing does."""
        if row.get("replied") == 0:  # nothing happened, and the windows below do not count such a round
            return None
        self.rounds = row["round"]
        if (loss := row.get("loss") if self.trusts_loss else None) is not None:
            self.losses[len(self.moves) + bool(self.rounds)] = loss
            self.least_loss = min(loss, self.least_loss)
        if not self.rounds:
            return None
        move, cosine, stale = row["move"], row["move_cosine"], row.get("K_eta_delta", 0)
        self.moves.append(move)
        self.cosines.append(1.0 if math.isnan(cosine) else cosine)
        self.drifts.append(row.get("drift") or move)
        self.staleness.append(0 if math.isnan(stale) else stale)
        self.scale = max(self.scale, move)
        if self._opened < OPENING:
            self._opened += move > 0  # a method may sit still at first, and a cohort may have nothing to do
            self.opening = max(self.opening, move, self.rounding * self.scale)
            return None
        worse = cosine < 0 or (loss is not None and loss > self.losses.get(0, math.inf))
        if move > RUNAWAY * self.opening and not worse:
            return "the model runs off in one direction, so the loss may have no minimum"
        if self.guarded or move <= self.rounding * self.scale:
            return None
        if move > BLOW_UP * self.opening and worse:
            return "the server's moves have grown a millionfold"
        return self._growth() or self._collapse() or self._persistence()

    def _growth(self) -> str | None:
        """An oscillation that has grown steadily, to far above the first moves."""
        far = 300 if self.sampled else 30 if self.noisy or not self.convex else 10
        if len(self.moves) < 3 * SHORT or self.moves[-1] < far * self.opening:
            return None
        first, second, third = self._levels(SHORT)
        if third > 1.5 * second > 1.5**2 * first > 0 and self._turning(SHORT) and not self._gaining(SHORT):
            return _growing((third / second) ** (1 / SHORT))
        return None

    def _collapse(self) -> str | None:
        """On a network or under minibatch noise: the clients stray ever farther, and the loss climbs back."""
        rounds = len(self.moves)
        if self.sampled or (self.convex and not self.noisy):  # an unlucky cohort looks the same, and passes
            return None
        if rounds < OPENING + SHORT or (rounds > 32 and rounds % 8):
            return None
        width = min(max(rounds // 4, SHORT), 64)
        strays = median(self.drifts[-width:]) / (self.drifts[0] or math.inf)
        if strays < 1.4 or median(self.moves[-width:]) < 0.6 * self.opening:
            return None
        straying = f"the clients stray {strays:.2g} times as far as at first"
        if len(self._losses(rounds - width, rounds)) >= 3:
            setback = self._setback(width, needs_gain=strays < 4)
            return setback and f"{setback}, while {straying}"
        stale = median(self.staleness[-width:])
        return f"{straying}, and Kηδ is about {stale:.2g}" if stale > 4 and not self.convex else None

    def _persistence(self) -> str | None:
        """An oscillation that has not shrunk over the last three quarters of the run."""
        if len(self.moves) < self._next_look:
            return None
        width = max(len(self.moves) // 4, LONG)
        self._next_look = len(self.moves) + width // 3
        if self.noisy and self.rounds >= self.settled_by and (cause := self._no_headway(width)):
            return cause
        first, second, third = self._levels(width)
        holds = self.slowest_decay**width
        steady = third >= holds * second > 0 and third >= holds**2 * first
        if not (steady and self._turning(width)) or self._gaining(width):
            return None
        cycle = (
            f"the server's model is caught in an oscillation, with moves of {third:.3g} that do not shrink"
        )
        if self.noisy:  # noise never shrinks either, so there must be a cause to see, and harm
            if self.sampled:
                return self._setback(width, needs_gain=False) if third > 10 * self.opening else None
            setback = self._setback(width) if median(self.staleness[-width:]) > STALE else None
            return setback and f"{cycle}, and {setback}"
        if not self.convex and not (self.losses and third > self.opening / 20):
            return None  # a network may be learning through it, or only chattering at a kink
        if self.may_hover and third < 3 * self.opening and not self._setback(width):
            return None
        return _growing((third / second) ** (1 / width)) if third > 1.2 * second > 1.2**2 * first else cycle

    def _no_headway(self, width: int) -> str | None:
        """Under noise: a loss that has stopped falling, at a level that the noise does not excuse."""
        ends = range(len(self.moves) - 2 * width, len(self.moves) + 1, width)
        windows = [self._losses(end - width, end) for end in ends]
        if min(map(len, windows)) < 3 or 0 not in self.losses:
            return None
        start, (first, second, third) = self.losses[0], map(median, windows)
        lowest = min(first, second, third)
        stays_above = lowest > start and third - start > FALLING * (first - start)
        if stays_above and self.blind_loss and lowest > self.blind_loss():
            return f"the loss stays at about {third:.4g}, above the {start:.4g} that it began with"
        moves = np.median(np.reshape(self.moves[-3 * width :], (3, width)), axis=1)
        grows = moves[2] > GROWING * moves[1] > GROWING**2 * moves[0] and moves[2] > 10 * self.opening
        if grows and third > start:
            return _growing((moves[2] / moves[0]) ** (0.5 / width))
        restless = moves[2] > max(FALLING * moves[0], self.opening / 20)
        lost = lowest - self.least_loss > (start - self.least_loss) / 50
        if self.comes_to_rest and width >= max(self.settled_by, BURST) and restless and lost:
            return f"the controls do not bring the model to rest: it still moves {moves[2]:.3g} a round"
        return None

    def _setback(self, width: int, needs_gain: bool = True) -> str | None:
        """The loss's return to more than half way from its least value to its first."""
        recent = self._losses(len(self.moves) - width, len(self.moves))
        if len(recent) < 3 or 0 not in self.losses:
            return None
        start, least, now = self.losses[0], self.least_loss, median(recent)
        # A run that began near the answer has gained nothing, and noise alone lifts its loss.
        if needs_gain and start - least <= abs(start) / 10:
            return None
        # In a quick fall the median lags far behind the least value, which is then the latest.
        if recent[-1] - least > (now - least) / 2 and now - least > max((start - least) / 2, abs(least) / 10):
            return f"the loss has climbed back from {least:.4g} to about {now:.4g}"
        return None

    def _levels(self, width: int) -> list[float]:
        """The typical move in each of the last three windows, tapered so that no phase of a swing counts."""
        moves = np.reshape(self.moves[-3 * width :], (3, width)) / self.scale
        return (self.scale * np.sqrt(moves**2 @ _taper(width))).tolist()

    def _turning(self, width: int) -> bool:
        return sum(self.cosines[-width:]) < TURNING * width

    def _gaining(self, width: int) -> bool:
        """Whether the loss still falls through the swings, as a network's does at the edge of stability."""
        rounds = len(self.moves)
        before, now = self._losses(rounds - 2 * width, rounds - width), self._losses(rounds - width, rounds)
        if self.convex or not (before and now):
            return False
        return median(now) < median(before) - 1e-3 * abs(median(before)) and min(now) < self.losses.get(0, 0)

    def _losses(self, after: int, last: int) -> list[float]:
        return [self.losses[number] for number in range(after + 1, last + 1) if number in self.losses]


def is_built_in(method: Method) -> bool:
    return type(method).__module__.startswith("fedkeel.")


def has_baseline(problem: Problem) -> bool:
    """Whether the problem starts from a model that knows nothing, as a table's zero coefficients do."""
    return problem.has_closed_form_hessian and not isinstance(problem.objective, Quadratic)


def is_quadratic(objective: Objective) -> bool:
    return isinstance(objective, Quadratic) or getattr(objective, "family", None) == "gaussian"


def _growing(factor: float) -> str:
    return f"the server's model is in an oscillation that grows by a factor of about {factor:.3g} each round"


@functools.lru_cache(maxsize=16)
def _taper(width: int) -> np.ndarray:
    weights = np.hanning(width + 2)[1:-1]
    return weights / weights.sum()
