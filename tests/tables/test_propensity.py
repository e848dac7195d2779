"""Propensity weights, against estimating equations that are stacked and differentiated by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_fprime
from tables.oracles import design, glm, patients

import fedkeel as fk

TREATMENT = "arm ~ x + group"
TABLE = patients(600, sites=20)
TABLE["arm"] = (
    0.8 * TABLE["x"] + (TABLE["group"] == "b") - 0.7 > np.random.default_rng(1).logistic(size=600)
) * 1
WEIGHTS = {
    "ate": lambda a, e: a / e + (1 - a) / (1 - e),
    "att": lambda a, e: a + (1 - a) * e / (1 - e),
    "overlap": lambda a, e: np.abs(a - e),
}


def stacked(estimand, score, size, given=1.0, groups=None):
    """The outcome's coefficients and errors. `score(coefficients, weights)` has a row for each patient."""
    Z, arm = design("x + group", TABLE).to_numpy(), TABLE["arm"].to_numpy()

    def scores(params):
        chance = special.expit(Z @ params[size:])
        weights = given * WEIGHTS[estimand](arm, chance)
        return np.hstack([score(params[:size], weights), Z * (given * (arm - chance))[:, None]])

    root = optimize.root(lambda params: scores(params).sum(axis=0), np.zeros(size + Z.shape[1]), tol=1e-13).x
    bread = np.linalg.inv(approx_fprime(root, lambda params: scores(params).sum(axis=0), centered=True))
    units = scores(root) if groups is None else pd.DataFrame(scores(root)).groupby(groups).sum().to_numpy()
    return root[:size], np.sqrt(np.diag(bread @ units.T @ units @ bread.T))[:size]


def logistic(terms):
    X, y = design(terms, TABLE).to_numpy(), TABLE["binomial"].to_numpy()
    return lambda b, weights: X * (weights * (y - special.expit(X @ b)))[:, None]


def test_overlap_weights_in_the_burn_units_are_those_of_r(data):
    options = {
        "site": "facility",
        "propensity": "inh_inj ~ age + tbsa + flame + gender",
        "estimand": "overlap",
    }
    linear = fk.fit("I(death == 'Dead') ~ inh_inj", data / "burn1000.csv", "gaussian", **options)
    assert linear.params.iloc[1] == pytest.approx(0.1363979, abs=1e-7)
    assert linear.propensity.errors_if_fixed.iloc[1] == pytest.approx(0.0608228, abs=1e-7)
    effect = fk.fit("death ~ inh_inj", data / "burn1000.csv", **options).effect.loc["difference"]
    np.testing.assert_allclose(effect[["estimate", "std_error"]], linear.table().iloc[1, :2], rtol=1e-6)
    assert linear.balance["difference"]["tbsa"] == pytest.approx(1.332327, abs=1e-6)
    # Overlap weights balance every column of a logistic model exactly.
    np.testing.assert_allclose(linear.balance["weighted_difference"], 0, atol=1e-6)


@pytest.mark.parametrize("estimand", WEIGHTS)
@pytest.mark.parametrize("weights", [None, "w"])
def test_errors_are_those_of_the_stacked_equations(estimand, weights):
    fit = fk.fit(
        "binomial ~ arm + z", TABLE, site="site", propensity=TREATMENT, estimand=estimand, weights=weights
    )
    params, errors = stacked(estimand, logistic("arm + z"), 3, TABLE["w"].to_numpy() if weights else 1.0)
    np.testing.assert_allclose(fit.params, params, rtol=1e-6)
    np.testing.assert_allclose(fit.bse, errors, rtol=1e-6)


def test_clustered_errors_stack_each_site_s_scores():
    fit = fk.fit("binomial ~ arm", TABLE, site="site", propensity=TREATMENT, errors="cluster")
    _, errors = stacked("ate", logistic("arm"), 2, groups=TABLE["site"])
    np.testing.assert_allclose(fit.bse, errors * np.sqrt(20 / 19), rtol=0.02)


def test_a_cox_model_s_errors_stack_its_score_residuals():
    arm, event, time = (TABLE[name].to_numpy() for name in ("arm", "event", "time"))
    at_risk = time[:, None] >= time

    def residuals(b, weights):
        risk = weights * np.exp(b[0] * arm)
        total = risk @ at_risk
        away = arm[:, None] - (risk * arm) @ at_risk / total
        return (weights * event * away.diagonal() - risk * ((at_risk * away) @ (weights * event / total)))[
            :, None
        ]

    fit = fk.fit("Surv(time, event) ~ arm", TABLE, propensity=TREATMENT)
    np.testing.assert_allclose([fit.params, fit.bse], stacked("ate", residuals, 1), rtol=1e-6)


def test_the_balance_table_holds_the_arms_weighted_means():
    fit = fk.fit("gaussian ~ arm", TABLE, site="site", propensity=TREATMENT, estimand="att")
    weights = WEIGHTS["att"](TABLE["arm"], glm(TREATMENT, TABLE, "binomial").fittedvalues)
    (_, control), (_, treated) = TABLE.assign(weight=weights).groupby("arm")
    mean = np.average(control["x"], weights=control["weight"])
    expected = [
        control["x"].mean(),
        treated["x"].mean(),
        mean,
        (treated["x"].mean() - mean) / treated["x"].std(),
    ]
    row = fit.balance.loc["x", ["untreated", "treated", "weighted_untreated", "weighted_difference"]]
    np.testing.assert_allclose(row, expected, rtol=1e-6)
    effective = control["weight"].sum() ** 2 / (control["weight"] ** 2).sum()
    np.testing.assert_allclose(fit.propensity.arms["effective"], [effective, len(treated)], rtol=1e-6)
    assert fit.effect["estimate"]["1"] == pytest.approx(treated["gaussian"].mean())


def test_an_adjusted_effect_among_the_treated_is_standardised_to_them():
    fit = fk.fit("binomial ~ arm + x", TABLE, site="site", propensity=TREATMENT, estimand="att")
    treated = TABLE.query("arm == 1")
    np.testing.assert_allclose(
        fit.effect["estimate"][:2], [fit.predict(treated.assign(arm=a)).mean() for a in (0, 1)]
    )


def test_a_treatment_may_be_true_or_false_and_name_its_reference():
    table = TABLE.assign(arm=TABLE["arm"] > 0)
    plain, turned = (
        fk.fit("binomial ~ arm", table, propensity=f"{arm} ~ x").effect
        for arm in ("arm", "C(arm, Treatment(True))")
    )
    assert list(plain.index[:2]) == list(turned.index[1::-1]) == ["False", "True"]
    assert plain["estimate"]["difference"] == pytest.approx(-turned["estimate"]["difference"])


def test_a_weighted_model_is_scored_elsewhere_without_its_weights():
    fit, others = fk.fit("binomial ~ arm + z", TABLE, propensity=TREATMENT), TABLE.drop(columns="x")
    scores = fit.validate(others).overall[["observed", "predicted"]]
    np.testing.assert_allclose(scores, [others["binomial"].mean(), fit.predict(others).mean()])


@pytest.mark.parametrize("seed", range(3))
def test_any_split_of_the_rows_gives_the_same_fit(seed):
    table = TABLE.assign(z=TABLE["z"].mask(TABLE.index % 9 == 0))
    places = np.random.default_rng(seed).zipf(1.5, len(table)) % 30
    whole, split = (
        fk.fit("binomial ~ arm", rows, propensity=f"{TREATMENT} + z")
        for rows in (table, [part for _, part in table.groupby(places)])
    )
    assert split.rows == table["z"].count()
    pd.testing.assert_frame_equal(split.effect, whole.effect, rtol=1e-6)
    pd.testing.assert_frame_equal(split.balance, whole.balance, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("binomial ~ x", {"propensity": TREATMENT}, "not a term"),
        ("binomial ~ group", {"propensity": "group ~ x"}, "two values"),
        ("binomial ~ arm", {"propensity": "arm ~ x + binomial"}, "cannot be in the model of treatment"),
        ("binomial ~ arm", {"propensity": "arm ~ I(arm * z)"}, "model of treatment has no fit"),
        ("binomial ~ arm", {"propensity": TREATMENT, "errors": "classical"}, "classical errors are wrong"),
        ("binomial ~ arm", {"propensity": TREATMENT, "estimand": "atc"}, "estimand"),
        ("binomial ~ arm", {"propensity": TREATMENT, "against": "binomial ~ 1"}, "cannot go with --against"),
        ("binomial ~ arm", {"estimand": "att"}, "needs the model of treatment"),
    ],
)
def test_weights_that_have_no_meaning_are_refused(formula, options, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.fit(formula, TABLE, site="site", **options)
