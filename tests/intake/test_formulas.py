import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from intake.pooling import agreed, least_squares, patients, split, stacked

from fedkeel.errors import InputError
from fedkeel.tables.design import Design

FORMULAS = [
    "y ~ age + arm + C(stage)",
    "y ~ 1",
    "y ~ 0 + arm + town",
    "y ~ arm * C(stage) + age",
    "y ~ arm:town",
    "y ~ age:arm + bmi",
    "y ~ age * arm * town - 1",
    "y ~ (age + bmi + arm) ** 2",
    "y ~ C(arm, Treatment('placebo')) + C(stage, contr.treatment(base=3))",
    "y ~ C(arm, levels=['usual care', 'drug', 'placebo'])",
    "log(y) ~ log(age) + I(bmi ** 2 / 10) + np.sqrt(age) + {age * bmi}",
    "y ~ I(age > 50) + C(bmi < 25) + I((age > 40) & (arm == 'drug'))",
    "y ~ scale(age) + center(bmi):arm + I(scale(bmi) ** 2) + standardize(stage)",
    "y ~ poly(age, 4) + poly(bmi, 2, raw=True)",
    "y ~ poly(age, 2):arm + poly(age, 2):poly(bmi, 2)",
    "y ~ bs(age, knots=[45, 60], lower_bound=25, upper_bound=85) * town",
    "y ~ cr(age, knots=[45, 60], lower_bound=35, upper_bound=75) - 1",
    "y ~ .",
    "y ~ . - town - stage + C(stage)",
]


def assert_pooled(formula, pooled, sites):
    design, X, y = stacked(formula, sites)
    expected = formulaic.model_matrix(formula, pooled, context={})
    assert list(design.columns) == list(expected.rhs.columns)
    np.testing.assert_allclose(X, expected.rhs.astype(float), atol=1e-9)
    np.testing.assert_allclose(y, expected.lhs.iloc[:, 0])
    return design, X


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_sites_designs_stack_to_formulaics_on_the_pooled_table(formula):
    pooled = patients()
    design, X = assert_pooled(formula, pooled, split(pooled, 1, 4, 70))
    varying = X.std() > 1e-9
    np.testing.assert_allclose(np.array(design.scales)[varying], X.std(ddof=0)[varying])
    np.testing.assert_allclose(
        np.array(design.centres)[varying], X.mean()[varying] * design.intercept, atol=1e-12
    )
    assert Design.from_json(design.json) == design == Design.from_dict(design.to_dict())


@given(
    st.sampled_from(FORMULAS),
    st.sampled_from(["age", "arm", "stage", "y"]),
    st.lists(st.integers(1, 119), max_size=5, unique=True),
)
def test_any_split_gives_the_pooled_design(formula, order, cuts):
    pooled = patients().sort_values(order, ignore_index=True)
    assert_pooled(formula, pooled, split(pooled, *sorted(cuts)))


def test_agreement_takes_two_exchanges_and_one_more_for_pooled_moments():
    federation, _ = agreed("y ~ poly(age, 3) * arm + scale(bmi)", split(patients(), 50))
    assert federation.ledger.exchanges == 3
    assert agreed("y ~ age * arm", split(patients(), 50))[0].ledger.exchanges == 2


def test_a_level_that_one_site_lacks_gives_the_pooled_fit_in_any_order():
    a = pd.DataFrame({"level": list("aabc"), "y": [1, 3, 4, 9]})
    b = pd.DataFrame({"y": [7, 6], "level": list("cb")})
    for sites in ([a, b], [b, a]):
        assert least_squares("y ~ level", sites) == pytest.approx(
            {"Intercept": 2, "level[T.b]": 3, "level[T.c]": 6}
        )


def test_names_may_be_quoted_dotted_or_keywords():
    pooled = patients().rename(columns={"age": "age, years", "bmi": "b.m.i", "arm": "class"})
    formula = "y ~ `age, years` + log(`age, years`) + b.m.i + log(b.m.i) + class + Q('stage')"
    design, X, _ = stacked(formula, split(pooled, 50))
    assert design.columns[1:5] == ("age, years", "log(`age, years`)", "b.m.i", "log(b.m.i)")
    np.testing.assert_allclose(X["log(b.m.i)"], np.log(pooled["b.m.i"]))


def test_a_column_called_1_is_not_taken_for_the_intercept():
    pooled = patients()[["age", "bmi", "y"]].set_axis([0, 1, "y"], axis=1)
    for formula in ("y ~ .", "y ~ `0` + `1`"):
        design, X, _ = stacked(formula, split(pooled, 50))
        assert design.columns == ("Intercept", "0", "1")
        np.testing.assert_allclose(X["1"], pooled[1])
    assert agreed("y ~ . - `1`", pooled)[1].columns == ("Intercept", "0")


def test_a_missing_input_makes_an_expression_of_it_missing():
    pooled = patients()
    pooled.loc[:9, "age"] = np.nan
    _, design = agreed("y ~ I(age > 50)", split(pooled, 50))
    assert (design.rows, design.sites[0].missing_by) == (110, {"age": 10})


def test_a_survival_model_has_no_intercept_and_agreed_strata():
    pooled = patients().assign(status=lambda frame: 1 + frame.stage % 2)
    federation, design = agreed("Surv(y, status) ~ arm + strata(town) + offset(log(bmi))", split(pooled, 50))
    arrays = design.arrays(federation.sources["s0"])
    assert design.columns == ("arm[T.placebo]", "arm[T.usual care]")
    assert design.strata == ("town=Genève", "town=Zürich")
    np.testing.assert_array_equal(arrays.y, pooled.status[:50] == 2)
    np.testing.assert_array_equal(arrays.time, pooled.y[:50])
    np.testing.assert_array_equal(arrays.strata, pooled.town[:50] == "Zürich")
    np.testing.assert_allclose(arrays.offset, np.log(pooled.bmi[:50]))


def test_a_wide_design_is_sparse_and_scaled_but_not_centred():
    pooled = patients(1500).assign(ward=np.arange(1500) % 300)
    design, X = assert_pooled("y ~ age + C(ward)", pooled, split(pooled, 700))
    assert design.sparse
    assert not any(design.centres)
    np.testing.assert_allclose(design.scales[1:], X.std(ddof=0)[1:])


def test_a_large_mean_costs_the_scale_no_digits():
    pooled = patients().assign(stamp=lambda frame: 1e12 + frame.age, constant=0.1)
    _, design = agreed("y ~ stamp + constant", split(pooled, 7, 50))
    assert design.scales[1:] == (pytest.approx(pooled.age.std(ddof=0), rel=1e-5), 1)
    assert design.centres[2] == 0.1


def test_weights_standardise_as_repeated_rows_do():
    pooled = patients()
    _, weighted = agreed("y ~ age * arm", split(pooled, 50), weights="stage")
    _, repeated = agreed("y ~ age * arm", pooled.loc[pooled.index.repeat(pooled.stage)])
    np.testing.assert_allclose([weighted.centres, weighted.scales], [repeated.centres, repeated.scales])


@pytest.mark.parametrize(
    "code",
    [
        "open('MARK', 'w')",
        "I(__import__('os').mkdir('MARK'))",
        "np.save('MARK', age)",
        "{age.to_csv('MARK')}",
        "C(arm, levels=open('MARK', 'w'))",
        "poly(age, open('MARK', 'w'))",
        "I([open('MARK', 'w') for _ in 'a'])",
        "I(age - age.mean())",
        "lag(age)",
    ],
)
def test_a_formula_or_filter_cannot_run_code(code, tmp_path):
    code = code.replace("MARK", str(tmp_path / "mark"))
    with pytest.raises(InputError):
        agreed(f"y ~ {code}", patients())
    with pytest.raises(InputError):
        agreed("y ~ age", patients(), where=code)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ bs(age, df=5)", "State them"),
        ("y ~ bs(age, knots=[50], lower_bound=40, upper_bound=90)", "outside the bounds"),
        ("y ~ scale(scale(age))", "cannot stand inside"),
        ("y ~ poly(stage, 4)", "distinct values"),
        ("y ~ log(stage - 1)", '"1" in column stage makes log'),
        ("y ~ log(arm)", "is not a number"),
        ("y ~ C(arm, Treatment('none'))", "no row has the level none"),
        ("y ~ C(arm, levels=['drug'])", "does not list"),
        ("y ~ C(arm, Sum)", "against a reference"),
        ("y ~ . - twon", "no site has a column twon"),
        ("y ~ age + strata(arm)", "survival"),
        ("y ~ age + (1 | arm)", "a group must lie within one"),
        ("y ~ (age", "cannot be parsed"),
        ("y ~ log(`age)", "cannot be parsed"),
        ("y ~ 2:age", "write I"),
        ("y ~ cr(age, lower_bound=0, upper_bound=99)", "State them"),
        ("y ~ 0", "no terms"),
        ("age + bmi", "needs one outcome"),
        ("", "needs one outcome"),
        ("y ~ (age + bmi + arm + stage) ** 25", "limit"),
    ],
)
def test_a_formula_that_cannot_be_met_is_refused_with_its_cause(formula, cause):
    with pytest.raises(InputError, match=cause):
        agreed(formula, split(patients(), 50))


def test_new_rows_get_the_pooled_state_and_not_their_own():
    pooled, formula = patients(), "y ~ poly(age, 2) + scale(bmi) + arm"
    design, X, _ = stacked(formula, split(pooled, 50))
    new = pooled.drop(columns="y").head(3).assign(bmi=[pooled.bmi[0], np.nan, pooled.bmi[2]])
    rows = Design.from_json(design.json).new_rows(new)
    assert rows.complete.tolist() == [True, False, True]
    np.testing.assert_allclose(rows.X * design.scales + design.centres, X.iloc[[0, 2]], atol=1e-12)
    with pytest.raises(
        InputError, match='row 0: "surgery" in column arm is a level that the model has not seen'
    ):
        design.new_rows(new.assign(arm="surgery"))


@pytest.mark.parametrize("name", ["class", "yield", "None", "True", "TRUE", "in", "1", "a b"])
def test_any_name_in_backticks_may_stand_inside_a_call(name):
    table = patients().assign(**{"a b c": lambda rows: rows.bmi}).rename(columns={"stage": name})
    formula = f"y ~ C(`{name}`) + I(`a b c` * `{name}`) + {{`{name}` / age}} + offset(log(`{name}`))"
    design, found, _ = stacked(formula, split(table, 50))
    stage = table[name]
    expected = {f"C(`{name}`)[T.{level}]": stage == level for level in (2, 3, 4)}
    expected |= {f"I(`a b c` * `{name}`)": table.bmi * stage, f"`{name}` / age": stage / table.age}
    assert list(design.columns) == ["Intercept", *expected]
    np.testing.assert_allclose(found.iloc[:, 1:], pd.DataFrame(expected).astype(float), atol=1e-12)


def test_a_keyword_in_backticks_may_name_strata_and_a_status():
    table = patients().assign(**{"class": lambda rows: rows.town, "pass": lambda rows: rows.stage > 1})
    design = stacked("Surv(age, `pass`) ~ bmi + strata(`class`)", table)[0]
    assert (design.outcome.name, design.strata) == ("pass", ("class=Genève", "class=Zürich"))


def test_a_bare_keyword_inside_a_call_is_told_to_take_backticks():
    with pytest.raises(InputError, match="backticks"):
        stacked("y ~ C(class)", patients())
