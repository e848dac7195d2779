"""Without faults, a run across sites is the run in one process."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from deploy.simulated import Network, logistic_sites

import fedkeel as fk

METHODS = [
    fk.GradientDescent(step=0.3),
    fk.FedAvg(step=lambda round_: 0.3 / (1 + round_), local_steps=3, server_optimizer=optax.adam(0.1)),
    fk.FedProx(step=0.2, local_epochs=2, batch_size=16, mu=0.1),
    *(fk.Scaffold(step=0.2, local_steps=4, controls=controls) for controls in ("path", "lagged", "fresh")),
    fk.TriggeredScaffold(step=0.2, local_steps=8),
    fk.Newton(),
    fk.LBFGS(),
    fk.Auto(),
]


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.label)
def test_every_method_gives_the_bits_and_the_bill_of_the_eager_engine(method, tmp_path):
    problem = logistic_sites()
    here = fk.run(problem, method, rounds=4, engine="eager")
    there = fk.run(Network.of(problem, tmp_path).problem(), method, rounds=4)
    assert there.engine == "flower"
    assert there.params.tobytes() == here.params.tobytes()
    uncharged = fk.run(Network.of(problem, tmp_path).problem(), method, rounds=4, eval_every=0, verify=False)
    assert uncharged.ledger == here.ledger
    assert there.ledger.exchanges >= here.ledger.exchanges + len(here.history)
    assert there.history["loss"].tolist() == here.history["loss"].tolist()


def test_one_seed_gives_the_same_sites_and_batches_whatever_ran_before(tmp_path):
    problem = logistic_sites()
    call = {"method": fk.Scaffold(step=0.1, local_steps=3, batch_size=8), "rounds": 6, "clients_per_round": 2}
    remote = Network.of(problem, tmp_path).problem()
    other = fk.run(remote, **call, seed=1)
    again = fk.run(remote, **call, seed=2)
    assert again.params.tobytes() == fk.run(problem, **call, seed=2, engine="eager").params.tobytes()
    assert not np.array_equal(again.params, other.params)


def test_a_site_of_several_hospitals_runs_each_as_a_client(tmp_path):
    problem, method = logistic_sites((40, 70, 120, 55)), fk.Scaffold(step=0.2, local_steps=4)
    remote = Network.of(problem, tmp_path, {"north": [0, 1, 2], "south": [3]}).problem()
    assert remote.names == ["a", "b", "c", "d"]
    for sampled in (None, 2):
        here = fk.run(problem, method, rounds=6, clients_per_round=sampled, engine="eager")
        there = fk.run(remote, method, rounds=6, clients_per_round=sampled)
        np.testing.assert_allclose(there.params, here.params, rtol=1e-13)


def test_a_pytree_model_keeps_its_structure_at_the_sites(tmp_path):
    def loss(params, batch):
        return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2)

    start = {"w": np.zeros(3, np.float32), "b": np.float32(0)}
    problem = fk.Problem(loss, logistic_sites().clients, start)
    method = fk.Scaffold(step=0.05, local_steps=3)
    here = fk.run(problem, method, rounds=3, engine="eager")
    b, w = fk.run(Network.of(problem, tmp_path).problem(), method, rounds=3).params
    assert (b, w.tolist(), w.dtype) == (here.params["b"], here.params["w"].tolist(), np.float32)


def test_a_separated_outcome_is_not_called_converged_across_sites(tmp_path):
    treated = np.array([[1, 0], [1, 0], [1, 1], [1, 1]])
    problem = fk.glm({"a": (treated, [0, 1, 1, 1]), "b": (treated, [1, 0, 1, 1])})
    result = fk.run(Network.of(problem, tmp_path).problem(), eval_every=0)
    assert result.status == "budget"
    assert "no finite minimiser" in result.message
    log = (tmp_path / "a" / "site.log").read_text()
    assert "hessian=" not in log
    assert log.count("    model: ") == result.ledger.exchanges + 3  # which ask for the model's size and start


def test_the_coordinator_cannot_reach_the_rows(tmp_path):
    with pytest.raises(fk.InputError, match="real sites keep theirs"):
        _ = Network.of(logistic_sites(), tmp_path).problem().clients
