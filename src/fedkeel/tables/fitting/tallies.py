"""The rows and events at each level of a term, which a paper prints beside its estimate."""

import numpy as np
import pandas as pd

from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.design import Design
from fedkeel.tables.families.base import Arrays


def has_events(design: Design) -> bool:
    return design.outcome.kind in ("binary", "proportion", "survival") or design.family.weighs_by_outcome


def summed(design: Design, arrays: Arrays) -> np.ndarray:
    """Σ w and Σ w·y, against ones and then each standardised column. They travel with a model's totals."""
    weights = np.ones(len(arrays.y)) if arrays.weights is None else arrays.weights
    lines = np.array([weights, weights * arrays.y * has_events(design)])
    return np.column_stack([lines.sum(axis=1), lines @ arrays.X])


def tallies(design: Design, sums: np.ndarray | None) -> pd.DataFrame | None:
    """Of all rows first, and then of each column that holds only 0 and 1. Weights count."""
    if sums is None:
        return None
    scales, totals = np.array(design.scales), sums[:, :1]
    counts = sums[:, 1:] * scales + totals * design.centres
    # Only such a column has the variance m(1 − m). The design's moments have no propensity weights.
    means = np.array(design.centres) if design.weighting else counts[0] / totals[0]
    levels = {b.term for b in design.blocks if all(design.factors[index].category for index in b.factors)}
    flags = np.isin(design.terms_of_columns, list(levels)) | np.isclose(
        scales**2, means * (1 - means), 1e-9, 0
    )
    table = pd.DataFrame(np.hstack([totals, counts]).T, [ALL_SITES, *design.columns], ["rows", "events"])
    return table[np.append(True, flags)].round(6).iloc[:, : 1 + has_events(design)] + 0.0
