"""Ordinary requests whose sums would amount to one patient's row."""

import numpy as np
import pytest
from deploy.hospitals import FORMULA, table
from deploy.simulated import network_of, refusal
from fedkeel.deploy.site.guards import Limits

import fedkeel as fk
from fedkeel.deploy.analyst.session import Refused
from fedkeel.tables.analyses.validation import Score
from fedkeel.tables.fitting.model import specify
from fedkeel.tables.study import Study


@pytest.fixture
def york():
    """Its first patient is the oldest by far, and is in the east ward."""
    frame = table(90, 2)
    frame.loc[0, "age"] = 101
    return frame


@pytest.fixture
def trust(york):
    """One site of three hospitals, of which one has a single patient."""
    return {"york": york.assign(hospital=["tiny"] + ["big"] * 45 + ["other"] * 44)}


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (np.where(np.arange(90) % 3 == 0, np.arange(90) == 0, 1), "C(ward) has a cell"),
        (np.arange(90) < 9, "rows per parameter"),
        (np.where(np.arange(90) == 0, 1e9, 1 + np.arange(90) % 4), "--weights w singles out"),
    ],
)
def test_rows_of_little_or_no_weight_hide_nobody(tmp_path, york, weights, reason):
    network = network_of(tmp_path, {"york": york.assign(w=weights * 1.0)})
    assert reason in refusal(network, "days ~ age + C(ward)", weights="w")["york"]


@pytest.mark.parametrize(
    ("formula", "options", "reason"),
    [
        ("days ~ age + minimum(age, 100)", {}, "a combination of the terms in age singles out"),
        ("days ~ I(age > 60) + I(age > 60.05)", {}, "I(age > 60) with I(age > 60.05) has a cell"),
        ("days ~ C(ward):dose", {}, "C(ward):dose singles out"),
        ("died ~ sex + offset(age)", {"family": "poisson"}, "offset(age) singles out"),
        ("died ~ sex + offset(age - 101)", {}, "offset(age - 101) singles out"),
        ("Surv(days, died) ~ sex + offset(age)", {}, "offset(age) singles out"),
        ("days ~ coded", {}, "coded singles out"),
    ],
)
def test_terms_that_dwell_on_one_patient_are_refused(tmp_path, york, formula, options, reason):
    york.loc[york.age.between(60, 60.05), "age"] = 59
    york.loc[1, "age"] = 60.01
    york["dose"] = np.where(york.ward == "east", (york.index == 0) * 7.25, york.days)
    york["coded"] = [37.25] + [0] * 50 + [99] * 39
    assert reason in refusal(network_of(tmp_path, {"york": york}), formula, **options)["york"]


def test_ordinary_weights_offsets_and_curved_terms_pass(tmp_path, york):
    york["w"] = np.arange(90) % 4
    formula = "died ~ age + I(age ** 2) + C(ward):days + offset(log(days + 1))"
    there = fk.fit(formula, network_of(tmp_path, {"york": york}).connect(), family="poisson", weights="w")
    here = fk.fit(formula, york, family="poisson", weights="w")
    np.testing.assert_allclose(there.params, here.params, rtol=0, atol=1e-10)


def test_a_polynomials_moments_do_not_leave_a_site_that_they_would_spell_out(tmp_path):
    network = network_of(tmp_path, {"york": table(8, 2)})
    assert "rows per parameter" in refusal(network, "days ~ poly(age, 4)")["york"]
    assert b"sums" not in b"".join(network.record)


def test_the_rare_one_of_two_numbers_stays_even_where_a_filtered_row_holds_text(tmp_path, york):
    york["dose"] = ["123.456"] + ["5"] * 86 + ["refused"] * 3
    network = network_of(tmp_path, {"york": york.assign(keep=(york.index < 87) * 1)})
    assert "dose has a cell" in refusal(network, "days ~ dose", where="keep == 1")["york"]
    assert b"123.456" not in b"".join(network.record)


def test_a_tables_batch_needs_as_many_rows_per_parameter_as_a_table(tmp_path, york):
    network = network_of(tmp_path, {"york": york})
    assert "a batch" in refusal(network, method=fk.FedAvg(step=0.1, batch_size=14))["york"]
    assert fk.fit(FORMULA, network.connect(), method=fk.FedAvg(step=0.1, batch_size=15), rounds=1).rows == 90


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"where": "age > 60"}, "count by hospital"),
        ({"missing": {"ward": "east"}}, "count by hospital"),
        ({"site_intercepts": True}, "--site-intercepts has a cell"),
    ],
)
def test_a_hospital_of_one_patient_is_not_shown_apart(tmp_path, trust, options, reason):
    assert reason in refusal(network_of(tmp_path, trust, site_column="hospital"), **options)["york"]


def test_clustered_errors_do_not_give_away_the_score_of_a_hospital_of_one(tmp_path, trust):
    trust["leeds"] = table(120, 1).assign(hospital=np.arange(120) % 4)
    reasons = refusal(network_of(tmp_path, trust, site_column="hospital"), errors="cluster")
    assert list(reasons) == ["york"]
    assert "hospitals apart" in reasons["york"]


def test_validation_does_not_give_a_hospital_of_one_as_the_total_less_the_others(tmp_path, trust):
    sites = network_of(tmp_path, trust, site_column="hospital").connect()
    recipe = specify(sites, Study.of(FORMULA)).recipe
    with pytest.raises(Refused, match="hospitals apart"):
        sites.ask(Score(recipe).client, dict.fromkeys(sites.names, np.zeros(recipe.size)))


def test_describe_does_not_count_a_hospital_of_one_under_a_filter(tmp_path, trust):
    with pytest.raises(Refused, match="count by hospital"):
        fk.describe(network_of(tmp_path, trust, site_column="hospital").connect(), where="age > 60")


def test_a_hospital_gives_no_estimate_of_a_level_that_one_of_its_patients_has(tmp_path, york):
    york["hospital"] = np.where((york.index < 45) & ((york.ward != "west") | (york.index == 2)), "a", "b")
    sites = network_of(tmp_path, {"york": york}, site_column="hospital").connect()
    own = fk.fit("days ~ C(ward)", sites, by_site=True).by_site
    assert own.groupby("site")["estimate"].count().to_dict() == {"a": 0, "b": 2}


def test_describe_gives_no_mean_of_a_column_that_is_zero_in_all_rows_but_one(tmp_path, york):
    network = network_of(tmp_path, {"york": york.assign(dose=(york.index == 0) * 1111.5)})
    fk.describe(network.connect(), variables=["dose"])
    assert b"12.35" not in b"".join(network.record)


def test_describe_hides_cells_under_the_sites_limit_whatever_the_analyst_asks(tmp_path, york):
    york.loc[:5, "ward"] = "prison"
    network = network_of(tmp_path, {"york": york}, limits=Limits(10))
    assert "(rare levels)" in fk.describe(network.connect(), variables=["ward"], suppress_below=2).text()
    assert b"prison" not in b"".join(network.record)
