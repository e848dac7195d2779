"""A model's predictions for rows, from its coefficients on the user's scale."""

import functools

import numpy as np

from fedkeel.tables.design import Design, NewRows
from fedkeel.tables.families.base import Arrays
from fedkeel.tables.mixed.prediction import Mixture


def predict(design: Design, params: np.ndarray, rows: Arrays | NewRows) -> np.ndarray:
    """The mean outcome; for Cox the hazard relative to the design's centre; for classes, a column for each.

    `params` covers all the design's columns.
    """
    family = design.family
    coefficients, ancillary = np.split(params, [family.blocks(design.outcome.levels) * len(design.columns)])
    blocks = coefficients.reshape(family.blocks(design.outcome.levels), len(design.columns))
    scores = rows.X @ (blocks * design.scales).T
    if not family.has_baseline:
        scores = scores + blocks @ design.centres
    return family.predict(scores.T if rows.offset is None else scores.T + rows.offset, ancillary)


def mixed(design: Design, params: np.ndarray, rows: NewRows, mixture: Mixture) -> np.ndarray:
    """The weighted mean of predictions whose predictors are shifted by random effects."""
    offset = 0 if rows.offset is None else rows.offset
    shifted = (weight * predict(design, params, rows._replace(offset=offset + by)) for weight, by in mixture)
    return functools.reduce(np.add, shifted)
