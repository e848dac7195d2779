"""Delayed entry, start–stop rows, clusters of rows, and follow-up from dates."""

import numpy as np
import pandas as pd
import pytest
from deploy.simulated import network_of, refusal
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.duration.hazard_regression import PHReg
from tables.oracles import assert_same, patients

import fedkeel as fk
from fedkeel.problems.spans import Spans

both_baselines = pytest.mark.parametrize("shared", [False, True])


def by_site(table):
    return {name: rows.drop(columns="site") for name, rows in table.groupby("site")}


def episodes(table):
    """Each patient's follow-up as two rows."""
    table = table.assign(id=np.arange(len(table)), cut=table["day"] // 2 + 0.5 * (table["day"] == 1))
    first, second = (
        table.assign(start=0, stop=table["cut"], event=0),
        table.assign(start=table["cut"], stop=table["day"]),
    )
    return pd.concat([first, second], ignore_index=True)


@given(st.integers(1, 40), st.integers(0, 99))
def test_sums_over_spans_are_those_of_their_matrix(count, seed):
    random = np.random.default_rng(seed)
    (first, last), values = random.integers(0, count, (2, 30)), np.exp(random.normal(0, 30, 30))
    covers = (first[:, None] <= np.arange(count)) & (np.arange(count) <= last[:, None])
    spans, increments = Spans(first, last, count), random.random((count, 2))
    np.testing.assert_allclose(spans.sum(values), values @ covers, rtol=1e-12)
    np.testing.assert_allclose(np.exp(spans.log_sum(np.log(values))), values @ covers, rtol=1e-10)
    np.testing.assert_allclose(spans.integrate(increments), covers @ increments, rtol=1e-12)


@both_baselines
def test_delayed_entry_gives_the_pooled_model(shared):
    table = patients(200).assign(entry=lambda rows: np.floor(rows["day"] * (rows["w"] % 1) * 0.9))
    ours = fk.fit("Surv(entry, day, event) ~ x + z", table, site="site", shared_baseline=shared)
    # To statsmodels a row is at risk at its entry itself.
    options = {"entry": table["entry"].to_numpy() + 0.5, "strata": None if shared else table["site"]}
    pooled = PHReg(table["day"], table[["x", "z"]], table["event"], ties="efron", **options).fit()
    np.testing.assert_allclose([ours.params, ours.bse], [pooled.params, pooled.bse], rtol=1e-6)


@both_baselines
def test_rows_split_in_time_and_clustered_by_patient_are_the_whole_rows(shared):
    table, options = patients(200), {"site": "site", "shared_baseline": shared, "test_hazards": True}
    split = fk.fit(
        "Surv(start, stop, event) ~ x + z + cluster(id)", episodes(table), validate=True, **options
    )
    whole = fk.fit("Surv(day, event) ~ x + z", table, errors="robust", validate=True, **options)
    assert_same(split, whole)
    pd.testing.assert_frame_equal(split.hazards_test, whole.hazards_test)
    assert split.validation.overall["c_index"] == pytest.approx(whole.validation.overall["c_index"])
    assert "each id at a site as one cluster" in split.summary()


def test_real_sites_cluster_by_a_column_as_it_is(tmp_path):
    tables, formula = by_site(episodes(patients(200))), "Surv(start, stop, event) ~ x + z + cluster(id)"
    network = network_of(tmp_path, tables)
    assert_same(fk.fit(formula, network.connect()), fk.fit(formula, tables), 1e-10)
    assert "leave out its --recode" in refusal(network, formula, recode="id:1=5")


def test_a_level_with_no_events_is_separation_under_delayed_entry_too():
    table = episodes(patients(200))
    table.loc[table["group"] == "c", "event"] = 0
    assert fk.fit("Surv(start, stop, event) ~ x + group", table, site="site").unbounded == ["group[T.c]"]


@pytest.mark.parametrize("real", [False, True])
def test_age_as_the_time_scale_is_rs(data, tmp_path, real):
    lung = pd.read_csv(data / "lung.csv").dropna(subset="inst").rename(columns={"inst": "site"})
    tables = by_site(lung.assign(site=lung["site"].astype(int).astype(str)))
    sites = network_of(tmp_path, tables).connect() if real else tables
    fit = fk.fit("Surv(age, age + time/365.25, status) ~ sex", sites)
    assert (*fit.params, *fit.bse, fit.llf) == pytest.approx((-0.3347228743, 0.3829414582, -45.085415563))


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d%b%Y", "%Y-%m-%d %H:%M", None]
)
def test_follow_up_is_the_days_between_two_dates(form):
    table = patients(120)
    entry = pd.Timestamp("2019-12-20") + pd.to_timedelta(table.index.to_series() % 29, "D")
    dates = {"entry": entry, "exit": entry + pd.to_timedelta(table["day"], "D")}
    table = table.assign(**{name: date.dt.strftime(form) if form else date for name, date in dates.items()})
    table["start"] = (entry - entry.min()).dt.days

    def fit(times):
        return fk.fit(f"Surv({times}, event) ~ x", table, site="site")

    assert_same(fit("exit - entry"), fit("day"))
    assert_same(fit("entry, exit"), fit("start, start + day"))
    until = (pd.Timestamp("2020-01-25") - entry).dt.days
    table = table.assign(cut=np.minimum(table["day"], until))[until > 0]
    assert_same(fit("minimum(exit, '2020-01-25') - entry"), fit("cut"))


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("Surv(day, day, event) ~ x", "does not end after its start"),
        ("Surv(unclear - entry, event) ~ x", "whether the day or the month"),
        ("Surv(slip - entry, event) ~ x", "2020-02-30.* is not a date"),
        ("binomial ~ x + cluster(z)", "belongs in a survival model"),
        ("Surv(day, event) ~ x + cluster(z > 1)", "of one column"),
    ],
)
def test_follow_up_that_cannot_be_is_refused(formula, cause):
    table = patients(40).assign(
        entry="2020-01-01", unclear="03/04/2020", slip=["2020-02-30"] + ["2020-03-01"] * 39
    )
    with pytest.raises(fk.InputError, match=cause):
        fk.fit(formula, table)


def test_curves_of_split_rows_clustered_by_patient_are_those_of_the_whole_rows(tmp_path):
    table, options = patients(200), {"curves": [2, 5, 9], "curves_by": "binomial"}
    formula, tables = "Surv(start, stop, event) ~ x + cluster(id)", by_site(episodes(table))
    split, whole = (
        fk.fit(formula, tables, **options),
        fk.fit("Surv(day, event) ~ x", by_site(table), **options),
    )
    for name in ("curves", "log_rank"):
        pd.testing.assert_frame_equal(getattr(split, name), getattr(whole, name))
    assert "takes no account of clusters" in split.summary()
    real, ends = fk.fit(formula, network_of(tmp_path, tables).connect(), **options), ["lower", "upper"]
    np.testing.assert_allclose(real.curves[ends], whole.curves[ends], atol=0.04)
