"""Standardised means, contrasts, tests of terms and intervals for predictions."""

import json

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from tables.oracles import FAMILIES, design, glm, patients, read

import fedkeel as fk
from fedkeel.cli import main

TABLE = patients()


def by_hand(formula, table, family, column, levels, cov_type="nonrobust", offset=0, **keywords):
    """The standardised means and their covariance, from statsmodels' fit."""
    oracle = glm(formula, table, family, cov_type, offset=offset + np.zeros(len(table)), **keywords)
    spec, link = formulaic.model_matrix(formula.split("~")[1], table).model_spec, FAMILIES[family]().link
    means, slopes = [], []
    for level in levels:
        X = spec.get_model_matrix(table.assign(**{column: level})).to_numpy(float)
        predictor = np.asarray(X @ oracle.params.to_numpy() + offset)
        means.append(link.inverse(predictor).mean())
        slopes.append(link.inverse_deriv(predictor) @ X / len(X))
    return np.array(means), np.array(slopes) @ oracle.cov_params().to_numpy() @ np.transpose(slopes)


def assert_effect(effect, means, covariance):
    np.testing.assert_allclose(effect["estimate"][: len(means)], means, rtol=1e-7)
    np.testing.assert_allclose(effect["std_error"][: len(means)], np.sqrt(np.diag(covariance)), rtol=1e-6)
    spread = np.sqrt(covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1])
    np.testing.assert_allclose(effect.iloc[len(means), :2], [means[1] - means[0], spread], rtol=1e-6)


def test_standardised_risks_in_the_stroke_trial_are_those_of_r(data):
    formula = "I(OCCODE <= 2) ~ RXASP + AGE + SEX + RSBP + RCONSC"
    fit = fk.fit(formula, data / "ist.csv.gz", site="HOSPNUM", where="OCCODE in [1, 2, 3, 4]", effect="RXASP")
    assert list(fit.effect.index) == ["N", "Y", "difference", "ratio"]
    np.testing.assert_allclose(fit.effect["estimate"][:3], [0.6353769, 0.6220784, -0.01329848], atol=1e-7)
    assert fit.effect["std_error"]["difference"] == pytest.approx(0.006348774, abs=1e-8)


def test_a_robust_difference_in_days_is_that_of_r_s_sandwich(data):
    formula = "los ~ hmo * C(type) + white"
    effect = fk.fit(formula, data / "medpar.csv", "poisson", "provnum", errors="robust", effect="hmo").effect
    np.testing.assert_allclose(effect["estimate"][:3], [9.955266530, 8.886179409, -1.069087122], atol=1e-6)
    assert effect["std_error"]["difference"] == pytest.approx(0.514735408, abs=1e-6)


def test_a_contrast_and_a_term_s_test_in_gusto_are_those_of_r(data, tmp_path):
    age = "cr(age, knots=[50, 60, 70], lower_bound=19, upper_bound=111)"
    formula = f"day30 ~ tx + {age} + Killip + minimum(sysbp, 120) + pulse + miloc + pmi"
    fk.fit(formula, read(data / "gusto.csv.gz")).save(tmp_path)
    fit = fk.load(tmp_path)
    odds = fit.contrast({"age": 75}, {"age": 55})[["ratio", "ratio_lower", "ratio_upper"]]
    np.testing.assert_allclose(odds, [5.596175, 4.955442, 6.319755], atol=3e-6)
    np.testing.assert_allclose(fit.wald().loc["Killip", ["chi_square", "df"]], [392.4518, 3], rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize(("errors", "cov_type"), [("classical", "nonrobust"), ("robust", "HC0")])
def test_standardised_means_follow_the_delta_method(family, errors, cov_type):
    formula = f"{family} ~ group * x + z"
    fit = fk.fit(f"{formula} + offset(log(years))", TABLE, family, "site", errors=errors, effect="group")
    expected = by_hand(formula, TABLE, family, "group", "abc", cov_type, np.log(TABLE["years"]))
    assert_effect(fit.effect, *expected)
    assert list(fit.effect.index[3:]) == [f"{name} for {x}" for name in ("difference", "ratio") for x in "bc"]


def test_the_ratio_s_interval_is_that_of_a_log_linear_model():
    table = TABLE.assign(arm=(TABLE["group"] == "b") * 1)
    fit = fk.fit("poisson ~ arm + x", table, "poisson", "site", effect="arm")
    ratio, row = fit.effect.loc["ratio"], fit.table().loc["arm"]
    np.testing.assert_allclose(
        ratio[["estimate", "lower", "upper"]], row[["ratio", "ratio_lower", "ratio_upper"]]
    )


def test_a_measure_is_compared_at_the_values_given():
    fit = fk.fit("binomial ~ z + I(z**2) + x", TABLE, site="site", effect={"z": [30, 60]})
    assert_effect(fit.effect, *by_hand("binomial ~ z + I(z**2) + x", TABLE, "binomial", "z", [30, 60]))


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_each_class_has_the_mean_of_its_predictions(family):
    stage = "C(stage, levels=['I', 'II', 'III'])"
    fit = fk.fit(f"{stage} ~ group + x", TABLE, family, "site", effect="group=b,a")
    risks = fit.predict(TABLE.assign(group="a")).mean()
    np.testing.assert_allclose(fit.effect["estimate"][[f"{stage}: a" for stage in risks.index]], risks)
    # With one term, a mean is also one row's prediction.
    fit = fk.fit(f"{stage} ~ group", TABLE, family, "site", effect="group")
    row = fit.predict(pd.DataFrame({"group": ["b"]}), interval=True).iloc[0].xs("II", level=1)
    risk, error = fit.effect.loc["II: b", ["estimate", "std_error"]]
    reach = np.log(row["upper"] / (1 - row["upper"]) * (1 - risk) / risk)
    assert reach == pytest.approx(1.959964 * error / (risk * (1 - risk)), rel=1e-6)
    assert fit.effect["upper"]["II: b"] == pytest.approx(row["upper"], rel=1e-6)


def test_the_filter_chooses_patients_by_the_values_that_they_have():
    fit = fk.fit("binomial ~ group + x", TABLE, site="site", where="group == 'a' or x > 0", effect="group")
    kept = TABLE.query("group == 'a' or x > 0")
    assert_effect(fit.effect, *by_hand("binomial ~ group + x", kept, "binomial", "group", "abc"))


@pytest.mark.parametrize(
    ("formula", "effect", "cause"),
    [
        ("binomial ~ x + z", "z", "compares 2 to 20 values of z"),
        ("binomial ~ x", "group", "no term of the formula has that column"),
        ("binomial ~ group", "group=a,d", "no row has the level d"),
        ("Surv(time, event) ~ group", "group", "no mean to standardise"),
        ("binomial ~ I(group == 'b') + group", "group", "cannot be estimated"),
    ],
)
def test_an_effect_that_has_no_meaning_is_refused(formula, effect, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.fit(formula, TABLE, site="site", effect=effect)


def test_contrasts_tests_and_intervals_are_those_of_statsmodels():
    formula = "gaussian ~ group * x + z"
    fit, columns = fk.fit(formula, TABLE, site="site"), design(formula.split("~")[1], TABLE)
    oracle = sm.OLS(TABLE["gaussian"], columns).fit()
    mix = pd.Series({"group[T.b]": 1, "group[T.b]:x": 2}).reindex(columns.columns, fill_value=0)
    ours, theirs = fit.contrast({"group": "b", "x": 2}, {"group": "a", "x": 2}), oracle.t_test(mix.to_numpy())
    np.testing.assert_allclose(ours[["lower", "upper", "p_value"]], [*theirs.conf_int()[0], theirs.pvalue])
    for test, part in ((fit.wald().loc["group:x"], ":"), (fit.wald("group").iloc[0], "group")):
        theirs = oracle.f_test(np.eye(len(mix))[mix.index.str.contains(part)])
        np.testing.assert_allclose(test, [theirs.fvalue * theirs.df_num, theirs.df_num, theirs.pvalue])
    np.testing.assert_allclose(
        fit.predict(TABLE, interval=True, alpha=0.1)[["lower", "upper"]],
        oracle.get_prediction().conf_int(alpha=0.1),
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_prediction_s_interval_is_made_on_the_scale_of_the_link(family):
    fit, rows = (
        fk.fit(f"{family} ~ group + z", TABLE, family),
        TABLE.assign(z=TABLE["z"].mask(TABLE.index == 0)),
    )
    ends, oracle = fit.predict(rows, interval=True), glm(f"{family} ~ group + z", TABLE, family)
    assert ends.iloc[0].isna().all()
    np.testing.assert_allclose(
        ends[["lower", "upper"]][1:], oracle.get_prediction().conf_int()[1:], rtol=1e-6
    )


def test_a_contrast_names_the_column_that_it_depends_on():
    fit = fk.fit("Surv(time, event) ~ group * x + z", TABLE, site="site")
    with pytest.raises(fk.InputError, match="depends on x"):
        fit.contrast({"group": "b"}, {"group": "a"})
    with pytest.raises(fk.InputError, match="no term has a column age"):
        fit.contrast({"age": 1}, {"age": 2})
    decade = fit.contrast({"z": 60}, {"z": 50})
    assert decade["ratio"] == pytest.approx(np.exp(10 * fit.params["z"]))
    assert fit.wald()["p_value"]["z"] == pytest.approx(stats.chi2.sf(decade["statistic"] ** 2, 1))


def test_the_command_line_gives_effects_contrasts_and_intervals(tmp_path, capsys):
    TABLE.to_csv(file := tmp_path / "rows.csv", index=False)
    command = [
        "fit",
        str(file),
        "--site",
        "site",
        "--formula",
        "binomial ~ group + z",
        "--effect",
        "group=a,b",
    ]
    assert main([*command, "--json", "--out", str(tmp_path / "model")]) == 0
    record, fit = json.loads(capsys.readouterr().out), fk.load(tmp_path / "model")
    assert [line["measure"] for line in record["effect"]] == ["a", "b", "difference", "ratio"]
    assert [line["df"] for line in record["wald"]] == [2, 1]
    assert main(["contrast", str(tmp_path / "model"), "z=60", "z=50", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["estimate"] == pytest.approx(10 * fit.params["z"])
    assert main(["predict", str(tmp_path / "model"), str(file), "--interval"]) == 0
    assert capsys.readouterr().out.splitlines()[0].endswith("prediction,lower,upper")
