"""The test of proportional hazards."""

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.tables.fitting.model import Model

ALL_TERMS = "all terms"


def hazards_test(model: Model, params: np.ndarray) -> pd.DataFrame:
    """Score tests of θ = 0 where each coefficient is β + θ·time, for each term and for all together."""
    score, (constant, linear, quadratic) = model.likelihood.trend(params)
    information = quadratic - linear @ np.linalg.solve(constant, linear)  # of θ, once β is estimated
    terms = np.array(model.design.terms_of_columns)[model.recipe.kept]
    groups = {str(term): terms == term for term in dict.fromkeys(terms)}
    groups[ALL_TERMS] = np.full(len(terms), True)
    lines = {}
    for name, own in groups.items():
        # Where all events of a column fall at one time, its trend cannot be told from its coefficient.
        values, vectors = np.linalg.eigh(information[np.ix_(own, own)])
        known = values > 1e-10 * np.diag(quadratic)[own].max()
        statistic = ((score[own] @ vectors[:, known]) ** 2 / values[known]).sum() * model.recipe.mean_weight
        df = int(known.sum())
        lines[name] = (statistic, df, special.chdtrc(df, statistic)) if df else (np.nan, 0, np.nan)
    columns = ["chi_square", "df", "p_value"]
    return pd.DataFrame.from_dict(lines, orient="index", columns=columns).rename_axis("term")
