import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedkeel as fk


def sites(*values):
    """Sites of 10 and 30 rows, each row holding the site's (mean, variance, count)."""
    return [(np.tile(np.float32(value), (rows, 1)),) for rows, value in zip((10, 30), values, strict=True)]


def reporting(params, batch, buffers, training):
    """Each site's buffers become what its rows say. The gradient is the running mean that it was sent."""
    mean, variance, count = batch[0][0]
    loss = params.sum() * buffers["mean"]
    return (loss, {"mean": mean, "variance": variance, "count": count.astype(int)}) if training else loss


def problem_of(*values, variance=1.0):
    buffers = {"mean": np.float32(0), "variance": np.float32(variance), "count": np.int64(0)}
    return fk.Problem(reporting, sites(*values), np.zeros(1, np.float32), buffers=buffers)


@pytest.mark.parametrize(
    "method", [fk.FedAvg(step=1.0), fk.GradientDescent(step=1.0)], ids=["local", "gradient"]
)
def test_statistics_are_averaged_and_counters_take_the_maximum(method):
    result = fk.run(problem_of((0, 1, 3), (4, 5, 8)), method, rounds=2)
    assert result.buffers == {"mean": 3, "variance": 4, "count": 8}
    assert (result.buffers["count"].dtype, result.buffers["count"].shape) == (np.int64, ())
    assert result.params == pytest.approx(-3)  # so every site had the mean 3 in the second round


@pytest.mark.parametrize(
    "method",
    [
        fk.FedAdam(step=0.1, server_step=0.1),
        fk.FedProx(step=0.1, mu=5.0),
        fk.Scaffold(step=0.1, weight_decay=1.0),
    ],
    ids=lambda method: method.label,
)
def test_no_optimiser_or_control_touches_the_buffers(method):
    result = fk.run(problem_of((1, 0.01, 1), (1, 0.01, 1), variance=0.05), method, rounds=2)
    assert result.buffers["variance"] == pytest.approx(0.01)


def test_a_frozen_layer_stays_equal_and_is_not_sent_under_fedadam():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4).requires_grad_(False), torch.nn.Linear(4, 1))
    clients = [(torch.randn(rows, 3), torch.randn(rows, 1)) for rows in (10, 30)]
    problem = fk.from_torch(module, torch.nn.MSELoss(), clients, compile=False)
    result = fk.run(problem, fk.FedAdam(step=0.1, weight_decay=0.1), rounds=2)
    assert torch.equal(result.module[0].weight, module[0].weight)
    assert not torch.equal(result.module[1].weight, module[1].weight)
    assert result.ledger.bytes_down == 2 * 2 * 5 * 4


def noisy(params, batch, key, training):
    return params @ jax.random.normal(key, params.shape) if training else (params**2).sum()


def test_every_step_client_and_round_draws_anew_and_one_seed_gives_one_result():
    problem, method = (
        fk.Problem(noisy, [(np.ones(4),)] * 2, np.zeros(4000)),
        fk.FedAvg(step=1.0, local_steps=3),
    )
    first, again, other = (fk.run(problem, method, rounds=2, seed=seed) for seed in (1, 1, 2))
    assert first.params.var() == pytest.approx(2 * 3 / 2, rel=0.1)  # rounds × steps / clients
    assert np.array_equal(first.params, again.params)
    assert abs(np.corrcoef(first.params, other.params)[0, 1]) < 0.1
    assert first.history.loss.iloc[-1] == pytest.approx((first.params**2).sum())
    assert "batch_loss" in fk.run(problem, rounds=1).history  # Auto knows that this loss is random


def test_a_run_with_buffers_and_a_key_resumes_bit_for_bit(tmp_path):
    def loss(params, batch, buffers, key):
        value = ((params - batch[0] - buffers[0] + jax.random.normal(key)) ** 2).mean()
        return value, [0.9 * buffers[0] + 0.1 * batch[0].mean(), buffers[1] + 1]

    problem = fk.Problem(loss, [(np.arange(9.0),), (np.ones(5),)], np.zeros(()), buffers=[0.0, 0])
    method = fk.Auto(batch_size=4, local_steps=20)
    whole = fk.run(problem, method, rounds=5)
    fk.run(problem, method, rounds=3, checkpoint=tmp_path)
    resumed = fk.run(problem, method, rounds=5, checkpoint=tmp_path)
    assert resumed.resumed_from == 3
    assert (resumed.params, resumed.buffers) == (whole.params, whole.buffers)


def test_a_loss_declared_to_couple_rows_sees_each_client_whole():
    def largest_pull(params, batch):
        """Alike on any few rows, so that no trial would find the coupling."""
        return params * (batch[0].max() if len(batch[0]) > 100 else batch[0].mean())

    clients = [(np.arange(300.0),), (np.arange(200.0),)]
    problem = fk.Problem(largest_pull, clients, np.zeros(()), couples_rows=True)
    assert fk.run(problem, fk.GradientDescent(step=1.0), 1).params == pytest.approx(-(0.6 * 299 + 0.4 * 199))


@pytest.mark.parametrize(
    ("loss", "buffers", "message"),
    [
        (lambda params, batch: params.sum(), [0.0], "must take them"),
        (lambda params, batch, buffers: params.sum(), [0.0], "new_buffers"),
        (lambda params, batch, buffers: (params.sum(), [jnp.ones(2)]), [0.0], "new_buffers"),
        (lambda params, batch, buffers: (params.sum(), buffers), {"rng": jax.random.key(0)}, "called key"),
        (lambda params, batch, training: params.sum() if training else params, None, "one number"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused_before_any_work(loss, buffers, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Problem(loss, [(np.ones(3),)], np.zeros(2), buffers=buffers)


def test_a_method_keeps_the_arrays_that_it_starts_its_local_steps_from():
    class Clipped(fk.FedAvg):
        def client(self, site, memory, x, step):
            return super().client(site, memory, x.map(lambda leaf: jnp.clip(leaf, -5, 5)), step)

    def loss(w, batch, key):
        return jnp.mean((w - batch[0]) ** 2) / 2

    problem = fk.Problem(loss, [(np.ones((9, 1)),)], np.zeros(1))
    result = fk.run(problem, Clipped(step=0.5, local_steps=2, batch_size=4), rounds=1)
    np.testing.assert_allclose(result.params, [0.75])
