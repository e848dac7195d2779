"""Standardised differences between the groups of a baseline table."""

import itertools

import numpy as np


def of_means(means: np.ndarray, deviations: np.ndarray) -> float:
    """The difference over the root of the mean variance; of several groups, the mean over pairs."""
    pairs = itertools.combinations(zip(means, deviations, strict=True), 2)
    with np.errstate(all="ignore"):
        return float(np.mean([abs(a - b) / np.sqrt((s**2 + t**2) / 2) for (a, s), (b, t) in pairs]))


def of_shares(shares: np.ndarray) -> float:
    """Yang and Dalton's distance between each group's shares of the levels, which are a line each."""
    if np.isnan(shares).any():
        return np.nan
    distances = []
    for a, b in itertools.combinations(shares, 2):
        covariance = (np.diag(a + b) - np.outer(a, a) - np.outer(b, b)) / 2
        solved = np.linalg.lstsq(covariance, a - b, rcond=1e-12)[0]
        # Groups that have no level in common are infinitely far apart.
        distances.append(
            np.sqrt(abs(solved @ (a - b))) if np.allclose(covariance @ solved, a - b) else np.inf
        )
    return float(np.mean(distances))
