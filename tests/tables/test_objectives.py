"""The derivatives of the table models' losses, and Newton's tolerance."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import fedkeel as fk
from fedkeel.problems.cox import Cox, SurvivalRows
from fedkeel.problems.gram import gram
from fedkeel.problems.linear import LinearRows
from fedkeel.problems.multinomial import CROSS_ENTROPY, Softmax


@given(st.integers(0, 999), st.integers(1, 30), st.booleans(), st.booleans())
def test_gradients_and_hessians_are_the_derivatives_of_the_loss(seed, count, survival, is_sparse):
    random = np.random.default_rng(seed)
    design, weight = random.normal(size=(count, 2)), random.uniform(0.5, 2, count)
    design = sparse.csr_matrix(design) if is_sparse else design
    time, event, strata = (random.integers(0, top, count) for top in (5, 2, 3))
    objective, rows, size = (
        Softmax(CROSS_ENTROPY, 0.1, is_sparse),
        LinearRows(design, strata, None, weight),
        4,
    )
    if survival:
        objective, rows, size = (
            Cox(0.1),
            SurvivalRows(design, time * 1.0, event * 1.0, strata, weight / 3, weight),
            2,
        )
    x, way = (fk.Vector.of(random.normal(size=size)) for _ in range(2))
    ahead, behind = (objective.loss_and_gradient(x + way * nudge, rows, None) for nudge in (1e-5, -1e-5))
    assert objective.gradient(x, rows, None).dot(way) == pytest.approx(
        (ahead[0] - behind[0]) / 2e-5, abs=1e-7
    )
    bend = ((ahead[1] - behind[1]) / 2e-5).tree
    np.testing.assert_allclose(objective.hessian(x, rows, None) @ way.tree, bend, atol=1e-7)
    np.testing.assert_allclose(objective.hessian_product(x, way, rows, None).tree, bend, atol=1e-7)


@pytest.mark.parametrize(("rows", "least"), [(5000, -1), (5000, 0), (20_000, 0)])
def test_a_cross_product_in_blocks_is_the_whole_one(rows, least):
    design = np.random.default_rng(0).uniform(least, 1, size=(rows, 40))
    np.testing.assert_allclose(gram(design, design[:, 0]), np.einsum("ri,r,rj", design, design[:, 0], design))


@pytest.fixture(scope="module")
def classes():
    random = np.random.default_rng(0)
    design, outcome = random.normal(size=(150, 2)), random.integers(0, 3, 150)
    problem = fk.glm([(design[:40], outcome[:40]), (design[40:], outcome[40:])], "multinomial")
    return problem, sm.MNLogit(outcome, design).fit(disp=False).params.T.ravel()


@pytest.mark.parametrize("method", [fk.Newton(), fk.Scaffold(step=1, local_steps=3)])
def test_a_multinomial_problem_runs_on_the_compiled_engine(classes, method):
    result = fk.run(classes[0], method, rounds=100)
    assert result.engine == "compiled"
    np.testing.assert_allclose(result.params, classes[1], atol=1e-9)


def test_a_tolerance_saves_newton_an_exchange_and_leaves_its_square(classes):
    exact, early = (fk.run(classes[0], fk.Newton(tolerance), engine="eager") for tolerance in (0, 1e-3))
    assert early.ledger.exchanges < exact.ledger.exchanges
    np.testing.assert_allclose(early.params, classes[1], atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "multinomial"])
def test_a_fit_can_be_pickled_and_holds_no_unused_column(family):
    table = pd.DataFrame({"y": [0, 1, 1, 0, 1, 0], "x": range(6), "name": "Ada Lovelace"})
    fit = fk.fit("y ~ x", table, family)
    assert b"Lovelace" not in (pickled := pickle.dumps(fit))
    assert pickle.loads(pickled).run.problem.objective == fit.run.problem.objective
