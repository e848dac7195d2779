import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from stability.closed_forms import radius, random_clients, round_matrix

import fedkeel as fk
from fedkeel.analysis import advice

HESSIANS = np.array([[[1.0]], [[9]]])


def lagged(step, local_steps):
    return fk.Scaffold(step=step, local_steps=local_steps, controls="lagged")


def test_the_example_bears_eight_lagged_steps_and_nine_fresh_ones(example):
    assert fk.max_local_steps(example, step=1 / 9, controls="lagged") == 8
    assert fk.max_local_steps(example, step=1 / 9, controls="fresh") == 9
    assert fk.max_local_steps(example, step=1 / 9, controls="path", most=70) == 70
    assert fk.max_local_steps(example, step=0.5, controls="lagged") == 0


def test_a_distant_edge_is_found_exactly(example):
    most = fk.max_local_steps(example, step=0.005, controls="lagged")
    below, above = (radius(round_matrix("lagged", HESSIANS, [0.5, 0.5], 0.005, k)) for k in (most, most + 1))
    assert most > 100
    assert below < 1 < above


def test_the_map_is_the_closed_form_with_the_guaranteed_region_inside_the_stable_one(example):
    chart = fk.stability_map(example, local_steps=[1, 2, 8, 32])
    expected = [
        [radius(round_matrix("lagged", HESSIANS, [0.5, 0.5], step, k)) for step in chart.steps]
        for k in chart.local_steps
    ]
    assert chart.radius == pytest.approx(np.array(expected), rel=1e-6)
    assert (chart.stable == (chart.radius < 1)).all()
    assert chart.guaranteed_steps == pytest.approx(1 / (3 * 2**0.5 * 4 * chart.local_steps))
    assert 0 < chart.guaranteed.sum() == (chart.guaranteed & chart.stable).sum() < chart.stable.sum()
    assert len(chart.frame()) == chart.radius.size


def test_dear_exchanges_call_for_more_local_steps():
    hessians = np.array([np.diag([1, 0.02]), np.diag([0.9, 0.01])])
    chart = fk.stability_map(fk.quadratic(hessians), steps=[1])
    rounds = [
        -1 / np.log10(radius(round_matrix("lagged", hessians, [0.5, 0.5], 1, k))) for k in chart.local_steps
    ]
    assert chart.rounds_per_tenfold[:, 0] == pytest.approx(rounds)
    free, dear = chart.best(exchange_cost=0), chart.best(exchange_cost=1e4)
    assert free.local_steps < dear.local_steps
    assert dear.cost == pytest.approx((1e4 + dear.local_steps + 1) * dear.rounds_per_tenfold)
    assert fk.stability_map(fk.quadratic(HESSIANS), steps=[5], local_steps=[1]).best() is None


@given(st.integers(0, 10**6), st.integers(1, 12), st.floats(0.05, 1.5), st.booleans())
def test_where_guaranteed_the_average_meets_the_propositions_bound(seed, local_steps, share, logistic):
    hessians, linear, weights = random_clients(seed, 3, 2)
    rng = np.random.default_rng(seed)
    clients = [(rng.normal(size=(12, 2)) @ root, rng.random(12)) for root in hessians]
    problem = fk.glm(clients, weights=weights) if logistic else fk.quadratic(hessians, linear, weights)
    step = share * fk.step_rule(problem, local_steps)
    verdict = fk.stability(problem, lagged(step, local_steps))
    assert verdict.guaranteed is (share <= 1)
    if verdict.guaranteed:
        start = 5 * rng.normal(size=2)
        result = fk.run(problem, verdict.judged, 400, start, engine="compiled")
        least = fk.run(problem, fk.Newton(), engine="eager").history.loss.iloc[-1]
        bound = 40 * np.sum((start - verdict.at) ** 2) / (local_steps * step * np.arange(1, 401))
        assert verdict.stable
        assert result.status != "diverged"
        assert (result.history.average_loss[1:] - least <= bound).all()


@given(st.integers(0, 10**6))
def test_global_bounds_hold_for_any_curvature_of_the_rows(logistic_clients, seed):
    bounds = fk.stability(fk.glm(logistic_clients), fk.Newton()).bounds
    rng = np.random.default_rng(seed)
    model, weights = rng.normal(size=3) * 10 ** rng.uniform(-2, 1), np.array([40, 70, 25]) / 135
    hessians = np.array(
        [x.T * expit(x @ model) * expit(-x @ model) @ x / len(x) for x, _ in logistic_clients]
    )
    for matrices in (hessians, hessians * rng.integers(0, 2, (3, 1, 1))):
        gaps = matrices - np.tensordot(weights, matrices, 1)
        assert np.linalg.eigvalsh(matrices).max() <= bounds.smoothness
        assert np.linalg.eigvalsh(np.tensordot(weights, gaps @ gaps, 1)).max() <= bounds.dissimilarity**2


def test_local_values_give_no_guarantee(logistic_clients):
    problem = fk.glm(logistic_clients)
    local = fk.step_rule(problem, 4, at=fk.run(problem, fk.Newton(), engine="eager"))
    verdict = fk.stability(problem, lagged(local, 4))
    assert max(verdict.eta_L, verdict.K_eta_delta * 3 * 2**0.5) == pytest.approx(1)
    assert (verdict.stable, verdict.guaranteed) == (True, False)
    assert fk.stability(fk.glm(logistic_clients, "poisson"), lagged(1e-6, 1)).guaranteed is None


def test_the_guarantee_needs_convex_clients_and_lagged_controls(example):
    assert fk.stability(fk.quadratic([[[-1]], [[3]]]), lagged(1e-3, 1)).guaranteed is False
    assert fk.stability(example, fk.Scaffold(step=1e-3)).guaranteed is False
    assert fk.stability(example, fk.Scaffold(step=1e-3, controls="lagged", server_step=2)).guaranteed is False


def test_the_step_rules_are_the_papers(example):
    assert fk.step_rule(example, 16, "fixed") == pytest.approx(1 / 9)
    assert fk.step_rule(example, 16, "shrinking") == pytest.approx(1 / (3 * 2**0.5 * 16 * 4))
    for sigma in (0.1, 50):
        kappa = np.log(np.e + 9 * 2 * 4 / (sigma * 10))
        last = min((9 * sigma**2 * 100 / (4 * 16)) ** (1 / 3), sigma * (100 * kappa) ** 0.5 / (2 * 4))
        inverse = 3 * 2**0.5 * 4 + sigma * 10 / (2 * 32**0.5) + last
        assert fk.step_rule(example, 16, noise=sigma, rounds=100, distance=2) == pytest.approx(
            1 / (16 * inverse)
        )
    with pytest.raises(fk.InputError, match="rounds="):
        fk.step_rule(example, 16, noise=1)


@pytest.mark.parametrize(("work", "most"), [(1e99, 1024), (40.5, 40), (0, 3)])
def test_the_command_tries_no_more_local_steps_than_a_trial_can_afford(
    logistic_clients, monkeypatch, work, most
):
    problem = fk.glm(logistic_clients)
    verdict = fk.stability(problem, fk.Scaffold(step=0.01, local_steps=3))
    monkeypatch.setattr(advice, "TRIAL_WORK", work * 100 * problem.rows.sum() * problem.start.size)
    assert advice.affordable_local_steps(verdict) == most
