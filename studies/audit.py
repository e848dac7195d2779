"""Lower bounds on ε from an attack that tells whether planted rows were in the data.

A score is higher where the attack believes that the row was in. A bound above the stated ε shows, with
the given confidence, that the statement is false. A bound below it shows nothing: the attack may be weak.
"""

import numpy as np
from scipy import optimize, special, stats

THRESHOLDS = 9
"""Tried in each bound, which pays for them all in its confidence."""


def across_runs(with_row, without_row, delta, confidence=0.95):
    """From the scores of independent runs on data with one planted row, and of runs on data without it.

    Any test has true positives ≤ e^ε · false positives + δ (Kairouz, Oh and Viswanath, 2015). A quarter of
    the runs choose the thresholds, and the rest give Clopper–Pearson limits on both rates.
    """
    risk, bounds = (1 - confidence) / (4 * THRESHOLDS), [0.0]
    inside, outside = np.asarray(with_row, float), np.asarray(without_row, float)
    for positive, negative in [(inside, outside), (-outside, -inside)]:
        first, rest = np.split(negative, [len(negative) // 4])
        chosen_on, counted = np.split(positive, [len(positive) // 4])
        between = (first.max() + np.median(chosen_on)) / 2
        for threshold in [
            between,
            *np.quantile(first, 1 - np.geomspace(0.5, 1 / len(first), THRESHOLDS - 1)),
        ]:
            true = _least_rate((counted > threshold).sum(), len(counted), risk)
            false = 1 - _least_rate((rest <= threshold).sum(), len(rest), risk)
            if true > delta:
                bounds.append(np.log((true - delta) / false))
    return float(max(bounds))


def in_one_run(scores, included, delta, confidence=0.95):
    """From one run with many planted rows, each `included` by its own fair coin.

    The attack guesses "in" for the highest scores and "out" for as many of the lowest (Steinke, Nasr and
    Jagielski, 2023).
    """
    ranked, risk = np.asarray(included, bool)[np.argsort(scores)], (1 - confidence) / THRESHOLDS
    bounds = [0.0]
    for side in np.geomspace(min(8, len(ranked) // 2), len(ranked) // 2, THRESHOLDS).astype(int):
        right = int(ranked[-side:].sum() + (~ranked[:side]).sum())

        def excess(epsilon, guesses=2 * side, right=right):
            return _chance_of(right, guesses, len(ranked), epsilon, delta) - risk

        if excess(0) < 0:
            bounds.append(optimize.brentq(excess, 0, 30))
    return float(max(bounds))


def _least_rate(events, trials, risk):
    return stats.beta.ppf(risk, events, trials - events + 1) if events else 0.0


def _chance_of(right, guesses, planted, epsilon, delta):
    """The most that (ε, δ) allows for so many right guesses or more."""
    tails = stats.binom.sf(np.arange(right, -1, -1) - 1, guesses, special.expit(epsilon))
    slope = np.max((tails[1:] - tails[0]) / np.arange(1, right + 1), initial=0)
    return tails[0] + 2 * planted * delta * slope
