"""Methods that the package has never seen, and those that a radius covers only in part."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import optax
import pytest
from stability.closed_forms import local_maps, radius, random_clients, round_matrix

import fedkeel as fk


class Change(NamedTuple):
    change: Annotated[fk.Vector, fk.MEAN]


class DynState(NamedTuple):
    slow_average: fk.Vector
    model: fk.Vector
    h: fk.Vector
    rounds: int
    path_length: Any


@dataclass(frozen=True, kw_only=True)
class FedDyn(fk.Method):
    """It conserves h − Σ p_i h_i, and also keeps state that only watches."""

    step: float
    local_steps: int
    alpha: float

    def memory(self, model):
        return {"h": model.zeros(), "last": model.zeros(), "visits": 0}

    def start(self, clients, model):
        return DynState(model, model, model.zeros(), 0, 0.0)

    def client(self, site, memory, x):
        y = site.descend(x, self.step, self.local_steps, offset=-memory["h"], prox=self.alpha).end
        kept = {"h": memory["h"] - self.alpha * (y - x), "last": y, "visits": memory["visits"] + 1}
        return Change(y - x), kept

    def round(self, clients, state):
        change = clients.exchange(self.client, state.model).change
        h = state.h - self.alpha * change
        model = state.model + change - h / self.alpha
        average = 0.9999 * state.slow_average + 0.0001 * model
        return DynState(average, model, h, state.rounds + 1, state.path_length + change.norm()), {}


@pytest.mark.parametrize(("clients", "size"), [(3, 2), (30, 6)])
def test_a_users_method_gets_the_radius_of_its_loop_alone(clients, size):
    hessians, linear, weights = random_clients(1, clients, size)
    step, alpha = 0.5 / np.linalg.eigvalsh(hessians).max(), 2.0
    ends, sums = local_maps(hessians + alpha * np.eye(size), step, 10)
    x, *own = np.split(np.eye((clients + 1) * size), clients + 1)
    y = (ends + alpha * sums) @ x + sums @ np.array(own)
    after = own - alpha * (y - x)
    expected = radius(np.vstack([np.tensordot(weights, y - after / alpha, 1), *after]))

    verdict = fk.stability(
        fk.quadratic(hessians, linear, weights), FedDyn(step=step, local_steps=10, alpha=alpha)
    )
    assert expected < 0.999
    assert verdict.radius == pytest.approx(expected, abs=1e-6)
    assert (verdict.stable, verdict.notes) == (True, ())


def test_server_momentum_is_the_heavy_ball(example):
    method = fk.FedAvg(step=0.01, server_optimizer=optax.sgd(1, momentum=0.5))
    assert fk.stability(example, method).radius == pytest.approx(np.abs(np.roots([1, -1.45, 0.5])).max())


@pytest.mark.parametrize("rate", [1e-4, 0.1])
def test_adam_at_rest_is_the_heavy_ball_with_its_step_divided_by_epsilon(example, rate):
    verdict = fk.stability(example, fk.FedAvg(step=0.1, server_optimizer=optax.adam(rate, eps=1e-3)))
    gain = rate / 1e-3 * (1 - 0.9) * 0.5
    assert verdict.radius == pytest.approx(np.abs(np.roots([1, gain - 1.9, 0.9])).max())
    assert "last stretch" in verdict.notes[0]


def test_minibatches_keep_each_clients_own_number_of_steps():
    clients = [(np.ones((10, 1)), np.zeros(10)), (2 * np.ones((30, 1)), np.ones(30))]
    verdict = fk.stability(fk.glm(clients, "gaussian"), fk.FedAvg(step=0.05, local_epochs=2, batch_size=4))
    assert verdict.radius == pytest.approx(0.25 * 0.95**6 + 0.75 * 0.8**16)
    assert verdict.local_steps == 16


def test_compiling_does_not_change_a_method_that_counts_rows():
    clients = [(np.ones((8 * (1 + i % 2), 1)), np.zeros(8 * (1 + i % 2))) for i in range(300)]
    verdict = fk.stability(fk.glm(clients, "gaussian"), fk.FedAvg(step=0.1, local_epochs=1, batch_size=4))
    assert verdict.radius == pytest.approx(0.9**2 / 3 + 2 * 0.9**4 / 3)


def test_sampling_and_schedules_say_what_is_covered(example):
    lagged = fk.Scaffold(step=0.01, local_steps=2, controls="lagged")
    assert fk.stability(example, lagged).guaranteed is True
    sampled = fk.stability(example, lagged, clients_per_round=1)
    assert sampled.guaranteed is False
    assert "1 of 2" in sampled.summary()

    scheduled = fk.stability(
        example, fk.Scaffold(step=lambda r: 0.01 / (1 + r), local_steps=2, controls="lagged")
    )
    expected = radius(round_matrix("lagged", np.array([[[1.0]], [[9]]]), [0.5, 0.5], 0.01, 2))
    assert (scheduled.radius, scheduled.guaranteed) == (pytest.approx(expected), False)
    assert "schedule" in scheduled.notes[0]


@dataclass(frozen=True, kw_only=True)
class Normalised(fk.GradientDescent):
    floor: float

    def round(self, clients, state):
        gradient = clients.exchange(self.client, state.model).gradient
        return fk.State(state.model - self.step * gradient / (gradient.norm() + self.floor)), {}


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (fk.Auto(), "adapts"),
        (fk.TriggeredScaffold(step=0.1), "adapts"),
        (Normalised(step=0.1, floor=0.0), "not differentiable"),
        (Normalised(step=0.1, floor=1e-300), "not differentiable"),
    ],
)
def test_a_round_without_a_derivative_gets_no_radius(example, method, reason):
    verdict = fk.stability(example, method)
    assert (verdict.radius, verdict.stable, verdict.map()) == (None, None, None)
    assert (verdict.smoothness, verdict.dissimilarity) == pytest.approx((9, 4))
    assert reason in verdict.summary()


def test_a_run_is_reported_as_observed_and_nothing_more(example):
    method = fk.Scaffold(step=1 / 9, local_steps=1, controls="lagged")
    statements = dict(fk.stability(example, method, at=fk.run(example, method, 5, [1.0])).statements)
    assert statements["Guaranteed"].startswith("no")
    assert statements["Stable"].startswith("yes")
    assert "Its loss went from 2.5 to" in statements["Observed"]


@pytest.mark.parametrize("keywords", [{"at": [1, 2]}, {"at": [np.nan]}, {"tolerance": 0}, {"rows": 0}])
def test_bad_input_is_refused_by_name(example, keywords):
    with pytest.raises(fk.InputError, match=f"^{next(iter(keywords))} "):
        fk.stability(example, fk.GradientDescent(step=0.1), **keywords)


def test_a_method_that_draws_lots_has_the_growth_of_its_typical_run(example):
    verdict = fk.stability(example, fk.ClientSelection(step=0.1, local_steps=3))
    ends, sums = (part.ravel() for part in local_maps(np.array([[[1.0]], [[9]]]), 0.1, 3))
    pair, logs = np.ones(2), []
    for chosen in np.random.default_rng(0).integers(2, size=20_000):
        pair = np.array([ends[chosen] * pair[0] + sums[chosen] * (-4, 4)[chosen] * pair[1], pair[0]])
        logs.append(np.log(length := np.linalg.norm(pair)))
        pair /= length
    assert verdict.radius == pytest.approx(np.exp(np.mean(logs)), rel=0.015)
