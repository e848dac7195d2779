"""Faults that users of other federated libraries have met, each with its right value."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedkeel as fk
from fedkeel.engines.choice import connect
from fedkeel.engines.eager_site import EagerSite

ENGINES = pytest.mark.parametrize("engine", ["compiled", "eager"])


def slope(x, batch):
    return jnp.mean(batch[0]) * x


def constant_gradients(rows, gradients):
    return fk.Problem(slope, [(np.full(n, float(g)),) for n, g in zip(rows, gradients, strict=True)], 0.0)


def means(rows, targets):
    """Site i has the loss (x − targets[i])²/2."""
    return fk.glm([(np.ones((n, 1)), np.full(n, t)) for n, t in zip(rows, targets, strict=True)], "gaussian")


@ENGINES
def test_the_path_control_divides_by_the_steps_taken(engine):
    method = fk.Scaffold(step=0.1, local_epochs=2, batch_size=4)
    result = fk.run(constant_gradients([10], [2]), method, rounds=1, engine=engine)
    assert result.params == pytest.approx(-1.2)
    assert result.state.control.tree == pytest.approx(2)
    assert result.ledger.gradient_evaluations == 20


def test_the_correction_subtracts_the_own_control_and_adds_the_shared_one():
    problem = constant_gradients([1], [1])
    x, site = problem.start, EagerSite(problem, 0, np.uint32(0), None)
    reply, _ = fk.Scaffold(step=0.1).client(site, x + 3, x, x + 0.5, None)
    assert reply.change.tree == pytest.approx(0.15)


@ENGINES
def test_scaffold_reaches_the_minimiser_where_fedavg_drifts(engine):
    problem, settings = fk.quadratic([[[1.0]], [[3.0]]], [[0.0], [-12.0]]), {"step": 0.05, "local_steps": 10}

    def end(method, rounds=500):
        return fk.run(problem, method, rounds, engine=engine, eval_every=0).params[0]

    assert end(fk.Scaffold(**settings)) == pytest.approx(3)
    assert end(fk.Scaffold(**settings, controls="lagged")) == pytest.approx(3)
    assert end(fk.FedAvg(**settings)) == pytest.approx(2.66733, abs=1e-5)
    assert end(fk.Scaffold(**settings), 1) == pytest.approx(end(fk.FedAvg(**settings), 1))


@ENGINES
@pytest.mark.parametrize(
    ("kind", "more", "expected"),
    [(fk.Scaffold, {}, 0.9), (fk.Scaffold, {"controls": "lagged"}, 0.9), (fk.FedAvg, {}, 0.98235)],
)
def test_each_site_divides_by_its_own_number_of_steps(engine, kind, more, expected):
    method = kind(step=0.05, local_epochs=1, batch_size=5, **more)
    result = fk.run(means([10, 90], [0.0, 1.0]), method, 100, engine=engine)
    assert result.params[0] == pytest.approx(expected, abs=1e-5)


def test_the_shared_control_is_the_mean_over_all_sites_when_one_takes_part():
    problem, method = constant_gradients([10, 30, 60], [1, 4, 3]), fk.Scaffold(step=0.1)
    clients, x = connect(problem, method, "eager"), problem.start
    clients.restore([(0, x + 1), (1, x + 2), (2, x + 3)])
    clients.cohort = np.array([1])
    state, _ = method.round(clients, method.start(clients, x)._replace(control=x + 2.5))
    assert state.control.tree == pytest.approx(3.1)


@ENGINES
def test_fedprox_is_anchored_at_the_rounds_server_model(engine):
    def end(local_steps, rounds=1, mu=1):
        method = fk.FedProx(step=0.1, local_steps=local_steps, mu=mu)
        return fk.run(means([1], [4.0]), method, rounds, start=[1.0], engine=engine).params[0]

    assert [end(1), end(2), end(300), end(300, rounds=2)] == pytest.approx([1.3, 1.54, 2.5, 3.25])
    assert end(2, mu=0) == pytest.approx(1.57)


@pytest.mark.parametrize("rows", [[0, 10, 30], [0, 0, 0]])
def test_an_empty_site_is_refused_by_name(rows):
    clients = {name: (np.ones((n, 1)), np.ones(n)) for name, n in zip("abc", rows, strict=True)}
    with pytest.raises(fk.InputError, match="client a has no rows"):
        fk.glm(clients)
    with pytest.raises(fk.InputError, match="client a has no rows"):
        fk.Problem(slope, clients, 0.0)


@ENGINES
@pytest.mark.parametrize("clients_per_round", [None, 1])
@pytest.mark.parametrize(("local_steps", "eval_every"), [(2000, 1), (100, 0), (1, 1)])
def test_a_blow_up_names_the_round_and_site_and_keeps_the_last_finite_model(
    engine, clients_per_round, local_steps, eval_every
):
    problem = fk.glm({name: (np.ones((1, 1)), np.zeros(1)) for name in ("north", "south")}, "gaussian")
    method = fk.FedAvg(step=3, local_steps=local_steps)
    result = fk.run(
        problem, method, 2000, [1.0], clients_per_round, 0, eval_every, stop_early=False, engine=engine
    )
    assert result.status == "diverged"
    assert f"round {result.rounds + 1}:" in result.message
    assert "site north" in result.message or "site south" in result.message
    assert result.params[0] == result.state.model.tree[0] == (-2.0) ** (local_steps * result.rounds)
