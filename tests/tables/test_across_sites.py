"""The sites' own estimates, validation on held-out sites, and nested models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from scipy import stats
from sklearn.metrics import brier_score_loss, roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects
from tables import oracles
from tables.oracles import patients

import fedkeel as fk
from fedkeel.tables.families.concordance import concordance


@pytest.mark.parametrize("family", [*oracles.FAMILIES, "cox"])
def test_own_estimates_are_each_sites_fit_and_their_heterogeneity_is_cochrans(family):
    table = patients()
    table["x"] *= np.where(table["site"] == "s000", -1, 1)
    outcome = "Surv(day, event)" if family == "cox" else family
    fit = fk.fit(f"{outcome} ~ x + z", table, family, "site", by_site=True, site_intercepts=family != "cox")
    alone = [
        oracles.cox("x + z", rows, "day", "event")
        if family == "cox"
        else oracles.glm(f"{family} ~ x + z", rows, family)
        for _, rows in table.groupby("site")
    ]
    estimates, errors = np.array([(each.params["x"], each.bse["x"]) for each in alone]).T
    own = fit.by_site.query("term == 'x'")
    np.testing.assert_allclose(own[["estimate", "std_error"]].T, [estimates, errors], rtol=1e-7)
    meta = combine_effects(estimates, errors**2, method_re="chi2")
    expected = [4, meta.q, meta.test_homogeneity().pvalue, meta.i2, meta.tau2]
    np.testing.assert_allclose(fit.heterogeneity.loc["x"], expected, rtol=1e-5)


def test_a_site_says_why_it_has_no_estimate():
    table = patients(500, sites=5)
    table.loc[:4, "site"] = "tiny"
    table.loc[table["site"] == "s001", "binomial"] = 1
    table = table.query("not (site == 's002' and group == 'a') and not (site == 's003' and group == 'c')")
    own = fk.fit("binomial ~ x + group", table, site="site", by_site=True).by_site
    notes = own.groupby("site")["note"].agg(list).to_dict()
    lacking = "constant or collinear here"
    assert notes["tiny"] == ["too few rows"] * 3
    assert notes["s001"] == ["only one outcome value"] * 3
    assert notes["s002"] == ["", lacking, lacking]  # without the reference, both would mean something else
    assert notes["s003"] == ["", "", lacking]


def test_validation_scores_each_site_by_the_fit_without_it():
    table = patients()
    validation = fk.fit("binomial ~ x + z", table, site="site", validate=True).validation
    for site, rows in table.groupby("site"):
        others = oracles.glm("binomial ~ x + z", table[table["site"] != site], "binomial")
        table.loc[rows.index, "risk"] = risk = others.predict(oracles.design("x + z", rows))
        expected = (
            roc_auc_score(rows["binomial"], risk),
            brier_score_loss(rows["binomial"], risk),
            risk.mean(),
        )
        assert tuple(validation.by_site.loc[site, ["auc", "brier", "predicted"]]) == pytest.approx(expected)
    assert validation.overall["brier"] == pytest.approx(brier_score_loss(table["binomial"], table["risk"]))
    tenths = table.groupby(table["risk"].rank().sub(1) // 40)[["risk", "binomial"]].mean()
    np.testing.assert_allclose(validation.calibration[["predicted", "observed"]], tenths)


@pytest.mark.parametrize("shared", [False, True])
def test_validation_of_a_cox_model_gives_each_sites_c_index(shared):
    table = patients()
    fit = fk.fit("Surv(day, event) ~ x + z", table, site="site", validate=True, shared_baseline=shared)
    for site, rows in table.groupby("site"):
        others = oracles.cox(
            "x + z", table[table["site"] != site], "day", "event", None if shared else ["site"]
        )
        expected = concordance_index(rows["day"], -rows[["x", "z"]] @ others.params, rows["event"])
        assert fit.validation.by_site.loc[site, "c_index"] == pytest.approx(expected)


def test_validation_of_a_linear_model_gives_the_root_mean_square_error():
    table = patients(sites=2)
    fit = fk.fit("gaussian ~ x", table, site="site", validate=True)
    first, second = (rows for _, rows in table.groupby("site"))
    errors = np.polyval(np.polyfit(second["x"], second["gaussian"], 1), first["x"]) - first["gaussian"]
    assert fit.validation.by_site["rmse"].iloc[0] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_many_sites_are_left_out_in_groups_and_the_output_says_so():
    table = patients(610, sites=61)
    fit = fk.fit("gaussian ~ 1", table, site="site", validate=True)
    others = table[~table["site"].isin(["s000", "s020", "s040", "s060"])]
    assert fit.validation.by_site.loc["s020", "predicted"] == pytest.approx(others["gaussian"].mean())
    assert "in 20 groups" in fit.summary()


def test_a_site_that_alone_holds_a_level_is_not_predicted():
    table = patients().query("site == 's000' or group != 'c'")
    validation = fk.fit("stage ~ x + group", table, site="site", validate=True).validation
    assert list(validation.by_site["note"]) == ["a term can be estimated only with this site", "", "", ""]
    assert validation.overall["rows"] == len(table) - 100


@given(
    st.lists(st.tuples(*[st.integers(0, 4)] * 2, st.booleans(), st.integers(1, 3)), min_size=1, max_size=40)
)
def test_concordance_counts_every_comparable_pair(rows):
    pairs = [
        (weight * other_weight, (1 + np.sign(risk - other_risk)) / 2)
        for risk, time, event, weight in rows
        for other_risk, other_time, other_event, other_weight in rows
        if event and (other_time > time or (other_time == time and not other_event))
    ]
    expected = [sum(weight * right for weight, right in pairs), sum(weight for weight, _ in pairs)]
    assert list(concordance(*np.array(rows, dtype=float).T)) == expected


def test_a_likelihood_ratio_test_uses_the_rows_common_to_both_models():
    table = patients()
    table.loc[:29, "z"] = np.nan
    small, large = "binomial ~ x", "binomial ~ x + z + group"
    statistic = 2 * np.subtract(
        *(oracles.glm(formula, table[30:], "binomial").llf for formula in (large, small))
    )
    for formula, other in ((small, large), (large, small)):
        test = fk.fit(formula, table, site="site", against=other).comparison
        assert test[:3] == (small, large, 370)
        assert test[3:] == pytest.approx((statistic, 3, stats.chi2.sf(statistic, 3)))


@pytest.mark.parametrize("outcome", ["gaussian", "Surv(day, event)"])
def test_a_line_is_nested_in_a_polynomial_and_a_logarithm_is_not(outcome):
    table = patients()
    assert fk.fit(f"{outcome} ~ poly(z, 3)", table, site="site", against=f"{outcome} ~ z").comparison.df == 2
    with pytest.raises(fk.InputError, match="not a special case"):
        fk.fit(f"{outcome} ~ poly(z, 2)", table, site="site", against=f"{outcome} ~ log(z)")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"against": "poisson ~ x"}, "same outcome"),
        ({"against": "binomial ~ x", "l2": 1}, "without a penalty"),
        ({"errors": "robust", "l2": 1}, "without a penalty"),
        ({"errors": "huber"}, "errors must be one of"),
        ({"l2": -1}, "l2 must be"),
        ({"validate": True, "site_intercepts": True}, "has not seen"),
        ({"test_hazards": True}, "Surv"),
        ({"shared_baseline": True}, "only a Cox model"),
        ({"method": "scaffold"}, "fk.Scaffold"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.fit("binomial ~ x + z", patients(), site="site", **options)


def test_a_cox_model_is_tested_against_the_one_with_no_terms():
    table = patients()
    rows = table[["x", "z", "day", "event", "site"]]
    pooled = CoxPHFitter().fit(rows, "day", "event", strata=["site"]).log_likelihood_ratio_test()
    test = fk.fit("Surv(day, event) ~ x + z", table, site="site", against="Surv(day, event) ~ 1").comparison
    assert (test.chi_square, test.df) == pytest.approx((pooled.test_statistic, 2))
