"""Survival curves, medians, log-rank tests, incidence and absolute risks, on files and at real sites.

The figures with many digits are those of R's survival package on the pooled rows.
"""

import json

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import written
from deploy.simulated import network_of
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from numpy.testing import assert_allclose
from tables.oracles import patients, read

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.errors import Refused
from fedkeel.privacy.limits import Limits
from fedkeel.tables.analyses.life_table import CENSORED, EVENT, Cells, LifeTable
from fedkeel.tables.analyses.time_counts import CountTimes
from fedkeel.tables.grid import Cell, bins_of, safe_cells

here_and_there = pytest.mark.parametrize("real", [False, True])
TIMES = st.one_of(st.integers(0, 12), st.floats(0, 2000), st.just(180))


def by(table, site="site"):
    return {str(name): rows.drop(columns=site) for name, rows in table.groupby(site)}


def in_three(table, site, folder, **settings):
    """Three real sites that hold the hospitals between them."""
    parts = by(table.assign(third=pd.factorize(table[site])[0] % 3), "third")
    return network_of(folder, parts, site_column=site, **settings).connect()


@pytest.fixture
def lung(data):
    return read(data / "lung.csv").dropna(subset="inst").astype({"inst": int})


def cells_of(values):
    ends, counts = np.unique(np.transpose(bins_of(np.array(values, float))), axis=0, return_counts=True)
    return safe_cells(
        [Cell(*pair, np.array([n])) for pair, n in zip(ends, counts, strict=True)], 3, (0, 5000)
    )


@given(st.lists(TIMES, min_size=3, max_size=80))
def test_no_cell_of_the_grid_is_small_and_each_holds_its_rows(values):
    cells = cells_of(values)
    assert sum(cell.amounts[0] for cell in cells) == len(values)
    for low, high, (rows,) in cells:
        assert 3 <= rows <= sum(low - 1e-6 <= value <= high + 1e-6 for value in values)


def test_a_stray_neither_blurs_a_common_time_nor_shows_its_own():
    assert [(*cell[:2], *cell.amounts) for cell in cells_of([23] + [180] * 50)] == [
        (0, 5000, 3),
        (180, 180, 48),
    ]


@given(st.lists(st.tuples(TIMES, st.booleans()), min_size=1, max_size=60), TIMES)
def test_the_bounds_from_the_grid_hold_the_exact_estimate(rows, at):
    time, event = np.array([(0, 1), (2001, 0), *rows]).T
    time, at = time.round(2), round(at, 2)
    exact = KaplanMeierFitter().fit(time, event).survival_function_at_times(at).item()
    frame = pd.DataFrame({"time": time, "event": event})
    assert fk.kaplan_meier("Surv(time, event)", frame, [at])["survival"].item() == pytest.approx(exact)
    found = [
        (f, *c[:2], *c.amounts) for f in (EVENT, CENSORED) for c in cells_of(time[event == (f == EVENT)])
    ]
    fate, low, high, count = map(np.array, zip(*found, strict=True))
    least, most = LifeTable(Cells(0 * fate, fate, low, high, count, count, count), np.zeros(1)).bounds(at)
    assert least - 1e-12 <= exact <= most + 1e-12


def test_curves_at_neighbouring_times_show_no_single_patient(tmp_path):
    table = patients(300, sites=3)
    table.loc[0, ["time", "event"]] = 0.777, 1
    network, times = network_of(tmp_path, by(table)), np.linspace(0, 3, 301)
    curves = fk.kaplan_meier("Surv(time, event)", network.connect(), times)
    assert not curves["events"].isin([1, 2]).any()
    assert not curves["at_risk"].diff().isin([-1, -2]).any()
    alone = pd.concat(fk.kaplan_meier("Surv(time, event)", network.connect(), [at]) for at in times[77:79])
    assert_allclose(alone[["at_risk", "at_least"]], curves[["at_risk", "at_least"]][77:79])
    exact = fk.kaplan_meier("Surv(time, event)", table, times)["survival"]
    assert exact.between(curves["at_least"] - 1e-12, curves["at_most"] + 1e-12).all()
    assert_allclose(curves["survival"], exact, atol=0.015)
    assert str(table["time"][1]).encode()[:8] not in b"".join(network.record)


def test_the_grid_cannot_be_moved_but_the_unit_of_time_can_change(tmp_path):
    sites = network_of(tmp_path, by(patients(300, sites=3))).connect()
    days, weeks = (fk.kaplan_meier(f"Surv({t}, event)", sites, [n]) for t, n in (("day", 14), ("day / 7", 2)))
    assert_allclose(days["survival"], weeks["survival"])
    for time, options in (("day + 0.5", {}), ("minimum(day, 9)", {}), ("day", {"recode": "day:9=8"})):
        with pytest.raises(Refused, match="move the grid"):
            fk.kaplan_meier(f"Surv({time}, event)", sites, [14], **options)
    fit = fk.fit("Surv(day + 0.5, event) ~ x", sites, curves=[8], test_hazards=True, risk_at=[8])
    assert list(fit.refused) == ["test_hazards", "curves", "risk_at"]
    with pytest.raises(Refused, match="every row's time"):
        sites.ask(CountTimes(fit.design.for_sites.json, exact=True).client)


def test_groups_that_differ_by_one_patient_and_a_lone_event_are_refused(tmp_path):
    table = patients(300, sites=3)
    table = table.assign(
        a=table.index < 100,
        b=table.index < 101,
        c=(table.event == 0) | (table.x == table.x[table.event == 1].max()),
    )
    sites = network_of(tmp_path, by(table)).connect()
    fk.kaplan_meier("Surv(day, event)", sites, [8], by="a")
    for column in "bc":
        with pytest.raises(Refused, match="one patient apart"):
            fk.kaplan_meier("Surv(day, event)", sites, [8], by=column)


@pytest.mark.parametrize("sites", [2, 4])
@pytest.mark.parametrize(
    "options", [{}, {"weights": "w"}, {"errors": "cluster"}, {"competing": "stage == 'I'"}]
)
def test_real_sites_give_nearly_the_curves_of_files(tmp_path, sites, options):
    tables = by(patients(1200, sites))
    there, here = (
        fk.survival_curves("Surv(time, event)", data, [0.25, 0.5, 1], "binomial", **options)
        for data in (network_of(tmp_path, tables).connect(), tables)
    )
    estimate = "incidence" if "competing" in options else "survival"
    assert_allclose(there.table[estimate], here.table[estimate], atol=0.006)
    assert_allclose(there.table[["lower", "upper"]], here.table[["lower", "upper"]], atol=0.03)
    assert (there.log_rank is None) == ("weights" in options)
    if here.log_rank is not None:
        assert_allclose(
            there.log_rank["chi_square"], here.log_rank["chi_square"], rtol=0.15 if sites == 2 else 0.005
        )
        assert_allclose(there.log_rank.loc["site"], here.log_rank.loc["site"])


def test_the_test_of_hazards_at_real_sites_is_on_the_pooled_curve(tmp_path):
    tables = by(patients(600, sites=3)) | {"tiny": patients(2, seed=1).drop(columns="site")}
    sites = network_of(tmp_path, tables).connect()
    for scale, tolerance in (("km", 0.02), ("identity", 1e-9)):
        options = {"test_hazards": True, "time_scale": scale}
        there, here = (fk.fit("Surv(time, event) ~ x + z", data, **options) for data in (sites, tables))
        assert_allclose(there.hazards_test["p_value"], here.hazards_test["p_value"], atol=tolerance)
    steep = fk.fit("Surv(exp(9 * time), event) ~ x + z", sites, **options)
    assert "--time-scale identity" in steep.refused["test_hazards"]


def test_the_log_rank_test_of_several_groups_is_that_of_lifelines():
    table = patients()
    ours = fk.survival_curves("Surv(day, event)", table, [1], "group").log_rank
    theirs = multivariate_logrank_test(table["day"], table["group"], table["event"])
    assert tuple(ours.loc["none"]) == pytest.approx((theirs.test_statistic, 2, theirs.p_value))


def test_a_median_on_a_flat_stretch_is_its_middle_and_one_not_reached_is_missing():
    frame = pd.DataFrame({"time": [1, 2, 5, 9] * 2, "event": [1] * 5 + [0] * 3, "arm": [*"aaaabbbb"]})
    medians = fk.survival_curves("Surv(time, event)", frame, [1], "arm").medians
    assert_allclose(medians[["rows", "events", "median"]], [[4, 4, 3.5], [4, 1, np.nan]])


@here_and_there
def test_the_lung_trials_medians_and_log_rank_tests(lung, tmp_path, real):
    rows = lung.dropna(subset="ph.karno")
    sites = network_of(tmp_path, by(rows, "inst")).connect() if real else by(rows, "inst")
    fit = fk.fit("Surv(time, status) ~ sex", sites, curves=[365], curves_by="sex")
    expected = [[136, 110, 270, 210, 306], [90, 53, 426, 345, 524]]
    assert_allclose(fit.medians, expected, rtol=0.06 * real + 1e-9)
    assert fit.log_rank["chi_square"]["site"] == pytest.approx(8.091694969)
    assert fit.log_rank["chi_square"]["none"] == pytest.approx(9.903451197, rel=1e-8)


def test_curves_with_delayed_entry_are_survfits(lung):
    curves = fk.kaplan_meier("Surv(age, age + time/365.25, status)", lung, [57, 58], where="age > 55")
    expected = [[1 / 3, 0.07828947346, 0.6226273027], [0.1414141414, 0.02841032347, 0.3414796485]]
    assert_allclose(curves[["survival", "lower", "upper"]], expected)


@here_and_there
def test_the_stroke_trials_survival_and_cumulative_incidence(data, tmp_path, real):
    rows = read(data / "ist.csv.gz")[["HOSPNUM", "TD", "DIED", "DEAD1", "RXASP"]].query("TD > 0")
    sites = in_three(rows, "HOSPNUM", tmp_path) if real else rows
    survival = fk.kaplan_meier("Surv(TD, DIED)", sites, [180], "RXASP")["survival"]
    assert_allclose(survival, [0.7781853683, 0.7894798811], atol=3e-4 * real + 1e-9)
    table = fk.kaplan_meier("Surv(TD, DEAD1)", sites, [180], "RXASP", competing="DIED")
    assert_allclose(table["incidence"], [0.07493661727, 0.07412073919], atol=3e-4 * real + 1e-9)
    error = np.log(np.log(table["lower"]) / np.log(table["incidence"])) / 1.959963985
    error *= -table["incidence"] * np.log(table["incidence"])
    assert_allclose(error, [0.002677033932, 0.002665753722], rtol=0.01 * real + 1e-6)


def test_the_robust_error_of_an_incidence_is_the_classical_one_without_weights():
    options = {"by": "binomial", "competing": "stage == 'I'"}
    one, other = (
        fk.kaplan_meier("Surv(day, event)", patients(), [3, 9], errors=e, **options) for e in (None, "robust")
    )
    pd.testing.assert_frame_equal(one, other)


def test_absolute_risk_rests_on_a_sites_own_baseline_and_is_saved(lung, tmp_path, capsys):
    (path,) = written(tmp_path, lung=lung)
    command = ["fit", str(path), "--site", "inst", "--formula", "Surv(time, status) ~ age + sex"]
    assert main([*command, "--risk-at", "365,5000", "--out", str(tmp_path / "model"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["baseline_hazard"][0]["site"] == "all sites"
    men = pd.DataFrame({"age": [60, 60, None], "sex": 1, "inst": [1, 99, 1]})
    risks = fk.load(tmp_path / "model").with_predictions(men)
    assert 1 - risks["risk_365"][0] == pytest.approx(0.3403595232)
    assert 1 - risks["risk_365"][1] == pytest.approx(0.3577, abs=0.01)
    assert risks["risk_5000"].isna().all()
    assert np.isnan(risks["risk_365"][2])
    for options in ({"shared_baseline": True, "site": "inst"}, {}):
        pooled = fk.fit("Surv(time, status) ~ age + sex", lung, risk_at=[365], **options)
        assert 1 - pooled.risk(men)[365][0] == pytest.approx(0.3576799025)
    stratified = fk.fit("Surv(time, status) ~ age + sex + strata(inst)", lung, risk_at=[365])
    assert 1 - stratified.risk(men[:1])[365][0] == pytest.approx(0.3403595232)


@pytest.mark.parametrize("own", [False, True])
def test_real_sites_give_absolute_risks_from_grouped_times(lung, tmp_path, own):
    sites = in_three(lung, "inst", tmp_path, limits=Limits(own_figures=own))
    man, formula = (
        pd.DataFrame({"age": [60], "sex": 1, "inst": 1 if own else 99}),
        "Surv(time, status) ~ age + sex",
    )
    there = fk.fit(formula, sites, risk_at=[365], by_site=own)
    here = fk.fit(formula, lung, site="inst", risk_at=[365])
    assert (there.baseline_hazard["site"].nunique() > 1) == own
    assert there.risk(man)[365][0] == pytest.approx(here.risk(man)[365][0], abs=0.05 if own else 0.015)
