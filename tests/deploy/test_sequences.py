"""Requests that are harmless one by one, and would give a patient's values together."""

import shutil

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import written
from deploy.simulated import network_of, refusal

import fedkeel as fk
from fedkeel.deploy.analyst.session import Refused
from fedkeel.privacy.limits import Limits
from studies import leak_search, ordinary_requests

CHOL = 287
WITHHOLD = {"accept": ["withheld-rows"]}


@pytest.fixture
def tables():
    """The first patient of site a is the only one aged 70, and the only one without `psa`."""
    rng, tables = np.random.default_rng(7), {}
    for name in "abc":
        tables[name] = pd.DataFrame({
            "age": rng.choice([age for age in range(40, 86) if age != 70], 300),
            "sex": rng.choice(["F", "M"], 300), "chol": rng.normal(220, 15, 300).round(),
            "sbp": rng.normal(135, 18, 300).round(), "died": rng.integers(0, 2, 300),
            "psa": rng.gamma(3, 1, 300).round(1),
        })  # fmt: skip
    tables["a"].loc[0] = [70, "F", CHOL, 163, 1, np.nan]
    return tables


@pytest.fixture
def network(tmp_path, tables):
    return network_of(tmp_path, tables)


def total(fit):
    """Of the outcome of a gaussian model."""
    return fit.rows * (fit.params @ [1, *fit.design.centres[1:]])


PAIRS = [
    ({"formula": "chol ~ sex"}, {"formula": "chol ~ sex + psa"}),
    ({"formula": "chol ~ 1", "where": "age < 70"}, {"formula": "chol ~ 1", "where": "age <= 70"}),
    ({"formula": "chol ~ 1", "where": "age <= 70"}, {"formula": "chol ~ 1", "where": "age < 70"}),
    ({"formula": "chol ~ I(age < 70)"}, {"formula": "chol ~ I(age <= 70)"}),
    ({"formula": "chol ~ age"}, {"formula": "chol ~ age", "missing": {"age": 70}}),
    ({"formula": "chol ~ age"}, {"formula": "chol ~ age", "recode": {"age": {70: 71}}}),
    ({"formula": "chol ~ sex"}, {"formula": "fat ~ sex + psa", "rename": {"chol": "fat"}}),
]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_the_second_of_two_requests_that_differ_by_her_is_refused_or_has_other_rows(network, first, second):
    before = fk.fit(data=network.connect(), **first)
    for site in network.names:
        network.restart(site)
    reason = refusal(network, **second)
    assert f'earlier request "{first["formula"]}' in reason
    assert "--accept withheld-rows" in reason
    after = fk.fit(data=network.connect(), **second, **WITHHOLD)
    assert 0 < after.rows_withheld < 30
    assert abs(total(before) - total(after)) != pytest.approx(CHOL)
    assert fk.fit(data=network.connect(), **second, **WITHHOLD).params.equals(after.params)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("chol ~ I(age < 70)", "I(chol * (age <= 70)) ~ 1"),
        ("chol ~ I(age < 70)", "I(chol + (age <= 70)) ~ 1"),
        ("chol ~ I(age < 70)", "sbp ~ I(1 * (age <= 70)):chol"),
        ("sbp ~ I(age <= 70):chol", "chol ~ I(age < 70)"),
        ("Surv(sbp, died) ~ chol", "Surv(I(sbp / 7 + 1000 * (age == 70)), died) ~ chol"),
        ("Surv(age, died) ~ chol", "Surv(I(age / 7 + (age == 70)), died) ~ chol"),
        ("Surv(minimum(sbp, 170), died) ~ chol", "Surv(I(2 - (age == 70)), died) ~ chol"),
    ],
)
def test_she_is_not_set_apart_inside_a_product_or_a_time(network, first, second):
    fk.fit(first, network.connect())
    assert "patient" in refusal(network, second)


def test_her_value_does_not_follow_from_its_use_as_a_weight(network):
    fk.fit("chol ~ I(age < 70)", network.connect())
    assert "earlier request" in refusal(network, "died ~ I(age <= 70)", weights="chol")


def test_recoding_her_time_does_not_give_her_part_of_a_cox_model(network):
    fk.fit("Surv(age, died) ~ chol", network.connect())
    assert "one patient" in refusal(network, "Surv(age, died) ~ chol", recode={"age": {70: 1}})


def test_the_sizes_of_the_groups_do_not_tell_hers(network):
    fk.describe(network.connect(), by="died", variables=["sex"], where="age < 70")
    second = fk.describe(network.connect(), by="died", variables=["chol"], where="age <= 70").numbers
    assert second.query("group != 'Overall'")["count"].isna().all()
    wider = fk.describe(network.connect(), by="sex", variables=["chol"], where="age < 80").numbers
    assert wider["count"].notna().all()


@pytest.mark.parametrize("new", [71, 70.000001])
def test_recoding_her_value_does_not_show_in_which_group_a_mean_moves(network, new):
    def means(**options):
        table = fk.describe(network.connect(), by="died", variables=["age"], **options).numbers
        return table.query("variable == 'age'")["mean"]

    assert means().notna().all()
    assert means(recode={"age": {70: new}}).isna().all()
    assert means().notna().all()


def test_two_descriptions_do_not_give_a_value_that_was_corrected(network, tmp_path, tables):
    fk.describe(network.connect(), variables=["chol"])
    written(tmp_path, a=tables["a"].replace({"chol": {CHOL: 278}}))
    assert fk.describe(network.connect(), variables=["chol"]).numbers["mean"].isna().all()


def test_the_scores_of_models_chosen_to_turn_at_each_age_do_not_give_her_outcome(network):
    """Each Brier score is a sum of the outcome over the predictions, so enough of them give every age's."""

    def scored(turn):
        ages = np.repeat([turn - 1.0, turn + 1], 20)
        own = pd.DataFrame({"age": ages, "died": np.repeat([1, 0, 1, 0], [6, 14, 14, 6])})
        return fk.fit("died ~ age", own).validate(network.connect()).overall["brier"]

    assert scored(60) == scored(60)
    with pytest.raises(Refused, match="predictions"):
        list(map(scored, sorted(range(45, 82), key=lambda age: abs(age - 70))))


def test_a_request_may_be_repeated_and_only_the_operator_clears_the_memory(network, tmp_path):
    assert [fk.fit("chol ~ sex", network.connect()).rows for _ in range(2)] == [900, 900]
    assert refusal(network, "chol ~ sex + psa")
    for site in network.names:
        shutil.rmtree(tmp_path / site / "released")
        network.restart(site)
    assert fk.fit("chol ~ sex + psa", network.connect()).rows == 899


@pytest.mark.parametrize("edit", ["gain", "loss", "gain and shuffle", "correction"])
def test_a_file_that_changed_by_one_patient_does_not_give_that_patient(network, tmp_path, tables, edit):
    fk.fit("chol ~ age", network.connect())
    rows = tables["b"]
    edited = {
        "gain": pd.concat([rows, tables["a"][:1]]),
        "loss": rows[1:],
        "gain and shuffle": pd.concat([rows, tables["a"][:1]]).sample(frac=1, random_state=0),
        "correction": rows.assign(age=rows.age + 9 * (rows.index == 4)),
    }
    written(tmp_path, b=edited[edit])
    assert "earlier request" in refusal(network, "chol ~ age")
    assert fk.fit("chol ~ age", network.connect(), **WITHHOLD).rows_withheld


@pytest.mark.parametrize("time", ["sbp", "I(sbp / 7)", "I(sbp - age)"])
def test_a_corrected_survival_time_does_not_show_in_a_second_fit_or_curve(network, tmp_path, tables, time):
    fk.fit("Surv(sbp, died) ~ chol", network.connect())
    written(tmp_path, b=tables["b"].assign(sbp=tables["b"].sbp + (tables["b"].index == 4)))
    assert "a changed value of sbp" in refusal(network, f"Surv({time}, died) ~ chol")
    with pytest.raises(Refused, match="a changed value of sbp"):
        fk.survival_curves(f"Surv({time}, died)", network.connect(), [130])
    assert fk.fit(f"Surv({time}, died) ~ chol", network.connect(), **WITHHOLD).rows_withheld


def test_a_corrected_time_is_noticed_though_its_first_fit_had_no_new_column(network, tmp_path, tables):
    fk.fit("Surv(age, died) ~ chol", network.connect())
    fk.fit("Surv(sbp, died) ~ chol", network.connect())
    written(tmp_path, b=tables["b"].assign(sbp=tables["b"].sbp + 20 * (tables["b"].index == 4)))
    assert "a changed value of sbp" in refusal(network, "Surv(sbp, died) ~ chol")


def test_a_corrected_date_is_noticed_and_a_longer_follow_up_of_many_is_served(tmp_path, tables):
    def dated(rows, later=0):
        left = pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.sbp + later, "D")
        return rows.assign(admitted="2020-01-01", left=left.dt.strftime("%Y-%m-%d"))

    network = network_of(tmp_path, {name: dated(rows) for name, rows in tables.items()})
    formula, index = "Surv(left - admitted, died) ~ chol", tables["b"].index
    fk.fit(formula, network.connect())
    written(tmp_path, b=dated(tables["b"], 30 * (index < 40)))
    assert fk.fit(formula, network.connect()).rows == 900
    written(tmp_path, b=dated(tables["b"], 30 * (index < 40) + (index == 4)))
    assert "a changed value of left" in refusal(network, formula)


def test_a_file_that_gained_many_patients_is_served(network, tmp_path, tables):
    fk.fit("chol ~ age", network.connect())
    written(tmp_path, b=pd.concat([tables["b"], tables["c"][:40].assign(sbp=111)]))
    assert fk.fit("chol ~ age", network.connect()).rows == 940


def test_a_description_and_a_fit_count_against_each_other(network):
    fk.describe(network.connect(), variables=["chol"], where="age < 70")
    assert "earlier request" in refusal(network, "chol ~ 1", where="age <= 70")
    second = fk.describe(network.connect(), variables=["chol"], where="age <= 70")
    assert second.numbers["mean"].isna().all()


def test_a_term_that_differs_from_a_description_by_her_is_told_of_that_description(network):
    fk.describe(network.connect(), variables=["age"])
    assert 'earlier request "describe"' in refusal(network, "chol ~ age", recode={"age": {70: 71}})


def test_leaving_out_one_site_after_a_fit_with_it_needs_its_consent(tmp_path, tables):
    tables["d"] = tables["c"].assign(chol=lambda rows: rows.chol[::-1].to_numpy())
    network = network_of(tmp_path, tables)
    fk.fit("chol ~ age", network.connect())
    assert "own figures" in refusal(network, "chol ~ age", exclude_sites=["d"])
    network.nodes["d"].membership.limits = Limits(own_figures=True)
    assert fk.fit("chol ~ age", network.connect(exclude=["d"])).rows == 900


@pytest.mark.parametrize("step", [300, 1000, 2000])
def test_a_huge_step_does_not_make_a_gradient_dwell_on_one_row(network, tables, step):
    rows = pd.concat(tables.values())[["age", "chol", "sbp"]].to_numpy()
    method = fk.GradientDescent(step=step)
    fit = fk.fit("I(2*died) ~ age + chol + sbp", network.connect(), family="poisson", method=method, rounds=2)
    centres, scales = np.array(fit.design.centres[1:]), np.array(fit.design.scales[1:])
    intercept, slopes = fit.last_params.iloc[0], fit.last_params.to_numpy()[1:]
    guess = centres + scales**2 * slopes / (intercept + slopes @ centres)
    assert not fit.reached
    assert not (np.abs(rows - guess) < 0.1).all(axis=1).any()


def test_random_sequences_expose_nobody_unless_the_sites_forget():
    assert max(leak_search.sequence(seed)[0] for seed in range(12)) <= leak_search.LEAK
    assert any(leak_search.sequence(seed, forgetful=True)[0] > leak_search.LEAK for seed in range(12))


def test_the_heart_studies_pass_as_they_stand_or_with_a_few_rows_withheld(data):
    _, _, withheld, distances = zip(*ordinary_requests.outcomes(data, "heart"), strict=True)
    assert [bool(rows) for rows in withheld] == [False] * 5 + [True] * 2
    assert max(distances[:5]) < 1e-10
    assert max(withheld) < 0.05 * 920


def test_a_product_is_seen_however_it_is_spelled(network):
    for cut in (69, 70):
        fk.fit(f"chol ~ minimum(age, {cut})", network.connect())
    assert refusal(network, "I(exp(log(chol) + log(minimum(age, 71)))) ~ 1")


def test_a_tables_groups_are_remembered_within_each_level(tmp_path, tables):
    network = network_of(tmp_path, {name: rows.assign(old=rows.age >= 70) for name, rows in tables.items()})
    assert fk.describe(network.connect(), by="died", variables=["old"]).numbers["count"].notna().all()
    reason = refusal(network, "died ~ 1", where="age <= 70")
    assert 'earlier request "describe"' in reason
    assert "within" not in reason
    assert fk.fit("died ~ age + sex", network.connect()).rows == 900
