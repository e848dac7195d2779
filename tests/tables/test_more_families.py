"""Negative binomial and ordinal models, counts of successes, and Firth's correction. Values are R 4.2.2's."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from deploy.simulated import network_of
from scipy import optimize, special
from statsmodels.miscmodels.ordinal_model import OrderedModel
from tables import oracles

import fedkeel as fk
from fedkeel.problems.linear import LinearRows
from fedkeel.tables.families import FAMILIES

STAYS = "los ~ hmo + white + C(type)"


def patients(**keywords):
    table = oracles.patients(**keywords)
    frailty = np.random.default_rng(1).gamma(1.5, 1 / 1.5, len(table))
    table["count"] = np.random.default_rng(2).poisson(table["years"] * np.exp(table["x"] / 2) * frailty)
    return table.assign(grade=table["stage"].str.len(), rare=table["binomial"] * (table["group"] != "c"))


def test_the_negative_binomial_fit_is_that_of_glm_nb(data):
    fit = fk.fit(STAYS, data / "medpar.csv", "negative_binomial", "provnum")
    assert (fit.params["hmo"], fit.bse["hmo"]) == pytest.approx((-0.06795522158, 0.05321374841), abs=1e-8)
    assert fit.statistics["theta"] == pytest.approx(2.243376204, abs=1e-7)
    assert (fit.llf, fit.aic) == pytest.approx((-4797.476603, 9606.953205), abs=1e-5)
    robust = fk.fit(STAYS, data / "medpar.csv", "negative_binomial", "provnum", errors="robust")
    assert robust.bse["hmo"] == pytest.approx(0.05122673865, abs=1e-8)
    poisson = fk.fit(STAYS, data / "medpar.csv", "poisson", "provnum")
    assert poisson.statistics["dispersion"] == pytest.approx(6.26, abs=0.005)
    assert "--family negative_binomial" in poisson.cautions[0]


def test_the_ordinal_fit_is_that_of_polr(data):
    formula, where = "OCCODE ~ RXASP + AGE + SEX + RCONSC", "OCCODE in [1, 2, 3, 4]"
    fit = fk.fit(formula, data / "ist.csv.gz", "ordinal", "COUNTRY", where=where)
    aspirin = fit.params["RXASP[T.Y]"], fit.bse["RXASP[T.Y]"]
    assert aspirin == pytest.approx((0.06870732, 0.02681942), abs=1e-7)
    assert fit.llf == pytest.approx(-23170.77919, abs=1e-5)
    np.testing.assert_allclose(fit.params.iloc[-3:], [-3.64672345, -1.46594095, -0.27471821], atol=1e-6)
    assert fit.table()["ratio"].isna().tolist() == [False] * 5 + [True] * 3


def test_site_intercepts_have_the_clustered_errors_of_vcovcl(data):
    for formula, options in ((STAYS, {"site_intercepts": True}), (f"{STAYS} + C(provnum)", {})):
        fit = fk.fit(formula, data / "medpar.csv", "poisson", "provnum", errors="cluster", **options)
        assert (fit.params["hmo"], fit.bse["hmo"]) == pytest.approx((-0.0917714, 0.0618564), abs=1e-7)
        assert fit.bse.isna().sum() == 54


def test_counts_of_successes_are_fitted_as_in_r():
    table = pd.DataFrame(
        {"x": range(1, 10), "s": [2, 3, 5, 6, 9, 12, 14, 17, 0], "n": [20, 19, 22, 18, 21, 20, 19, 22, 0]}
    )
    fit = fk.fit("cbind(s, n - s) ~ x", [table[:3], table[3:]])
    np.testing.assert_allclose(fit.params, [-2.7342942569, 0.5114964628], atol=1e-9)
    np.testing.assert_allclose(fit.bse, [0.4793675, 0.0902223], atol=1e-6)
    assert (fit.llf, fit.deviance) == pytest.approx((-12.7191882403, 0.2897404362))
    assert "68 successes in 161 trials" in fit.summary()
    with pytest.raises(fk.InputError, match="negative"):
        fk.fit("cbind(s, s - n) ~ x", table)
    with pytest.raises(fk.InputError, match="binomial outcome"):
        fk.fit("cbind(s, n - s) ~ x", table, "poisson")


@pytest.mark.parametrize(
    ("family", "shape"),
    [("negative_binomial", [0.3]), ("negative_binomial", [7.5]), ("ordinal", [0.2, -0.1])],
)
def test_the_derivatives_are_those_of_the_loss(family, shape):
    random, objective = np.random.default_rng(0), FAMILIES[family].objective(0.0, False)
    rows = LinearRows(random.normal(size=(50, 2)), random.integers(3, size=50) * 1.0, None, random.random(50))
    x = fk.Vector.of(np.array([0.4, -0.7, *shape]))

    def differences(function):
        steps = [fk.Vector.of(1e-4 * unit) for unit in np.eye(x.size)]
        return np.array([(function(x + step) - function(x - step)) / 2e-4 for step in steps])

    gradient, hessian = objective.gradient(x, rows, None).tree, objective.hessian(x, rows, None)
    np.testing.assert_allclose(gradient, differences(lambda at: objective.loss(at, rows, None)), atol=1e-8)
    np.testing.assert_allclose(
        hessian, differences(lambda at: objective.gradient(at, rows, None).tree), atol=1e-8
    )
    np.testing.assert_allclose(objective.hessian_product(x, x, rows, None).tree, hessian @ x.tree)


def test_a_negative_binomial_model_takes_an_offset_and_predicts_once_saved(tmp_path):
    table = patients()
    fit = fk.fit("count ~ x + group + offset(log(years))", table, "negative_binomial", "site")
    model = sm.NegativeBinomial(table["count"], oracles.design("x + group", table), exposure=table["years"])
    pooled = model.fit(model.fit(disp=False).params, method="newton", disp=False)
    np.testing.assert_allclose(fit.params, [*pooled.params.iloc[:-1], -np.log(pooled.params["alpha"])], 1e-6)
    fit.save(tmp_path)
    np.testing.assert_allclose(fk.load(tmp_path).predict(table), pooled.predict(), 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_counts_without_extra_variance_are_sent_to_poisson(seed):
    table = patients(seed=seed).assign(count=np.random.default_rng(seed).binomial(6, 0.5, 400))
    fit = fk.fit("count ~ x", table, "negative_binomial", "site")
    assert not fit.reached
    assert "Use --family poisson" in fit.message


@pytest.mark.parametrize(("mean", "theta"), [(0.2, 0.05), (30, 0.1), (300, 300), (2000, 3000), (1e6, 50)])
def test_theta_is_found_at_any_size_of_counts(mean, theta):
    random, table = np.random.default_rng(0), patients(rows=2000)
    table["count"] = random.poisson(mean * np.exp(table["x"] / 2) * random.gamma(theta, 1 / theta, 2000))
    fit = fk.fit("count ~ x", table, "negative_binomial", "site")
    assert abs(fit.params["log(theta)"] - np.log(theta)) < 3 * fit.bse["log(theta)"] < 0.5


def test_an_ordinal_model_predicts_each_level_once_saved(tmp_path):
    table = patients().assign(constant=3.0)
    formula = "C(stage, levels=['I', 'II', 'III']) ~ x + z + group"
    fit = fk.fit(f"{formula} + constant", table, "ordinal", "site", validate=True, by_site=True)
    columns = oracles.design("x + z + group", table).drop(columns="Intercept")
    pooled = OrderedModel(table["grade"], columns, distr="logit").fit(method="newton", disp=False)
    np.testing.assert_allclose(fit.params.iloc[:4], pooled.params.iloc[:4], 1e-5)
    np.testing.assert_allclose(fit.bse.iloc[:5], pooled.bse.iloc[:5], 1e-4)
    assert fit.collinear == ["constant"]
    fit.save(tmp_path)
    np.testing.assert_allclose(fk.load(tmp_path).predict(table), pooled.predict(), atol=1e-6)


def test_two_ordered_levels_are_logistic_regression():
    table = patients()
    ordinal = fk.fit("binomial ~ x + z", table, "ordinal", "site", weights="w", errors="robust")
    logistic = fk.fit("binomial ~ x + z", table, site="site", weights="w", errors="robust")
    np.testing.assert_allclose(np.roll(ordinal.params, 1) * [-1, 1, 1], logistic.params)
    np.testing.assert_allclose(np.roll(ordinal.bse, 1), logistic.bse)


def test_the_alphabet_is_not_taken_for_the_order_of_levels():
    table = patients()
    with pytest.raises(fk.InputError, match=r"C\(group, levels="):
        fk.fit("group ~ x", table, "ordinal", "site")
    table["group"] = pd.Categorical(table["group"], ["c", "a", "b"], ordered=True)
    assert list(fk.fit("group ~ x", table, "ordinal", "site").params.index) == ["x", "c|a", "a|b"]


def test_firth_adds_a_half_to_each_cell_of_a_two_by_two_table():
    table = pd.DataFrame({"arm": [0, 1], "s": [7, 0], "f": [13, 25]})
    fit = fk.fit("cbind(s, f) ~ arm", [table[:1], table[1:]], firth=True)
    np.testing.assert_allclose(fit.params.cumsum(), np.log([7.5 / 13.5, 0.5 / 25.5]))
    counts = fk.fit("s ~ arm", table, "poisson", firth=True)
    np.testing.assert_allclose(np.exp(counts.params.cumsum()), [7.5, 0.5])


def test_the_advice_on_separation_gives_the_maximum_of_the_penalised_likelihood():
    table, formula = patients(), "rare ~ x + z + group"
    assert "--firth" in fk.fit(formula, table, site="site").message
    fit = fk.fit(formula, table, site="site", firth=True)
    X = oracles.design("x + z + group", table)[fit.params.index].to_numpy()

    def information(risk):
        return X.T * risk * (1 - risk) @ X

    def score(params):
        risk = special.expit(X @ params)
        leverage = risk * (1 - risk) * np.einsum("ij,jk,ik->i", X, np.linalg.inv(information(risk)), X)
        return (table["rare"] - risk + leverage * (0.5 - risk)) @ X

    params = optimize.root(score, np.zeros(5), tol=1e-12).x
    risk = special.expit(X @ params)
    np.testing.assert_allclose(fit.params, params, atol=1e-7)
    np.testing.assert_allclose(fit.bse, np.diag(np.linalg.inv(information(risk))) ** 0.5, 1e-6)
    assert fit.llf == pytest.approx(np.log(np.where(table["rare"], risk, 1 - risk)).sum())
    with pytest.raises(fk.InputError, match="binomial and Poisson"):
        fk.fit("gaussian ~ x", table, firth=True)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("count ~ x + group", {"family": "negative_binomial"}),
        ("count ~ x", {"family": "negative_binomial", "site_intercepts": True, "errors": "robust"}),
        ("grade ~ x + group", {"family": "ordinal"}),
        ("cbind(poisson, count) ~ x", {}),
        ("rare ~ x + group", {"firth": True}),
    ],
)
def test_real_sites_give_the_fit_of_their_files(tmp_path, formula, options):
    tables = {name: rows.drop(columns="site") for name, rows in patients(sites=3).groupby("site")}
    real = fk.fit(formula, network_of(tmp_path, tables).connect(), **options)
    files = fk.fit(formula, tables, **options)
    np.testing.assert_allclose(real.params, files.params[real.params.index], 1e-7)
    np.testing.assert_allclose(real.bse, files.bse[real.params.index], 1e-6)
