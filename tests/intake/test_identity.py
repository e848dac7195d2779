"""A value means what its own file says: codes, labels, orders, names and decimal marks."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st
from intake.pooling import agreed, least_squares, stacked

import fedkeel as fk
from fedkeel.tables.site.keys import declared_order

SMOKING = {1: "never", 2: "former", 3: "current", 9: "unknown"}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def groups(values, means=None, name="x"):
    """Six rows of each value, whose outcome has exactly the given mean."""
    means = range(len(values)) if means is None else means
    return pd.DataFrame(
        {name: np.repeat(values, 6), "y": np.repeat(means, 6) + np.tile([-0.5, 0.5], 3 * len(values))}
    )


def saved(frame, name, **options):
    if name.endswith((".xlsx", ".ods")):
        frame.to_excel(name, index=False)
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    elif name.endswith((".sav", ".dta")):
        getattr(pyreadstat, f"write_{name[-3:]}")(frame, name, **options)
    else:
        frame.to_csv(name, index=False, **options)
    return name


def smokers(name, codes=(1, 2, 3, 9), labels=SMOKING):
    return saved(groups(list(codes), codes), name, variable_value_labels={"x": labels})


def rows(data, **options):
    return agreed("y ~ 1", data, **options)[1].rows


@pytest.mark.parametrize("separator", [",", "\t", "|"])
@pytest.mark.parametrize(
    "unused", [["1", "1,2", "2,3"], ["1.5", "2", "3"], ["1,234.5", "1", "2"], ["1.234,5", "1", "2"]]
)
def test_an_unused_column_does_not_change_how_another_is_read(separator, unused):
    table = groups(["1.125", "1.250", "1.375"]).assign(unused=unused * 6)
    assert least_squares("y ~ x", saved(table, "a.csv", sep=separator)) == pytest.approx(
        {"Intercept": -9, "x": 8}
    )


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_one_file_may_have_both_decimal_marks(name, separator):
    table = groups(["1,5", "2,25", "1,125"]).assign(z=["0.5", "1.250"] * 9)
    X = stacked("y ~ x + z", saved(table, name, sep=separator))[1]
    assert (X.x[::6].tolist(), X.z[:2].tolist()) == (
        pytest.approx([1.5, 2.25, 1.125]),
        pytest.approx([0.5, 1.25]),
    )


def test_a_stated_mark_spares_a_column_that_proves_the_other():
    X = stacked(
        "y ~ x + z", saved(groups(["1,250", "2,500"]).assign(z=["0.5", "1.5"] * 6), "a.csv"), decimal=","
    )[1]
    assert (X.x[0], X.z[0]) == pytest.approx((1.25, 0.5))


def test_ticked_boxes_are_levels():
    path = saved(groups(["1", "1,2", "1,2,4"]), "a.csv")
    assert list(least_squares("y ~ x", path)) == ["Intercept", "x[T.1,2]", "x[T.1,2,4]"]
    assert rows(saved(groups(["1", "1,2"]), "b.csv"), where="x == '1,2'") == 6


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.xlsx", "a.parquet", "a.sav", "a.dta"])
@pytest.mark.parametrize(
    "codes",
    [["0071", "071", "5500"], ["1.1", "1.10", "1.2"], ["250.0", "250.00", "V10"], ["1000", "1E3", "2000"]],
)
def test_codes_that_one_file_tells_apart_stay_apart(name, codes):
    path = saved(groups(codes), name)
    assert least_squares("y ~ 0 + C(x)", path) == pytest.approx(
        {f"C(x)[{code}]": i for i, code in enumerate(codes)}
    )
    assert rows(path, where=f"x == '{codes[1]}'") == 6
    assert rows(path, site="x", exclude_sites=codes[1]) == 12
    assert len(least_squares("y ~ C(x)", path, recode={"x": {codes[0]: codes[1]}})) == 2
    assert fk.describe(path, by="x").groups == tuple(codes)
    described = fk.describe(path, variables="x")
    assert list(described.table.loc["x"].index) == codes
    assert "spell one number" in described.text()


def test_codes_stay_apart_at_sites_that_have_only_one_and_in_predictions():
    paths = [saved(groups(["071", "0071"]), "a.csv"), saved(groups(["0071", "55"], [1, 4]), "b.csv")]
    fk.fit("y ~ C(x)", paths).save("model")
    new = saved(groups(["0071", "055"]), "new.csv")
    assert fk.load("model").predict(new)[::6].tolist() == pytest.approx([1, 4])
    assert rows(paths, where="x == '071'") == 6
    with pytest.raises(fk.InputError, match="has not seen"):
        fk.fit("y ~ C(x)", paths, where="x != '071'").predict(paths[0])


def test_sites_in_different_tables_keep_their_codes():
    assert rows({"071": groups([1]), "0071": groups([1, 2])}, exclude_sites="071") == 12
    paths = [saved(groups(["1.1"]), "a.csv"), saved(groups(["1.10", "1.2"]), "b.csv")]
    assert rows(paths, site="x", exclude_sites="1.1") == 12
    with pytest.raises(fk.InputError, match=r"no site 1\.1;"):
        rows(paths[1], site="x", exclude_sites="1.1")


def test_a_number_is_the_same_however_it_is_spelled():
    path = saved(groups(["99", "99.00", "1.5", "1.50", "2"]), "a.csv")
    assert rows(path, where="x == 1.5") == 12
    assert agreed("y ~ x", path, missing="x=99")[1].rows == 18


@pytest.mark.parametrize("name", ["frame", "a.csv", "a.parquet"])
def test_identifiers_too_long_for_a_float_keep_their_digits(name):
    table = groups([2**60, 2**60 + 1, 2**60 + 2])
    assert rows(table if name == "frame" else saved(table, name), where=f"x not in [{2**60 + 1}]") == 12


@pytest.mark.parametrize("form", ["frame", "nullable", "category", "a.parquet", "a.dta"])
def test_a_single_precision_number_is_the_decimal_that_was_typed(form):
    data = groups([5.9, 6.1, 6.4]).astype({"x": "Float32" if form == "nullable" else "float32"})
    if form == "category":
        data = data.astype({"x": "category"})
    elif form.startswith("a."):
        (data.to_stata if form == "a.dta" else data.to_parquet)(form)
        data = form
    assert rows(data, where="x >= 6.1") == 12
    assert "C(x)[T.6.1]" in least_squares("y ~ C(x)", data)


@pytest.mark.parametrize("name", ["a.sav", "a.dta"])
def test_a_labelled_column_answers_to_its_codes_and_its_labels(name):
    path = smokers(name)
    kept = {
        "x != 9": 18,
        "x < 3": 12,
        "x in [1, 'current']": 12,
        "x == 'former'": 6,
        "x == '2'": 6,
        "x * 2 == 4": 6,
    }
    assert {where: rows(path, where=where) for where in kept} == kept
    assert least_squares("y ~ I(x + 0)", path, missing="x=9") == pytest.approx(
        {"Intercept": 0, "I(x + 0)": 1}
    )
    for missing in ("x=9", "x=unknown"):
        assert least_squares("y ~ x", path, missing=missing) == pytest.approx(
            {"Intercept": 1, "x[T.former]": 1, "x[T.current]": 2}
        )
    assert list(least_squares("y ~ x", path, recode="x:3=2,9=2")) == ["Intercept", "x[T.former]"]
    assert list(least_squares("y ~ x", path, recode="x:1=0,2=1,3=1,9=1")) == ["Intercept", "x[T.1]"]
    assert rows(path, recode="x:former=ever,current=ever", where="x == 'ever' and x < 3") == 6
    assert stacked("x ~ y", path, family="gaussian", missing="x=9")[2][::6].tolist() == [1, 2, 3]


def test_text_codes_keep_their_labels():
    path = saved(
        groups(["M", "F", "U"]),
        "a.sav",
        variable_value_labels={"x": {"F": "woman", "M": "man", "U": "unknown"}},
    )
    assert rows(path, where="x == 'M'") == rows(path, where="x == 'man'") == 6
    assert list(least_squares("y ~ x", path, missing="x=U")) == ["Intercept", "x[T.man]"]


def test_a_label_on_one_value_leaves_a_measurement_a_number():
    path = smokers("a.sav", (20, 30, 40, 99), {99: "not asked"})
    assert least_squares("y ~ x", path, missing={"x": "not asked"}) == pytest.approx({"Intercept": 0, "x": 1})


def test_labelled_missing_values_are_missing():
    table = groups([1, 2, 3]).astype({"x": object}).replace({"x": {3: "a"}}).astype({"x": object})
    stata = saved(
        table,
        "a.dta",
        missing_user_values={"x": ["a"]},
        variable_value_labels={"x": {1: "never", 2: "former", "a": "declined"}},
    )
    spss = saved(groups([1, 2, 9]), "a.sav", missing_ranges={"x": [9]}, variable_value_labels={"x": SMOKING})
    for path in (stata, spss):
        assert least_squares("y ~ x", path) == pytest.approx({"Intercept": 0, "x[T.former]": 1})


@pytest.mark.parametrize("held", [[(1, 2), (2, 3)], [(2, 3), (1, 3)], [(3,), (2,), (1,)]])
def test_a_declared_order_holds_where_no_site_has_every_level(held):
    files = [smokers(f"{index}.sav", codes) for index, codes in enumerate(held)]
    kind = pd.CategoricalDtype(list(SMOKING.values()))
    frames = [groups([SMOKING[code] for code in codes]).astype({"x": kind}) for codes in held]
    parquet = [saved(frame, f"{index}.parquet") for index, frame in enumerate(frames)]
    for data in (files, frames, parquet):
        assert agreed("y ~ x", data, family="gaussian")[1].factors[0].levels == ("never", "former", "current")
        assert list(fk.describe(data, variables="x").table.loc["x"].index) == ["never", "former", "current"]
        assert fk.describe(data, by="x").groups == ("never", "former", "current")


@given(st.permutations("abcdef"), st.lists(st.sets(st.sampled_from("abcdef"), min_size=1), min_size=1))
def test_the_agreed_order_contradicts_no_site(order, held):
    declared = [{level: place for place, level in enumerate(k for k in order if k in own)} for own in held]
    found = declared_order(sorted(set().union(*held)), declared)
    assert all([level for level in found if level in own] == list(own) for own in declared)


@pytest.mark.parametrize(("ordered", "event"), [(False, "worse"), (True, "better")])
def test_only_a_declared_order_chooses_the_event(ordered, event):
    outcome = pa.DictionaryArray.from_arrays([0, 1, 1, 0], ["worse", "better"], ordered=ordered)
    pq.write_table(pa.table({"y": outcome, "x": [1, 2, 3, 4]}), "a.parquet")
    assert agreed("y ~ x", "a.parquet")[1].outcome.event == event


@pytest.mark.parametrize(
    ("wanted", "other"),
    [("sym___1", "sym____1"), ("Q1_1", "Q11"), ("Q11", "Q1.1"), ("age_1", "age1"), ("T", "t")],
)
def test_another_column_never_stands_in_for_an_absent_one(wanted, other):
    a = groups([0, 1], name=wanted).assign(**{other: [0, 1] * 6})
    sites = {"b": a.drop(columns=wanted), "a": a}
    for options in (
        {"formula": f"y ~ {wanted}"},
        {"formula": "y ~ 1", "where": f"{wanted} == 1"},
        {"formula": "y ~ ."},
    ):
        with pytest.raises(fk.InputError, match=wanted):
            agreed(data=sites, **options)
    assert f"{wanted} is not a column at b" in fk.describe(sites).text()
