"""Verdicts with sampling, dropouts and minibatches, and from the start."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stability.closed_forms import random_clients

import fedkeel as fk
from fedkeel.analysis.curvature import measure, numerics
from fedkeel.analysis.frozen import frozen_problem
from studies.real_tables import load
from studies.sampled_radii import true_growth


def scalars(curvatures, slopes=None):
    return fk.quadratic([[[h]] for h in curvatures], slopes and [[b] for b in slopes])


def test_the_verdict_is_about_the_sampling_asked_for():
    problem = scalars([0.1] * 9 + [10.0], list(range(10)))
    method = fk.Scaffold(step=0.1, local_steps=4, controls="lagged")
    assert fk.stability(problem, method).stable
    assert fk.run(problem, method, 2000, clients_per_round=1).status == "diverged"
    verdict = fk.stability(problem, method, clients_per_round=1)
    assert verdict.stable is False
    calm = fk.run(problem, verdict.advice.method, 3000, clients_per_round=1, eval_every=0)
    assert calm.params == pytest.approx([-45 / 10.9], abs=1e-3)


@pytest.mark.parametrize(("stiff", "dropout", "bursts"), [(1.5, 0, False), (4, 0, True), (4, 0.4, True)])
def test_one_client_a_round_grows_by_the_geometric_mean_of_the_factors(stiff, dropout, bursts):
    factors = np.abs(1 - np.array([0.5, 0.7, 0.6, stiff]))
    verdict = fk.stability(
        scalars([0.5, 0.7, 0.6, stiff]), fk.FedAvg(step=1), clients_per_round=1, dropout=dropout
    )
    assert verdict.radius == pytest.approx(
        np.exp(np.log(factors).mean() * (1 - dropout)), abs=verdict.tolerance
    )
    assert verdict.tolerance < 0.01
    squares = dropout + (1 - dropout) * np.mean(factors**2)
    assert verdict.local.growth.root_mean_square == pytest.approx(squares**0.5, rel=0.02)
    assert (verdict.stable, verdict.bursts, "bursts" in verdict.sentence) == (True, bursts, bursts)


@settings(max_examples=6, derandomize=True)
@given(st.integers(0, 10**6), st.floats(0.3, 2), st.integers(1, 12), st.sampled_from(["lagged", "path"]))
def test_sampled_radii_match_long_products_of_the_closed_form(seed, eta_l, local_steps, controls):
    hessians, linear, weights = random_clients(seed, 5, 2)
    step = eta_l / np.linalg.eigvalsh(hessians).max()
    method = fk.Scaffold(step=step, local_steps=local_steps, controls=controls)
    verdict = fk.stability(fk.quadratic(hessians, linear, weights), method, clients_per_round=2, dropout=0.2)
    truth = true_growth(controls, hessians, weights, step, local_steps, 2, 0.2, np.random.default_rng(0))
    assert verdict.radius == pytest.approx(truth, rel=0.02)


def test_a_flat_direction_does_not_hide_the_sampled_rate():
    problem = fk.quadratic([np.diag([h, 0]) for h in (0.5, 0.8)])
    verdict = fk.stability(problem, fk.FedAvg(step=1), clients_per_round=1)
    assert (verdict.stable, verdict.radius, verdict.rate) == (True, 1, pytest.approx(0.1**0.5, rel=0.01))


def test_batches_of_one_row_are_unstable_where_exact_gradients_are_not():
    rows = np.array([[0.1], [0.2], [2.2]])
    problem = fk.glm([(rows, np.zeros(3))], "gaussian")
    assert fk.stability(problem, fk.FedAvg(step=1, local_steps=3)).stable
    verdict = fk.stability(problem, fk.FedAvg(step=1, local_steps=3, batch_size=1))
    assert (verdict.stable, verdict.radius) == (False, pytest.approx(np.abs(1 - rows**2).prod()))


class Ends(NamedTuple):
    each: Annotated[fk.Vector, fk.EACH]


@dataclass(frozen=True, kw_only=True)
class PlainMean(fk.Method):
    """It lists the clients' replies, whose number varies with dropouts, and renames the step."""

    rate: float
    local_names: ClassVar = {"step": "rate"}

    def client(self, site, memory, x):
        return Ends(site.descend(x, self.rate, 1).end), memory

    def round(self, clients, state):
        return fk.State(clients.exchange(self.client, state.model).each.map(lambda v: v.mean(axis=0))), {}


def test_a_full_gradient_from_the_held_hessian_is_that_of_the_rows(logistic_clients):
    problem = fk.glm(logistic_clients, l2=0.1)
    curvature = measure(problem, problem.start + 0.1)
    with numerics():
        frozen, push = (
            frozen_problem(curvature, True),
            problem.start.like(np.arange(problem.start.size) - 0.5),
        )
        known = frozen.objective.without_rows("gradient", 1, push)
        np.testing.assert_allclose(
            known.flat(), frozen.objective.gradient(push, problem.clients[1], None).flat()
        )


def test_a_users_method_needs_nothing_more_for_dropouts_and_advice():
    verdict = fk.stability(scalars([1, 3]), PlainMean(rate=0.25), dropout=0.5)
    assert verdict.radius == pytest.approx((1 * 0.75 * 0.25 * 0.5) ** 0.25, abs=verdict.tolerance)
    assert "With rate=" in fk.stability(scalars([1, 3]), PlainMean(rate=5.0), dropout=0.5).summary()
    assert "Try rate=" in fk.run(scalars([1, 3]), PlainMean(rate=5.0), start=[1.0]).message


def test_the_noise_floor_is_the_stationary_mean_and_the_quieter_step_halves_it():
    def floor(step):  # x ← (1 − η)x − ηb, with b = ±1
        return step / (2 - step) / 2

    verdict = fk.stability(scalars([1, 1], [1, -1]), fk.FedAvg(step=0.5), clients_per_round=1)
    assert verdict.noise_floor == pytest.approx(floor(0.5), rel=0.15)
    assert verdict.noise_parts["sampling"] > 0.95 * verdict.noise_floor
    assert floor(verdict.quieter.step) < floor(0.5) / 2
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["quieter_step"] == verdict.quieter.step


def test_drift_alone_leaves_the_loss_of_the_fixed_point_and_controls_leave_none(example):
    drifting = fk.stability(example, fk.FedAvg(step=1 / 9, local_steps=9))
    assert drifting.noise_parts == pytest.approx(
        {"drift": 2.5 * 3.28049**2, "sampling": 0, "minibatches": 0}, rel=1e-5
    )
    assert fk.stability(example, fk.Scaffold(step=0.02, local_steps=3), clients_per_round=1).noise_floor == 0
    assert fk.stability(example, fk.FedAvg(step=1)).noise_floor is None


def test_minibatch_noise_has_the_variance_of_a_batchs_mean():
    outcomes = np.random.default_rng(0).normal(3, 1, 400)
    problem = fk.glm([(np.ones((400, 1)), outcomes)], "gaussian")
    verdict = fk.stability(problem, fk.FedAvg(step=0.5, batch_size=4))
    assert verdict.noise_parts["minibatches"] == pytest.approx(0.5 / 1.5 * outcomes.var() / 4 / 2, rel=0.25)


def test_noise_that_undoes_all_learning_is_not_stable_and_stops_the_run(logistic_clients):
    problem, method = fk.glm(logistic_clients), fk.FedAvg(step=2, local_steps=1, batch_size=1, server_step=2)
    losses = fk.run(problem, method, 400, stop_early=False, clients_per_round=1).history.loss
    assert losses[200:].median() > 1.3 * losses[0]
    assert fk.stability(problem, method, clients_per_round=1).stable is False
    stopped = fk.run(problem, method, 400, clients_per_round=1)
    assert (stopped.status, stopped.rounds < 200) == ("diverged", True)


def test_noise_above_a_start_at_the_answer_does_not_stop_the_run(logistic_clients):
    problem, method = fk.glm(logistic_clients), fk.FedAvg(step=0.3, local_steps=5)
    assert fk.run(problem, method, 200, fk.run(problem).params, clients_per_round=1).status == "budget"


def test_a_setting_that_holds_only_near_the_minimiser_says_so_and_names_one_that_works():
    """The loss is nearly flat at its minimiser and steep at the start, so a large step throws it far."""
    problem, method = fk.glm([(np.ones((1, 1)), [0.02])], "poisson"), fk.GradientDescent(step=80)
    verdict = fk.stability(problem, method, start=[5.0])
    assert (verdict.locally_stable, verdict.stable, verdict.cause) == (True, False, "start")
    assert verdict.sentence.startswith("Stable only near the minimiser")
    step = float(re.search(r"step=([\d.]+)", verdict.sentence)[1])
    losses = fk.run(problem, fk.GradientDescent(step=step), 8000, [5.0]).history.loss
    assert losses.iloc[-1] == pytest.approx(0.02 * (1 - np.log(0.02)), rel=1e-3)


def test_the_map_and_the_most_local_steps_take_the_sampling():
    problem, rng = scalars([0.1] * 9 + [10.0]), np.random.default_rng(0)
    hessians, weights = np.array([0.1] * 9 + [10.0]).reshape(10, 1, 1), np.full(10, 0.1)
    chart = fk.stability_map(problem, steps=[0.01, 0.1], local_steps=[1, 4], clients_per_round=1)
    truth = [[true_growth("lagged", hessians, weights, s, k, 1, 0, rng) for s in (0.01, 0.1)] for k in (1, 4)]
    assert chart.radius == pytest.approx(np.array(truth), rel=0.015)
    assert chart.stable.tolist() == (np.array(truth) < 1).tolist()
    most = fk.max_local_steps(problem, 0.05, "lagged", clients_per_round=1)
    below, above = (true_growth("lagged", hessians, weights, 0.05, k, 1, 0, rng) for k in (most, most + 1))
    assert below < 1 < above


def test_local_adam_gets_no_radius(example):
    verdict = fk.stability(example, fk.FedAvg(step=0.01, local_steps=3, local_optimizer="adam"))
    assert (verdict.radius, verdict.stable) == (None, None)


def test_a_schedule_is_judged_over_the_whole_run():
    problem = scalars([1, 3], [1, -2])
    rising, falling = (lambda r: 0.1 + r / 30), (lambda r: 1.5 / (1 + r))
    assert fk.stability(problem, fk.FedAvg(step=rising)).stable is False
    assert fk.stability(problem, fk.FedAvg(step=rising), rounds=20).stable
    assert fk.stability(problem, fk.FedAvg(step=falling)).stable
    assert fk.stability(problem, fk.FedAvg(step=lambda r: 0.2, local_steps=9)).stable


def test_long_local_walks_are_judged_where_they_lead(data):
    """The curvature at the minimiser gives 1.9, but two runs from close starts draw together."""
    problem, method = load(data, "burn"), fk.FedAvgM(step=9.26, local_steps=2)
    verdict = fk.stability(problem, method, dropout=0.3)
    first, second = (
        np.array(fk.run(problem, method, 240, verdict.at + gap, dropout=0.3, keep_iterates=True).iterates)
        for gap in (0, 1e-6)
    )
    gaps = np.linalg.norm(first - second, axis=1)
    assert (verdict.stable, verdict.radius) == (
        True,
        pytest.approx((gaps[240] / gaps[40]) ** 0.005, abs=0.02),
    )
