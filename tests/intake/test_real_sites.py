"""Agreeing on a design, and describing, at sites that add their replies in secure sums."""

import numpy as np
import pandas as pd
import pytest
from deploy.simulated import network_of
from intake.pooling import patients, split

import fedkeel as fk
from fedkeel.engines.federation import LocalFederation
from fedkeel.tables.agree.agreement import agree, drafted
from fedkeel.tables.study import Study


@pytest.fixture
def table():
    return patients(300).assign(dead=lambda rows: 1 * (rows.y > rows.y.median()))


@pytest.fixture
def sites(tmp_path):
    """A hospital of two patients, and two larger ones."""
    return lambda table: network_of(tmp_path, split(table, 2, 150))


def sent(network):
    return b"".join(network.record)


@pytest.mark.parametrize("formula", ["dead ~ poly(age, 2) + scale(bmi) + arm", "y ~ . - dead"])
def test_a_fit_with_a_tiny_site_is_the_pooled_one_with_one_flow(sites, table, formula):
    ours, pooled = fk.fit(formula, sites(table).connect()), fk.fit(formula, table)
    pd.testing.assert_series_equal(ours.params, pooled.params, rtol=1e-10)
    assert ([flow.site for flow in ours.design.sites], ours.sites) == (["all sites"], ["s0", "s1", "s2"])


def test_a_rare_level_is_refused_unspelled_and_each_cure_works(sites, table):
    table.loc[5, "arm"] = "marker"
    network = sites(table)
    with pytest.raises(
        fk.InputError, match=r"arm has a value that fewer than 3 rows.*--recode.*withheld-rows"
    ):
        fk.fit("y ~ arm", network.connect())
    fit = fk.fit("y ~ arm", network.connect(), accept=["withheld-rows"])
    assert (fit.rows, fit.rows_withheld, fit.to_dict()["flow"][0]["withheld"]) == (299, 1, 1)
    assert "1 withheld" in fit.summary()
    pd.testing.assert_series_equal(fit.params, fk.fit("y ~ arm", table.drop(5)).params)
    assert b"marker" not in sent(network)
    assert fk.fit("y ~ arm", network.connect(), missing={"arm": "marker"}).rows == 299


def test_merging_a_rare_level_is_no_reason_to_refuse(sites, table):
    table.loc[5, "arm"], table.loc[6, "arm"] = "marker", "DRUG"
    network = sites(table)
    assert fk.fit("y ~ arm", network.connect(), recode="arm:marker=drug").rows == 300
    assert b"DRUG" not in sent(network)


def test_the_rare_value_of_a_number_and_an_identifier_stay(sites, table):
    network = sites(table.assign(dose=[876.25] + [0] * 299, name=[f"Patient{i % 290}" for i in range(300)]))
    for column, cause in (("dose", "fewer than 3 rows"), ("name", "identifier")):
        with pytest.raises(fk.InputError, match=cause):
            fk.fit(f"y ~ {column}", network.connect())
    assert b"876.25" not in sent(network)
    assert b"Patient" not in sent(network)


def test_faults_are_explained_without_naming_a_site_or_a_sum(sites, table):
    table["sex"] = table.index % 2 + (table.index >= 150)
    table.loc[::20, "age"] = 999
    network = sites(table)
    with pytest.raises(fk.InputError, match="coded 0/1 at some sites and 1/2 at others"):
        fk.fit("y ~ sex", network.connect())
    with pytest.raises(fk.InputError, match=r"age is 999 in some rows, far from its other values\. If"):
        fk.fit("y ~ age", network.connect())


def test_a_small_count_of_the_flow_cannot_be_had_by_subtraction(sites, table):
    table.loc[10:18, "bmi"], table.loc[30, "age"] = np.nan, np.nan
    network, formula = sites(table), "y ~ age + bmi"
    (flow,) = drafted(network.connect(), Study.of(formula)).sites
    assert (flow.read, flow.missing, flow.missing_by) == (300, 10, {"age": 0, "bmi": 0})
    design = agree(network.connect(), Study.of("y ~ age"))
    assert (design.rows, design.rows_dropped) == (299, 0)
    assert "fewer than 3 rows, those are not counted" in design.notes[-1]


def test_no_site_is_sent_the_flows_or_notes(table, monkeypatch):
    requests, carry = [], LocalFederation.carry
    monkeypatch.setattr(LocalFederation, "carry", lambda *given: requests.append(given[1]) or carry(*given))
    fit = fk.fit("y ~ age", split(table, 137), missing="age=-5")
    assert (fit.design.sites[0].used, len(fit.design.notes)) == (137, 1)
    assert not any(text in repr(requests) for text in (":137", "matches no row"))


def test_site_intercepts_work_from_totals(tmp_path, table):
    table.loc[:1, "dead"], table.loc[2:9, "dead"] = 1, 0
    tables = split(table, 2, 10, 100, 200)
    ours = fk.fit("dead ~ age + arm", network_of(tmp_path, tables).connect(), site_intercepts=True)
    whole = fk.fit("dead ~ age + arm", tables, site_intercepts=True)
    np.testing.assert_allclose(ours.table(), whole.table().loc[ours.params.index], rtol=1e-7)
    assert (ours.rows, ours.rows_withheld, ours.design.sites[0].left_out) == (290, 0, "10 at sites set aside")
    assert ours.statistics == pytest.approx(whole.statistics)


def test_table_1_has_no_holes_whatever_the_sites_sizes(sites, table):
    ours = fk.describe(sites(table).connect(), by="town")
    pooled, quartiles = fk.describe(table, by="town").numbers, ["median", "q1", "q3"]
    pd.testing.assert_frame_equal(ours.numbers.drop(columns=quartiles), pooled.drop(columns=quartiles))
    assert ours.numbers[quartiles].isna().equals(pooled[quartiles].isna())
    assert not ours.numbers.suppressed.any()


def test_one_missing_value_is_not_told_by_a_count_or_by_the_means_digits(sites, table):
    table.loc[7, ["age", "arm"]] = np.nan
    cells = fk.describe(sites(table).connect(), variables="age,arm").numbers.set_index(["variable", "level"])
    assert cells.loc[[("age", ""), ("age", "missing"), ("arm", "missing")], "count"].isna().all()
    assert cells.loc["arm", "count"].isna().sum() == 2
    mean = cells.loc["age", ""]["mean"]
    assert mean == pytest.approx(table.age.mean(), abs=0.05)
    assert mean * 299 != pytest.approx(table.age.sum(), abs=1e-6)


def test_a_rare_level_has_no_name_and_a_column_that_one_row_carries_no_mean(sites, table):
    table.loc[5, "arm"] = "marker"
    network = sites(table.assign(dose=[0] * 299 + [876.25]))
    baseline = fk.describe(network.connect(), variables="arm,dose,age")
    assert baseline.table.loc["arm", "(rare levels)"].item() == "<5"
    assert baseline.table.loc["dose", "mean (SD)"].item() == "*"
    assert baseline.numbers["mean"].dropna().tolist() == pytest.approx([table.age.mean()])
    assert b"marker" not in sent(network)


def test_figures_that_differ_from_earlier_ones_by_one_patient_are_hidden(sites, table):
    table.loc[20, "age"] = 85
    network = sites(table)
    fk.describe(network.connect(), variables="bmi")
    second = fk.describe(network.connect(), variables="bmi", where="age < 85")
    assert second.numbers["mean"].isna().all()
    assert "The sites hid bmi" in second.text()


def test_two_sites_that_answer_alone_add_up_to_the_pooled_table(tmp_path, table):
    network = network_of(tmp_path, split(table, 150))
    ours, pooled = (fk.describe(data).table for data in (network.connect(), split(table, 150)))
    pd.testing.assert_frame_equal(*(each.drop("median [IQR]", level=1) for each in (ours, pooled)))
    assert fk.fit("y ~ age + arm", network.connect()).sites == ["s0", "s1"]
