"""DerSimonian and Laird's random-effects summary of the sites' own estimates."""

from typing import NamedTuple

import numpy as np
from scipy import special


class RandomEffects(NamedTuple):
    sites: int
    estimate: float = np.nan
    std_error: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    prediction_lower: float = np.nan
    """With the next, the 95% interval for a new site, from t on sites − 2 degrees of freedom."""
    prediction_upper: float = np.nan
    q: float = np.nan
    p_value: float = np.nan
    i_squared: float = np.nan
    tau_squared: float = np.nan


def random_effects(estimates: np.ndarray, errors: np.ndarray) -> RandomEffects:
    """Over the sites that have a standard error, if those are two or more."""
    estimates, variances = estimates[errors > 0], errors[errors > 0] ** 2
    if (df := len(estimates) - 1) < 1:
        return RandomEffects(len(estimates))
    weight = 1 / variances
    q = weight @ (estimates - np.average(estimates, weights=weight)) ** 2
    tau_squared = max(q - df, 0) / (weight.sum() - weight @ weight / weight.sum())
    mean, precision = np.average(estimates, weights=1 / (variances + tau_squared), returned=True)
    sure = special.ndtri(0.975) / np.sqrt(precision)
    new = special.stdtrit(df - 1, 0.975) * np.sqrt(tau_squared + 1 / precision)
    ends = mean - sure, mean + sure, mean - new, mean + new
    spread = q, special.chdtrc(df, q), max(q - df, 0) / max(q, df), tau_squared
    return RandomEffects(df + 1, mean, precision**-0.5, *ends, *spread)
