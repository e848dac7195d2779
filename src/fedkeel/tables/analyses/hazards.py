"""The test of proportional hazards."""

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.engines.federation import Federation
from fedkeel.tables.analyses.life_table import LifeTable
from fedkeel.tables.analyses.time_counts import CountTimes
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.times import TimeScale

ALL_TERMS = "all terms"
TIME_SCALES = ("km", "identity")


def _pooled_scale(federation: Federation, agreed: str) -> TimeScale:
    """One minus the survival just before each time. As in R, it takes no account of weights."""
    cells = CountTimes(agreed, grouped=False).suited(federation).ask(federation)
    table = LifeTable(cells._replace(weight=cells.rows), np.zeros(1))
    return TimeScale(table.knots, 1 - table.survival[::2])


def hazards_test(model: Model, params: np.ndarray, time_scale: str) -> pd.DataFrame:
    """Score tests of θ = 0 where each coefficient is β + θ·g(time), for each term and for all together."""
    scale = _pooled_scale(model.likelihood.federation, model.recipe.agreed) if time_scale == "km" else None
    score, (constant, linear, quadratic) = model.likelihood.trend(params, scale)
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
