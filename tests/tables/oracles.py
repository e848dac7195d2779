"""Synthetic hospitals, and what other packages make of their pooled rows."""

from types import SimpleNamespace

import formulaic
import numpy as np
import pandas as pd
import statsmodels.api as sm
from statsmodels.duration.hazard_regression import PHReg

HEART = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"
FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
}


def patients(rows=400, sites=4, seed=0):
    """One table with a column `site`, and an outcome for each family. `day` is `time` with ties."""
    random = np.random.default_rng(seed)
    site = np.arange(rows) % sites
    x, z = random.normal(size=rows) + site % 3 / 2, random.uniform(20, 80, rows)
    group, years = random.choice(["a", "b", "c"], rows), random.uniform(0.5, 3, rows)
    effect = 0.6 * x + 0.02 * (z - 50) + 0.5 * (group == "b") - 0.3
    time = random.exponential(np.exp(-effect)) + 0.01
    return pd.DataFrame(
        {
            "site": [f"s{number:03}" for number in site],
            "x": x,
            "z": z,
            "group": group,
            "years": years,
            "w": random.uniform(0.5, 4, rows),
            "gaussian": 100 + 10 * effect + random.normal(size=rows) * 5 * (1 + abs(x)),
            "binomial": (effect > random.logistic(size=rows)).astype(int),
            "poisson": random.poisson(years * np.exp(effect)),
            "stage": np.array(["I", "II", "III"])[
                np.digitize(effect + random.logistic(size=rows), [-0.5, 1])
            ],
            "time": time,
            "day": np.ceil(time * 8),
            "event": (random.random(rows) < 0.7).astype(int),
        }
    )


def read(path):
    return pd.read_csv(path, keep_default_na=False, na_values=[""], low_memory=False)


def heart(data):
    return sorted((data / "heart").glob("*.csv"))


def design(terms, table):
    return pd.DataFrame(formulaic.model_matrix(terms, table)).astype(float)


def glm(formula, table, family, cov_type="nonrobust", cov_kwds=None, **keywords):
    outcome, terms = formula.split(" ~ ")
    columns = design(terms, table)
    model = sm.GLM(table[outcome][columns.index], columns, FAMILIES[family](), **keywords)
    # statsmodels takes its standard errors from the weights before its last step, so it is run on from there.
    start = model.fit(tol=1e-12).params
    return model.fit(start_params=start, cov_type=cov_type, cov_kwds=cov_kwds)


def cox(terms, table, time, event, strata=None, **keywords):
    columns = design(terms, table).drop(columns="Intercept")
    rows = table.loc[columns.index]
    strata = None if strata is None else rows.groupby(strata).ngroup().to_numpy()
    result = PHReg(rows[time], columns, rows[event], strata=strata, ties="efron", **keywords).fit(tol=1e-12)
    params, bse = (pd.Series(values, columns.columns) for values in (result.params, result.bse))
    return SimpleNamespace(params=params, bse=bse, llf=result.llf)


def assert_same(fit, oracle, tolerance=1e-8):
    assert fit.status == "converged", fit.message
    assert sorted(fit.params.index) == sorted(oracle.params.index)
    for ours, theirs in ((fit.params, oracle.params), (fit.bse, oracle.bse)):
        np.testing.assert_allclose(ours, theirs[ours.index], rtol=tolerance, atol=tolerance)
