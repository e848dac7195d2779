"""How fast a small error grows when each round is a random linear map.

A typical run's error changes by e^λ a round, where λ = lim (1/r) log ‖J_r ⋯ J_1 v‖ is the top Lyapunov
exponent. Its mean square can grow although λ < 0, through rare streaks of bad luck. To see those, a second
group of errors is drawn anew from itself after each round, in proportion to their squares.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fedkeel.analysis.cohorts import Draws, RandomRounds
from fedkeel.analysis.conserved import conserving
from fedkeel.analysis.curvature import Curvature
from fedkeel.analysis.derivative import Derivative
from fedkeel.driver.plan import Plan
from fedkeel.errors import NonFiniteReply
from fedkeel.methods.base import Method

WORK = 1e9  # multiply-adds for a verdict: about a second
TOLERANCE = 0.005
FEWEST_ROUNDS, MOST_ROUNDS = 90, 3000
VISITS = 18  # of each client, so that stale memory has had its effect
FEWEST_ERRORS, MOST_ERRORS = 4, 128
FEWEST_FOR_SQUARES = 32
VANISHED = 1e-150


class Growth(NamedTuple):
    rate: float
    """The factor on a typical run's error in one round, without flat directions."""
    tolerance: float
    """Two standard errors, plus half of the change from the middle third of the rounds to the last."""
    root_mean_square: float | None = None
    """The factor on the root of the error's mean square; None if it would cost too much."""

    @property
    def bursts(self) -> bool:
        """Whether a typical run settles, while rare streaks make the mean square grow."""
        return self.rate < 1 < (self.root_mean_square or 0) - max(self.tolerance, TOLERANCE)


class GrowthMeter:
    """It serves the derivative's method with any step and number of local steps."""

    def __init__(self, derivative: Derivative, curvature: Curvature, plan: Plan, work: float = WORK) -> None:
        self.rounds, self.budget = RandomRounds(derivative, curvature, plan), work
        layout, size = derivative.layout, derivative.model_size
        self.least = max(FEWEST_ROUNDS, math.ceil(VISITS / plan.turnout) * layout.remembers)
        self.places, self.flat = layout.vectors(len(plan.problem)), curvature.flat

        def first_errors() -> np.ndarray:
            affordable = work / (2 * self.least * self.rounds.work(derivative.method))
            errors = np.zeros(
                (2 ** int(math.log2(np.clip(affordable, FEWEST_ERRORS, MOST_ERRORS))), layout.size)
            )
            errors[:, :size] = self.rounds.rng.normal(size=(len(errors), size)) / math.sqrt(size)
            errors[:, :size] += curvature.softest  # the slowest mode would otherwise take long to show
            return errors

        self.first = first_errors()
        self.rounds.check(self.first)
        self.first = first_errors()  # fewer, if the rounds turn out not to compile

        def one_round(error: np.ndarray) -> np.ndarray:
            draws = self.rounds.draw(len(self.first))
            everyone = Draws(draws.indices, draws.present | ~draws.present.any(1, keepdims=True), draws.keys)
            return self.rounds(derivative.method, np.broadcast_to(error, self.first.shape), everyone)[0]

        self.conserve = conserving(one_round, layout, curvature.problem.weights)

    def __call__(self, method: Method, tolerance: float = TOLERANCE) -> Growth:
        self.rounds.rng = np.random.default_rng(1)
        errors, logs = self._unit(self.first.copy())[0], list[np.ndarray]()
        typical = len(errors) // 2 if len(errors) >= FEWEST_FOR_SQUARES else len(errors)
        most = min(self.budget / (len(errors) * self.rounds.work(method)), MOST_ROUNDS)
        goal = self.least
        while True:
            while len(logs) < goal:
                try:
                    errors, lengths = self._unit(self.rounds(method, errors, self.rounds.draw(len(errors))))
                except NonFiniteReply:
                    return Growth(math.inf, 0.0)
                if not np.isfinite(lengths).all():
                    return Growth(math.inf, 0.0)
                if typical < len(errors):
                    errors[typical:] = self._in_proportion(errors[typical:], lengths[typical:])
                logs.append(np.log(lengths))
            growth = _estimate(np.array(logs), typical)
            decided = abs(growth.rate - 1) > growth.tolerance
            if (decided and growth.tolerance <= tolerance * growth.rate) or goal >= most:
                return growth
            goal = min(2 * goal, math.ceil(most))

    def _unit(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The errors at unit length, without what rounding has put where no round would shrink it."""
        errors = self.conserve(errors)
        for places in self.places if self.flat.size else ():
            errors[:, places] -= errors[:, places] @ self.flat @ self.flat.T
        lengths = np.maximum(np.linalg.norm(errors, axis=1), VANISHED)
        return errors / lengths[:, None], lengths

    def _in_proportion(self, errors: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        shares = np.cumsum((lengths / lengths.max()) ** 2)
        evenly = (np.arange(len(errors)) + self.rounds.rng.random()) / len(errors)
        return errors[np.searchsorted(shares, evenly * shares[-1])]


def _estimate(logs: np.ndarray, typical: int) -> Growth:
    """From the logarithms of each round's factors. The first third is left out, as the errors turn in it."""
    late = logs[len(logs) // 3 :]
    each = late[:, :typical].mean(axis=0)
    middle, last = (part[:, :typical].mean() for part in np.array_split(late, 2))
    rate = float(np.exp(each.mean()))
    tolerance = rate * float(2 * each.std(ddof=1) / math.sqrt(typical) + abs(last - middle) / 2)
    if typical == logs.shape[1]:
        return Growth(rate, tolerance)
    squares = np.log(np.exp(2 * late[:, typical:]).mean(axis=1))
    return Growth(rate, tolerance, max(float(np.exp(squares.mean() / 2)), rate))
