"""A model's predictions for rows, from its coefficients on the user's scale."""

from typing import Any

import numpy as np

from fedkeel.problems.families import FAMILIES
from fedkeel.problems.multinomial import all_probabilities
from fedkeel.tables.design import Design


def predict(design: Design, family: str, coefficients: np.ndarray, rows: Any) -> np.ndarray:
    """The mean outcome; for Cox the hazard relative to the design's centre; for classes, a column for each.

    `coefficients` covers all the design's columns, and `rows` has the standardised `X` and the `offset`.
    """
    blocks = coefficients.reshape(-1, len(design.columns))
    scores = rows.X @ (blocks * design.scales).T
    if family != "cox":
        scores = scores + blocks @ design.centres
    if family == "multinomial":
        return all_probabilities(scores.T)
    predictor = scores[:, 0] if rows.offset is None else scores[:, 0] + rows.offset
    return np.exp(predictor) if family == "cox" else FAMILIES[family].mean(predictor)
