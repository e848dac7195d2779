"""Verdicts at real sites, which show totals unless they are asked for more by name."""

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import FORMULA, table
from deploy.simulated import Network, network_of
from stability.closed_forms import radius, random_clients, round_matrix

import fedkeel as fk
from fedkeel import report
from fedkeel.analysis.curvature import Hessians
from fedkeel.errors import Refused
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.specify import specify
from fedkeel.tables.study import Study

LAGGED = fk.Scaffold(step=0.8, local_steps=9, controls="lagged")


@pytest.fixture
def only_totals(monkeypatch):
    monkeypatch.delattr(Hessians, "client")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["lagged", "fresh", "path", "fedavg"])
def test_totals_give_the_closed_form_radius_and_dissimilarity(only_totals, tmp_path, kind, seed):
    hessians, linear, weights = random_clients(seed, 3, 2 + 3 * seed)
    step, steps = (1.9, 1.2, 0.7)[seed] / np.linalg.eigvalsh(hessians).max(), (30, 12, 3)[seed]
    method = fk.FedAvg(step=step, local_steps=steps)
    if kind != "fedavg":
        method = fk.Scaffold(step=step, local_steps=steps, controls=kind)
    verdict = fk.stability(Network.of(fk.quadratic(hessians, linear, weights), tmp_path).problem(), method)
    expected = radius(round_matrix(kind, hessians, weights, step, steps))
    gaps = hessians - np.tensordot(weights, hessians, 1)
    assert (verdict.radius, verdict.stable) == (pytest.approx(expected, rel=1e-3), expected < 1)
    assert verdict.dissimilarity**2 == pytest.approx(
        np.linalg.eigvalsh(np.tensordot(weights, gaps @ gaps, 1))[-1]
    )
    assert (verdict.smoothness, verdict.guaranteed, verdict.map(), len(verdict.sites)) == (
        None,
        None,
        None,
        0,
    )
    assert "by_site" in verdict.summary()


@pytest.mark.parametrize("by_site", [False, True])
@pytest.mark.parametrize("method", [fk.FedAvg(step=0.8, local_steps=5), LAGGED])
def test_real_sites_give_the_same_verdict_in_a_few_dozen_exchanges(
    logistic_clients, tmp_path, method, by_site
):
    problem = fk.glm(logistic_clients)
    remote = Network.of(problem, tmp_path).problem()
    here, there = fk.stability(problem, method), fk.stability(remote, method, by_site=by_site)
    names = "radius", "dissimilarity", "drift", "noise_floor", *["smoothness", "guaranteed"] * by_site
    for name in names:
        assert getattr(there, name) == pytest.approx(getattr(here, name), abs=1e-8 if by_site else 1e-5)
    assert "near the minimiser" in there.sentence
    asked = remote.sites.session.number
    assert asked < (60 if by_site else 80)
    there.to_dict(), there.summary()
    assert remote.sites.session.number == asked


def test_sampling_is_judged_only_from_the_sites_own_hessians(logistic_clients, tmp_path):
    problem = fk.glm(logistic_clients)
    remote = Network.of(problem, tmp_path).problem()
    blind = fk.stability(remote, LAGGED, clients_per_round=1)
    assert (blind.radius, blind.stable) == (None, None)
    assert "by_site" in blind.sentence
    here = fk.stability(problem, LAGGED, clients_per_round=1)
    assert fk.stability(remote, LAGGED, clients_per_round=1, by_site=True).radius == pytest.approx(
        here.radius
    )
    assert fk.stability(remote, fk.FedAvg(step=0.1, batch_size=8), by_site=True).stable is None
    for needs_sites in (lambda: fk.stability_map(remote), lambda: fk.step_rule(remote)):
        with pytest.raises(fk.InputError, match="by_site"):
            needs_sites()


def with_tiny_hospitals():
    """Three nodes, each of which holds hospitals of 1, 2 and several dozen patients."""
    tables = {
        name: table(rows, seed) for seed, (name, rows) in enumerate({"a": 60, "b": 90, "c": 140}.items())
    }
    for name, rows in tables.items():
        rows["hospital"] = [f"{name}{min(place, 3) - (place == 2)}" for place in range(len(rows))]
    return tables


def problem_of(sites):
    study = Study.of(FORMULA)
    return specify(
        open_sites(sites, "hospital", study) if isinstance(sites, pd.DataFrame) else sites, study
    ).problem()


@pytest.mark.parametrize("method", [fk.FedAvg(step=0.3, local_steps=5), fk.Scaffold(step=0.3, local_steps=5)])
def test_secure_sums_at_default_guards_give_the_verdict_of_the_pooled_files(tmp_path, method):
    tables = with_tiny_hospitals()
    remote = problem_of(network_of(tmp_path, tables, site_column="hospital").connect())
    here, there = fk.stability(problem_of(pd.concat(tables.values())), method), fk.stability(remote, method)
    assert not remote.sizes_known
    assert (there.stable, len(there.sites)) == (True, 0)
    assert (there.radius, there.dissimilarity) == pytest.approx((here.radius, here.dissimilarity), rel=1e-3)
    with pytest.raises(Refused, match="own-figures"):
        fk.stability(remote, method, by_site=True)


@pytest.mark.parametrize("kind", [fk.FedAvg, fk.Scaffold])
def test_steps_that_blow_up_along_one_patients_row_give_no_total(tmp_path, kind):
    remote = problem_of(network_of(tmp_path, with_tiny_hospitals(), site_column="hospital").connect())
    verdict = fk.stability(remote, kind(step=200, local_steps=20))
    assert (verdict.stable, verdict.radius) == (None, None)
    assert "smaller step" in verdict.sentence


def test_sites_that_answer_as_one_are_not_taken_to_be_of_one_size(logistic_clients, tmp_path):
    problem = fk.glm(logistic_clients)
    remote = Network.of(problem, tmp_path, homes={"a": [0, 1], "b": [2]}).problem()
    here, there = fk.stability(problem, LAGGED), fk.stability(remote, LAGGED, by_site=True)
    assert there.radius == pytest.approx(here.radius)
    pd.testing.assert_frame_equal(there.sites, here.sites, check_dtype=False)
    page = report.run_report(fk.run(remote, LAGGED, 2), tmp_path / "run.html").read_text()
    assert ">55<" not in page
