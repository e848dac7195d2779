import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import fedkeel as fk
from fedkeel.methods import adam_step
from fedkeel.methods.curvature_step import Pace
from fedkeel.methods.local_optimizers import stages
from fedkeel.methods.noisy_guard import NoisyGuard
from fedkeel.methods.settling import Settling
from fedkeel.methods.whitening import BLOCK, MOST_EXCESS, MOST_GAIN, TRUST, whiten

LOCAL = {"batch_size": 16, "local_steps": 40}


def scores(params, images):
    return jax.nn.relu(images @ params[0] + params[1]) @ params[2]


def cross_entropy(params, batch):
    return -(jax.nn.log_softmax(scores(params, batch[0])) * jax.nn.one_hot(batch[1], 10)).sum(axis=1).mean()


@pytest.fixture(scope="module")
def digits():
    images, labels = load_digits(return_X_y=True)
    clients = [(np.float32(images[part] / 16), labels[part]) for part in fk.partition(labels, 12, alpha=0.1)]
    generator = np.random.default_rng(0)
    start = [generator.uniform(-0.12, 0.12, shape).astype("f4") for shape in [(64, 24), 24, (24, 10)]]
    return fk.Problem(cross_entropy, clients, start)


def test_auto_beats_a_step_grid_on_a_network_at_the_same_cost(digits):
    settings = {"rounds": 20, "eval_every": 20, "clients_per_round": 6, "stop_early": False}
    grid = [
        fk.run(digits, method, **settings) for method in fk.grid(fk.FedAvg, step=[0.01, 0.1, 0.3], **LOCAL)
    ]
    auto = fk.run(digits, fk.Auto(**LOCAL), **settings)
    assert auto.history.loss.iloc[-1] < min(result.history.loss.iloc[-1] for result in grid)
    assert auto.ledger.exchanges == 20
    assert auto.ledger.gradient_evaluations <= 1.15 * grid[0].ledger.gradient_evaluations


def test_a_trained_network_is_never_made_worse_and_is_improved_in_time(digits):
    rows = tuple(map(np.concatenate, zip(*digits.clients, strict=True)))
    pooled = fk.Problem(cross_entropy, [rows], digits.start.tree)
    warm = fk.run(pooled, fk.FedAvg(step=0.01, local_steps=150, local_optimizer="adam"), 1).params
    history = fk.run(digits, fk.Auto(**LOCAL), 25, warm).history
    assert history.gain_over_start.min() < 0
    assert history.loss.max() == history.loss[0] > 1.1 * history.loss.iloc[-1]


@pytest.mark.parametrize("per_round", [None, 3])
def test_the_pooled_answer_is_kept_as_it_is(per_round):
    problem, pooled = regression()
    result = fk.run(problem, fk.Auto(batch_size=8), 12, pooled, per_round, rest=0.5)
    assert result.rounds == 12
    np.testing.assert_array_equal(result.params, pooled)


def test_a_networks_steps_do_not_depend_on_the_scale_or_the_origin_of_its_loss(digits):
    moved = fk.Problem(lambda *both: 64 * cross_entropy(*both) - 90, digits.clients[:2], digits.start.tree)
    ours, expected = (
        fk.run(problem, fk.Auto(batch_size=16, local_steps=5), 1, eval_every=0, engine="eager").state.point
        for problem in (moved, digits.subset([0, 1]))
    )
    np.testing.assert_allclose(ours.flat(), expected.flat(), atol=1e-5)


def regression(scale=1.0, shift=0.0):
    generator = np.random.default_rng(1)
    designs = [generator.normal(generator.normal(size=3), 1, (rows, 3)) for rows in (40, 25, 90, 30, 60)]
    clients = [
        (x, x @ [1, -2, 3] + generator.normal(i, 1, len(x)) + shift * x[:, 0]) for i, x in enumerate(designs)
    ]
    pooled = np.linalg.lstsq(*map(np.concatenate, zip(*clients, strict=True)))[0]
    return fk.glm([(scale * x, scale * y) for x, y in clients], "gaussian"), pooled


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (1e3, 0), (1, 1e4)])
def test_sampled_exact_gradients_reach_the_pooled_answer_at_any_scale(scale, shift):
    problem, pooled = regression(scale, shift)
    result = fk.run(problem, fk.Auto(), 200, clients_per_round=2, eval_every=0)
    np.testing.assert_allclose(result.params, pooled, atol=1e-4 * np.abs(pooled).max())


def test_minibatches_settle_near_the_pooled_answer():
    problem, pooled = regression()
    np.testing.assert_allclose(
        fk.run(problem, fk.Auto(batch_size=8), 150, eval_every=0).params, pooled, atol=0.03
    )


def test_small_batches_leave_no_bias_in_a_logistic_fit():
    generator = np.random.default_rng(0)
    design = generator.normal(size=(800, 10))
    y = 1.0 * (generator.random(800) < 1 / (1 + np.exp(-design.sum(axis=1) / 3)))
    pooled = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10).fit(design, y).coef_[0]
    problem = fk.glm(list(zip(np.split(design, 4), np.split(y, 4), strict=True)))
    result = fk.run(problem, fk.Auto(batch_size=8), 150, eval_every=0)
    assert result.status == "budget"
    assert np.linalg.norm(result.params - pooled) < 0.02 * np.linalg.norm(pooled)


def test_a_loss_with_no_curvature_is_minimised():
    values = np.random.default_rng(0).normal(7, 2, 303)
    clients = [(part,) for part in np.split(np.sort(values), 3)]
    problem = fk.Problem(lambda x, batch: jnp.abs(x - batch[0]).mean(), clients, np.zeros(()))
    assert fk.run(problem, fk.Auto(batch_size=16), 100, eval_every=0).params == pytest.approx(
        np.median(values), abs=0.1
    )


@pytest.mark.parametrize("local_steps", [1, 7, 40])
def test_probes_and_checks_are_charged_and_probes_add_under_a_tenth(local_steps):
    problem, _ = regression()
    history = fk.run(
        problem, fk.Auto(batch_size=8, local_steps=local_steps), 40, engine="eager", eval_every=0
    ).history
    batches = 40 * local_steps + 3 * history.batch_loss.count()
    checked = 2 * problem.rows.sum() * history.gain_over_start.count()
    assert (
        history.gradient_evaluations.iloc[-1] - checked == 5 * 8 * batches <= 1.1 * 5 * 8 * 40 * local_steps
    )
    assert history.gain_over_start.count() <= 4  # a start that knows nothing is soon left behind


def test_only_sampled_clients_are_ever_asked():
    problem, _ = regression()
    ledger = fk.run(problem, fk.Auto(batch_size=8), 1, clients_per_round=2, engine="eager").ledger
    assert (ledger.exchanges, ledger.gradient_evaluations) == (1, 2 * 8 * 43)


def test_a_round_that_leaves_the_loss_s_domain_is_undone():
    def barrier(x, batch):
        return (x * batch[0] - jnp.sqrt(x)).mean()

    problem = fk.Problem(barrier, [(np.full(4, 3.0),), (np.full(4, 7.0),)], np.ones(()))
    result = fk.run(problem, fk.Auto(batch_size=4), 80, eval_every=0)
    assert not result.history.accepted[1:].all()
    assert result.params == pytest.approx(0.01, rel=0.02)


def test_a_site_that_is_never_finite_ends_the_run_by_name():
    problem = fk.Problem(
        lambda x, b: (x * jnp.log(b[0])).mean(), {"a": (np.ones(2),), "b": (-np.ones(2),)}, np.ones(())
    )
    result = fk.run(problem, fk.Auto(batch_size=2), 30, eval_every=0)
    assert result.status == "diverged"
    assert "site b" in result.message


def verdicts(losses):
    guard, accepted = NoisyGuard(), []
    for loss in losses:
        guard, verdict = guard.judge(loss)
        accepted.append(verdict)
    return np.array(accepted), guard


def test_the_guard_passes_noise_and_rejects_a_jump_or_a_slow_climb():
    noise = 1 + 0.05 * np.random.default_rng(0).normal(size=200)
    assert verdicts(noise)[0].mean() > 0.98
    accepted, guard = verdicts([*noise[:50], 2])
    assert (accepted[-1], guard.gain) == (False, 0.5)
    assert not verdicts([*noise[:50], *1.03 ** np.arange(30)])[0].all()


def test_steps_shrink_when_the_model_circles_and_not_when_it_travels():
    def gain(moves):
        settling = Settling(fk.Vector.of(np.zeros(1)))
        for rounds, move in enumerate(moves):
            settling = settling.after(fk.Vector.of(np.full(1, move)), rounds)
        return settling.gain

    assert (gain([1.0, -1.0] * 6), gain([1.0] * 12)) == (0.25, 1)


def whitened(update, weights):
    return whiten(fk.Vector.of(update), fk.Vector.of(weights)).tree


@given(rows=st.integers(2, 9), columns=st.integers(2, 9), weight=st.sampled_from([0.0, 0.1, 100.0]))
def test_whitening_keeps_the_directions_and_raises_singular_values_to_a_limit(rows, columns, weight):
    left, _, right = np.linalg.svd(
        np.random.default_rng(rows).normal(size=(rows, columns)), full_matrices=False
    )
    values = np.geomspace(1, 1e-4, len(right))
    update, weights = left * values @ right, np.full((rows, columns), weight)
    limit, floored = (
        TRUST * np.linalg.norm(weights + update) / len(values) ** 0.5,
        np.hypot(values, 1 / MOST_GAIN),
    )
    levels = np.maximum(min(1, limit), np.minimum(np.clip(floored**-0.5, 1, MOST_EXCESS), limit / 2))
    expected = np.maximum(values, levels * values / floored)
    np.testing.assert_allclose(whitened(update, weights), left * expected @ right, atol=1e-8)


def test_a_kernel_is_whitened_alike_in_torch_s_layout_and_in_flax_s():
    kernel = np.random.default_rng(0).normal(size=(8, 4, 3, 3))
    as_flax = kernel.transpose(2, 3, 1, 0)
    np.testing.assert_allclose(
        whitened(kernel, 9 * kernel).transpose(2, 3, 1, 0), whitened(as_flax, 9 * as_flax)
    )


def test_whitening_leaves_vectors_and_zeros_and_takes_large_matrices_in_blocks():
    update = [np.arange(3.0), np.zeros((2, 2)), np.eye(BLOCK + 2, dtype="f4")]
    for new, old in zip(whitened(update, update), update, strict=True):
        np.testing.assert_allclose(new, old, atol=1e-6, strict=True)


def test_a_few_large_gradients_slow_the_other_weights_only_once_the_run_has_gained():
    gradient = fk.Vector.of(np.array([10.0, *[0.2] * 99]))

    def first_move(gained):
        (adam,) = stages(gradient, **adam_step.terms(Pace(1, 1, gained=gained)))
        return adam.update(gradient, adam.init(gradient), gradient)[0].tree[-1]

    mean_square = (100 + 99 * 0.04) / 100
    assert first_move(gained=1) == pytest.approx(0.2 / (0.04 + mean_square) ** 0.5)
    assert first_move(gained=0) > 4 * first_move(gained=1)
