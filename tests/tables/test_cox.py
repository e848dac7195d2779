import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from statsmodels.duration.hazard_regression import PHReg
from tables import oracles
from tables.oracles import assert_same, patients

import fedkeel as fk

EXACT = {"precision": 1e-13, "r_precision": 1e-16}
both_baselines = pytest.mark.parametrize("shared", [False, True])


def fit(table, terms="x + z", time="day", **options):
    return fk.fit(f"Surv({time}, event) ~ {terms}", table, site="site", **options)


@given(st.integers(0, 99), st.integers(1, 6), st.booleans(), st.booleans())
def test_ties_strata_and_offsets_give_the_pooled_model(seed, sites, shared, stratified):
    table = patients(120, sites, seed)
    strata = ["site"] * (not shared) + ["group"] * stratified
    ours = fit(table, "x + z + offset(log(years))" + " + strata(group)" * stratified, shared_baseline=shared)
    pooled = oracles.cox("x + z", table, "day", "event", strata or None, offset=np.log(table["years"]))
    assert_same(ours, pooled)
    assert ours.llf == pytest.approx(pooled.llf)


@both_baselines
def test_a_level_that_a_site_lacks_works(shared):
    """Scenario T1."""
    table = patients().query("not (site == 's000' and group == 'a')")
    pooled = oracles.cox("x + group", table, "day", "event", None if shared else ["site"])
    assert_same(fit(table, "x + group", shared_baseline=shared), pooled)


@both_baselines
@pytest.mark.filterwarnings("ignore:.*weights are not integers")
@pytest.mark.parametrize(("time", "errors"), [("day", "classical"), ("time", "robust")])
def test_weights_and_robust_errors_are_those_of_lifelines(shared, time, errors):
    table = patients(200)
    ours = fit(table, time=time, weights="w", errors=errors, shared_baseline=shared)
    strata = [] if shared else ["site"]
    pooled = CoxPHFitter().fit(
        table[["x", "z", "w", time, "event", *strata]],
        time,
        "event",
        strata=strata or None,
        weights_col="w",
        robust=errors == "robust",
        fit_options=EXACT,
    )
    pooled.params, pooled.bse = pooled.params_, pooled.standard_errors_
    assert_same(ours, pooled, 1e-7)


@both_baselines
def test_with_ties_a_cluster_counts_by_how_far_its_weight_moves_the_estimate(shared):
    table = patients(120, sites=5)

    def influence(site):
        nudged = (
            table.assign(w=table["w"] * (1 + nudge * (table["site"] == site))) for nudge in (1e-4, -1e-4)
        )
        up, down = (fit(rows, weights="w", shared_baseline=shared).params for rows in nudged)
        return (up - down) / 2e-4

    variance = sum(influence(site) ** 2 for site in set(table["site"])) * 5 / 4 * 119 / 118
    ours = fit(table, weights="w", errors="cluster", shared_baseline=shared)
    np.testing.assert_allclose(ours.bse, variance**0.5, rtol=1e-5)


def test_a_site_with_no_events_counts_only_under_a_shared_baseline():
    """Scenario T4."""
    first = pd.DataFrame({"time": [1, 2], "event": [1, 1], "z": [1, 0]})
    second = pd.DataFrame({"time": [3], "event": [0], "z": [1]})
    shared = fk.fit("Surv(time, event) ~ z", [first, second], shared_baseline=True)
    assert shared.params["z"] == pytest.approx(-np.log(2) / 2, abs=1e-10)
    assert "revealed its event times" in shared.summary()

    table = patients()
    table.loc[table["site"] == "s000", "event"] = 0
    stratified = fit(table)
    assert_same(stratified, fit(table[table["site"] != "s000"]), 1e-10)
    assert "stratified by site" in stratified.summary()


@both_baselines
def test_no_event_at_any_site_is_a_clear_error(shared):
    """Scenario T4."""
    with pytest.raises(fk.InputError, match="event"):
        fit(patients().assign(event=0), shared_baseline=shared)


@pytest.mark.parametrize("coding", [{0: 1, 1: 2}, {0: False, 1: True}, {0: "FALSE", 1: "TRUE"}])
def test_a_status_may_be_coded_in_the_usual_ways(coding):
    table = patients()
    assert_same(fit(table.assign(event=table["event"].map(coding))), fit(table))


def test_a_column_that_is_constant_in_each_site_is_collinear_with_their_baselines():
    table = patients()
    table["beds"] = table.groupby("site")["w"].transform("sum")
    assert fit(table, "beds + x").collinear == ["beds"]
    assert fit(table, "beds + x", shared_baseline=True).collinear == []
    with pytest.raises(fk.InputError, match="none of beds varies"):
        fit(table, "beds")


def test_a_first_order_method_reaches_the_same_model():
    table = patients()
    assert_same(fit(table, method=fk.Scaffold(step=0.5, local_steps=3), rounds=40), fit(table), 1e-6)
    assert_same(fit(table, method="auto"), fit(table), 1e-6)


def test_a_prediction_is_the_hazard_relative_to_the_mean_patient():
    table = patients()
    pooled = CoxPHFitter().fit(table[["x", "z", "day", "event"]], "day", "event", fit_options=EXACT)
    np.testing.assert_allclose(
        fit(table, shared_baseline=True).predict(table), pooled.predict_partial_hazard(table)
    )


@both_baselines
def test_the_test_of_hazards_is_the_score_test_of_products_with_time(shared):
    table = patients(90, sites=2)
    ours = fit(table, shared_baseline=shared, test_hazards=True, time_scale="identity")
    # One stratum for each risk set, in which the products with time are ordinary columns.
    keys = ["day"] if shared else ["day", "site"]
    sets = []
    for number, (_, moment) in enumerate(table.query("event == 1")[keys].drop_duplicates().iterrows()):
        rows = table[(table["day"] >= moment["day"]) & (shared or table["site"] == moment["site"])]
        dies = rows["event"] * (rows["day"] == moment["day"])
        sets.append(
            rows.assign(xt=rows["x"] * moment["day"], zt=rows["z"] * moment["day"], dies=dies, set=number)
        )
    long = pd.concat(sets)
    for term, products in {"x": ["xt"], "z": ["zt"], "all terms": ["xt", "zt"]}.items():
        model = PHReg(
            np.ones(len(long)), long[["x", "z", *products]], long["dies"], strata=long["set"], ties="efron"
        )
        at = np.append(ours.params, [0] * len(products))
        statistic = model.score(at) @ np.linalg.solve(-model.hessian(at), model.score(at))
        assert tuple(ours.hazards_test.loc[term, ["chi_square", "df"]]) == pytest.approx(
            (statistic, len(products))
        )


def test_on_a_grid_of_all_times_the_curves_are_those_of_lifelines():
    table = patients()
    grid = np.unique(table["day"])
    curves = fk.kaplan_meier("Surv(day, event)", table, grid, by="group", site="site")
    for name, rows in table.groupby("group"):
        pooled = KaplanMeierFitter().fit(rows["day"], rows["event"], timeline=grid[grid <= rows["day"].max()])
        ours = curves[curves["group"] == f"group={name}"][: len(pooled.timeline)]
        np.testing.assert_allclose(ours["survival"], pooled.survival_function_.squeeze())
        np.testing.assert_allclose(ours[["lower", "upper"]], pooled.confidence_interval_)


def test_the_curves_of_a_fit_use_its_rows():
    table = patients()
    table.loc[:9, "x"] = np.nan
    assert fit(table, curves=[1, 8]).curves["at_risk"][0] == 390
