"""Private training in a simulation: its accounting, what it states, and what it refuses."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fedkeel as fk
from fedkeel.privacy.accounting import epsilon_of
from fedkeel.privacy.sampled import GRID, SecretDraws, SeededDraws, calibrated, from_grid

PRIVACY = fk.Privacy(epsilon=3, delta=1e-5)
TRUTH = np.array([1.0, -1.0, 0.5, -3.0], "f4")


def logistic(weights, batch):
    scores = batch[0] @ weights
    return (jax.nn.softplus(scores) - batch[1] * scores).mean()


def sites(count=4, rows=3000, loss=logistic, **keywords):
    """About one row in ten has the outcome."""
    generator = np.random.default_rng(0)
    x = np.concatenate([generator.normal(size=(count, rows, 3)), np.ones((count, rows, 1))], 2).astype("f4")
    y = (generator.random((count, rows)) < 1 / (1 + np.exp(-x @ TRUTH))).astype("f4")
    return fk.Problem(loss, list(zip(x, y, strict=True)), np.zeros(4, "f4"), **keywords)


@pytest.fixture(scope="module")
def problem():
    return sites()


def delta_by_fourier(noise, steps, rate, epsilon):
    """E (1 − exp(ε − L))₊, with the sampled Gaussian's privacy loss L convolved on a grid."""
    x, width, cells = np.linspace(-12 * noise, 1 + 12 * noise, 400_001), 2e-4, 2**18
    without = stats.norm.pdf(x, 0, noise)
    with_row = (1 - rate) * without + rate * stats.norm.pdf(x, 1, noise)
    deltas = []
    for p, q in [(with_row, without), (without, with_row)]:
        cell, part = np.divmod(np.log(p / q) / width, 1)
        one = sum(
            np.bincount((cell.astype(int) + up) % cells, p / p.sum() * share, cells)
            for up, share in [(0, 1 - part), (1, part)]
        )
        losses = np.fft.fftfreq(cells) * cells * width
        deltas.append(np.fft.irfft(np.fft.rfft(one) ** steps) @ np.maximum(1 - np.exp(epsilon - losses), 0))
    return max(deltas)


@pytest.mark.parametrize(
    ("epsilon", "rounds", "rate"), [(3, 1000, None), (1, 100, None), (8, 500, 0.01), (8, 4, None)]
)
def test_the_noise_is_the_least_that_an_independent_accountant_allows(epsilon, rounds, rate):
    mechanism = calibrated(fk.Privacy(epsilon=epsilon, delta=1e-5), rounds, rate)
    assert epsilon_of([mechanism], 1e-5) <= epsilon
    assert delta_by_fourier(*mechanism, epsilon) <= 1.001e-5 < delta_by_fourier(*mechanism, 0.99 * epsilon)


def test_noise_is_gaussian_and_samples_are_poisson_from_a_secret_and_from_a_seed():
    for draws in (SecretDraws(), SeededDraws(0)):
        noise = from_grid(draws.noised(np.full(200_001, 5.0), 2.0)) - 5
        assert stats.kstest(noise / 2, "norm").pvalue > 1e-8
        assert abs(np.corrcoef(noise[:100_000] ** 2, noise[100_001:] ** 2)[0, 1]) < 0.02
        taken = np.zeros((2000, 50))
        for line in taken:
            line[draws.sample(50, 0.2)] = 1
        assert np.abs(taken.mean(0) - 0.2).max() < 0.06
        assert taken.sum(1).var() == pytest.approx(50 * 0.2 * 0.8, rel=0.2)
    assert not (from_grid(SecretDraws().noised(np.full(9, math.pi), 1.0)) % GRID).any()
    assert SecretDraws().normal(4).tolist() != SecretDraws().normal(4).tolist()


def test_an_untuned_run_finds_the_model_of_a_rare_outcome_and_states_its_privacy(problem):
    result = fk.run(problem, privacy=PRIVACY, rounds=200, validation=problem.clients[0], eval_every=100)
    np.testing.assert_allclose(result.params, TRUTH, atol=0.2)
    assert 2.99 < result.epsilon <= 3
    assert (result.privacy.delta, result.privacy.unit, result.privacy.seeded) == (1e-5, "row", True)
    assert "seed" in str(result.privacy)
    assert "held-out rows" in str(result.privacy)
    assert result.history["loss"].isna().all()
    assert result.ledger.gradient_evaluations == 0
    assert result.history["validation_loss"].count() == 3


@pytest.mark.parametrize("scale", [0.2, 1e3])
def test_the_clip_follows_the_units_of_the_loss(scale):
    scaled = sites(loss=lambda weights, batch: scale * logistic(weights, batch))
    np.testing.assert_allclose(fk.run(scaled, privacy=PRIVACY, rounds=200).params, TRUTH, atol=0.25)


def test_a_network_on_few_rows_does_not_deny_a_rare_outcome():
    def scores(weights, x):
        return jax.nn.relu(x @ weights[0]) @ weights[1]

    few, generator = sites(1, 2000), np.random.default_rng(0)
    start = [generator.uniform(-1, 1, shape).astype("f4") / shape[0] ** 0.5 for shape in [(4, 100), (100,)]]
    (x, y), one = few.clients[0], jnp.ones(1)
    network = fk.Problem(lambda w, b: logistic(one, (scores(w, b[0])[:, None], b[1])), few.clients, start)
    risks = jax.nn.sigmoid(scores(fk.run(network, privacy=PRIVACY).params, x))
    assert risks.mean() > y.mean() / 2


@pytest.mark.parametrize("unit", ["row", "client"])
def test_with_no_gradient_the_model_takes_exactly_the_stated_noise(unit):
    flat = fk.Problem(
        lambda w, batch: 0 * (w.sum() * batch[0]).mean(), [(np.ones(300),)] * 8, np.zeros(20_000)
    )
    method = fk.PrivateSGD(step=1, clip=3, sampling_rate=0.5)
    result = fk.run(flat, method, rounds=1, privacy=fk.Privacy(epsilon=1, unit=unit))
    batch = 0.5 * (2400 if unit == "row" else 8)
    length = {"row": 0.995, "client": 0.5**0.5}[unit]  # the rest goes to the counts
    expected = result.privacy.noise_multiplier * 3 / length / batch
    assert result.params.std() == pytest.approx(expected, rel=0.08)


def test_a_seed_fixes_a_simulation_and_a_checkpoint_continues_it(problem, tmp_path):
    call = {"privacy": PRIVACY, "rounds": 8}

    def crash(row, params):
        if row["round"] == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fk.run(problem, **call, checkpoint=tmp_path, checkpoint_every=2, callback=crash)
    resumed = fk.run(problem, **call, checkpoint=tmp_path)
    assert resumed.resumed_from == 4
    np.testing.assert_array_equal(resumed.params, fk.run(problem, **call).params)
    assert (resumed.params != fk.run(problem, **call, seed=1).params).all()
    with pytest.raises(fk.InputError, match="another method"):
        fk.run(problem, privacy=PRIVACY, rounds=9, checkpoint=tmp_path)


@pytest.mark.parametrize("method", [None, fk.FedAvg(step=1, local_steps=3)])
def test_whole_clients_are_protected_in_a_simulation(method):
    privacy = fk.Privacy(epsilon=8, delta=1e-5, unit="client")
    result = fk.run(sites(200, 30), method, rounds=40, clients_per_round=30, privacy=privacy)
    assert (result.privacy.unit, result.privacy.sampling_rate) == ("client", 0.15)
    assert result.params @ TRUTH / np.linalg.norm(result.params) / np.linalg.norm(TRUTH) > 0.95


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tol": 1e-3}, "tol"),
        ({"secants": True}, "secants"),
        ({"dropout": 0.1}, "dropout"),
        ({"metrics": {"m": logistic}}, "score the training rows"),
        ({"clients_per_round": 2}, "clients_per_round"),
        ({"method": fk.FedAvg(step=0.1, local_steps=5)}, "FedAvg.* one gradient in each exchange"),
        ({"method": fk.Scaffold(step=0.1), "privacy": fk.Privacy(epsilon=1, unit="client")}, "Scaffold"),
        ({"method": fk.PrivateSGD(), "privacy": None}, "only in fk.run with privacy"),
        ({"privacy": 3}, "fk.Privacy"),
        ({"rounds": 0}, "rounds"),
    ],
)
def test_what_the_accounting_does_not_cover_is_refused_by_name(problem, keywords, words):
    with pytest.raises(fk.InputError, match=words):
        fk.run(problem, **{"privacy": PRIVACY, "rounds": 8} | keywords)


def test_a_loss_whose_rows_cannot_be_taken_alone_is_refused_with_its_cure():
    def centred(weights, batch):
        return logistic(weights, (batch[0] - batch[0].mean(0), batch[1])) + jnp.var(batch[0] @ weights)

    def counting(weights, batch, buffers):
        return logistic(weights, batch), buffers + batch[0].mean()

    for words, refused in {
        "not the mean of each row's own loss": sites(rows=20, loss=centred),
        "weights=": sites(rows=20, weights=[1, 2, 3, 4]),
        "GroupNorm": sites(rows=20, loss=counting, buffers=np.float32(0)),
        "fk.fit": fk.glm(sites(rows=20).clients),
    }.items():
        with pytest.raises(fk.InputError, match=words):
            fk.run(refused, privacy=PRIVACY, rounds=8)


def test_a_layer_that_breaks_the_guarantee_is_refused_and_its_cure_trains():
    torch = pytest.importorskip("torch")
    nn, weight = torch.nn, torch.tensor([1.0, 9.0])
    clients = [(x, y.astype(int)) for x, y in sites(2, 50).clients]

    def run(layer, loss=nn.functional.cross_entropy):
        module = nn.Sequential(nn.Linear(4, 6), layer, nn.Dropout(0.1), nn.Linear(6, 2))
        return fk.run(fk.from_torch(module, loss, clients, compile=False), privacy=PRIVACY, rounds=8)

    with pytest.raises(fk.InputError, match=r"layer 1 is a BatchNorm1d.*GroupNorm"):
        run(nn.BatchNorm1d(6, track_running_stats=False))
    with pytest.raises(fk.InputError, match="class weights"):
        run(nn.Tanh(), nn.CrossEntropyLoss(weight))
    run(nn.GroupNorm(2, 6), lambda *pair: nn.functional.cross_entropy(*pair, weight, reduction="none").mean())
    assert not run(nn.BatchNorm1d(6).eval()).module[1].running_mean.any()
