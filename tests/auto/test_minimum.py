"""A run is called converged only at a minimum."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import log_ndtr
from scipy.special import expit, logit

import fedkeel as fk

METHODS = [fk.Auto(), fk.LBFGS(), fk.Newton(), fk.TriggeredScaffold(step=1.0, local_steps=8)]
each_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
each_untuned = pytest.mark.parametrize("method", METHODS[:3], ids=lambda method: type(method).__name__)
ONES, GROUP = np.ones(60), 1.0 * (np.arange(60) < 9)
AGE = np.random.default_rng(0).normal(size=60)
OUTCOME = 1.0 * (np.random.default_rng(1).random(60) < expit(AGE))
NO_EVENTS = OUTCOME * (1 - GROUP)  # in the group


def sites(columns, y):
    return [(np.column_stack(columns)[first::3], y[first::3]) for first in range(3)]


def fitted(method, columns, y, family="binomial", l2=0.0, **options):
    return fk.run(fk.glm(sites(columns, y), family, l2), method, 400, engine="eager", eval_every=0, **options)


def assert_on_plateau(result):
    assert result.status == "budget"
    assert "no finite minimiser" in result.message


@each_method
@pytest.mark.parametrize(
    ("columns", "y", "family"),
    [
        ([ONES, AGE, GROUP], NO_EVENTS, "binomial"),
        ([ONES, AGE, 1 - GROUP], np.maximum(OUTCOME, GROUP), "binomial"),
        ([ONES, AGE, 1000 * GROUP], NO_EVENTS, "binomial"),
        ([ONES, AGE, GROUP], 2 * NO_EVENTS, "poisson"),
        ([ONES, GROUP], np.where(GROUP, np.arange(60) % 2, np.arange(60) // 3 % 3), "multinomial"),
    ],
    ids=["no events", "only events in the reference", "in one leap", "no counts", "no class"],
)
def test_a_separated_outcome_is_not_called_converged(method, columns, y, family):
    assert_on_plateau(fitted(method, columns, y, family))


@each_untuned
def test_separation_is_seen_beside_an_uncentred_year(method):
    assert_on_plateau(fitted(method, [ONES, 2000 + AGE, 1 - GROUP], NO_EVENTS))


@each_untuned
def test_a_loss_that_falls_to_zero_has_no_minimiser(method):
    assert_on_plateau(fitted(method, [ONES], ONES))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_separation_is_seen_in_a_users_own_loss(dtype):
    def loss(w, batch):
        return jnp.mean(jnp.logaddexp(0, batch[0] @ w) - batch[1] * (batch[0] @ w))

    def result(y):
        clients = [(x.astype(dtype), y.astype(dtype)) for x, y in sites([ONES, AGE, GROUP], y)]
        return fk.run(fk.Problem(loss, clients, np.zeros(3, dtype)), fk.LBFGS(), 400, eval_every=0)

    assert_on_plateau(result(NO_EVENTS))
    assert result(OUTCOME).status == "converged"


@each_untuned
def test_a_slight_penalty_gives_separated_rows_a_minimum(method):
    result = fitted(method, [ONES], ONES, l2=expit(-15) / 15)  # the slope −expit(−w) + l2·w is 0 at w = 15
    assert (result.status, result.params) == ("converged", pytest.approx([15]))


@each_method
def test_collinear_columns_are_no_plateau(method):
    result = fitted(method, [ONES, GROUP, 1 - GROUP], OUTCOME, start=[5, 0, 0])
    assert result.status == "converged"
    assert result.params[0] + result.params[1] == pytest.approx(logit(OUTCOME[:9].mean()))


@each_untuned
@pytest.mark.parametrize("age", [1e5 * AGE, 1e-5 * AGE, 2000 + AGE, np.where(AGE > 1.5, 1e3, AGE)])
def test_badly_scaled_columns_still_converge(method, age):
    result = fitted(method, [ONES, age], OUTCOME)
    oracle = sm.GLM(OUTCOME, np.column_stack([ONES, age]), sm.families.Binomial()).fit(tol=1e-12)
    assert (result.status, result.params) == ("converged", pytest.approx(oracle.params, rel=1e-5))


@each_method
def test_a_column_of_timestamps_gives_the_answer_or_is_not_called_converged(method):
    result = fitted(method, [ONES, 1.7e9 + 1e7 * AGE], AGE + 1, "gaussian")
    if isinstance(method, fk.Newton) or result.status == "converged":
        assert (result.status, result.params) == ("converged", pytest.approx([-169, 1e-7], rel=1e-8))
    else:
        assert "Centre and scale" in result.message or result.rounds == 400


def test_newton_goes_on_where_a_few_rows_hide_the_others_loss():
    counts = np.where(GROUP, np.arange(60) == 0, 1e12)
    result = fitted(fk.Newton(), [GROUP, 1 - GROUP], counts, "poisson")
    assert (result.status, result.params) == ("converged", pytest.approx(np.log([1 / 9, 1e12]), abs=1e-5))


def test_the_looks_leave_the_model_and_the_ledger_as_they_were():
    looked, unlooked = (
        fitted(fk.Auto(), [ONES, GROUP], NO_EVENTS, verify=verify) for verify in (True, False)
    )
    assert (looked.status, unlooked.status) == ("budget", "converged")
    assert (looked.ledger, list(looked.params)) == (unlooked.ledger, list(unlooked.params))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("of_margin", "attained"),
    [
        (lambda margin: jnp.maximum(0, 1 - margin), True),
        (lambda margin: jnp.maximum(0, 1 - margin) ** 2, True),
        (lambda margin: jnp.exp(-margin), False),
        (lambda margin: jnp.logaddexp(0, -margin), False),
        (lambda margin: -log_ndtr(margin), False),
    ],
    ids=["hinge", "squared hinge", "exponential", "logistic", "probit"],
)
def test_on_separable_rows_only_a_loss_that_reaches_zero_has_converged(of_margin, attained, dtype):
    x = np.column_stack([np.ones(100), np.random.default_rng(0).normal(size=(100, 3))])
    signed = (x * np.sign(x @ [0.3, 1, -1, 0.5])[:, None]).astype(dtype)
    clients = [(signed[:50],), (signed[50:],)]
    problem = fk.Problem(lambda w, batch: of_margin(batch[0] @ w).mean(), clients, np.zeros(4, dtype))
    assert (fk.run(problem, rounds=2000, eval_every=0).status == "converged") == attained
