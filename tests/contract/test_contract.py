"""What every method must do on every engine."""

import dataclasses
from dataclasses import dataclass
from fractions import Fraction as F
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import pytest
from contract.network import NetworkEngine

import fedkeel as fk
from fedkeel.engines.choice import connect

STEP = F(1, 16)


class Reply(NamedTuple):
    end: Annotated[fk.Vector, fk.MEAN]
    ends: Annotated[fk.Vector, fk.EACH]
    rows: Annotated[Any, fk.TOTAL]
    fewest: Annotated[Any, fk.MIN]


@dataclass(frozen=True)
class UsersMethod(fk.Method):
    """Gradient steps from the last client's view of the mean, written with public names only."""

    step: float

    def client(self, site, memory, x):
        _, y = site.loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] - self.step * site.gradient(c[1])), (0, x)
        )
        return Reply(y, y, site.rows, site.rows), None

    def round(self, clients, state):
        reply = clients.exchange(self.client, state.model)
        last = reply.ends.map(lambda leaf: leaf[-1])
        return fk.State((9 * reply.end + last) / 10), {"rows": reply.rows, "fewest": reply.fewest}


@dataclass(frozen=True)
class BranchingMethod(UsersMethod):
    """It branches on values in both functions, and does not say so."""

    def client(self, site, memory, x):
        return super().client(site, memory, x if site.loss(x) > 0 else 2 * x)

    def round(self, clients, state):
        return super().round(clients, state if state.model.norm() < 100 else fk.State(state.model.zeros()))


# Methods whose fixed point is the pooled minimiser.
UNBIASED = [
    fk.GradientDescent(step=STEP),
    fk.Scaffold(step=STEP, local_steps=3, server_step=F(3, 2)),
    fk.Scaffold(step=STEP, local_steps=3, controls="lagged"),
    fk.Scaffold(step=STEP, local_steps=3, controls="fresh", momentum=F(1, 2)),
    fk.ClientSelection(step=STEP, local_steps=3),
    fk.TriggeredScaffold(step=STEP, local_steps=8),
    fk.Newton(),
    fk.LBFGS(),
    fk.Auto(),
]
METHODS = [
    *UNBIASED,
    fk.MinibatchSGD(step=STEP, batch_size=4),
    fk.FedAvg(step=STEP, local_steps=3, batch_size=4),
    fk.FedProx(step=STEP, local_epochs=2, batch_size=4, mu=F(1, 2)),
    fk.Scaffold(step=STEP, local_epochs=1, batch_size=4, controls="lagged", control_batch_size=6),
    fk.FedNova(step=STEP, local_epochs=1, batch_size=4),
    fk.FedAvgM(step=STEP, local_steps=2),
    fk.FedAdam(step=STEP, local_steps=2, server_step=0.1),
    fk.FedYogi(step=STEP, local_steps=2, server_step=0.1),
    fk.FedAdagrad(step=STEP, local_steps=2, server_step=0.1),
    fk.Auto(batch_size=4, local_steps=5),
    fk.Ditto(step=STEP, local_steps=2, batch_size=4, mu=F(1, 2)),
    fk.FedMedian(step=STEP, local_steps=2),
    fk.FedTrimmedMean(step=STEP, local_steps=2, trim=0.25),
    UsersMethod(STEP),
]
RNG = np.random.default_rng(3)
CLIENTS = [
    (RNG.integers(-2, 3, (n, 3)) * F(1), RNG.integers(-5, 5, n) + 3 * i) for i, n in enumerate([9, 1, 14, 3])
]
PROBLEM = fk.glm(CLIENTS, "gaussian")
MINIMISER = np.linalg.lstsq(*(np.concatenate(part).astype(float) for part in zip(*CLIENTS, strict=True)))[0]


def every(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.label)


def samples(method):
    if isinstance(method, fk.ClientSelection):
        return False
    return not method.adaptive or getattr(method, "batch_size", None) is not None


def run(method, engine, rounds=3, **settings):
    return fk.run(PROBLEM, method, rounds, engine=engine, stop_early=False, **settings)


def assert_same_run(result, reference):
    np.testing.assert_allclose(result.params.astype(float), reference.params, rtol=1e-8)
    assert result.ledger == reference.ledger
    ours, theirs = (
        r.history[["loss", "exchanges", "bytes_up", "gradient_evaluations"]] for r in (result, reference)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-8)


def test_every_public_method_is_under_contract():
    public = {
        kind
        for name in fk.__all__
        if isinstance(kind := getattr(fk, name), type) and issubclass(kind, fk.Method)
    }
    private = fk.PrivateSGD  # which runs on its own engine only; tests/privacy holds its contract
    assert public - {type(method) for method in METHODS} == {fk.Method, fk.LocalMethod, private}


@every(METHODS)
def test_all_engines_give_the_same_iterates_and_the_same_bill(method):
    # Adaptive methods solve this small problem at once; after that, rounding decides what they do.
    rounds = 1 if method.adaptive and not samples(method) else 3
    for cohort in [None, 2] if samples(method) else [None]:
        reference = run(method, "eager", rounds, clients_per_round=cohort)
        for engine in ["compiled", NetworkEngine]:
            assert_same_run(run(method, engine, rounds, clients_per_round=cohort), reference)
        if method.rational:
            exact = run(method, "exact", rounds, clients_per_round=cohort)
            assert all(isinstance(value, F) for value in exact.params)
            assert_same_run(exact, reference)


@every(UNBIASED)
def test_an_unbiased_method_reaches_the_pooled_least_squares(method):
    np.testing.assert_allclose(run(method, "compiled", 400).params, MINIMISER, atol=1e-7)


@every(METHODS)
def test_a_method_is_a_frozen_value_and_one_seed_gives_one_result(method):
    first, _, again = (run(method, "compiled", seed=seed) for seed in (1, 2, 1))
    assert np.array_equal(first.params, again.params)
    assert first.history.equals(again.history)
    with pytest.raises(dataclasses.FrozenInstanceError):
        method.step = 1


@every(METHODS)
@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_a_checkpoint_continues_bit_for_bit(method, engine, tmp_path):
    settings = {
        "clients_per_round": 2 if samples(method) and engine == "eager" else None,
        "keep_iterates": True,
    }
    unbroken, saved = (
        run(method, engine, 6, **settings),
        run(method, engine, 3, checkpoint=tmp_path, **settings),
    )
    resumed = run(method, engine, 6, checkpoint=tmp_path, **settings)
    assert resumed.resumed_from == saved.rounds
    assert np.array_equal(resumed.iterates, unbroken.iterates)
    assert np.array_equal(resumed.average, unbroken.average)
    assert resumed.history.equals(unbroken.history)
    assert resumed.status == unbroken.status


@pytest.mark.parametrize("engine", ["compiled", "eager", NetworkEngine])
def test_a_discarded_exchange_leaves_the_clients_memory_as_it_was(engine):
    clients = connect(PROBLEM, fk.Scaffold(step=0.1), engine)
    client, x = clients.method.client_control, PROBLEM.start
    with jax.enable_x64():
        clients.exchange(client, x)
        clients.exchange(client, x + 1)
        clients.discard()
        assert not clients.exchange(client, x).control_change.tree.any()
    assert clients.ledger.exchanges == 3


def test_each_reduction_is_what_it_says():
    history = run(UsersMethod(STEP), "compiled").history
    assert (history.rows[1], history.fewest[1]) == (27, 1)


def test_a_method_that_cannot_be_traced_still_runs():
    result = run(BranchingMethod(0.0625), None)
    assert result.engine == "eager"
    np.testing.assert_allclose(result.params, run(UsersMethod(STEP), "compiled").params)
