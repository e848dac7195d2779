import re

import numpy as np
import pandas as pd
import pytest
from cyclopts import App
from hypothesis import given
from hypothesis import strategies as st
from intake.pooling import agreed, patients, split, stacked

import fedkeel as fk
from fedkeel.cli.table_options import TableOptions
from fedkeel.errors import InputError
from fedkeel.tables.flow import Flow
from fedkeel.tables.study import Study


def test_each_sites_flow_of_rows_is_counted():
    pooled = patients().assign(age=np.arange(120.0))
    pooled.loc[[5, 15, 16, 70], "bmi"] = [np.nan, np.nan, 999, 999]
    _, design = agreed(
        "y ~ bmi", split(pooled, 50, 100), where="age >= 10", missing={"bmi": 999}, exclude_sites="s2"
    )
    assert design.sites == (
        Flow("s0", 50, 10, 2, 38, {"bmi": 2}),
        Flow("s1", 50, 0, 1, 49, {"bmi": 1}),
        Flow("s2", 20, 0, 0, 0, {}, "it was excluded by name"),
    )
    assert (design.rows, design.rows_dropped) == (87, 33)


@pytest.mark.parametrize(
    "where",
    [
        "age > 50 & arm == 'drug'",
        "40 <= age < 60 or stage in [1, 4]",
        "not (arm in ['drug', 'usual care']) and bmi / age < 0.6",
        "~arm.isin(['drug']) & age.between(40, 60) & bmi.notna()",
        "`town` != 'Zürich' | age % 2 == 0",
    ],
)
def test_a_filter_keeps_the_rows_that_pandas_keeps(where):
    pooled = patients()
    np.testing.assert_array_equal(stacked("y ~ 1", split(pooled, 50), where=where)[2], pooled.query(where).y)


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("x != 1", [30]),
        ("not x == 1", [30]),
        ("x == 1 or y == 20", [10, 20]),
        ("isna(x) or day >= '2024-03-01'", [20, 30]),
    ],
)
def test_a_filter_keeps_a_row_only_where_it_is_known_to_hold(where, kept):
    days = pd.to_datetime(["2024-01-31", "2024-02-01", "2024-03-01"])
    table = pd.DataFrame({"x": [1, None, 2], "y": [10, 20, 30], "day": days})
    assert stacked("y ~ 1", table, where=where, family="gaussian")[2].tolist() == kept


def test_renaming_and_recoding_give_the_table_edited_by_hand():
    pooled = patients()
    sites = split(pooled, 50)
    sites["s1"] = sites["s1"].rename(columns={"age": "alter"}).assign(stage=lambda frame: 5 - frame.stage)
    rules = ["stage@s1:1=4,2=3,3=2,4=1", "arm:placebo=control,usual care=control"]
    design, X, _ = stacked("y ~ age + arm + stage", sites, rename="alter=age", recode=rules)
    edited = pooled.assign(arm=pooled.arm.where(pooled.arm == "drug", "control"))
    pd.testing.assert_frame_equal(X, stacked("y ~ age + arm + stage", edited)[1])
    new = design.new_rows(pd.DataFrame({"alter": [50], "arm": ["Placebo"], "stage": [2]}))
    np.testing.assert_allclose(new.X * design.scales + design.centres, [[1, 50, 0, 2]], atol=1e-12)


def test_flags_and_keywords_make_the_same_study():
    app = App(result_action="return_value")

    @app.default
    def command(files: list[str], *, table: TableOptions = TableOptions(), json: bool = False):  # noqa: B008
        return files, json, table.study("y ~ x")

    flags = [
        "--missing",
        "chol=0,999",
        "a.csv",
        "--recode",
        "sex:M=male",
        "--missing",
        "-99",
        "--json",
        "--rename",
        "a=b",
    ]
    keywords = Study.of(
        "y ~ x", missing={"chol": [0, 999.0], "*": -99}, recode={"sex": {"M": "male"}}, rename={"a": "b"}
    )
    assert app(flags, exit_on_error=False) == (["a.csv"], True, keywords)


@given(st.lists(st.sampled_from("abcd"), min_size=120, max_size=120))
def test_a_site_column_gives_the_design_of_separate_tables(wards):
    pooled = patients().assign(ward=wards)
    _, together, _ = stacked("y ~ . + scale(age)", pooled, "ward")
    _, apart, _ = stacked(
        "y ~ . + scale(age)", {name: rows.drop(columns="ward") for name, rows in pooled.groupby("ward")}
    )
    pd.testing.assert_frame_equal(together, apart, atol=1e-10)


def test_site_intercepts_set_aside_a_site_with_one_outcome():
    pooled = patients().assign(dead=[0] * 10 + [0, 1] * 55)
    federation, design = agreed("dead ~ age", split(pooled, 10, 60), site_intercepts=True)
    assert design.columns == ("Intercept", "age", "C(site)[T.s2]")
    assert "same in all its rows" in design.sites[0].set_aside
    assert [len(design.arrays(source).y) for source in federation.sources.values()] == [0, 50, 60]
    assert design.centres[1] == pytest.approx(pooled.age[10:].mean())


def test_a_declared_order_of_levels_is_kept():
    pooled = patients()
    pooled["arm"] = pd.Categorical(pooled.arm, ["usual care", "unused", "placebo", "drug"])
    assert agreed("y ~ arm", split(pooled, 2))[1].columns[1:] == ("arm[T.placebo]", "arm[T.drug]")


def test_levels_that_look_like_numbers_at_one_site_are_still_levels():
    a = pd.DataFrame({"motor": ["1/2", "3", "5/6", "5/6"] * 5, "y": np.arange(20.0)})
    b = pd.DataFrame({"motor": [3, 4] * 5, "y": np.arange(10.0)})
    assert agreed("y ~ motor", [a, b])[1].columns[1:] == ("motor[T.3]", "motor[T.4]", "motor[T.5/6]")


def test_genotypes_are_not_merged_by_case():
    pooled = patients().assign(gene=["AA", "Aa", "aa"] * 40)
    with pytest.raises(InputError, match="--case-sensitive"):
        agreed("y ~ gene", pooled)
    _, X, _ = stacked("y ~ gene", split(pooled, 50), case_sensitive="gene")
    np.testing.assert_allclose(X[["gene[T.Aa]", "gene[T.aa]"]].sum(), 40)


def test_rows_in_common_with_another_formula_lack_none_of_its_columns():
    pooled = patients()
    pooled.loc[:4, "bmi"] = np.nan
    assert agreed("y ~ age", pooled, common_with="y ~ age + log(bmi)")[1].rows == 115


def test_a_rule_or_filter_that_does_nothing_is_noted():
    _, design = agreed("y ~ arm", patients(), recode="arm:plcebo=drug", where="town != 'Zurich'")
    assert design.notes == (
        "--recode arm:plcebo=drug matches no row.",
        """--where "town != 'Zurich'" holds in every row.""",
    )


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    paths = [tmp_path / folder / "export.csv" for folder in ("bern", "graz")]
    for path in paths:
        path.parent.mkdir()
        patients().to_csv(path)
    assert agreed("y ~ age", paths)[0].names == ["bern", "graz"]
    with pytest.raises(InputError, match="given twice"):
        agreed("y ~ age", [*paths, paths[0]])


@pytest.mark.parametrize(
    ("missing", "rename"),
    [("chol=0,999,bp=0", "a=b,c=d"), ([("chol", [0, 999]), ("bp", 0)], [("a", "b"), ("c", "d")])],
)
def test_several_rules_may_be_one_text_or_a_list_of_pairs(missing, rename):
    expected = Study.of(missing={"chol": [0, 999], "bp": 0}, rename={"a": "b", "c": "d"})
    assert Study.of(missing=missing, rename=rename) == expected
    assert len(expected.rules) == 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_capital_at_one_site_chooses_neither_the_reference_nor_the_event(order):
    plain = patients().assign(fate=["alive", "dead"] * 60)
    sites = [plain, plain.replace({"placebo": "Placebo", "dead": "Dead"})][::order]
    design = agreed("fate ~ arm", sites)[1]
    assert (design.factors[0].reference, design.outcome.event.lower()) == ("drug", "dead")


def test_unicode_forms_of_a_level_are_one_level():
    other = patients().replace({"Zürich": "ZU\u0308RICH", "drug": "ｄｒｕｇ", "usual care": "usual\xa0care"})
    pd.testing.assert_frame_equal(
        stacked("y ~ arm + town", [patients(), other])[1], stacked("y ~ arm + town", [patients()] * 2)[1]
    )


def test_rows_of_an_unknown_site_are_refused_by_its_name():
    _, design = agreed("y ~ age", patients(), "town", site_intercepts=True)
    with pytest.raises(InputError, match='"Bern" as a site is a level that the model has not seen'):
        design.new_rows(pd.DataFrame({"age": [50], "town": ["Bern"]}))
    with pytest.raises(InputError, match="a path or a pandas DataFrame, not a ndarray"):
        design.new_rows(np.ones((1, 2)))


def test_levels_among_decimals_are_named_as_decimals():
    sites = split(patients().assign(dose=[1, 2] * 30 + [0.5, 1] * 30), 60)
    _, X, _ = stacked("y ~ C(dose)", sites)
    assert X.sum().round().to_dict() == {"Intercept": 120, "C(dose)[T.1.0]": 60, "C(dose)[T.2.0]": 30}


def labelled(*labels):
    """Two sites. The mean outcome of a label is its place among those given."""
    place = np.arange(12 * len(labels)) % len(labels)
    table = pd.DataFrame({"state": np.array(labels)[place], "y": place + np.arange(len(place)) / 1e12})
    return [table[place == len(labels) - 1], table[place < len(labels) - 1]]


@pytest.mark.parametrize(
    ("labels", "noted"),
    [
        (("non smoker", "non-smoker"), True),
        (("usual care", "usual_care"), True),
        (("N.Y.", "NY"), True),
        (("fine", "fine?"), True),
        (("fine", "fine.", "Fine!"), True),
        (("don't know - yet", "don’t know – yet"), True),
        (("A", "A+", "A-"), False),
        (("T1.2", "T12", "1-2", "1/2"), False),
    ],
)
def test_other_punctuation_keeps_levels_apart_with_a_note_unless_it_has_a_meaning(labels, noted):
    fit = fk.fit("y ~ 0 + state", labelled("bad", *labels))
    assert sorted(fit.params) == pytest.approx(range(len(labels) + 1), abs=1e-9)
    assert any("differ only in punctuation" in note for note in fit.description) == noted


def test_a_rule_of_a_saved_model_touches_only_the_spelling_that_it_names(tmp_path):
    fk.fit("y ~ state", labelled("bad", "fine", "fine."), recode={"state": {"fine.": "worse"}}).save(tmp_path)
    predicted = fk.load(tmp_path).predict(pd.DataFrame({"state": ["fine.", "FINE", "bad"]}))
    assert predicted.tolist() == pytest.approx([2, 1, 0], abs=1e-9)


def test_sites_that_differ_by_a_curly_apostrophe_are_named():
    table = pd.concat(labelled("bad", "good")).assign(at=["St Mary's", "St Mary’s", "Leeds"] * 8)
    fit = fk.fit("y ~ state", table, site="at")
    assert any(re.search("St Mary's.*St Mary’s differ only in punctuation", note) for note in fit.description)


@pytest.mark.parametrize("days", [[45000, 45100], ["01/02/2023", "01/03/2023"]])
@pytest.mark.parametrize("where", ["day >= '2023-02-01'", "'2023-02-01' <= day"])
def test_a_filter_by_date_names_the_table_and_the_column_that_holds_no_such_dates(days, where):
    with pytest.raises(
        InputError, match=r"bern: (day cannot be ordered .* such a date|the dates in day do not)"
    ):
        agreed("y ~ age", {"bern": patients().assign(day=days * 60)}, where=where)
