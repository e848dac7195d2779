"""Closed forms of drift and of the two-client example, in exact arithmetic."""

from fractions import Fraction as F

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedkeel as fk

EXAMPLE = fk.quadratic([[[F(1)]], [[F(9)]]], [[F(10)], [F(-10)]])
STEP = F(1, 9)


def iterates(method, rounds, problem=EXAMPLE, start=(F(1),)):
    result = fk.run(problem, method, rounds, start=list(start), keep_iterates=True, stop_early=False)
    assert result.engine == "exact"
    return result.iterates


def lagged(local_steps, rounds):
    return [
        x[0] for x in iterates(fk.Scaffold(step=STEP, local_steps=local_steps, controls="lagged"), rounds)
    ]


def test_one_local_step_contracts_by_four_ninths():
    assert lagged(1, 8) == [F(4, 9) ** r for r in range(9)]


def test_nine_local_steps_oscillate_outward():
    xs = lagged(9, 4)
    assert xs[1] == F(-353203216, 387420489)
    assert [float(x) for x in xs[2:]] == pytest.approx([-1.24282, 0.77380, 1.48237], abs=1e-5)


@given(st.integers(1, 70))
def test_lagged_controls_follow_the_two_term_recurrence(local_steps):
    q, xs = F(8, 9) ** local_steps, [F(1), *lagged(local_steps, 5)]
    assert all(xs[r + 1] == q / 2 * xs[r] + (2 * q - F(16, 9)) * xs[r - 1] for r in range(1, 6))


def test_fedavg_settles_away_from_the_minimiser():
    result = fk.run(EXAMPLE, fk.FedAvg(step=1 / 9, local_steps=9), start=[1.0])
    assert result.params[0] == pytest.approx(-3.28049, abs=1e-5)
    assert result.status == "budget"


@st.composite
def unequal_quadratics(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    clients, size = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    roots = rng.integers(-3, 4, (clients, size, size)).astype(object)
    hessians = (roots @ roots.transpose(0, 2, 1)) * F(1, 7)
    linear, sizes = rng.integers(-9, 9, (clients, size)).astype(object), rng.integers(1, 50, clients)
    weights = np.array([F(int(n), int(sizes.sum())) for n in sizes])
    start = rng.integers(-5, 5, size).astype(object) * F(1)
    return fk.quadratic(hessians, linear, weights=sizes), hessians, linear, weights, start


@given(unequal_quadratics())
def test_one_local_step_is_gradient_descent(case):
    problem, hessians, linear, weights, x = case
    fedavg = iterates(fk.FedAvg(step=STEP, local_steps=1), 3, problem, x)
    assert np.array_equal(fedavg, iterates(fk.GradientDescent(step=STEP), 3, problem, x))
    assert np.array_equal(fedavg[1], x - STEP * weights @ (hessians @ x + linear))


@given(unequal_quadratics())
def test_two_local_steps_differ_from_gradient_descent_by_the_drift(case):
    problem, hessians, linear, weights, x = case
    _, shared, centralised = iterates(fk.GradientDescent(step=STEP), 2, problem, x)
    own = x - STEP * (hessians @ x + linear)
    drift = -STEP * sum(p * h @ (y - shared) for p, h, y in zip(weights, hessians, own, strict=True))
    assert np.array_equal(
        iterates(fk.FedAvg(step=STEP, local_steps=2), 1, problem, x)[1] - centralised, drift
    )


@given(unequal_quadratics(), st.integers(1, 4))
def test_fresh_controls_precondition_the_pooled_gradient(case, local_steps):
    problem, hessians, linear, weights, x = case
    identity = np.eye(len(x), dtype=int).astype(object)
    sums = [
        STEP * sum(np.linalg.matrix_power(identity - STEP * h, k) for k in range(local_steps))
        for h in hessians
    ]
    expected = x - sum(p * s for p, s in zip(weights, sums, strict=True)) @ (
        weights @ (hessians @ x + linear)
    )
    method = fk.Scaffold(step=STEP, local_steps=local_steps, controls="fresh")
    assert np.array_equal(iterates(method, 1, problem, x)[1], expected)


@given(unequal_quadratics())
def test_newton_solves_a_quadratic_exactly(case):
    _, hessians, linear, weights, x = case
    hessians = hessians + np.eye(len(x), dtype=int).astype(object)
    result = fk.run(fk.quadratic(hessians, linear, weights), fk.Newton(), start=x)
    assert result.status == "converged"
    assert not (weights @ (hessians @ result.params + linear)).any()


@pytest.mark.parametrize(
    ("controls", "exchanges", "gradients"),
    [("lagged", 5 + 1, 2 * (5 * (9 + 1) + 1)), ("fresh", 2 * 5, 2 * 5 * (9 + 1)), ("path", 5, 2 * 5 * 9)],
)
@pytest.mark.parametrize("engine", ["exact", "compiled"])
def test_the_ledger_counts_the_controls(controls, exchanges, gradients, engine):
    method = fk.Scaffold(step=STEP, local_steps=9, controls=controls)
    last = fk.run(EXAMPLE, method, 5, start=[1], engine=engine, stop_early=False).history.iloc[-1]
    assert (last.exchanges, last.gradient_evaluations) == (exchanges, gradients)


def test_the_diagnostics_of_the_example_are_its_known_constants():
    method = fk.Scaffold(step=1 / 9, local_steps=2, controls="lagged")
    history = fk.run(EXAMPLE, method, 3, start=[1.0]).history
    assert history.loc[2, ["smoothness", "dissimilarity", "eta_L", "K_eta_delta"]].tolist() == pytest.approx(
        [9, 4, 1, 8 / 9]
    )
    ends = np.array([1 - 5 / 9 * (1 + 8 / 9), 1 - 5 / 9])  # both start along the pooled gradient, 5
    assert history.disagreement[1] == pytest.approx(ends.var())
    assert history.drift[1] == history.movement[1] == pytest.approx(np.sqrt(np.mean((ends - 1) ** 2)))


def test_secants_on_request_cost_an_exchange_and_change_no_iterate():
    method = fk.FedAvg(step=1 / 9, local_steps=2)
    plain, probed = (fk.run(EXAMPLE, method, 3, start=[1.0], secants=secants) for secants in (False, True))
    assert probed.params == pytest.approx(plain.params)
    assert probed.history.dissimilarity[1:].tolist() == pytest.approx([4, 4, 4])
    assert (plain.ledger.exchanges, probed.ledger.exchanges) == (3, 6)
