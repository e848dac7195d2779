import functools
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn.linear_model import LogisticRegression

import fedkeel as fk
from fedkeel import randomness
from fedkeel.engines import compiled as compiled_engine
from fedkeel.engines import store
from fedkeel.engines.choice import connect


def sites(sizes, seed=0, columns=3):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(n, columns)) + i % 3, rng.integers(2, size=n)) for i, n in enumerate(sizes)]


def logistic(w, batch):
    logits = batch[0] @ w["w"]
    return jnp.mean(jnp.logaddexp(0, logits) - batch[1] * logits)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_newton_finds_scikit_learns_pooled_fit(form):
    clients = sites([1, 7, 50, 300])
    x, y = map(np.concatenate, zip(*clients, strict=True))
    pooled = LogisticRegression(
        C=1 / (0.01 * len(y)), fit_intercept=False, solver="newton-cholesky", tol=1e-14
    )
    result = fk.run(fk.glm([(form(x), y) for x, y in clients], l2=0.01), fk.Newton())
    assert result.status == "converged"
    np.testing.assert_allclose(result.params, pooled.fit(x, y).coef_[0], atol=1e-9)


def test_newton_ends_where_the_minimiser_is_zero():
    roots = np.random.default_rng(0).normal(size=(3, 20, 20))
    result = fk.run(fk.quadratic(roots @ roots.transpose(0, 2, 1)), fk.Newton(), 5, start=np.ones(20))
    assert result.status == "converged"
    assert np.abs(result.params).max() < 1e-20


def test_newton_cuts_a_step_that_would_overshoot():
    problem = fk.Problem(lambda x, b: jnp.mean(jnp.sqrt(1 + (x - b[0]) ** 2)), [(np.ones(2),)], 6.0)
    result = fk.run(problem, fk.Newton())
    assert result.params == pytest.approx(1)
    assert result.history.loss.is_monotonic_decreasing


@pytest.mark.parametrize("sizes", [[1], [1, 2, 40, 41, 90_000], list(range(1, 400, 3))], ids=len)
def test_ragged_clients_give_the_gradient_of_the_pooled_rows(sizes):
    clients = sites(sizes)
    x, y = map(np.concatenate, zip(*clients, strict=True))
    start = np.array([0.1, -0.2, 0.3])
    result = fk.run(fk.Problem(logistic, clients, {"w": start}), fk.FedAvg(step=1), rounds=1)
    np.testing.assert_allclose(result.params["w"], start - x.T @ (1 / (1 + np.exp(-x @ start)) - y) / len(y))
    assert result.history.loss[0] == pytest.approx(np.mean(np.logaddexp(0, x @ start) - y * (x @ start)))
    assert result.ledger.gradient_evaluations == len(y)


def test_padding_never_changes_a_loss_that_couples_rows():
    clients = [(np.array([1.0, 2, 6]),), (np.array([3.0, 5]),)]
    problem = fk.Problem(lambda x, batch: x * jnp.var(batch[0]), clients, 0.0)
    assert fk.run(problem, fk.FedAvg(step=1), rounds=1).params == pytest.approx(-(0.6 * 14 / 3 + 0.4 * 1))


def test_padding_brings_no_nan_into_a_logarithm():
    problem = fk.Problem(lambda x, b: x * jnp.log(b[0]).mean(), [(np.full(n, np.e),) for n in (1, 9)], 0.0)
    assert fk.run(problem, fk.FedAvg(step=1, batch_size=4), rounds=1).params == pytest.approx(-1)


@pytest.mark.parametrize("clients_per_round", [None, 5])
def test_clients_on_threads_match_the_eager_engine(clients_per_round):
    problem = fk.glm(sites([30, 40, 7, 40, 3, 60, 33], columns=40_000))
    method = fk.Scaffold(step=1e-4, local_steps=4, batch_size=8)
    assert connect(problem, method, "compiled").schedule.shapes[0].turns > 1
    compiled, eager = (
        fk.run(problem, method, 3, None, clients_per_round, engine=e) for e in ("compiled", "eager")
    )
    np.testing.assert_allclose(compiled.params, eager.params, atol=1e-14)
    assert compiled.ledger == eager.ledger


@pytest.mark.parametrize("clients_per_round", [None, 2])
def test_a_large_model_with_a_call_for_each_client_matches_the_eager_engine_and_resumes(
    clients_per_round, monkeypatch, tmp_path
):
    monkeypatch.setattr(compiled_engine, "LARGE_MEMORY", 3)
    problem, method = fk.glm(sites([30, 9, 14, 21])), fk.Scaffold(step=0.1, local_steps=3, batch_size=8)
    run = functools.partial(fk.run, problem, method, clients_per_round=clients_per_round)
    assert connect(problem, method, "compiled").call_each
    run(2, checkpoint=tmp_path)
    resumed, eager = run(5, checkpoint=tmp_path), run(5, engine="eager")
    assert (resumed.engine, resumed.resumed_from) == ("compiled", 2)
    np.testing.assert_allclose(resumed.params, eager.params, atol=1e-14)
    assert resumed.ledger == eager.ledger


def test_a_large_population_is_not_copied_and_only_participants_hold_state(monkeypatch):
    monkeypatch.setattr(store, "STREAMED_BYTES", 2000)
    problem, method = fk.glm(sites([4, 5, 6] * 100)), fk.Scaffold(step=0.1, local_steps=2, batch_size=2)
    streamed, eager = (
        fk.run(problem, method, 4, clients_per_round=5, engine=e) for e in ("compiled", "eager")
    )
    np.testing.assert_allclose(streamed.history.loss, eager.history.loss)
    assert "blocks" not in problem.cache
    clients = connect(problem, method, "compiled", clients_per_round=5)
    clients.begin(1)
    with jax.enable_x64():
        method.round(clients, method.start(clients, problem.start))
    assert clients.snapshot()[0].tolist() == clients.cohort.tolist()


def test_the_history_the_iterates_and_the_average_agree():
    result = fk.run(fk.quadratic([[[2.0]]]), fk.GradientDescent(step=0.25), 300, [1.0], keep_iterates=True)
    xs = 0.5 ** np.arange(301)
    averages = np.cumsum(xs[1:]) / np.arange(1, 301)
    np.testing.assert_allclose(np.ravel(result.iterates), xs)
    np.testing.assert_allclose(result.history.loss, xs**2)
    np.testing.assert_allclose(result.history.average_loss[1:], averages**2)
    assert result.average[0] == pytest.approx(averages[-1])
    assert result.history["round"].tolist() == result.history.exchanges.tolist() == list(range(301))
    assert result.history.bytes_up.tolist() == result.history.bytes_down.tolist() == list(range(0, 2401, 8))


def test_tol_is_about_the_pooled_gradient_so_a_drifted_run_never_meets_it():
    problem = fk.quadratic([[[1.0]], [[9.0]]], [[10.0], [-10.0]])
    descent = fk.run(problem, fk.GradientDescent(step=0.1), start=[1.0], tol=5 * 0.5**10 * 1.01)
    assert (descent.status, descent.rounds, descent.ledger.exchanges) == ("converged", 10, 10)
    assert descent.state.model.tree == descent.params
    assert fk.run(problem, fk.FedAvg(step=0.1, local_steps=9), tol=1e-6).status == "budget"


def test_a_run_at_rest_stops_without_claiming_to_have_converged():
    result = fk.run(fk.quadratic([[[2.0]]]), fk.GradientDescent(step=0.25), start=[1.0], rest=0.5**9.5)
    assert (result.status, result.rounds) == ("budget", 11)


def test_looking_and_calling_back_change_nothing():
    problem, method, seen = fk.glm(sites([9, 20])), fk.Scaffold(step=0.1, local_steps=3, batch_size=4), []
    blind = fk.run(problem, method, 40, eval_every=0)
    watched = fk.run(
        problem, method, 40, eval_every=7, callback=lambda row, params: seen.append(row["round"])
    )
    assert np.array_equal(blind.params, watched.params)
    assert np.array_equal(blind.average, watched.average)
    assert blind.ledger == watched.ledger
    assert blind.history.loss.isna().all()
    assert watched.history.loss.dropna().index.tolist() == [0, 7, 14, 21, 28, 35, 40]
    assert seen == list(range(1, 41))


def test_another_step_or_penalty_compiles_nothing(caplog):
    clients = sites([11, 23])
    fk.run(fk.glm(clients, l2=0.1), fk.Scaffold(step=0.1, local_steps=3), 3)
    with jax.log_compiles():
        fk.run(fk.glm(clients, l2=1), fk.Scaffold(step=1, local_steps=5), 7)
    assert not caplog.records


def test_precision_follows_the_parameters_and_jax_is_left_as_it_was():
    for dtype in (np.float32, np.float64):
        problem = fk.Problem(logistic, sites([5, 5]), {"w": np.zeros(3, dtype)})
        result = fk.run(problem, fk.Scaffold(step=np.float64(0.1)), 2, clients_per_round=1)
        assert result.params["w"].dtype == result.average["w"].dtype == dtype
    assert not jax.config.jax_enable_x64


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    fk.run(fk.quadratic([[[2.0]]]), fk.GradientDescent(step=0.25), 5)
    assert "5/5" in terminal.getvalue()


@given(st.integers(1, 500), st.integers(0, 2**32 - 1))
def test_every_epoch_holds_each_row_once(rows, key):
    stream = randomness.shuffled(np.uint32(key), rows, np.arange(3 * rows))
    assert np.array_equal(np.sort(stream.reshape(3, rows)), np.tile(np.arange(rows), (3, 1)))


def test_all_orders_of_the_rows_are_equally_likely():
    orders = randomness.shuffled(np.uint32(1), 4, np.arange(4 * 24_000)).reshape(-1, 4)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


ONE = fk.quadratic([[[1.0]]])
X, Y = np.ones((3, 2)), np.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.FedAvg(step=-1), "step must be a finite number above 0"),
        (lambda: fk.FedAvg(step=float("nan")), "step must be"),
        (lambda: fk.FedAvg(step=1, local_steps=2.5), "local_steps must be a whole number"),
        (lambda: fk.FedAvg(step=1, local_steps=2, local_epochs=1), "not both"),
        (lambda: fk.Scaffold(step=1, controls="stale"), "'path', 'lagged', 'fresh'"),
        (lambda: fk.grid(fk.FedAvg, lr=[1]), "no setting lr"),
        (lambda: fk.run(ONE, fk.FedAvg), "method must be"),
        (lambda: fk.run(ONE, fk.Newton(), rounds=-1), "rounds must be"),
        (lambda: fk.run(ONE, fk.Newton(), clients_per_round=2), "only 1 clients"),
        (lambda: fk.run(ONE, fk.Newton(), start=[1.0, 2.0]), r"start has shape \(2,\)"),
        (lambda: fk.run(ONE, fk.Newton(), engine="gpu"), "engine must be one of"),
        (lambda: fk.quadratic([[1.0]]), "shape"),
        (lambda: fk.quadratic([[[1.0, 2.0], [0.0, 1.0]]]), "not symmetric"),
        (lambda: fk.quadratic([[[1.0]]], weights=[-1]), "weight of client 0"),
        (lambda: fk.glm([]), "no clients"),
        (lambda: fk.glm({"va": (X * [1, np.nan], Y)}), "X of client va has NaN in row 0, column 1"),
        (lambda: fk.glm([(X, Y), (X[:, :1], Y)]), "client 1 has 1 columns"),
        (lambda: fk.glm([(X, Y[:2])]), "client 0 has X of shape"),
        (lambda: fk.glm([(X, -Y)]), "binomial outcome"),
        (lambda: fk.Problem(logistic, [(X, Y)], {"w": np.zeros(5)}), "fails on the first client"),
        (lambda: fk.Problem(lambda w, b: b[0] @ w, [(X, Y)], np.zeros(2)), "one number"),
        (
            lambda: fk.Problem(logistic, [(X, Y), (X[:, :1], Y)], {"w": np.zeros(2)}),
            "client 1 has rows of shapes",
        ),
    ],
)
def test_a_bad_argument_is_named_before_any_work(call, message):
    with pytest.raises(ValueError, match=message):
        call()
