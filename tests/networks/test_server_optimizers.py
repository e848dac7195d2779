from fractions import Fraction

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedkeel as fk

CURVATURE, SLOPE = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([1.0, -3.0])
BOWL = fk.quadratic([CURVATURE], [SLOPE])
ENGINES = pytest.mark.parametrize("engine", ["eager", "compiled"])


def constant_gradient(value):
    return fk.quadratic([[[0]]], [[value]])


def iterates(problem, method, rounds, engine="eager", **settings):
    result = fk.run(problem, method, rounds, keep_iterates=True, engine=engine, stop_early=False, **settings)
    return np.array(result.iterates[1:])


@ENGINES
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (fk.FedAdam, [0.099010, 0.232749]),
        (fk.FedYogi, [0.099010, 0.232417]),
        (fk.FedAdagrad, [0.01 / 1.001, 0.01 / 1.001 + 0.019 / (2**0.5 + 0.001)]),
    ],
)
def test_adaptive_servers_square_the_change_and_correct_no_bias(kind, expected, engine):
    method = kind(step=1.0, server_step=0.1, tau=0.001)
    np.testing.assert_allclose(
        iterates(constant_gradient(-1), method, 2, engine).ravel(), expected, atol=1e-6
    )


def test_fedavgm_is_sgd_with_momentum_on_the_server():
    local = {"step": 0.1, "local_steps": 3}
    named = fk.FedAvgM(**local, server_step=0.5, server_momentum=0.8)
    composed = fk.FedAvg(**local, server_optimizer=optax.sgd(0.5, momentum=0.8))
    np.testing.assert_allclose(iterates(BOWL, named, 6), iterates(BOWL, composed, 6), rtol=1e-12)


@ENGINES
def test_an_optax_server_with_one_local_step_is_that_optimiser(engine):
    optimizer, x = optax.adamw(0.05, weight_decay=0.1), np.zeros(2, np.float32)
    state = optimizer.init(x)
    for _ in range(5):
        update, state = optimizer.update(CURVATURE @ x + SLOPE, state, x)
        x = x + update
    method = fk.FedAvg(step=1.0, server_optimizer=optimizer)
    np.testing.assert_allclose(iterates(BOWL, method, 5, engine)[-1], x, rtol=1e-4)


def test_a_named_optimiser_composes_with_scaffold():
    adam = fk.FedAdam(step=0.1, local_steps=2)
    scaffold = fk.Scaffold(
        step=0.1, local_steps=2, server_step=adam.server_step, server_optimizer=adam.optimizer
    )
    np.testing.assert_allclose(iterates(BOWL, scaffold, 4), iterates(BOWL, adam, 4))


def test_fedadam_at_rest_is_momentum_with_the_step_server_step_over_tau():
    method = fk.FedAdam(step=0.1, server_step=0.02, tau=0.01, beta1=0.5)
    gain = 0.02 / 0.01 * (1 - 0.5) * 0.1
    radius = max(abs(np.roots([1, -(1.5 - gain), 0.5])))
    assert fk.stability(fk.quadratic([[[1.0]]]), method).radius == pytest.approx(radius, rel=1e-4)


@ENGINES
def test_local_momentum_decay_and_clipping_are_those_of_torch(engine):
    torch = pytest.importorskip("torch")
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    for round_ in range(3):
        optimizer = torch.optim.SGD([x], lr=0.1 / (1 + round_), momentum=0.9, weight_decay=0.05)
        for _ in range(4):
            x.grad = torch.tensor(CURVATURE @ x.detach().numpy() + SLOPE)
            torch.nn.utils.clip_grad_norm_([x], 2.5)
            optimizer.step()
    method = fk.FedAvg(step=lambda r: 0.1 / (1 + r), local_steps=4, momentum=0.9, weight_decay=0.05, clip=2.5)
    np.testing.assert_allclose(iterates(BOWL, method, 3, engine, start=[1, 1])[-1], x.detach(), rtol=1e-5)


@ENGINES
def test_an_optax_schedule_is_followed_round_by_round(engine):
    method = fk.FedAvg(step=optax.linear_schedule(0.4, 0.1, 3), local_steps=2)
    path = iterates(constant_gradient(-1), method, 5, engine).ravel()
    np.testing.assert_allclose(np.diff(path, prepend=0), [0.8, 0.6, 0.4, 0.2, 0.2], rtol=1e-6)


@ENGINES
def test_the_path_control_is_the_gradient_under_local_momentum(engine):
    result = fk.run(
        constant_gradient(1), fk.Scaffold(step=0.1, local_steps=2, momentum=0.9), 1, engine=engine
    )
    assert result.params == pytest.approx(-0.29)
    assert result.state.control.tree == pytest.approx(1)


def unequal(rows=(2, 6), targets=(0, 1)):
    """Losses (x − target)²/2, with one local step per row."""
    return fk.glm(
        [(np.ones((n, 1), int), np.full(n, t)) for n, t in zip(rows, targets, strict=True)], "gaussian"
    )


@given(
    rows=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    term=st.sampled_from([{}, {"momentum": Fraction(9, 10)}, {"mu": Fraction(1, 2)}, {"mu": 0}]),
)
def test_fednova_divides_each_change_by_the_factors_that_its_gradients_have_in_it(rows, term):
    step, momentum, mu = Fraction(1, 10), term.get("momentum", 0), term.get("mu", 0)

    def walk(gradient, steps):
        y = velocity = 0
        for _ in range(steps):
            velocity = momentum * velocity + gradient(y) + mu * y
            y -= step * velocity
        return y

    shares = np.array([Fraction(n, sum(rows)) for n in rows])
    changes = np.array([walk(lambda y, t=t: y - t, n) for n, t in zip(rows, (-3, 1), strict=True)])
    work = np.array([walk(lambda _: -1 / step, n) for n in rows])
    expected = shares @ (rows if mu else work) * (shares @ (changes / work))
    method = fk.FedNova(step=step, local_epochs=1, batch_size=1, **term)
    assert fk.run(unequal(rows, (-3, 1)), method, 1, engine="exact").params[0] == expected


def test_fednova_removes_the_pull_of_the_client_that_takes_more_steps():
    settings = {"step": 0.01, "local_epochs": 1, "batch_size": 1}
    nova, plain = (fk.run(unequal(), kind(**settings), 400).params[0] for kind in (fk.FedNova, fk.FedAvg))
    assert nova == pytest.approx(0.75, abs=0.005)
    assert plain == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (fk.FedAdam, {"beta2": 1}),
        (fk.FedYogi, {"tau": 0}),
        (fk.FedAdagrad, {"beta1": -0.1}),
        (fk.FedAvgM, {"server_momentum": 1}),
        (fk.FedAvgM, {"server_optimizer": optax.sgd(1)}),
        (fk.FedNova, {"mu": 0.1, "momentum": 0.5}),
    ],
)
def test_a_bad_setting_is_refused_by_name(kind, settings):
    with pytest.raises(fk.InputError, match=next(iter(settings))):
        kind(step=0.1, **settings)
