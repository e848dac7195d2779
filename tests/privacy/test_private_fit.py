"""Private fits and descriptions: their errors, their sensitivity, and the sites' budgets."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import written
from deploy.simulated import network_of, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.errors import Refused
from fedkeel.exchange.request import Request
from fedkeel.privacy.accounting import Mechanism, single_sum
from fedkeel.privacy.budget import Charge, Plan
from fedkeel.tables.describe.private import PrivateTally
from fedkeel.tables.private.bounds import Bounds
from fedkeel.tables.private.fit import public_design
from fedkeel.tables.private.sums import PrivateFit, Step, Survey
from fedkeel.tables.site.source import open_node
from fedkeel.tables.study import Study
from studies import private_fit_audit, private_fits

BOUNDS = {"age": (18, 100), "arm": ["placebo", "drug"], "died": [0, 1], "stay": (0, 60), "sbp": (40.0, 260.0)}
FORMULA, ONE = "died ~ age + arm", fk.Privacy(epsilon=1, delta=1e-6)
TRUTH = {"died": [-3, 0.04, 0.5], "stay": [0.5, 0.01, -0.2], "sbp": [110, 0.4, 5]}
FAMILIES = {"died": "binomial", "stay": "poisson", "sbp": "gaussian"}


def patients(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(40, 85, rows).round(), "arm": rng.choice(BOUNDS["arm"], rows)})
    X = np.column_stack([np.ones(rows), table.age, table.arm == "placebo"])
    return table.assign(
        died=1 * (rng.logistic(size=rows) < X @ TRUTH["died"]),
        stay=rng.poisson(np.exp(X @ TRUTH["stay"]) * rng.gamma(3, 1 / 3, rows)),
        sbp=(X @ TRUTH["sbp"] + rng.normal(0, 15, rows)).round(1),
    )


@pytest.fixture
def tables():
    return {name: patients(1500, seed) for seed, name in enumerate("abc")}


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-8), (1, 1e-6), (8, 1e-5)])
def test_the_noise_is_that_of_the_analytic_gaussian_mechanism(epsilon, delta):
    def excess(mu):  # Balle and Wang (2018), theorem 8
        tails = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return tails[0] - math.exp(epsilon) * tails[1] - delta

    noise = single_sum(fk.Privacy(epsilon=epsilon, delta=delta)).noise
    assert noise == pytest.approx(1 / optimize.brentq(excess, 1e-3, 10), rel=1e-6)


@pytest.mark.parametrize("outcome", TRUTH)
def test_intervals_cover_the_truth_and_with_much_privacy_the_fit_is_the_pooled_one(outcome):
    call = {"formula": f"{outcome} ~ age + arm", "family": FAMILIES[outcome]}
    fits = [fk.fit(data=patients(4000, s), **call, privacy=ONE, bounds=BOUNDS, seed=s) for s in range(25)]
    assert np.mean([abs(fit.params - TRUTH[outcome]) < 1.96 * fit.bse for fit in fits]) >= 0.9
    assert {(fit.exchanges, fit.epsilon) for fit in fits} == {(8, 1)}
    pooled = fk.fit(data=patients(4000), **call, errors="robust")
    nearly = fk.fit(data=patients(4000), **call, privacy=fk.Privacy(epsilon=1e5), bounds=BOUNDS)
    assert (abs(nearly.params - pooled.params) < 0.1 * pooled.bse).all()
    np.testing.assert_allclose(nearly.bse, pooled.bse, rtol=0.1)


def test_cutting_the_residuals_of_a_long_tailed_cost_does_not_bias_it_beyond_its_interval():
    def covers(seed):
        rng = np.random.default_rng(seed)
        arm = rng.integers(2, size=20_000)
        table = pd.DataFrame({"arm": arm, "cost": rng.lognormal(1 + arm / 2, 1.3)})
        fit = fk.fit("cost ~ arm", table, privacy=ONE, bounds={"cost": (0, 2000), "arm": [0, 1]}, seed=seed)
        truth = np.exp(1 + 1.3**2 / 2) * np.array([1, np.expm1(0.5)])
        return abs(fit.params - truth) < 1.96 * fit.bse

    assert np.mean([covers(seed) for seed in range(30)]) >= 0.87


@pytest.mark.parametrize("name", ["ist", "tbi"])
def test_on_public_tables_the_error_is_under_a_pooled_standard_error(data, name):
    errors, _, widths = zip(*private_fits.outcomes(*private_fits.load(data, name), 1, 5), strict=True)
    assert np.median(errors) < 0.9
    assert 1 < np.median(widths) < 1.3


def test_a_small_table_gets_no_intervals_and_real_sites_stop_before_they_spend(tmp_path, caplog):
    tables = {name: patients(30, seed) for seed, name in enumerate("abc")}
    fit = fk.fit(FORMULA, tables, privacy=ONE, bounds=BOUNDS)
    assert (fit.bse.empty, len(fit.cautions), "too few" in caplog.text) == (True, 1, True)
    federation = network_of(tmp_path, tables, budget=(1.2, 1e-4)).connect()
    with pytest.raises(fk.InputError, match=r"too few for 3 coefficients.*spent ε = 0\.1"):
        fk.fit(FORMULA, federation, privacy=ONE, bounds=BOUNDS)
    assert fk.fit(FORMULA, federation, privacy=ONE, bounds=BOUNDS, accept="small-table").bse.empty


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"formula": "Surv(stay, died) ~ age"}, "cox"),
        ({"formula": "died ~ poly(age, 2)"}, "poly"),
        ({"formula": "died ~ scale(age)"}, "scale"),
        ({"formula": "died ~ bmi"}, "range or levels of bmi"),
        ({"formula": "died ~ age + (1 | arm)"}, "cover"),
        ({"where": "bmi > 20"}, "range or levels of bmi"),
        ({"weights": "stay"}, "weights"),
        ({"by_site": True}, "by_site"),
        ({"errors": "robust"}, "errors"),
        ({"method": fk.FedAvg(step=1)}, "method"),
        ({"site_intercepts": True}, "site_intercepts"),
        ({"bounds": BOUNDS | {"age": [18, 100]}}, "a range is a tuple"),
        ({"bounds": BOUNDS | {"age": (100, 18)}}, "lower one first"),
        ({"privacy": None}, "bounds are for a private request"),
    ],
)
def test_what_the_accounting_does_not_cover_is_refused_by_name(change, named):
    with pytest.raises(fk.InputError, match=named):
        fk.fit(**{"formula": FORMULA, "data": patients(50), "privacy": ONE, "bounds": BOUNDS} | change)


CELLS = st.one_of(
    st.sampled_from(
        ["", "NA", "1e308", "-1e308", "inf", "drug", "DRUG ", "1,250", "0,5", "TRUE", "12o", "1", "70"]
    ),
    st.floats(-200, 300).map(repr),
)
NUMBERS = st.one_of(st.floats(-3, 3), st.sampled_from([0, 1e-300, 1e300, -1e30, math.inf, math.nan]))
TERMS = ["age + arm", "bs(age, lower_bound=18, upper_bound=100)"]
HOSTILE = ["age", "log(age - 70)", "I(1 / (age - 70))", "I(arm * 2)", "I(arm == 1)", "exp(sbp * sbp)"]


@settings(max_examples=60)
@given(st.lists(CELLS, min_size=5, max_size=5), st.lists(NUMBERS, min_size=8, max_size=8), st.data())
def test_any_one_row_moves_each_sum_by_at_most_one_and_makes_no_site_fail(
    tmp_path_factory, row, numbers, data
):
    """Whatever the analyst sends. One bad cell must not change how its column is read, either."""
    outcome, terms = data.draw(st.sampled_from(list(TRUTH))), data.draw(st.sampled_from(TERMS))
    study = Study.of(f"{outcome} ~ {terms}", family=FAMILIES[outcome], where="sbp > 100 or arm == 'drug'")
    design, bounds, _ = public_design(study, Bounds.of(BOUNDS))
    design = design.json.replace('"code":"age"', f'"code":"{data.draw(st.sampled_from(HOSTILE))}"')
    charge, size = Charge(Plan("", 1e-6, (Mechanism(1),))), len(json.loads(design)["columns"])
    fit, tally = (
        PrivateFit(design, bounds.json, charge),
        PrivateTally(study.json, Bounds.of(BOUNDS).json, tuple(BOUNDS), "arm", charge),
    )
    scale, params, *rest = numbers
    sent = [
        Step(np.full(size, params), np.diag([scale] * size), *rest[:5]),
        Step(np.full(size, 0.1), 3 * np.eye(size), 0, 260, 2, 3, data.draw(st.sampled_from([None, 0.5, 9]))),
    ]
    survey = Survey(*rest[:3], np.arange(1, size), np.full(size - 1, rest[4]), np.full(size - 1, rest[5]))
    table, folder = patients(12), tmp_path_factory.mktemp("neighbours")
    larger = pd.concat([table[:5], pd.DataFrame([row], columns=table.columns), table[5:]])

    def replies(file):
        (source,) = open_node(file, guarded=True).values()
        steps = (fit.client_step(source, step) for step in sent)
        return [reply.sums for reply in (*steps, fit.client_size(source, survey), tally.client(source))]

    for without, within in zip(*map(replies, written(folder, a=table, b=larger)), strict=True):
        assert np.linalg.norm(within - without) <= 1 + 1e-9


def test_an_audit_finds_no_more_than_the_stated_epsilon_and_catches_broken_versions():
    found = [private_fit_audit.found_epsilon(version, 120) for version in private_fit_audit.VERSIONS]
    assert found[0] <= private_fit_audit.PRIVACY.epsilon < min(found[1:])


def test_real_sites_share_noise_that_no_seed_reaches(tmp_path, tables):
    federation, pooled = network_of(tmp_path, tables).connect(), fk.fit(FORMULA, tables)
    first, second = (fk.fit(FORMULA, federation, privacy=ONE, bounds=BOUNDS, seed=0) for _ in "12")
    assert (first.secure_sums, first.exchanges, first.privacy["simulated"]) == (True, 8, False)
    assert (first.params != second.params).all()
    assert (abs(first.params - pooled.params) < 5 * pooled.bse).all()
    assert federation.budgets()["a"].epsilon == pytest.approx(8)


@pytest.mark.parametrize(("secure", "sources"), [(True, 1), (False, 3)])
def test_the_noise_of_a_sum_is_whole_in_each_reply_that_can_be_read(tmp_path, tables, secure, sources):
    federation = network_of(tmp_path, tables, secure=secure).connect()
    bounds = Bounds.of({"arm": [f"no row has {level}" for level in range(60)], "died": range(2, 42)})
    charge = Charge(Plan("p", 1e-6, (Mechanism(5),)))
    total = federation.ask(PrivateTally(Study().json, bounds.json, ("arm",), "died", charge).client)
    assert total.variance == pytest.approx(25 * sources, rel=1e-3)
    assert total.sums.var() == pytest.approx(25 * sources, rel=0.15)


def test_a_budget_is_spent_for_good_and_its_site_gives_no_exact_figure(tmp_path, tables):
    network = network_of(tmp_path, tables, budget=(1.5, 1e-4))
    assert "private requests only" in refusal(network, FORMULA)
    assert "ε = 0.5 left" in fk.fit(FORMULA, network.connect(), privacy=ONE, bounds=BOUNDS).summary()
    network = network_of(tmp_path, {name: table[1:] for name, table in tables.items()})  # with no --budget
    assert "private requests only" in refusal(network, FORMULA)
    with pytest.raises(fk.InputError, match=r"only ε = 0\.5.*Nothing was spent"):
        fk.fit(FORMULA, network.connect(), privacy=ONE, bounds=BOUNDS)
    assert fk.describe(network.connect(), privacy=fk.Privacy(epsilon=0.5), bounds=BOUNDS).secure_sums


@pytest.mark.parametrize(
    ("charges", "reason"),
    [
        ([Charge(Plan("p", 1e-6, (Mechanism(1),)))], "has ε = 1.5"),
        ([Charge(Plan("p", 1e-6, (Mechanism(5),)))] * 2, "is spent"),
        ([Charge(Plan(name, 1e-6, (Mechanism(5),))) for name in "pq"], "has ε = 0.66"),
        ([Charge(Plan("p", 1e-6, (Mechanism(noise),)), steps=0.5) for noise in (9, 4)], "changes the terms"),
        ([Charge(Plan("p", 1e-6, (Mechanism(1, rate=1e-4),)))], "malformed"),
        ([Charge(Plan("p", 1e-6, (Mechanism(math.nan),)))], "malformed"),
        ([Charge(Plan("p", 1e-6, (Mechanism(5),)), steps=-1)], "malformed"),
        ([Charge(Plan("p", 0.5, (Mechanism(5),)))], "the request needs"),
    ],
)
def test_the_site_and_not_the_analyst_does_the_accounting(tmp_path, charges, reason):
    federation = network_of(tmp_path, {"a": patients(9)}, budget=(1.5, 1e-4)).connect()
    *allowed, last = (PrivateTally(Study().json, Bounds.of(BOUNDS).json, ("age",), None, c) for c in charges)
    for task in allowed:
        federation.ask(task.client)
    with pytest.raises(Refused, match=reason):
        federation.ask(last.client)


def test_a_private_table_is_near_the_exact_one():
    table = patients(20_000)
    cells = fk.describe(table, by="arm", privacy=ONE, bounds=BOUNDS).numbers.set_index(
        ["variable", "level", "group"]
    )
    drug = table[table.arm == "drug"]
    assert cells.loc[("age", "", "drug"), ["mean", "sd"]].tolist() == pytest.approx(
        drug.age.agg(["mean", "std"]), abs=0.5
    )
    assert cells.loc[("died", "1", "drug"), "count"] == pytest.approx(drug.died.sum(), abs=40)


def test_the_commands_state_the_guarantee_in_the_output_the_model_and_the_report(tmp_path, tables, capsys):
    files = list(map(str, written(tmp_path, **tables)))
    flags = [
        "--epsilon",
        "2",
        "--bounds",
        "age=18:100",
        "--bounds",
        "arm=drug,placebo",
        "--bounds",
        "died=0,1",
    ]
    assert main(["fit", *files, "--formula", FORMULA, *flags, "--json", "--out", str(tmp_path / "fit")]) == 0
    stated = json.loads(capsys.readouterr().out)["privacy"]
    assert (stated["epsilon"], stated["delta"], stated["unit"], stated["simulated"]) == (2, 1e-6, "row", True)
    assert "age 18 to 100" in stated["public"]
    loaded = fk.load(tmp_path / "fit")
    assert (loaded.privacy, loaded.predict(tables["a"]).between(0, 1).all()) == (stated, True)
    assert "ε = 2" in (tmp_path / "fit" / "report.html").read_text()
    assert main(["describe", *files, *flags]) == 0
    assert "ε = 2" in capsys.readouterr().out
    assert main(["fit", *files, "--formula", FORMULA, *flags, "--dry-run", "--budget", "1"]) == 2


def test_the_analyst_cannot_have_each_sites_share_of_a_table_rounded(tmp_path, tables):
    federation = network_of(tmp_path, tables).connect()
    bounds, charge = Bounds.of({"age": range(40, 90)}), Charge(Plan("p", 1e-6, (Mechanism(5),)))
    request = Request(PrivateTally(Study().json, bounds.json, ("age",), None, charge).client, ())
    assert federation._answers(request, steps=[]).steps == []  # no array was put on a step
