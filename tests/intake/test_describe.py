import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from intake.pooling import patients, split

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.tables.describe.suppression import suppress


@given(st.lists(st.integers(1, 299), max_size=6, unique=True))
def test_a_table_by_a_column_is_pandas_on_the_pooled_rows_however_they_are_split(cuts):
    pooled = patients(300)
    pooled.loc[::30, "bmi"] = np.nan
    cells = fk.describe(split(pooled, *sorted(cuts)), by="town").numbers.set_index(
        ["variable", "level", "group"]
    )
    for town, rows in [*pooled.groupby("town"), ("Overall", pooled)]:
        assert cells.loc["bmi", "", town][["mean", "sd"]].tolist() == pytest.approx(
            [rows.bmi.mean(), rows.bmi.std()]
        )
        assert cells.loc["bmi", "missing", town]["count"] == rows.bmi.isna().sum()
        assert cells.loc["arm", "drug", town].percent == pytest.approx(100 * (rows.arm == "drug").mean())
        assert cells.loc["stage", "4", town]["count"] == (rows.stage == 4).sum()


@given(
    arrays(
        int, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.integers(0, 30), fill=st.nothing()
    )
)
def test_no_small_count_is_shown_or_left_alone_in_a_sum(inner):
    counts = np.column_stack([inner, inner.sum(axis=1)])
    shown = suppress(counts, 5)
    assert not ((shown > 0) & (shown < 5)).any()
    assert 1 not in [*(shown < 0).sum(axis=0), *(shown < 0).sum(axis=1)]
    np.testing.assert_array_equal(shown[shown >= 0], counts[shown >= 0])


def test_a_tiny_site_shows_nothing_and_cannot_be_had_by_subtraction():
    table = fk.describe(split(patients(), 2, 40), variables="age").table
    assert table.loc["Rows", ""].tolist() == ["<5", "*", "80", "120"]
    assert table.loc["age", "mean (SD)"].tolist()[:2] == ["*", "*"]


def test_what_cannot_be_summarised_is_noted_unless_it_was_asked_for():
    pooled = patients().astype({"age": object}).assign(name=[f"P{i}" for i in range(120)])
    pooled.loc[3, "age"] = "4o"
    sites = [pooled[:50], pooled[50:].drop(columns="bmi")]
    notes = " ".join(fk.describe(sites).notes)
    assert all(
        part in notes for part in ('"4o" in column age', "name is left out", "bmi is not a column at site 2")
    )
    with pytest.raises(fk.InputError, match="4o"):
        fk.describe(sites, variables=["age"])
    with pytest.raises(fk.InputError, match="no site has a column weight"):
        fk.describe(sites, variables=["weight"])


def test_the_command_describes_the_heart_sites(data, tmp_path, capsys):
    files = list(map(str, sorted(data.glob("heart/*.csv"))))
    assert main(["describe", *files, "--json", "--out", str(tmp_path / "table.csv")]) == 0
    printed = json.loads(capsys.readouterr().out)
    counts = {(cell["variable"], cell["level"], cell["group"]): cell["count"] for cell in printed["cells"]}
    assert (counts["ca", "missing", "hungary"], counts["sex", "0", "va"]) == (291, 6)
    assert counts["cp", "1", "switzerland"] is None
    assert "--missing chol=0" in printed["notes"][0]
    assert pd.read_csv(tmp_path / "table.csv").Overall[0] == "920"
