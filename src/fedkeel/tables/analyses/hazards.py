"""The test of proportional hazards."""

import numpy as np
import pandas as pd
from scipy import special

from fedkeel.tables.analyses.curves import CountTimes
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.times import TimeScale

ALL_TERMS = "all terms"
TIME_SCALES = ("km", "identity")


def knows_times(model: Model) -> bool:
    """Whether the analyst may see the rows' times, and so their pooled curve."""
    return model.likelihood.federation.engine is None or model.shared_baseline


def _pooled_scale(model: Model) -> TimeScale:
    seen = model.likelihood.federation.ask(CountTimes(model.design.for_sites.json).client).rows
    (times, events), rows = np.array(list(seen)).T, np.array(list(seen.values()))
    return TimeScale.kaplan_meier(times, events * rows, rows)


def hazards_test(model: Model, params: np.ndarray, time_scale: str) -> pd.DataFrame:
    """Score tests of θ = 0 where each coefficient is β + θ·g(time), for each term and for all together."""
    scale = _pooled_scale(model) if time_scale == "km" and knows_times(model) else time_scale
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
