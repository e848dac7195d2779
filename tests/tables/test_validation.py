"""Calibration, the AUC's interval, their summaries, and saved models at other sites."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from deploy.hospitals import written
from deploy.simulated import network_of
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from tables import oracles
from tables.oracles import patients, read

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.privacy.limits import Limits
from fedkeel.tables.families.concordance import auc_and_error, by_risk

OWN_FIGURES = Limits(own_figures=True)
LINES = ["calibration_slope", "calibration_slope_se", "calibration_intercept", "calibration_intercept_se"]


def by(table, site="site"):
    return {name: rows.drop(columns=site) for name, rows in table.groupby(site)}


@pytest.mark.parametrize("real", [False, True])
def test_leaving_out_each_study_of_head_injury_gives_rs_calibration(data, tmp_path, real):
    tbi, formula = (
        read(data / "tbi.csv"),
        "mort ~ age + motor_score + pupil + ct + hypox + hypots + tsah + edh",
    )
    thirds = by(tbi.assign(third=pd.factorize(tbi["name"])[0] % 3).astype({"third": str}), "third")
    sites = (
        network_of(tmp_path, thirds, site_column="name", limits=OWN_FIGURES).connect()
        if real
        else by(tbi, "name")
    )
    validation = fk.fit(formula, sites, validate=True).validation
    assert_allclose(
        validation.by_site.loc["PHARMOS", LINES[:3]].astype(float),
        [0.7089756, 0.0935077, -0.3389924],
        atol=1e-6,
    )
    assert validation.overall["auc"] == pytest.approx(0.8013, abs=0.002 if real else 5e-5)
    assert_allclose(validation.calibration["rows"], 1102, atol=60 if real else 1)
    summary = validation.across_sites.loc["calibration_slope"]
    if real:  # a study in which one patient alone has some two levels may not be shown apart
        assert summary["sites"] == (validation.by_site["note"] == "").sum() > 7
        assert summary["lower"] < 0.980109 < summary["upper"]
    else:
        assert_allclose(summary[["estimate", "std_error"]], [0.980109, 0.046981], atol=1e-6)
        assert_allclose(summary[["prediction_lower", "prediction_upper"]], [0.638, 1.322], atol=5e-4)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=30))
def test_the_aucs_error_is_delongs(rows):
    risk, y = np.array([(1, 0), (4, 0), (3, 1), (4, 1), *rows], float).T
    right = (1 + np.sign(risk[y == 1, None] - risk[y == 0])) / 2
    variance = sum(right.mean(axis=axis).var(ddof=1) / right.shape[1 - axis] for axis in (0, 1))
    assert auc_and_error(*by_risk(risk, y, np.ones(len(y)))) == pytest.approx((right.mean(), variance**0.5))


@pytest.mark.parametrize("family", oracles.FAMILIES)
def test_the_slope_and_intercept_are_fits_on_the_linear_predictor(family):
    offset = " + offset(log(years))" * (family == "poisson")
    model, new = fk.fit(f"{family} ~ x + z{offset}", patients(), family), patients(300, 3, seed=1)
    predictor, given = oracles.design("x + z", new) @ model.params, np.log(new["years"]) * bool(offset)
    kind = oracles.FAMILIES[family]()
    slope = sm.GLM(new[family], sm.add_constant(predictor.to_numpy()), kind, offset=given).fit(tol=1e-12)
    level = sm.GLM(new[family], np.ones(300), kind, offset=given + predictor).fit(tol=1e-12)
    expected = [slope.params.iloc[1], slope.bse.iloc[1], level.params.iloc[0], level.bse.iloc[0]]
    assert_allclose(model.validate(new, "site").overall[LINES], expected, rtol=1e-6)


def test_the_slope_of_a_cox_model_is_its_fit_on_the_predictor_within_sites():
    model, new = fk.fit("Surv(day, event) ~ x + z", patients(), site="site"), patients(300, 3, seed=1)
    refit = oracles.cox("score", new.assign(score=np.log(model.predict(new))), "day", "event", "site")
    assert_allclose(model.validate(new, "site").overall[LINES[:2]], [*refit.params, *refit.bse], rtol=1e-6)


def test_a_site_whose_outcomes_the_model_orders_perfectly_has_no_slope():
    model, new = fk.fit("binomial ~ x", patients()), patients(60, 2)
    new.loc[new["site"] == "s000", "binomial"] = (new["x"] > 0).astype(int)
    own = model.validate(new, "site").by_site
    assert own["calibration_slope"].isna().tolist() == [True, False]
    assert own["auc"]["s000"] == 1


@pytest.mark.parametrize("outcome", ["binomial", "poisson", "gaussian", "stage", "Surv(day, event)"])
def test_real_sites_score_a_saved_model_from_totals(tmp_path, outcome):
    family = outcome if outcome in oracles.FAMILIES else None
    fk.fit(f"{outcome} ~ x + group", patients(), family, where="z > 30").save(tmp_path / "model")
    new = patients(500, 3, seed=1).rename(columns={"x": "dose"})
    new.loc[:1, "site"] = "tiny"
    sites, model = network_of(tmp_path, by(new)).connect(), fk.load(tmp_path / "model")
    there, here = (model.validate(data, rename="dose=x", by_site=True) for data in (sites, by(new)))
    assert_allclose(there.overall, here.overall, atol=1e-3 if outcome == "binomial" else 1e-9)
    assert (there.overall["rows"], len(there.by_site), len(here.by_site)) == (500, 0, 4)
    assert "--own-figures" in there.notes[-1]
    if outcome == "binomial":
        risks = model.predict(new.rename(columns={"dose": "x"}))
        assert here.overall["auc"] == pytest.approx(roc_auc_score(new["binomial"], risks))
        groups = new.groupby(pd.cut(risks, [0, *there.calibration["upper"]]), observed=True)["binomial"]
        assert_allclose(there.calibration[["rows", "observed"]], groups.agg(["size", "mean"]))


def test_two_sites_that_answer_alone_give_tenths_but_no_auc_over_all_pairs(tmp_path):
    sites = network_of(tmp_path, by(patients(600, 2))).connect()
    validation = fk.fit("binomial ~ x", sites, validate=True).validation
    assert np.isnan(validation.overall["auc"])
    assert 0.5 < validation.overall["auc_within_sites"] < 1
    assert (validation.calibration["rows"].sum(), len(validation.calibration)) == (600, 10)


def test_tenths_that_differ_from_earlier_ones_by_one_patient_are_hidden(tmp_path):
    new = patients(35, 3).assign(x=np.arange(35) / 10)
    new["z"] = new["x"].where(new.index != 12, 1.1) + (new.index > 12) * (new.index % 5) / 4
    sites = network_of(tmp_path, by(new)).connect()
    first, second = (fk.fit(f"binomial ~ {term}", patients().assign(z=lambda t: t.x)) for term in "xz")
    assert first.validate(sites).calibration["rows"][0] == 12
    validation = second.validate(sites)
    assert validation.calibration is None
    assert "hid the tenths" in validation.notes[-1]


def test_hospitals_too_small_to_stand_alone_are_left_out_together(tmp_path):
    table = patients(330, 3)
    table.loc[:29, "site"] = [f"tiny{row % 6}" for row in range(30)]
    fit = fk.fit("binomial ~ x", network_of(tmp_path, by(table), limits=OWN_FIGURES).connect(), validate=True)
    merged = fk.fit(
        "binomial ~ x", table.replace({"site": {"tiny.": "rest"}}, regex=True), site="site", validate=True
    )
    assert_allclose(
        fit.validation.overall[["rows", "brier", *LINES]],
        merged.validation.overall[["rows", "brier", *LINES]],
    )
    assert_allclose(fit.validation.by_site["auc"][:3], merged.validation.by_site["auc"][1:])
    assert fit.validation.by_site["rows"][3:].isna().all()
    assert "left out together the 6 sites" in fit.summary()


def test_leaving_a_site_out_needs_its_consent_and_the_fit_stands(tmp_path):
    fit = fk.fit("binomial ~ x", network_of(tmp_path, by(patients())).connect(), validate=True)
    assert (fit.reached, list(fit.refused)) == (True, ["validation"])


def test_the_command_scores_a_saved_model(tmp_path, capsys):
    model = fk.fit("binomial ~ x", patients())
    model.save(tmp_path / "model")
    command = ["validate", str(tmp_path / "model"), *map(str, written(tmp_path, **by(patients(300, 3, 1))))]
    assert main([*command, "--json", "--out", str(tmp_path)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["validation"] == pytest.approx(
        model.validate(patients(300, 3, 1), "site").overall.to_dict()
    )
    assert "Calibration slope" in (tmp_path / "validation.html").read_text()
    assert main(command) == 0
    assert "new site lower" in capsys.readouterr().out
    assert (main([*command, "--dry-run"]), main([*command, "--dry-run", "--by-site"])) == (0, 2)
