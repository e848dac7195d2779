from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedkeel as fk
from fedkeel.tables.fit import Analysis, fit_study
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    site = rng.integers(0, 6, 600)
    x, arm = rng.normal(site, 2), rng.choice(["a", "b", "c"], 600)
    score = 0.4 * (x - site) + (arm == "b") + rng.normal(size=6)[site]
    outcomes = {
        "gaussian": 1000 + score + rng.normal(size=600),
        "binomial": (rng.logistic(size=600) < score) * (site != 5),
        "poisson": rng.poisson(np.exp(score)) * (site != 5),
        "multinomial": np.array(list("pqr"))[np.digitize(score + rng.logistic(size=600), [-0.5, 1])],
    }
    return pd.DataFrame(
        {"site": site, "x": x, "arm": arm, "beds": site**2, "w": 1 + site % 2 + (x > 2), **outcomes}
    )


def profiled(formula, table, analysis=None, **options):
    study = replace(Study.of(formula, site_intercepts=True, **options), own_intercepts=True)
    return fit_study(open_sites(table, "site", study), study, analysis or Analysis())


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "multinomial"])
@pytest.mark.parametrize(
    ("analysis", "weights"), [({}, None), ({"errors": "robust"}, "w"), ({"l2": 0.1}, None)]
)
def test_eliminated_intercepts_give_the_fit_with_a_column_for_each_site(table, family, analysis, weights):
    formula, options = f"{family} ~ x + arm", {"family": family, "weights": weights}
    ours = profiled(formula, table, Analysis(**analysis), **options)
    whole = fk.fit(formula, table, site="site", site_intercepts=True, **options, **analysis)
    assert not any("site" in name or "Intercept" in name for name in ours.params.index)
    np.testing.assert_allclose(ours.params, whole.params[ours.params.index], atol=1e-8)
    np.testing.assert_allclose(ours.bse, whole.bse[ours.bse.index], rtol=1e-7)
    assert ours.statistics == pytest.approx(whole.statistics, rel=1e-8)
    assert (ours.rows, ours.rows_dropped, ours.df) == (whole.rows, whole.rows_dropped, whole.df)


def test_a_site_with_one_outcome_sets_itself_aside_and_the_rest_is_statsmodels(table):
    ours, rows = profiled("binomial ~ x + beds", table), table[table.site != 5]
    theirs = smf.glm(
        "binomial ~ x + C(site)", rows.astype({"binomial": int}), family=sm.families.Binomial()
    ).fit()
    assert (ours.rows, ours.collinear) == (len(rows), ["beds"])
    assert (ours.params["x"], ours.bse["x"], ours.aic) == pytest.approx(
        (theirs.params["x"], theirs.bse["x"], theirs.aic)
    )
    with pytest.raises(fk.InputError, match="cannot predict: each site kept its own intercept"):
        ours.predict(table)
