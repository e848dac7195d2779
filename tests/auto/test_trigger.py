"""TriggeredScaffold: the theorem of docs/auto.md, and its speed."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel as fk
from benchmarks import robustness

TWO_CLIENTS = fk.quadratic([[[1]], [[9]]], [[10], [-10]])
seeds = st.integers(0, 10**6)


def promised_gaps(rounds, step, smoothness, convexity):
    """The theorem's bound on the relative gap after 0, 1, … rounds."""
    halvings = max(math.ceil(math.log2(2 * step * smoothness / 3)), 0)
    factor = 1 - convexity * min(step, 3 / (4 * smoothness)) / 2
    return np.array([factor ** max(-((halvings - done) // 2), 0) for done in range(rounds + 1)])


def check_theorem(problem, minimum, step, smoothness, convexity, **method):
    result = fk.run(problem, fk.TriggeredScaffold(step=step, **method), rounds=40, engine="eager")
    gaps = (result.history.loss - minimum) / (result.history.loss[0] - minimum)
    assert result.status != "diverged"
    assert (gaps <= promised_gaps(len(gaps) - 1, step, smoothness, convexity) + 1e-10).all()
    assert gaps.diff().max() <= 1e-10


@settings(max_examples=60)
@given(
    seeds, st.floats(-1, 2), st.sampled_from([1, 3, 40]), st.sampled_from([0.5, 2, 1e3]), st.integers(0, 3)
)
def test_the_proved_rate_holds_for_any_step_cap_and_threshold(seed, power, cap, threshold, secants):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 6))
    pooled = robustness.quadratic_clients(rng, size, 3, 10 ** rng.uniform(0, 1.5), 0.0)[0]
    spread = rng.normal(size=(3, size, size)) * rng.uniform(0, 2)  # enough to make clients non-convex
    spread = spread + spread.transpose(0, 2, 1)
    linear = rng.normal(size=(3, size))
    minimum = -linear.mean(axis=0) @ np.linalg.solve(pooled, linear.mean(axis=0)) / 2
    convexity, smoothness = np.linalg.eigvalsh(pooled)[[0, -1]]
    problem = fk.quadratic(pooled + spread - spread.mean(axis=0), linear)
    method = {"local_steps": cap, "threshold": threshold, "secants": secants}
    check_theorem(problem, minimum, 10**power / smoothness, smoothness, convexity, **method)


@given(seeds, st.floats(-0.5, 2))
def test_the_proved_rate_holds_for_logistic_losses(seed, power):
    sites, l2 = robustness.glm_clients(np.random.default_rng(seed), 3, 4, 10, 1.0, "binomial"), 0.05
    design = np.vstack([x for x, _ in sites])
    smoothness = np.linalg.norm(design, 2) ** 2 / len(design) / 4 + l2
    minimum = robustness.glm_terms(sites, "binomial", l2, robustness.glm_minimiser(sites, "binomial", l2)[0])[
        0
    ]
    check_theorem(fk.glm(sites, l2=l2), minimum, 10**power / smoothness, smoothness, l2, local_steps=20)


@pytest.mark.parametrize("secants", [0, 3])
def test_in_exact_arithmetic_each_accepted_round_pays_its_quarter_and_no_two_running_are_rejected(secants):
    method = fk.TriggeredScaffold(step=Fraction(1, 9), local_steps=12, threshold=1000, secants=secants)
    result = fk.run(TWO_CLIENTS, method, rounds=8, start=[1], keep_iterates=True)
    rejected = result.history.rejected[1:].tolist()
    assert result.engine == "exact"
    assert any(rejected) or secants
    assert not any(a and b for a, b in itertools.pairwise(rejected))
    for (before,), (after,), refused in zip(result.iterates, result.iterates[1:], rejected, strict=False):
        promised = 5 * before**2 / 2 - (5 * before) ** 2 / 36
        assert after == before if refused else 5 * after**2 / 2 <= promised


def test_a_cap_of_one_is_gradient_descent():
    method = fk.TriggeredScaffold(step=Fraction(1, 9), local_steps=1)
    result = fk.run(TWO_CLIENTS, method, rounds=6, start=[1], keep_iterates=True)
    assert [x[0] for x in result.iterates] == [Fraction(4, 9) ** r for r in range(7)]


@pytest.mark.parametrize("cap", [1, 2, 3, 8, 9, 10, 64, 256, 10**6])
@pytest.mark.parametrize("secants", [0, 3])
def test_the_two_client_example_takes_at_most_25_exchanges_for_any_cap(cap, secants):
    method = fk.TriggeredScaffold(step=1 / 9, local_steps=cap, secants=secants)
    result = fk.run(TWO_CLIENTS, method, start=[1], engine="eager")
    assert result.status == "converged"
    assert robustness.exchanges_to(result.history, 0, 1e-10) <= 25


def test_unlike_quadratics_take_a_quarter_of_the_exchanges_of_one_local_step():
    counts = [robustness.trigger_counts(seed) for seed in range(100, 109)]
    assert max(count["trigger"] for count in counts) < math.inf
    assert np.median([count["one step"] / count["trigger"] for count in counts]) >= 4


@pytest.mark.parametrize("step", [1e-2, 1e-4, 1e-9])
def test_a_short_step_that_float32_loses_is_not_taken_for_convergence(step):
    curvatures = np.array([[[1, 0.02]], [[0.3, 0.01]]], "float32")
    problem = fk.Problem(
        lambda w, batch: (batch[0] * (w - 7) ** 2).sum() / 2,
        [(c,) for c in curvatures],
        np.ones(2, "float32"),
    )
    result = fk.run(problem, fk.TriggeredScaffold(step=step), rounds=300)
    assert (result.status, result.params) == ("converged", pytest.approx([7, 7], abs=1e-3))


def test_a_step_halved_for_a_steep_start_does_not_end_the_run_short_of_the_minimiser():
    problem = fk.glm([(np.ones((4, 1)), [1, 2, 3, 4]), (np.ones((4, 1)), [0, 5, 9, 2])], "poisson")
    result = fk.run(problem, fk.TriggeredScaffold(step=0.1), rounds=400, start=[40], engine="eager")
    assert (result.status, result.params) == ("converged", pytest.approx([math.log(26 / 8)], abs=1e-10))


def test_like_clients_work_to_the_cap_and_pay_for_each_step():
    problem = fk.quadratic([np.diag([1, 1e-3])] * 2, [[1, 1], [3, 0]])
    history = fk.run(problem, fk.TriggeredScaffold(step=0.5, local_steps=50), rounds=2).history
    assert history.local_steps[1:].tolist() == [1, 50]
    assert history.gradient_evaluations[1:].tolist() == [4, 104]
