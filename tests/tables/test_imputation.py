"""Multiple imputation, against R's mice and against the fit of the rows before their values were lost."""

import json
import threading

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from tables.oracles import assert_same, glm, heart, patients, read

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.tables.fitting.uncertainty import Uncertainty
from fedkeel.tables.imputation.chain import Chain

HEART = "disease ~ age + sex + C(cp) + trestbps + chol + thalach + exang + oldpeak"
WHOLE = patients(1500)
WHOLE["gaussian"] = WHOLE.eval("6 * x + z / 5 + 5 * (group == 'b')") + np.random.default_rng(1).normal(
    0, 8, 1500
)


def losing(*columns, table=WHOLE, share=0.3):
    """Rows with a high outcome lose values far more often, which biases the complete rows."""
    random, chance = np.random.default_rng(0), 2 * share * table["gaussian"].rank(pct=True)
    return table.assign(**{name: table[name].mask(random.random(len(table)) < chance) for name in columns})


def assert_recovered(fit, whole):
    """The estimates differ from those of the whole table by the part of their error that the gaps add."""
    assert fit.rows == whole.rows
    gap = (fit.params - whole.params) / np.sqrt(np.diag(fit.between) + (0.1 * whole.bse) ** 2)
    assert gap.abs().max() < 3.5, gap
    assert (fit.bse / whole.bse).between(0.85, 2.5).all(), fit.bse / whole.bse


@pytest.fixture
def completed(monkeypatch):
    """Each table's columns in each imputation."""
    found, original = {}, Chain.completed

    def spied(self, imputation):
        return found.setdefault((self.rows.table.name, imputation), original(self, imputation))

    monkeypatch.setattr(Chain, "completed", spied)
    return found


def test_the_heart_study_agrees_with_mice_within_100_exchanges(data):
    options = {"missing": {"chol": 0, "trestbps": 0}}
    complete = fk.fit(HEART, heart(data), accept="row-loss", **options)
    assert complete.rows == 672
    np.testing.assert_allclose(complete.table().loc["oldpeak"][:2], [0.708, 0.125], atol=5e-4)
    fit = fk.fit(HEART, heart(data), impute=20, **options)  # Switzerland has no cholesterol at all
    assert (fit.rows, fit.imputed["chol"]) == (920, 202)
    assert fit.exchanges <= 100
    np.testing.assert_allclose(fit.table().loc["oldpeak"][:2], [0.544, 0.104], atol=0.025)
    # mice(m=100, method="norm"), with logreg for exang.
    mice = {"sex": (1.5136, 0.2396), "chol": (0.004409, 0.001843), "thalach": (-0.017033, 0.004123)}
    for name, (estimate, error) in (mice | {"exang": (0.9501, 0.2189), "oldpeak": (0.5362, 0.1029)}).items():
        assert fit.params[name] == pytest.approx(estimate, abs=0.3 * error)
        assert fit.bse[name] == pytest.approx(error, rel=0.1)


def test_a_cox_model_agrees_with_mice_given_the_cumulative_hazard(data):
    fit = fk.fit(
        "Surv(time, status) ~ age + sex + meal.cal + wt.loss", data / "lung.csv", site="inst", impute=20
    )
    estimates, errors = (
        [0.017042, -0.52622, -0.00018036, -0.0020445],
        [0.010348, 0.18754, 0.00026692, 0.0067717],
    )
    assert (np.abs(fit.params - estimates) < 0.4 * np.array(errors)).all()
    np.testing.assert_allclose(fit.bse, errors, rtol=0.15)


def test_categories_agree_with_mice_s_polyreg(data):
    table, row = read(data / "tbi.csv")[:3000], np.arange(3000)
    table["pupil"] = table["pupil"].mask((row % 3 == 0) & ((table["mort"] == 1) | (row % 2 == 0)))
    table["motor_score"] = table["motor_score"].mask(row % 5 == 0)
    fit = fk.fit("mort ~ age + motor_score + pupil + hypox", table, site="name", impute=20)
    estimates = [-2.13067, 0.029015, -0.35366, -0.68053, -0.93485, 1.33059, 0.84563, 0.43340]
    errors = np.array([0.17840, 0.0032408, 0.16125, 0.15308, 0.15915, 0.13939, 0.14146, 0.11337])
    assert (np.abs(fit.params - estimates) < 0.4 * errors).all()
    np.testing.assert_allclose(fit.bse, errors, rtol=0.15)


def test_rubin_s_rules_and_their_degrees_of_freedom_are_those_of_mice():
    estimates, variances = np.array([[1.0, 1.3, 0.8, 1.1, 0.95]]).T, [0.04, 0.05, 0.045, 0.042, 0.047]
    for complete, degrees in ((47, 9.968990526), (None, 17.34098812)):
        pooled = Uncertainty.pooled(estimates, [Uncertainty(np.array([[v]]), complete) for v in variances])
        np.testing.assert_allclose([pooled.covariance[0], pooled.degrees(np.eye(1))], [[0.0862], [degrees]])


def test_the_fit_pools_the_fits_of_the_completed_tables(completed, tmp_path):
    table = losing("x", "group")
    fit, fits = fk.fit("binomial ~ x + group + z", table, site="site", impute=4, effect="group"), []
    for columns in completed.values():
        full = table.assign(x=columns["x"].values, group=np.array(list("abc"))[columns["group"].codes])
        pd.testing.assert_frame_equal(full.where(table.notna()), table)
        fits.append(fk.fit("binomial ~ x + group + z", full, effect="group"))
    for ours, tables in (
        (fit.table(), [f.table() for f in fits]),
        (fit.effect[:5], [f.effect[:5] for f in fits]),
    ):
        estimates, errors = (np.array([each[name] for each in tables]) for name in ("estimate", "std_error"))
        np.testing.assert_allclose(ours["estimate"], estimates.mean(axis=0), rtol=1e-6)
        variances = (errors**2).mean(axis=0) + 1.25 * estimates.var(axis=0, ddof=1)
        np.testing.assert_allclose(ours["std_error"] ** 2, variances, rtol=1e-6)
    row = fit.table().loc["x"]
    assert row["upper"] == pytest.approx(row["estimate"] + stats.t.ppf(0.975, row["df"]) * row["std_error"])
    fit.save(tmp_path)
    pd.testing.assert_frame_equal(fk.load(tmp_path).wald(), fit.wald())
    assert fk.load(tmp_path).contrast({"x": 1}, {"x": 0})["upper"] == pytest.approx(row["upper"])
    assert fit.predict(table).isna().sum() == table[["x", "group"]].isna().any(axis=1).sum()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("gaussian ~ x + group + z", {}),
        ("gaussian ~ x + log(years) + binomial", {"site_intercepts": True}),
        ("gaussian ~ x * event + scale(z)", {"errors": "robust"}),
        ("gaussian ~ event + x", {"propensity": "event ~ x + z"}),
    ],
)
def test_imputing_recovers_the_fit_that_the_complete_rows_miss(formula, options):
    table = losing("x", "group", "years", "binomial", "z")
    whole = fk.fit(formula, WHOLE, site="site", **options)
    assert_recovered(fk.fit(formula, table, site="site", impute=8, **options), whole)


def test_a_column_that_one_table_lacks_is_imputed_from_the_others():
    tables = {
        site: rows.drop(columns=["z", "group"] * (site == "s002")) for site, rows in WHOLE.groupby("site")
    }
    fit = fk.fit("gaussian ~ x + z + group", tables, impute=8)
    assert_recovered(fit, fk.fit("gaussian ~ x + z + group", WHOLE))
    assert any("has no column z and group" in sentence for sentence in fit.description)


def test_sites_that_differ_in_level_do_not_dilute_an_effect_within_them():
    random, site = np.random.default_rng(0), np.arange(2000) % 20
    x = random.normal(size=2000) + random.normal(size=20)[site]
    table = pd.DataFrame(
        {"site": site, "x": x, "y": x + 5 * random.normal(size=20)[site] + random.normal(size=2000)}
    )
    fit = fk.fit(
        "y ~ x",
        table.assign(x=table["x"].mask(random.random(2000) < 0.4)),
        site="site",
        impute=5,
        site_intercepts=True,
    )
    assert fit.params["x"] == pytest.approx(1, abs=0.07)


def test_imputed_values_keep_every_term_defined(completed):
    spline = "bs(z, knots=[50], lower_bound=20, upper_bound=80)"
    fit = fk.fit(
        f"gaussian ~ {spline} + log(w - 0.49) + I(day == 1)",
        losing("z", "w", "day", table=WHOLE.eval("day = day % 5")),
        impute=2,
    )
    for columns in completed.values():
        assert 20 <= columns["z"].values.min() < columns["z"].values.max() <= 80
        assert columns["w"].values.min() > 0.49
        assert columns["day"].labels == list("01234")
    assert "towards a straight line" in fit.cautions[0]


def test_on_files_the_seed_decides_the_draws():
    table = losing("x")
    first, again, other = (fk.fit("gaussian ~ x", table, impute=3, seed=seed).params for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_rows_without_the_outcome_or_outside_the_filter_are_left_out():
    table = losing("x", "binomial")
    fit = fk.fit(
        "binomial ~ x + z", table.assign(z=table["z"].mask(table.index % 5 == 0)), where="x < 1.6", impute=2
    )
    assert (fit.rows, list(fit.imputed)) == (len(table.query("x < 1.6").dropna()), ["z"])


def test_a_table_without_gaps_has_its_ordinary_fit():
    assert_same(fk.fit("binomial ~ x", WHOLE, impute=20), glm("binomial ~ x", WHOLE, "binomial"))


def test_a_separated_imputation_is_no_fit_and_leaves_no_thread():
    before = set(threading.enumerate())
    fit = fk.fit(
        "binomial ~ x + sure", losing("x").assign(sure=WHOLE["binomial"] * (WHOLE["z"] > 70)), impute=3
    )
    assert (fit.status, fit.unbounded) == ("separated", ["sure"])
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


@pytest.mark.parametrize("column", ["group", "event"])
def test_missing_is_a_level_that_comes_last(column):
    table = losing(column).replace({"group": {"a": "x", "b": "y", "c": "z"}})
    table.loc[table["site"] == "s000", column] = np.nan
    fit = fk.fit(f"gaussian ~ {column}", [rows for _, rows in table.groupby("site")], missing_as_level=column)
    codes = pd.factorize(table[column], sort=True, use_na_sentinel=False)[0]
    oracle = sm.OLS(table["gaussian"], sm.add_constant(np.eye(codes.max() + 1)[codes, 1:])).fit()
    assert fit.params.index[-1] == f"{column}[T.missing]"
    np.testing.assert_allclose(fit.params, oracle.params)
    np.testing.assert_allclose(fit.predict(table), oracle.fittedvalues)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"impute": 1}, "from 2 to 100"),
        ({"impute": True}, "from 2 to 100"),
        ({"impute": 5, "validate": True}, "--impute cannot go with --validate"),
        ({"impute": 5, "weights": "w"}, "--impute cannot go with --weights"),
        ({"impute": 5, "where": "isna(x)"}, "no site has enough values of x"),
    ],
)
def test_what_cannot_be_imputed_is_refused(options, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.fit("gaussian ~ x", losing("x"), site="site", **options)


def test_the_command_line_imputes(tmp_path, capsys):
    (table := losing("x", "group")).to_csv(file := tmp_path / "rows.csv", index=False)
    flags = ["--formula", "gaussian ~ x + group", "--impute", "3", "--missing-as-level", "group", "--json"]
    assert main(["fit", str(file), "--site", "site", *flags, "--out", str(tmp_path / "model")]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["imputations"], record["imputed"]) == (3, {"x": table["x"].isna().sum()})
    assert "group[T.missing]" in record["coefficients"]
