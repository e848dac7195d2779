"""The growth of a small error along real random runs, from pairs of runs that share their luck.

Clients without memory walk away from the minimiser, and after a long walk they meet quite another curvature.
"""

import math
from dataclasses import replace

import numpy as np

from fedkeel.analysis.growth import Growth
from fedkeel.driver.plan import Plan
from fedkeel.krylov import probe
from fedkeel.vector import Vector

PAIRS, ROUNDS, FEWEST_ROUNDS = 3, 90, 6
PUSH, LOST, SATURATED = 1e-7, 1e-13, 1e-2  # gaps between twins, as shares of the model's length
SLACK = 0.02  # by which the held curvature may be off before the twins' rougher figure is the better


def along_real_runs(plan: Plan, at: Vector, softest: np.ndarray, held: Growth) -> Growth:
    """`held` is the growth with the curvature held at `at`. It stands unless the twins contradict it."""

    def models(start: np.ndarray, seed: int) -> np.ndarray:
        trial = plan.trying(rounds=ROUNDS, seed=seed, stop_early=False, eval_every=0, keep_iterates=True)
        iterates = replace(trial, start=at.like(start).tree).run().iterates or []
        return np.array([Vector.of(params).flat() for params in iterates])

    base, slopes = models(at.flat(), 0), []
    for seed in range(1, PAIRS + 1):
        start, length = base[-1], 1 + np.linalg.norm(base[-1])
        base = models(start, seed)
        twin = models(start + PUSH * length * (probe(at.size, seed) + softest), seed)
        if min(len(base), len(twin)) <= ROUNDS:  # it blew up, as the trial runs will show
            return held
        gaps = np.linalg.norm(twin - base, axis=1) / length
        logs = np.log(gaps[np.logical_and.accumulate((gaps > LOST) & (gaps < SATURATED))])
        if len(logs) < FEWEST_ROUNDS:
            return held
        skipped = len(logs) // 3  # the error turns towards its slowest mode first
        slopes.append((logs[-1] - logs[skipped]) / (len(logs) - 1 - skipped))
    rate = math.exp(np.mean(slopes))
    tolerance = 2 * rate * float(np.std(slopes, ddof=1)) / math.sqrt(PAIRS)
    return held if abs(rate - held.rate) <= tolerance + held.tolerance + SLACK else Growth(rate, tolerance)
