"""Single requests that would expose a patient, at a site that answers alone and in secure sums."""

import json

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import FORMULA, table, written
from deploy.simulated import network_of, refusal

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.privacy.limits import Limits
from fedkeel.tables.specify import specify
from fedkeel.tables.study import Study

OWN_FIGURES = Limits(own_figures=True)


@pytest.fixture
def york():
    """Its first patient is the oldest by far, and is in the east ward."""
    frame = table(90, 2)
    frame.loc[0, "age"] = 101
    return frame


@pytest.fixture(params=[(), (2, 50)], ids=["alone", "in secure sums"])
def sites(request, tmp_path):
    """The same rows at one site, or at three of which one has two patients."""

    def network(rows, **settings):
        places = np.split(np.arange(len(rows)), request.param)
        return network_of(tmp_path, {f"s{i}": rows.iloc[at] for i, at in enumerate(places)}, **settings)

    return network


@pytest.fixture
def trust(york):
    """One site of three hospitals, of which one has a single patient."""
    return {"york": york.assign(hospital=["tiny"] + ["big"] * 45 + ["other"] * 44)}


@pytest.mark.parametrize(("people", "refused"), [(1, True), (2, True), (3, False)])
def test_a_level_of_fewer_than_three_people_is_refused_without_naming_it(sites, york, people, refused):
    york.loc[[1, 30, 70][:people], "ward"] = "prison"
    network = sites(york)
    if refused:
        assert "ward has a value that fewer than 3 rows share" in refusal(network, "age ~ C(ward)")
        assert b"prison" not in b"".join(network.record)
    else:
        assert "C(ward)[T.prison]" in fk.fit("age ~ C(ward)", network.connect()).params


def test_a_rare_outcome_is_refused(sites, york):
    assert "died has a value that fewer than 3" in refusal(sites(york.assign(died=york.index < 2)))


def test_the_cure_for_an_expression_with_a_rare_value_is_another_expression(sites, york):
    reason = refusal(sites(york), "died ~ I(age > 100)")
    assert "cut nearer the middle" in reason
    assert "--recode" not in reason


def test_two_terms_may_not_share_a_cell_of_one_nor_an_interaction_have_a_small_one(sites, york):
    york.loc[york.ward == "west", "sex"] = [1] + [0] * 29
    assert "sex by C(ward) has a cell of one person" in refusal(sites(york))
    york.loc[5, "sex"] = 1
    network = sites(york)
    assert fk.fit(FORMULA, network.connect()).reached
    assert "sex:C(ward) has a cell of fewer than 3 people" in refusal(network, "died ~ sex * C(ward)")


@pytest.mark.parametrize(
    ("formula", "options", "named"),
    [
        ("died ~ age + I(age == 101)", {}, "I(age == 101)"),
        ("died ~ age + I(days * (age > 100))", {}, "I(days * (age > 100))"),
        ("died ~ I(exp(-(age - 101) ** 2))", {}, "I(exp("),
        ("days ~ age + minimum(age, 100)", {}, "minimum(age, 100)"),
        ("days ~ I(age > 60) + I(age > 60.05)", {}, "I(age > 60) by I(age > 60.05)"),
        ("days ~ C(ward):dose", {}, "C(ward):dose"),
        ("died ~ sex + offset(exp(age - 99))", {}, "offset("),
        ("days ~ coded", {}, "coded"),
        ("days ~ age + C(ward)", {"weights": "east_alone"}, "C(ward) has a cell"),
        ("days ~ age + C(ward)", {"weights": "nine"}, "rows per parameter"),
        ("days ~ age + C(ward)", {"weights": "heavy"}, "one patient"),
    ],
)
def test_terms_and_weights_that_dwell_on_one_patient_are_refused(sites, york, formula, options, named):
    york.loc[york.age.between(60, 60.05), "age"] = 59
    york.loc[1, "age"] = 60.01
    first = york.index == 0
    york["dose"] = np.where(york.ward == "east", first * 7.25, york.days)
    york["coded"] = [1e6] + [0] * 50 + [99] * 39
    york["east_alone"] = np.where(york.ward == "east", first, 1.0)
    york["nine"], york["heavy"] = 1.0 * (york.index < 9), np.where(first, 1e9, 1 + york.index % 4)
    assert named in refusal(sites(york), formula, **options)


@pytest.mark.parametrize("formula", ["died ~ sex + offset(age)", "Surv(days, died) ~ sex + offset(age)"])
def test_an_offset_under_which_one_patient_carries_the_sums_gives_no_fit(sites, york, formula):
    family = None if "Surv" in formula else "poisson"
    with pytest.raises(fk.InputError, match="one patient"):
        fk.fit(formula, sites(york).connect(), family=family).params  # noqa: B018


def test_ordinary_weights_offsets_and_curved_terms_pass(sites, york):
    york["w"] = np.arange(90) % 4
    formula = "died ~ age + I(age ** 2) + C(ward):days + offset(log(days + 1))"
    there = fk.fit(formula, sites(york).connect(), family="poisson", weights="w")
    here = fk.fit(formula, york, family="poisson", weights="w")
    np.testing.assert_allclose(there.params, here.params, rtol=0, atol=1e-10)


def test_the_sites_need_three_rows_per_parameter_unless_all_set_other_limits(tmp_path):
    tables = {name: table(5, seed) for seed, name in enumerate("abc")}
    formula = "days ~ poly(age, 3) + sex + died"
    network = network_of(tmp_path, tables)
    assert "rows per parameter" in refusal(network, formula)
    for site in "ab":
        network.nodes[site].membership.limits = Limits(1, 0)
    assert "rows per parameter" in refusal(network, formula)
    network.nodes["c"].membership.limits = Limits(1, 0)
    assert fk.fit(formula, network.connect()).rows == 15


def test_the_rare_one_of_two_numbers_stays_even_where_a_filtered_row_holds_text(sites, york):
    york["dose"] = ["123.456"] + ["5"] * 86 + ["refused"] * 3
    network = sites(york.assign(keep=(york.index < 87) * 1))
    assert "dose has a" in refusal(network, "days ~ dose", where="keep == 1")
    assert b"123.456" not in b"".join(network.record)


def test_a_tables_batch_needs_as_many_rows_per_parameter_as_a_table(sites, york):
    network = sites(york)
    assert "a batch" in refusal(network, method=fk.FedAvg(step=0.1, batch_size=14))
    assert fk.fit(FORMULA, network.connect(), method=fk.FedAvg(step=0.1, batch_size=15), rounds=1).rows == 90


def test_describe_gives_no_mean_of_a_column_that_is_zero_in_all_rows_but_one(sites, york):
    network = sites(york.assign(dose=(york.index == 0) * 1111.5))
    assert fk.describe(network.connect(), variables=["dose"]).numbers["mean"].isna().all()


def test_describe_hides_cells_under_the_sites_limit_whatever_the_analyst_asks(sites, york):
    york.loc[:5, "ward"] = "prison"
    network = sites(york, limits=Limits(10))
    assert "(rare levels)" in fk.describe(network.connect(), variables=["ward"], suppress_below=2).text()
    assert b"prison" not in b"".join(network.record)


@pytest.mark.parametrize("options", [{"where": "age > 60"}, {"missing": {"ward": "east"}}])
def test_a_site_of_several_hospitals_counts_their_rows_together(tmp_path, trust, options):
    fit = fk.fit(FORMULA, network_of(tmp_path, trust, site_column="hospital").connect(), **options)
    pooled = fk.fit(FORMULA, trust["york"], site="hospital", **options)
    pd.testing.assert_series_equal(fit.params, pooled.params, rtol=0, atol=1e-10)
    assert [flow.site for flow in fit.design.sites] == ["york"]


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_sites": ["tiny"]},
        {"method": fk.FedAvg(step=0.5), "clients_per_round": 1},
        {"where": "hospital == 'tiny'"},
    ],
)
def test_a_hospital_of_one_patient_is_not_shown_apart(tmp_path, trust, options):
    network = network_of(tmp_path, trust, site_column="hospital", limits=OWN_FIGURES)
    assert fk.fit(FORMULA, network.connect()).reached
    assert refusal(network, **options)


def test_clustered_errors_do_not_give_away_the_score_of_a_hospital_of_one(tmp_path, trust):
    network = network_of(tmp_path, trust, site_column="hospital")
    assert "so few clusters" in refusal(network, "died ~ age", errors="cluster")


def test_a_hospital_gives_no_estimate_of_a_level_that_one_of_its_patients_has(tmp_path, york):
    york["hospital"] = np.where((york.index < 45) & ((york.ward != "west") | (york.index == 2)), "a", "b")
    network = network_of(tmp_path, {"york": york}, site_column="hospital")
    own = fk.fit("days ~ C(ward)", network.connect(), by_site=True).by_site
    assert own is None or own.query("site == 'a'")["estimate"].isna().all()


@pytest.mark.parametrize(
    "options",
    [
        {"where": "site == 'a'"},
        {"formula": "died ~ age + site"},
        {"method": fk.FedAvg(step=0.5), "clients_per_round": 1, "rounds": 3},
    ],
)
def test_a_sites_own_figures_need_its_consent(tmp_path, options):
    tables = {name: table(90, seed) for seed, name in enumerate("abc")}
    assert "--own-figures" in refusal(network_of(tmp_path, tables), **options)
    assert fk.fit(
        **{"formula": FORMULA} | options, data=network_of(tmp_path, tables, limits=OWN_FIGURES).connect()
    ).rows


def test_a_dry_run_names_the_term_and_spends_nothing(tmp_path, york, capsys):
    files = written(tmp_path, a=york[:30], b=york[30:60], c=york[60:])
    command = ["fit", *map(str, files), "--json", "--dry-run", "--keep-sites", str(tmp_path / "sites")]
    assert main([*command, "--formula", "days ~ age + minimum(age, 100)"]) == 2
    assert "minimum(age, 100)" in json.loads(capsys.readouterr().out)["refusals"]["a"][0]
    assert main([*command, "--formula", FORMULA]) == 0
    assert not list((tmp_path / "sites").rglob("release-*"))
    assert main([*command, "--formula", FORMULA, "--exclude-site", "yrok"]) == 2
    assert "no site yrok" in capsys.readouterr().err


def test_a_model_costs_one_trip_an_exchange_unless_a_site_is_too_small_to_judge_it(tmp_path, york):
    def trips(name, *cuts):
        (tmp_path / name).mkdir()
        tables = {f"s{i}": york.iloc[at] for i, at in enumerate(np.split(np.arange(90), cuts))}
        method = fk.GradientDescent(step=0.5)
        fit = fk.fit("died ~ days", network_of(tmp_path / name, tables).connect(), method=method, rounds=3)
        return np.diff(fit.history["exchanges"]).tolist()

    assert trips("large", 30, 60)[1:] == [1, 1]
    assert trips("small", 2, 60)[1:] == [2, 2]


def test_a_site_that_is_shown_apart_judges_steepness_on_its_own_rows(tmp_path):
    tables = {name: table(90, 1) for name in "abc"}  # so that in the total each row has two twins
    federation = network_of(tmp_path, tables, limits=OWN_FIGURES).connect()
    problem, steep = (
        specify(federation, Study.of("sex ~ days", family="poisson")).problem(),
        np.array([0, 9.0]),
    )
    call = {"method": fk.GradientDescent(step=1e-30), "rounds": 1, "start": steep, "eval_every": 0}
    assert "steep" not in fk.run(problem, **call).message
    assert "steep" in fk.run(problem, **call, clients_per_round=1).message
