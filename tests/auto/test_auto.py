"""Auto and L-BFGS with exact gradients, against closed forms, statsmodels and SciPy."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import fedkeel as fk
from benchmarks import exchanges, robustness
from fedkeel.errors import InputError

both = pytest.mark.parametrize("method", [fk.Auto(), fk.LBFGS()], ids=["Auto", "LBFGS"])
FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
}


def table(family="binomial", columns=6, rows=400, level=0.0):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))])
    predictor = design @ rng.normal(size=columns + 1) / columns**0.5 + level
    if family == "gaussian":
        return design, predictor + rng.normal(size=rows)
    drawn = rng.poisson(np.exp(predictor)) if family == "poisson" else rng.random(rows) < expit(predictor)
    return design, drawn.astype(float)


def by_outcome(design, y):
    """Four sites as unlike as can be."""
    return [(design[rows], y[rows]) for rows in np.array_split(np.argsort(y, kind="stable"), 4)]


def pooled_fit(design, y, family="binomial"):
    return sm.GLM(y, design, FAMILIES[family]()).fit(tol=1e-13).params


def test_the_default_method_solves_the_two_client_example_within_ten_exchanges():
    result = fk.run(fk.quadratic([[[1]], [[9]]], [[10], [-10]]), start=[1])
    assert result.method == fk.Auto()
    assert result.status == "converged"
    assert result.ledger.exchanges <= 10
    assert abs(result.params[0]) < 1e-14


@both
@pytest.mark.parametrize("family", FAMILIES)
def test_an_unpenalised_glm_ends_converged_at_the_pooled_coefficients(method, family):
    design, y = table(family)
    result = fk.run(fk.glm(by_outcome(design, y), family), method)
    assert result.status == "converged"
    np.testing.assert_allclose(result.params, pooled_fit(design, y, family), atol=1e-8)


@both
@pytest.mark.parametrize(
    ("family", "level", "start"),
    [("binomial", 0, 100), ("poisson", 6, 0), ("poisson", 0, 5), ("poisson", 0, -5)],
)
def test_a_far_start_or_an_overflowing_trial_is_recovered_from(method, family, level, start):
    design, y = table(family, level=level)
    problem = fk.glm(by_outcome(design, y), family)
    result = fk.run(problem, method, rounds=400, start=np.full(7, start))
    assert result.status == "converged"
    np.testing.assert_allclose(result.params, pooled_fit(design, y, family), atol=1e-7)


@both
def test_an_answer_a_hundred_million_from_the_start_is_reached(method):
    design, y = table("gaussian", level=1e8)
    result = fk.run(fk.glm(by_outcome(design, y), "gaussian"), method)
    assert result.status == "converged"
    np.testing.assert_allclose(result.params, np.linalg.lstsq(design, y)[0], atol=1e-3)


def test_columns_on_scales_a_million_apart_give_the_pooled_coefficients():
    design, y = table()
    scales = np.array([1, 1e3, 1e-3, 1, 100, 1, 1])
    result = fk.run(fk.glm(by_outcome(design * scales, y)))
    np.testing.assert_allclose(result.params * scales, pooled_fit(design, y), atol=1e-6)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_collinear_columns_give_the_shortest_answer_without_wandering():
    design, y = table()
    design = np.column_stack([design, design[:, 1] + design[:, 2]])
    result = fk.run(fk.glm(by_outcome(design, y)))
    assert result.ledger.exchanges <= 15
    np.testing.assert_allclose(result.params, pooled_fit(design, y), atol=1e-7)


@both
def test_a_loss_with_no_minimum_is_not_called_converged(method):
    assert fk.run(fk.quadratic([[[0]], [[0]]], [[1], [2]]), method).status == "diverged"


@both
def test_a_start_at_the_minimiser_stays_there(method):
    result = fk.run(fk.quadratic([[[1]], [[9]]], [[10], [-10]]), method)
    assert (result.status, result.params[0]) == ("converged", 0)


@given(st.integers(1000, 10**6))
def test_auto_solves_random_strongly_convex_problems_and_says_so(seed):
    outcome = robustness.solve(robustness.random_case(seed))
    assert outcome["converged"]
    assert outcome["exchanges"] <= 200
    assert outcome["rise"] <= 1e-4


@both
def test_a_rejected_round_keeps_the_model_and_is_on_the_ledger(method):
    problem = fk.glm(by_outcome(*table()))
    history = fk.run(problem, method, start=np.full(7, 100)).history
    rejected = history.rejected.eq(True) & (history.loss > history.loss.min() + 0.01)
    assert rejected.any()
    assert (history.move[rejected] == 0).all()
    assert history.exchanges[1:].tolist() == list(range(2, len(history) + 1))


@pytest.fixture(scope="module")
def wide():
    design, y = table(columns=120, rows=1200)
    return fk.glm(by_outcome(design * np.geomspace(1, 0.03, 121), y), l2=1e-5)


def test_messages_are_four_vectors_and_two_numbers_at_most(wide):
    history = fk.run(wide, rounds=20).history
    assert history.local_steps[2:].max() > 0
    numbers = history[["bytes_up", "bytes_down"]].diff()[2:] / 8 / len(wide)
    assert numbers.max().max() <= 4 * 121 + 2
    assert history.bytes_up[1] <= 2 * history.bytes_up.diff()[2]  # the first row holds two exchanges


def test_every_gradient_and_hessian_product_is_charged(wide):
    rows = []

    @dataclass(frozen=True)
    class Counted(robustness.Scaled):
        def gradient(self, x, batch, weights):
            rows.append(len(batch.outcome))
            return super().gradient(x, batch, weights)

        def hessian_product(self, x, direction, batch, weights):
            rows.append(len(batch.outcome))
            return super().hessian_product(x, direction, batch, weights)

    problem = fk.Problem(Counted(wide.objective, 1.0), list(wide.clients), np.zeros(121))
    result = fk.run(problem, rounds=16, eval_every=0)
    assert result.ledger.gradient_evaluations == sum(rows)


@pytest.mark.parametrize("cap", [1, 5])
def test_local_steps_caps_the_local_work(wide, cap):
    history = fk.run(wide, fk.Auto(local_steps=cap), rounds=16).history
    assert history.local_steps.max() == pytest.approx(cap)


def test_the_compiled_and_eager_engines_take_the_same_path(wide):
    compiled, eager = (
        fk.run(wide, fk.Auto(local_steps=8), rounds=14, engine=e) for e in ("compiled", "eager")
    )
    np.testing.assert_allclose(compiled.params, eager.params, atol=1e-6)
    assert compiled.ledger == eager.ledger


@pytest.mark.parametrize("method", [fk.Auto(), fk.LBFGS(), fk.TriggeredScaffold(step=1.0, local_steps=8)])
def test_a_resumed_run_equals_an_unbroken_one(wide, method, tmp_path):
    fk.run(wide, method, rounds=11, checkpoint=tmp_path)
    resumed = fk.run(wide, method, rounds=15, checkpoint=tmp_path)
    assert resumed.resumed_from == 11
    np.testing.assert_array_equal(resumed.params, fk.run(wide, method, rounds=15).params)


def test_fifty_thousand_sparse_columns_give_scikit_learns_fit_in_bounded_memory():
    rng, rows, columns = np.random.default_rng(0), 2000, 50_000
    cells = np.repeat(np.arange(rows), 20), (columns * rng.random(20 * rows) ** 4).astype(int)
    design = sparse.csr_array((np.ones(20 * rows), cells), (rows, columns))
    y = (rng.random(rows) < expit(design @ rng.normal(size=columns) / 2)).astype(float)
    result = fk.run(fk.glm(by_outcome(design, y), l2=1 / rows))
    oracle = LogisticRegression(C=1, fit_intercept=False, solver="newton-cg", tol=1e-12).fit(design, y)
    assert result.status == "converged"
    np.testing.assert_allclose(result.params, oracle.coef_[0], atol=1e-6)
    assert len(result.state.search.curvature.steps) <= 80


def test_a_float32_pytree_model_converges_and_keeps_its_types():
    def loss(params, batch):
        z = batch[0] @ params["slopes"] + params["intercept"]
        return jnp.mean(jnp.logaddexp(0, z) - batch[1] * z)

    design, y = table()
    start = {"intercept": np.float32(0), "slopes": np.zeros(6, np.float32)}
    result = fk.run(fk.Problem(loss, by_outcome(design[:, 1:].astype("f"), y.astype("f")), start))
    assert result.status == "converged"
    assert result.params["slopes"].dtype == np.float32
    found = np.append(result.params["intercept"], result.params["slopes"])
    np.testing.assert_allclose(found, pooled_fit(design, y), atol=1e-4)


def test_a_non_convex_loss_is_descended_to_its_minimum():
    def rosenbrock(w, batch):
        return jnp.mean((w[0] - batch[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2)

    problem = fk.Problem(rosenbrock, [(np.array([-2.0]),), (np.array([4.0]),)], np.array([-1.2, 3.0]))
    for method in (fk.Auto(), fk.LBFGS()):
        result = fk.run(problem, method)
        np.testing.assert_allclose(result.params, [1, 1], atol=1e-7)
        assert result.history.loss.diff().max() < 1e-3


def test_an_infinite_second_derivative_at_the_start_is_no_obstacle():
    def loss(w, batch):
        return jnp.mean(jnp.abs(w) ** 1.5 - batch[0] * w)

    result = fk.run(fk.Problem(loss, [(np.array([1.0]),), (np.array([5.0]),)], np.zeros(1)))
    np.testing.assert_allclose(result.params, [4], atol=1e-8)


def test_auto_needs_half_the_exchanges_of_scipy_on_real_tables_and_lbfgs_about_the_same(data):
    lines = [exchanges.measure(data, name) for name in ("heart", "tbi", "burn1000")]
    assert stats.gmean([line["SciPy"] / line["Auto"] for line in lines]) >= 2
    assert stats.gmean([line["LBFGS"] / line["SciPy"] for line in lines]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", [fk.LBFGS(), fk.TriggeredScaffold(step=0.1)])
def test_a_method_that_compares_pooled_losses_refuses_sampling(method):
    with pytest.raises(InputError, match="every client"):
        fk.run(fk.glm(by_outcome(*table())), method, clients_per_round=2)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (fk.Auto, {"local_steps": 0}),
        (fk.Auto, {"batch_size": 2.5}),
        (fk.LBFGS, {"pairs": 0}),
        (fk.TriggeredScaffold, {"step": -1}),
    ],
)
def test_a_bad_setting_is_refused_by_name(method, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        method(**settings)


def test_the_noise_of_dropout_is_not_mistaken_for_convergence():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    inputs = torch.randn(200, 4)
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long()
    module = torch.nn.Sequential(
        torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.ReLU(), torch.nn.Linear(16, 2)
    )
    clients = [(inputs[:100], labels[:100]), (inputs[100:], labels[100:])]
    result = fk.run(
        fk.from_torch(module, torch.nn.CrossEntropyLoss(), clients), fk.Auto(local_steps=4), rounds=50
    )
    assert result.status == "budget"
    assert result.history.loss.iloc[-1] < result.history.loss[0] * 0.75
