"""Each public multi-site table gives the fit of its pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from tables import oracles
from tables.oracles import HEART, assert_same

import fedkeel as fk

STROKE = "ID14 ~ RXASP + AGE + SEX + RSBP + RCONSC"
TCGA = "Surv(T, E) ~ . - pid - split"


def test_the_heart_fit_is_the_pooled_one_within_ten_exchanges(data):
    fit = fk.fit(HEART, oracles.heart(data))
    pooled = oracles.glm(
        HEART, pd.concat(map(oracles.read, oracles.heart(data)), ignore_index=True), "binomial"
    )
    assert_same(fit, pooled, 1e-9)
    assert (fit.rows, fit.rows_dropped, fit.engine) == (854, 66, "eager")
    assert fit.llf == pytest.approx(-361.00278, abs=5e-6)
    assert fit.exchanges <= 10


@pytest.mark.parametrize(
    ("file", "site", "formula", "family", "event"),
    [
        ("ist.csv.gz", "HOSPNUM", STROKE, "binomial", None),
        ("ist.csv.gz", "COUNTRY", STROKE, "binomial", None),
        ("gusto.csv.gz", "grps", "day30 ~ age + sex + Killip + hyp + hrt + miloc + tx", "binomial", None),
        ("tbi.csv", "name", "mort ~ age + motor_score + pupil + ct + hypox + tsah", "binomial", None),
        ("burn1000.csv", "facility", "death ~ age + tbsa + race + inh_inj + flame", "binomial", "Dead"),
        ("indo_rct.csv", "site", "outcome ~ rx + age + risk + gender", "binomial", "1_yes"),
        ("medpar.csv", "provnum", "los ~ hmo + white + age80 + C(type)", "poisson", None),
        ("math_achieve.csv", "School", "MathAch ~ SES * Sex + Minority + MEANSES", "gaussian", None),
    ],
)
def test_a_linear_model_is_the_pooled_one_within_twelve_exchanges(data, file, site, formula, family, event):
    fit = fk.fit(formula, data / file, family=family, site=site)
    table = oracles.read(data / file)
    if event:
        outcome = formula.split()[0]
        table[outcome] = (table[outcome] == event).astype(int)
    pooled = oracles.glm(formula, table, family)
    assert_same(fit, pooled)
    assert (fit.llf, fit.deviance, fit.aic) == pytest.approx(
        (pooled.llf, pooled.deviance, pooled.aic), abs=1e-6
    )
    assert fit.exchanges <= 12


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("file", "site", "time", "event", "terms"),
    [
        ("lung.csv", "inst", "time", "status", "age + sex + ph.ecog + wt.loss"),
        ("tcga_brca.csv", "site", "T", "E", "age_at_index + race_white + `ajcc_pathologic_stage_Stage IIIC`"),
        ("ist.csv.gz", "COUNTRY", "TD", "DIED", "RXASP + AGE + SEX + RCONSC"),
    ],
)
def test_a_cox_model_is_lifelines_within_twelve_exchanges(data, file, site, time, event, terms, shared):
    fit = fk.fit(f"Surv({time}, {event}) ~ {terms}", data / file, site=site, shared_baseline=shared)
    table = oracles.read(data / file).dropna(subset=[site, time])
    table[event] = table[event] == table[event].max()
    rows = oracles.design(terms, table).drop(columns="Intercept").join(table[[time, event, site]])
    pooled = CoxPHFitter().fit(
        rows.drop(columns=[site] * shared),
        time,
        event,
        strata=None if shared else [site],
        fit_options={"precision": 1e-13, "r_precision": 1e-16},
    )
    pooled.params, pooled.bse = pooled.params_, pooled.standard_errors_
    assert_same(fit, pooled, 1e-6)
    assert fit.llf == pytest.approx(pooled.log_likelihood_, abs=1e-6)
    assert fit.exchanges <= 12


def test_a_multinomial_model_is_the_pooled_one_within_twelve_exchanges(data):
    fit = fk.fit("pupil ~ age + ct + hypox + motor_score", data / "tbi.csv", site="name")
    table = oracles.read(data / "tbi.csv")
    columns = oracles.design("age + ct + hypox + motor_score", table)
    pooled = sm.MNLogit(table["pupil"], columns).fit(disp=False, tol=1e-12)
    assert list(fit.params.index) == [f"{level}: {name}" for level in ("None", "One") for name in columns]
    np.testing.assert_allclose(fit.params, pooled.params.to_numpy().T.ravel(), atol=1e-8)
    np.testing.assert_allclose(fit.bse, pooled.bse.to_numpy().T.ravel(), atol=1e-8)
    assert (fit.llf, fit.aic) == pytest.approx((pooled.llf, pooled.aic))
    assert fit.exchanges <= 12


@pytest.mark.parametrize("shared", [False, True])
def test_the_full_breast_cancer_model_has_seven_collinear_columns_and_no_finite_answer(data, shared):
    fit = fk.fit(TCGA, data / "tcga_brca.csv", site="site", shared_baseline=shared)
    assert (fit.status, len(fit.collinear)) == ("separated", 7)
    # The one patient in none of the four race columns has no event, so all four can rise together.
    assert {"race_asian", "race_white", "prior_malignancy_yes"} <= set(fit.unbounded)
    assert "age_at_index" not in fit.unbounded
    assert all(name in fit.message for name in fit.unbounded)


def test_its_ridge_fit_is_the_pooled_one(data):
    fit = fk.fit(TCGA, data / "tcga_brca.csv", site="site", l2=0.05)
    table = oracles.read(data / "tcga_brca.csv").drop(columns=["pid", "split"])
    # lifelines standardises by the sample deviation.
    pooled = CoxPHFitter(penalizer=0.05 * (len(table) - 1) / len(table))
    pooled.fit(table, "T", "E", strata=["site"], fit_options={"precision": 1e-13, "r_precision": 1e-16})
    np.testing.assert_allclose(fit.params, pooled.params_[fit.params.index], atol=1e-6)
    assert (len(fit.params), fit.collinear) == (39, [])
    assert fit.bse.empty
    assert fit.pvalues.empty


def test_site_intercepts_set_aside_and_name_the_sites_with_one_outcome(data):
    fit = fk.fit("death ~ age + tbsa", data / "burn1000.csv", site="facility", site_intercepts=True)
    table = oracles.read(data / "burn1000.csv").assign(death=lambda rows: (rows["death"] == "Dead") * 1)
    varies = table.groupby("facility")["death"].transform("nunique") == 2
    assert_same(fit, oracles.glm("death ~ age + tbsa + C(facility)", table[varies], "binomial"))
    *others, last = map(str, sorted(set(table["facility"][~varies])))
    aside = f"{', '.join(others)} and {last}."
    assert any("set aside" in sentence and aside in sentence for sentence in fit.description)


def test_switzerland_and_va_cannot_estimate_chest_pain_and_the_rest_are_their_own_fits(data):
    fit = fk.fit(HEART, oracles.heart(data), by_site=True)
    own = fit.by_site.set_index(["site", "term"])
    for file in oracles.heart(data):
        lines = own.loc[file.stem]
        known = lines[lines["note"] == ""]
        assert lines["estimate"].isna().equals(lines["note"] != "")
        assert ("C(cp)[T.4]" in known.index) == (file.stem in ("cleveland", "hungary"))
        table = oracles.read(file)
        columns = oracles.design(HEART.split("~")[1], table)
        alone = sm.GLM(table["disease"][columns.index], columns, sm.families.Binomial()).fit(tol=1e-12)
        np.testing.assert_allclose(known["estimate"], alone.params[known.index], atol=1e-6)
        np.testing.assert_allclose(known["std_error"], alone.bse[known.index], atol=1e-6)
    assert fit.exchanges <= 10
