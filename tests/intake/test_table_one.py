"""Quartiles, standardised differences and weights in a baseline table."""

import numpy as np
import pandas as pd
import pytest
from deploy.simulated import network_of
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from intake.pooling import patients, split
from numpy.testing import assert_allclose

import fedkeel as fk
from fedkeel.tables import grid
from fedkeel.tables.describe import quartiles
from fedkeel.tables.describe.suppression import ranges, suppress

QUARTILES = ["q1", "median", "q3"]
here_and_there = pytest.mark.parametrize("real", [False, True])


def by(table, site):
    """The smallest hospital by itself, and the others as three sites."""
    sizes = table[site].map(table[site].value_counts())
    homes = np.where(table[site] == table[site][sizes.idxmin()], 3, pd.factorize(table[site])[0] % 3)
    return {f"h{name}": rows.drop(columns=site) for name, rows in table.groupby(homes)}


def cells(baseline, variable):
    return baseline.numbers.query("variable == @variable and kind != 'missing'").set_index("group")


@given(st.lists(st.integers(1, 119), max_size=4, unique=True))
def test_quartiles_on_files_are_those_of_the_pooled_rows(cuts):
    pooled = patients()
    pooled.loc[::9, "bmi"] = np.nan
    ours = cells(fk.describe(split(pooled, *sorted(cuts)), by="arm"), "bmi")
    for arm, rows in [*pooled.groupby("arm"), ("Overall", pooled)]:
        assert ours.loc[arm, QUARTILES].tolist() == pytest.approx(
            rows.bmi.quantile([0.25, 0.5, 0.75]).tolist()
        )


@here_and_there
def test_the_median_stay_in_medpar(data, tmp_path, real):
    tables = by(pd.read_csv(data / "medpar.csv"), "provnum")
    baseline = fk.describe(network_of(tmp_path, tables).connect() if real else tables, variables="los")
    assert baseline.table.loc["los", "median [IQR]"]["Overall"] == "8 [4, 13]"


@here_and_there
def test_the_standardised_differences_in_burn1000_and_no_holes(data, tmp_path, real):
    tables = by(pd.read_csv(data / "burn1000.csv").drop(columns="id"), "facility")
    baseline = fk.describe(network_of(tmp_path, tables).connect() if real else tables, by="inh_inj")
    flame = (116 / 122 - 413 / 878) / np.sqrt((116 * 6 / 122**2 + 413 * 465 / 878**2) / 2)
    differences = baseline.to_dict()["standardised_differences"]
    assert (differences["tbsa"], differences["flame"]) == pytest.approx((1.332327, flame), abs=1e-6)
    assert not baseline.table.isin(["*", "<5"]).any(axis=None)
    assert_allclose(cells(baseline, "tbsa").loc["Overall", QUARTILES].astype(float), [2.5, 6, 16], atol=0.1)


def test_the_difference_of_several_levels_is_yang_and_daltons():
    table = patients(300)
    first, second = (
        pd.get_dummies(rows.stage).to_numpy(float)[:, 1:] for _, rows in table.groupby(table.index < 100)
    )
    gap, covariance = first.mean(0) - second.mean(0), (np.cov(first.T, ddof=0) + np.cov(second.T, ddof=0)) / 2
    baseline = fk.describe(table.assign(early=table.index < 100), by="early", variables="stage")
    assert baseline.standardised_differences["stage"] == pytest.approx(
        np.sqrt(gap @ np.linalg.solve(covariance, gap))
    )


@pytest.mark.parametrize("cuts", [(2, 200), (200,)])
@pytest.mark.parametrize("weights", [None, "w"])
def test_real_sites_give_close_quartiles_that_are_no_patients_values(tmp_path, cuts, weights):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"cost": np.exp(random.normal(7, 2, 501)), "ph": random.normal(7.4, 0.03, 501)})
    table = table.assign(change=random.normal(0, 5, 501), w=random.uniform(1, 3, 501), arm=table.index % 2)
    network, options = network_of(tmp_path, split(table, *cuts)), {"by": "arm", "weights": weights}
    there, here = (
        fk.describe(data, variables="cost,ph,change", **options) for data in (network.connect(), table)
    )
    for name in ("cost", "ph", "change"):
        found, exact = (cells(each, name)[QUARTILES].to_numpy() for each in (there, here))
        assert not np.isin(found, table[name]).any()
        ranks = [np.searchsorted(np.sort(table[name]), each) for each in (found, exact)]
        assert_allclose(*ranks, atol=12)
    assert_allclose(there.numbers[["mean", "sd"]], here.numbers[["mean", "sd"]])


def test_whole_weights_count_as_that_many_rows():
    table = patients(200).assign(w=lambda rows: rows.index % 4)
    table.loc[::7, "bmi"] = np.nan
    options = {"by": "arm", "variables": "age,bmi,town"}
    weighted, repeated = (
        fk.describe(table, weights="w", **options),
        fk.describe(table.loc[table.index.repeat(table.w)], **options),
    )
    pd.testing.assert_frame_equal(weighted.table, repeated.table)
    assert weighted.numbers["count"].max() == 150


def test_fractional_weights_give_the_same_table_in_any_unit():
    table = patients(200).assign(w=lambda rows: 0.3 + rows.index % 4)
    one, other = (
        fk.describe(table.assign(w=table.w * k), "arm", "age,town", weights="w").numbers for k in (1, 1e-3)
    )
    assert_allclose(one[["percent", "mean", "sd", *QUARTILES]], other[["percent", "mean", "sd", *QUARTILES]])
    variance = np.cov(table.age, aweights=table.w, ddof=0) * 200 / 199
    assert one.query("variable == 'age'").iloc[-1][["mean", "sd"]].tolist() == pytest.approx(
        [np.average(table.age, weights=table.w), variance**0.5]
    )


def test_weights_that_dwell_on_one_patient_show_nothing(tmp_path):
    table = patients(300).assign(w=1.0)
    table.loc[7, "w"] = 2
    baseline = fk.describe(
        network_of(tmp_path, split(table, 2, 150)).connect(), variables="age,arm", weights="w"
    )
    assert baseline.numbers[["mean", "median", "percent", "weight"]][1:].isna().all(axis=None)
    assert "The sites hid age and arm" in baseline.text()


def test_no_quartiles_are_given_of_rows_that_differ_from_earlier_ones_by_one_patient(tmp_path):
    table = patients(300)
    table.loc[20, "age"] = 85
    network = network_of(tmp_path, split(table, 2, 150))
    assert fk.describe(network.connect(), variables="bmi").numbers["median"].notna().any()
    assert fk.describe(network.connect(), variables="bmi", where="age < 85").numbers["median"].isna().all()


@given(
    arrays(
        int, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.integers(0, 40), fill=st.nothing()
    )
)
def test_the_range_of_a_hidden_cell_holds_its_count(inner):
    counts = np.column_stack([inner, inner.sum(axis=1)])
    low, high = ranges(suppress(counts, 5, floor=3), counts.sum(axis=0), 5)
    assert ((low <= counts) & (counts <= high)).all()


def test_a_few_missing_values_leave_no_hole_in_a_large_cell_or_group(tmp_path):
    table = patients(300).assign(smoker=lambda rows: np.where(rows.index % 3, "no", "yes"))
    table.loc[7, "arm"], table.loc[9, "smoker"] = np.nan, np.nan
    baseline = fk.describe(network_of(tmp_path, split(table, 2, 150)).connect(), "arm", "age,smoker")
    assert not baseline.table.drop("missing", level=1).isin(["*", "<5", ""]).iloc[:, :-1].any(axis=None)
    assert (baseline.table.loc["Rows", ""]["Overall"], baseline.sites[0].used) == ("299", 299)
    assert "Fewer than 5 rows have no arm" in baseline.text()
    smokers = baseline.numbers.query("level == 'yes' and group == 'Overall'").iloc[0]
    assert (smokers["at_least"], smokers["at_most"], np.isnan(smokers["count"])) == (96, 99, True)


@pytest.mark.parametrize("seed", range(12))
def test_cells_that_are_fine_only_near_the_quartiles_give_the_quartiles_of_the_finest(seed):
    rng = np.random.default_rng(seed)
    values = (rng.lognormal(0, 1, int(rng.integers(12, 2000))) - seed % 2).round(seed % 4).clip(-10, 10)
    (bins,) = grid.bins_from(grid.count_bins([0 * values], *grid.bins_of(values, -3, -1))).values()
    ranks = quartiles._ranks(np.array([len(values)]), len(values), quartiles.QUARTILES)[0].ravel()
    near, finest = (grid.safe_cells(bins, 5, (-10, 10), wanted) for wanted in (ranks, None))
    assert min(cell.amounts[0] for cell in near) >= 5
    found = [quartiles._quantiles_of_cells(cells, quartiles.QUARTILES) for cells in (near, finest)]
    np.testing.assert_allclose(*found, atol=1e-12)
