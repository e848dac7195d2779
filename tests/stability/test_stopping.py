import re
from dataclasses import dataclass, replace
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from stability.closed_forms import radius, random_clients, round_matrix

import fedkeel as fk


def lagged(local_steps, step=1 / 9):
    return fk.Scaffold(step=step, local_steps=local_steps, controls="lagged")


def suggested(result):
    named = re.findall(r"(\w+)=([\d.e-]+)", result.message.partition("Try ")[2])
    changes = {name: int(value) if name == "local_steps" else float(value) for name, value in named}
    return replace(result.method, local_epochs=None, **changes)


@pytest.mark.parametrize("eval_every", [0, 1, 7])
def test_a_growing_oscillation_is_stopped_with_its_cause_and_a_setting_that_works(example, eval_every):
    result = fk.run(example, lagged(9), start=[1.0], eval_every=eval_every)
    assert (result.status, result.rounds) == ("diverged", 36)
    assert "grows by a factor of about 1.04" in result.message
    assert "stale" in result.message
    assert fk.run(example, suggested(result), start=[1.0]).params == pytest.approx([0], abs=1e-9)
    assert fk.run(example, lagged(9), start=[1.0], stop_early=False).status == "budget"


@pytest.mark.parametrize(
    "method",
    [
        fk.FedProx(step=0.3, local_steps=5, mu=30),
        fk.FedAvg(step=0.1, local_steps=5, weight_decay=300),
        fk.FedAvg(step=0.1, local_steps=5, server_step=5),
        fk.FedAvg(step=0.5, local_steps=3, server_step=4),
        fk.Scaffold(step=1 / 9, local_epochs=100, controls="lagged"),
    ],
)
def test_the_setting_named_is_stable_whatever_else_the_method_has(example, method):
    assert fk.stability(example, suggested(fk.run(example, method, start=[1.0]))).stable


def test_a_proximal_term_counts_towards_a_sites_overshoot(example):
    verdict = fk.stability(example, fk.FedProx(step=0.1, local_steps=5, mu=31))
    assert "own steps overshoot" in dict(verdict.statements)["Stable"]
    assert verdict.advice.step == 1 / (9 + 31)


def test_an_exact_run_is_stopped_too():
    problem = fk.quadratic([[[Fraction(1)]], [[Fraction(9)]]], [[10], [-10]])
    result = fk.run(problem, lagged(9, Fraction(1, 9)), start=[Fraction(1)])
    assert (result.engine, result.status) == ("exact", "diverged")
    assert fk.stability(problem, suggested(result)).stable


def test_an_oscillation_that_dies_down_very_slowly_runs_on(example):
    assert fk.run(example, lagged(8), 3000, [1.0], eval_every=0).status == "budget"  # its radius is 0.99914


@pytest.mark.parametrize(("target", "status"), [(0.9998, "budget"), (0.99995, "budget"), (1, "diverged")])
def test_only_an_oscillation_that_really_persists_is_stopped(example, target, status):
    hessians = np.array([[[1.0]], [[9.0]]])
    step = brentq(lambda s: radius(round_matrix("lagged", hessians, [0.5, 0.5], s, 9)) - target, 0.08, 1 / 9)
    assert fk.run(example, lagged(9, step), 1000, [1.0], eval_every=0).status == status


@pytest.mark.parametrize("start", [0.0, 1e-14, 1e9])
@pytest.mark.parametrize("controls", ["lagged", "fresh", "path"])
def test_rounding_at_the_answer_is_no_oscillation(start, controls):
    problem = fk.quadratic([[[1.3]], [[9.1]]], [[10.1 - 1.3 * start], [-10.1 - 9.1 * start]])
    assert (
        fk.run(problem, fk.Scaffold(step=0.11, local_steps=6, controls=controls), 300, [start]).status
        == "budget"
    )


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.floats(0.2, 2.4),
    st.integers(1, 40),
    st.sampled_from(["lagged", "fresh", "path"]),
)
def test_on_quadratics_a_run_is_stopped_exactly_where_the_closed_form_is_unstable(
    seed, eta_l, steps, controls
):
    hessians, linear, weights = random_clients(seed, 3, 2)
    step = eta_l / np.linalg.eigvalsh(hessians).max()
    true_radius = radius(round_matrix(controls, hessians, weights, step, steps))
    assume(not 0.999 < true_radius < 1.01)
    problem = fk.quadratic(hessians, linear, weights)
    result = fk.run(problem, fk.Scaffold(step=step, local_steps=steps, controls=controls), 400, eval_every=0)
    assert (result.status == "diverged") == (true_radius > 1)
    if true_radius > 1:
        assert fk.stability(problem, suggested(result)).stable


@pytest.mark.parametrize("eval_every", [0, 1])
def test_a_bounded_cycle_below_the_starting_loss_is_stopped(logistic_clients, eval_every):
    problem = fk.glm(logistic_clients)
    method = fk.GradientDescent(
        step=2.1 / np.linalg.eigvalsh(fk.run(problem, fk.Newton()).state.at_model.hessian)[-1]
    )
    losses = fk.run(problem, method, 300, stop_early=False).history.loss
    assert losses[100:].max() < losses[0]
    result = fk.run(problem, method, 300, eval_every=eval_every)
    assert result.status == "diverged"
    assert "oscillation" in result.message
    assert (
        fk.run(
            problem, replace(method, step=float(re.search(r"step=([\d.]+)", result.message)[1])), 400
        ).history.move.iloc[-1]
        < 1e-6
    )


def test_a_stable_run_whose_loss_rises_at_first_runs_on(example):
    result = fk.run(example, fk.Scaffold(step=1 / 9, local_steps=64), 300, [0.01])
    assert result.history.loss[1] > 1000 * result.history.loss[0]
    assert (result.status, result.params) == ("budget", pytest.approx([0], abs=1e-8))


@dataclass(frozen=True, kw_only=True)
class NoisyDescent(fk.GradientDescent):
    def round(self, clients, state):
        noise = jax.random.normal(jax.random.key(clients.key), (state.model.size,))
        return fk.State(super().round(clients, state)[0].model + 0.01 * state.model.like(noise)), {}


@pytest.mark.parametrize(
    ("method", "cohort"),
    [
        (fk.FedAvg(step=0.3, local_steps=5, batch_size=2), None),
        (fk.FedAvg(step=0.3, local_steps=5), 1),
        (fk.Scaffold(step=0.3, local_steps=5, batch_size=4, controls="lagged"), None),
        (fk.FedAdam(step=0.3, local_steps=5, server_step=0.3), None),
        (NoisyDescent(step=1), None),
    ],
)
def test_a_noise_floor_is_no_cycle(logistic_clients, method, cohort):
    result = fk.run(fk.glm(logistic_clients), method, 250, clients_per_round=cohort)
    assert result.status == "budget"
    assert result.history.average_loss.iloc[-1] < result.history.loss[0]


def test_a_resumed_run_is_stopped_in_the_same_round(example, tmp_path):
    fk.run(example, lagged(9), 20, [1.0], checkpoint=tmp_path)
    resumed = fk.run(example, lagged(9), 100, [1.0], checkpoint=tmp_path)
    assert (resumed.resumed_from, resumed.message) == (20, fk.run(example, lagged(9), 100, [1.0]).message)


def test_the_collapse_of_lagged_controls_on_a_network_is_flagged_by_round_ten():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, rng = (digits.data / 16).astype("float32"), np.random.default_rng(0)
    clients = [(images[rows], digits.target[rows]) for rows in fk.partition(digits.target, 10, alpha=0.1)]
    params = [rng.normal(0, 0.1, shape).astype("float32") for shape in [(64, 32), (32,), (32, 10)]]

    def loss(w, batch):
        scores = jax.nn.log_softmax(jax.nn.relu(batch[0] @ w[0] + w[1]) @ w[2])
        return -jnp.take_along_axis(scores, batch[1][:, None], 1).mean()

    problem, method = fk.Problem(loss, clients, params), replace(lagged(40, 0.3), batch_size=32)
    assert fk.run(problem, method, 30, stop_early=False).history.loss[20:].mean() > 1.5
    assert [fk.run(problem, method, 10, eval_every=n).status for n in (0, 1)] == ["diverged"] * 2
    learning = fk.run(problem, replace(method, step=0.1, controls="path"), 40)
    assert (learning.status, learning.history.loss.iloc[-1] < 0.3) == ("budget", True)
