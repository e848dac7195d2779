import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from intake.pooling import agreed, patients, split, stacked

from fedkeel.errors import InputError

HEART = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"


def exposure_site(no, yes, order=1):
    return pd.DataFrame({"x": [0] * 4 + [1] * 4, "y": [no, no, no, yes, no, yes, yes, yes]})[::order]


def test_an_outcome_listed_in_opposite_orders_has_one_event():
    design, X, y = stacked("y ~ x", [exposure_site("no", "yes"), exposure_site("no", "yes", -1)])
    assert design.outcome.event == "yes"
    assert pd.Series(y).groupby(X.x.round()).mean().tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(("no", "yes"), (1, 2)), ((0, 1), (1, 2)), (("no", "yes"), ("N", "Y")), ((0, 1), (-1, 1))],
)
@pytest.mark.parametrize("formula", ["y ~ x", "Surv(x, y) ~ 1"])
def test_a_site_that_codes_the_outcome_differently_is_named(ours, theirs, formula):
    sites = {"bern": exposure_site(*ours), "graz": exposure_site(*theirs)}
    with pytest.raises(InputError, match=r"graz.*--recode"):
        agreed(formula, sites)
    design, _, y = stacked(formula, sites, recode={"y@graz": dict(zip(theirs, ours, strict=True))})
    assert (design.outcome.event, y.sum()) == (str(ours[1]), 8)


def test_a_site_within_one_table_that_codes_the_outcome_differently_is_named():
    table = pd.concat([exposure_site(0, 1).assign(town="bern"), exposure_site(1, 2).assign(town="graz")])
    with pytest.raises(InputError, match="0/1 at bern and 1/2 at graz"):
        agreed("y ~ x", table, "town")


@pytest.mark.parametrize("status", [(0, 1), (1, 2), (False, True), ("FALSE", "TRUE"), ("alive", "dead")])
def test_survival_status_has_its_usual_codings(status):
    sites = [exposure_site(*status), exposure_site(status[0], status[0])]
    assert stacked("Surv(x, y) ~ 1", sites)[2].tolist() == [0, 0, 0, 1, 0, 1, 1, 1] + [0] * 8


def test_yes_is_the_event_however_it_sorts():
    assert agreed("y ~ x", exposure_site("no", "Yes"))[1].outcome.event == "Yes"


def test_the_event_may_be_chosen():
    assert stacked("y ~ x", exposure_site("control", "case"), event="case")[2].tolist() == [
        0,
        0,
        0,
        1,
        0,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(("ours", "theirs"), [((0, 1), (1, 2)), (("F", "M"), ("female", "male"))])
def test_a_predictor_coded_in_two_ways_is_refused_until_accepted(ours, theirs):
    sites = [patients().assign(sex=ours * 60), patients().assign(sex=theirs * 60)]
    with pytest.raises(InputError, match="column sex is coded"):
        agreed("y ~ sex", sites)
    assert agreed("y ~ sex", sites, accept="sex")[1].rows == 240


@given(st.sampled_from(["age", "stage", "y"]), st.integers(0, 119), st.integers(1, 119))
def test_one_typo_never_makes_a_number_a_category(column, row, cut):
    pooled = patients().astype({column: object})
    pooled.loc[row, column] = "1o"
    with pytest.raises(InputError, match=f'row {row}: "1o" in column {column} is not a number'):
        agreed("y ~ age + stage", split(pooled, cut))


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ weight", {}, "s0 has no column weight. Its columns are: age"),
        ("y ~ name", {}, '"P0" in column name .* identifier'),
        ("y ~ C(number)", {}, "identifier"),
        ("y ~ percent", {}, r'"\d+%" in column percent is not a number'),
        ("y ~ age", {"family": "binomial"}, "must have two values"),
        ("arm ~ age", {"family": "gaussian"}, "is not a number"),
        ("I(age - 50) ~ bmi", {"family": "poisson"}, "negative"),
        ("Surv(age, stage > 9) ~ bmi", {}, "no events at any site"),
        ("I(age > 0) ~ bmi", {}, "in every row"),
        ("y ~ age", {"where": "arm == 'drgu'"}, "keeps no row"),
        ("y ~ age", {"where": "age"}, "not a condition"),
        ("y ~ age", {"where": "age = 5"}, "Compare with =="),
        ("y ~ age", {"missing": "aeg=0"}, "no site has a column aeg"),
        ("y ~ age", {"recode": "arm"}, "not of the form"),
        ("y ~ age", {"exclude_sites": "s9"}, "there is no site s9"),
    ],
)
def test_a_refusal_names_its_cause(formula, options, cause):
    pooled = patients().assign(number=range(120), name=[f"P{i}" for i in range(120)])
    with pytest.raises(InputError, match=cause):
        agreed(formula, split(pooled.assign(percent=pooled.age.astype(str) + "%"), 50), **options)


def test_a_dot_needs_the_same_columns_everywhere():
    with pytest.raises(InputError, match="stands for town at site 2, but site 1 has no such column"):
        agreed("y ~ .", [patients().drop(columns="town"), patients()])


def test_a_design_past_the_limits_is_refused():
    rows = np.arange(30_000)
    table = pd.DataFrame({"y": rows / 7, "a": rows % 200, "b": rows % 199, "c": rows // 2})
    with pytest.raises(InputError, match="limit is 20,000"):
        agreed("y ~ C(a):C(b)", table)
    with pytest.raises(InputError, match="limit is 10,000"):
        agreed("y ~ C(c)", table)


def test_zero_cholesterol_stops_the_heart_fit_until_it_is_declared_or_accepted(data):
    files, formula = sorted(data.glob("heart/*.csv")), f"{HEART} + chol"
    with pytest.raises(InputError, match=r"chol is 0 .* switzerland.*--missing chol=0"):
        agreed(formula, files)
    with pytest.raises(InputError, match="every row of switzerland"):
        agreed(formula, files, missing="chol=0")
    complete = pd.concat(map(pd.read_csv, files)).dropna(
        subset=["trestbps", "thalach", "exang", "oldpeak", "chol"]
    )
    assert agreed(formula, files, accept="chol=0")[1].rows == len(complete)
    assert agreed(formula, files, missing="chol=0", accept="row-loss")[1].rows == (complete.chol > 0).sum()


def test_losing_most_rows_stops_the_fit(data):
    with pytest.raises(InputError, match=r"621 of 920 rows \(ca is missing in 611"):
        agreed(f"{HEART} + ca + C(thal)", sorted(data.glob("heart/*.csv")))


def column(values):
    return split(pd.DataFrame({"x": values, "y": np.arange(len(values)) / 7}), 100, 250)


ORDINARY = {
    "counts with many zeros": lambda rng, n: rng.poisson(rng.uniform(1, 22), n) * (rng.random(n) < 0.4),
    "overdispersed counts": lambda rng, n: rng.negative_binomial(0.3, 0.02, n),
    "costs": lambda rng, n: rng.lognormal(6, 1, n).round() * (rng.random(n) < 0.6),
    "doses": lambda rng, n: rng.choice([0, 300, 325], n),
    "a rare indicator": lambda rng, n: rng.random(n) < 0.98,
    "signs": lambda rng, n: rng.choice([-1, 0, 1], n, p=[0.02, 0.02, 0.96]),
    "a score to ten": lambda rng, n: 10 - np.minimum(rng.geometric(0.5, n) - 1, 10),
    "saturation": lambda rng, n: 100 - rng.poisson(2, n),
    "ages": lambda rng, n: rng.normal(75, 10, n).round(),
    "changes": lambda rng, n: rng.normal(0, 5, n).round(),
    "pressures": lambda rng, n: rng.normal(130, 20, n).round(),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_column_has_no_spike(kind):
    for seed in range(8):
        assert agreed("y ~ x", column(ORDINARY[kind](np.random.default_rng(seed), 600)))[1].rows == 600


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("ages", [0]),
        ("ages", [999]),
        ("ages", [-1]),
        ("pressures", [-9]),
        ("changes", [99, 88]),
        ("signs", [9]),
        ("costs", [-99]),
    ],
)
def test_a_spike_at_a_missing_code_is_refused_until_it_is_declared(kind, codes):
    values = ORDINARY[kind](np.random.default_rng(0), 600)
    values[::20] = np.resize(codes, 30)
    with pytest.raises(InputError, match=f"--missing x={codes[0]}"):
        agreed("y ~ x", column(values))
    assert agreed("y ~ x", column(values), missing={"x": codes})[1].rows_dropped == 30


AMOUNTS = {
    "large counts": lambda rng, n: rng.poisson(60, n) * (rng.random(n) < 0.5),
    "days without a ventilator": lambda rng, n: (28 - rng.poisson(5, n)) * (rng.random(n) < 0.8),
    "pack-years": lambda rng, n: rng.normal(40, 7, n).round(1) * (rng.random(n) < 0.4),
}


@pytest.mark.parametrize("kind", AMOUNTS)
def test_many_zeros_are_an_amount_unless_they_belong_to_one_site(kind):
    values = AMOUNTS[kind](np.random.default_rng(0), 600)
    assert agreed("y ~ x", column(values))[1].rows == 600
    values[:100] = 0
    table = pd.concat(column(values), names=["ward"]).reset_index("ward")
    for data, site in ((column(values), None), (table, "ward")):
        with pytest.raises(InputError, match="--missing x=0"):
            agreed("y ~ x", data, site)


@pytest.mark.parametrize("small", [[5], [5, 10], [10, 10, 5]])
def test_any_two_numbers_are_a_binary_outcome_however_small_a_site(small):
    design, _, y = stacked("y ~ 1", [exposure_site(5, 10), pd.DataFrame({"y": small})])
    assert (design.outcome.event, y.sum()) == ("10", 4 + small.count(10))


def test_sites_of_two_rows_are_not_taken_to_code_a_number_differently():
    sites = [pd.DataFrame({"y": pair}) for pair in ([0, 1], [1, 2], [7, 9])]
    assert agreed("y ~ 1", sites)[1].outcome.kind == "number"


@pytest.mark.parametrize(
    "status", [("LIVING", "DECEASED"), ("Survived", "Died"), ("no event", "event"), ("censored", "Relapse")]
)
def test_a_survival_status_in_words_is_read_and_not_sorted(status):
    assert agreed("Surv(x, y) ~ 1", exposure_site(*status))[1].outcome.event == status[1]


def test_a_survival_status_in_unknown_words_needs_its_event_named():
    site = exposure_site("stable", "progressed")
    with pytest.raises(InputError, match=r"progressed or stable.*--event"):
        agreed("Surv(x, y) ~ 1", site)
    assert agreed("Surv(x, y) ~ 1", site, event="progressed")[1].outcome.event == "progressed"


def test_a_small_site_does_not_make_a_category_an_identifier():
    table = patients(1025).assign(code=[f"D{row % 200}" for row in range(1025)])
    assert len(agreed("y ~ code", split(table, 25))[1].columns) == 200


def test_an_identifier_that_every_site_numbers_from_one_is_refused():
    sites = [patients(seed=seed).assign(number=range(120)) for seed in range(4)]
    with pytest.raises(InputError, match=r'site 1, row 0: "0" in column number .* identifier'):
        agreed("y ~ C(number)", sites)


@pytest.mark.parametrize("form", ["{}-{}", "{} to {} years", "({}, {}]"])
def test_many_bands_are_levels(form):
    bands = [form.format(age, age + 4) for age in range(0, 100, 5)]
    assert len(agreed("y ~ band", patients().assign(band=bands * 6))[1].columns) == 20


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"s0": {"years": "age"}}},
        {"missing": {"age": {"s0": 0}}},
        {"missing": "age="},
        {"where": patients().age > 50},
        {"where": {"arm": "drug"}},
        {"site": ["town"]},
        {"header_line": "2"},
        {"step": 1},
    ],
)
def test_an_option_in_a_form_that_would_do_nothing_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options)).replace("_", "-")):
        agreed("y ~ age", split(patients(), 50), **options)
