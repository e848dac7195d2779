"""Nothing in a formula or filter is cut or changed, R's spellings are understood, and advice is safe."""

import re

import numpy as np
import pandas as pd
import pytest
from intake.pooling import agreed, patients, stacked

import fedkeel as fk
from fedkeel.cli.table_options import TableOptions

TABLE = patients(60).assign(a=np.arange(60) % 5, e=np.arange(60) % 7)


@pytest.mark.parametrize("prefix", ["", "P"])
def test_a_filter_may_list_a_hundred_thousand_patients(prefix):
    ids = [f"{prefix}{number}" if prefix else number for number in range(100_020)]
    table = pd.DataFrame({"id": ids[-3000:], "y": np.arange(3000.0)})
    assert agreed("y ~ 1", table, where=f"id not in {ids[:100_000]}")[1].rows == 20


def test_the_command_line_takes_a_filter_from_a_file(tmp_path):
    (path := tmp_path / "opted out.txt").write_text("a not in [0,\n1]\n")
    options = TableOptions(where=("a < 4",), where_file=path).keywords()
    assert agreed("y ~ 1", TABLE, **options)[1].rows == 24


def test_a_long_chain_is_applied_whole_and_a_longer_filter_is_refused():
    table = pd.DataFrame({"id": range(3000), "y": np.arange(3000.0)})
    assert agreed("y ~ 1", table, where=" and ".join(f"id != {i}" for i in range(2900)))[1].rows == 100
    with pytest.raises(fk.InputError, match="the limit is 5,000,000") as refusal:
        agreed("y ~ 1", table, where=f"id not in {list(range(10**6))}")
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize(
    ("written", "ours"),
    [
        ("scale(`a`) + exp(`e`) + I(`a` * `age` * `a`)", "scale(a) + exp(e) + I(a * age * a)"),
        (
            "C(`a`, Treatment(2)) + I((arm == 'placebo') * `e`)",
            "C(a, Treatment(2)) + I((arm == 'placebo') * e)",
        ),
        ("I((age + bmi)^2) + I((-a)^2) + I(age^2 + 1)", "I((age + bmi) ** 2) + I(a ** 2) + I(age ** 2 + 1)"),
        ("factor(stage) + as.factor(a)", "C(stage) + C(a)"),
        ("factor(arm, levels = c('placebo', 'drug', 'usual care'))", "C(arm, Treatment('placebo'))"),
        (
            "relevel(factor(stage), ref = '3') + relevel(arm, 'placebo')",
            "C(stage, Treatment(3)) + C(arm, Treatment('placebo'))",
        ),
        (
            "pmin(age, 60) + pmax(bmi, 25) + ifelse(a > 1, 2, 0)",
            "minimum(age, 60) + maximum(bmi, 25) + where(a > 1, 2, 0)",
        ),
        (
            "I(stage %in% c(1, 2)) + I(!(a > 1) && e > 2) + I(a %% 2)",
            "I(stage < 3) + I(a <= 1 and e > 2) + I(a % 2)",
        ),
    ],
)
def test_other_spellings_give_the_same_design(written, ours):
    np.testing.assert_allclose(
        stacked(f"y ~ {written}", TABLE)[1], stacked(f"y ~ {ours}", TABLE)[1], atol=1e-9
    )


def test_a_filter_may_be_written_as_in_r():
    assert agreed("y ~ 1", TABLE, where="!is.na(age) & a %in% c(0, 1)")[1].rows == 24


@pytest.mark.parametrize(
    ("term", "ours"),
    [
        ("ns(age, df = 3)", "cr(x"),
        ("splines::ns(age, 3)", "cr(x"),
        ("cut(age, breaks = c(0, 50, Inf))", "C((x > 50)"),
        ("factor(cut(age, 3))", "C((x > 50)"),
        ("relevel(factor(stage), ref = 2)", "Treatment"),
        ("as.numeric(stage)", "the column itself"),
        ("factor(stage, labels = c('a', 'b'))", "levels="),
    ],
)
def test_a_function_of_r_that_we_lack_names_ours(term, ours):
    with pytest.raises(fk.InputError, match=re.escape(ours)):
        agreed(f"y ~ {term}", TABLE)


@pytest.mark.parametrize(
    ("cells", "cure"),
    [
        *(
            ([odd, *map(str, range(59))], "--recode")
            for odd in ("<5", "≥ 90", "<LOD", "not detected", "90+", "12 mg")
        ),
        *(
            (pd.date_range("2020-01-01", periods=60).strftime(form), "number of days")
            for form in ("%F", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%Y", "%d %B %Y")
        ),
        (pd.date_range("2020-01-01", periods=60), "number of days"),
    ],
)
def test_real_values_are_neither_advised_away_nor_into_a_category(cells, cure):
    with pytest.raises(fk.InputError, match=cure) as refusal:
        agreed("y ~ x", TABLE.assign(x=cells))
    assert not re.search(r"--missing|C\(", str(refusal.value))


def test_zeros_are_not_advised_away_for_a_logarithm():
    with pytest.raises(fk.InputError, match="undefined") as refusal:
        agreed("y ~ log(a)", TABLE)
    assert not re.search("--missing|--where", str(refusal.value))


@pytest.mark.parametrize(
    "classes", [["I/II", "III"], ["I-II", "III"], ["A/B", "AB"], ["grade I-II", "grade III"]]
)
def test_distinct_classes_are_not_called_alike(classes):
    assert agreed("y ~ x", TABLE.assign(x=classes * 30))[1].notes == ()
