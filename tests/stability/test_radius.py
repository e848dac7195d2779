import json
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from stability.closed_forms import local_maps, radius, random_clients, round_matrix

import fedkeel as fk

KINDS = ["fedavg", "fresh", "lagged", "path"]
TABLE = {
    1: (0.44444, 0.44444, 0.44444, 0.44444),
    2: (0.39506, 0.19753, 0.44444, 0.44444),
    8: (0.19487, 0.80342, 0.99914, 0.41293),
    9: (0.17322, 0.91168, 1.04158, 0.44444),
    10: (0.15397, 1.00791, 1.07791, 0.53213),
    64: (0.00027, 1.77645, 1.33293, 0.92189),
}


def method(kind, step, local_steps, **more):
    if kind == "fedavg":
        return fk.FedAvg(step=step, local_steps=local_steps, **more)
    return fk.Scaffold(step=step, local_steps=local_steps, controls=kind, **more)


@pytest.mark.parametrize("local_steps", TABLE)
def test_the_two_client_example_has_its_known_radii(example, local_steps):
    for kind, expected in zip(KINDS, TABLE[local_steps], strict=True):
        verdict = fk.stability(example, method(kind, 1 / 9, local_steps))
        assert verdict.radius == pytest.approx(expected, abs=5e-6)
        assert verdict.stable is (expected < 1)


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.integers(1, 6),
    st.integers(1, 4),
    st.floats(0.02, 2.3),
    st.integers(1, 20),
    st.sampled_from(KINDS),
    st.sampled_from([1e-5, 1, 1e6]),
)
def test_radii_match_the_closed_forms_in_any_units(seed, clients, size, eta_l, local_steps, kind, units):
    hessians, linear, weights = random_clients(seed, clients, size)
    step = eta_l / np.linalg.eigvalsh(hessians).max()
    verdict = fk.stability(
        fk.quadratic(units * hessians, linear, weights), method(kind, step / units, local_steps)
    )
    expected = radius(round_matrix(kind, hessians, weights, step, local_steps))
    assert verdict.radius == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("kind", ["lagged", "path"])
def test_a_state_too_large_to_write_out_gets_the_same_radius(kind):
    hessians, linear, weights = random_clients(3, 37, 6)
    step = 1 / np.linalg.eigvalsh(hessians).max()
    verdict = fk.stability(fk.quadratic(hessians, linear, weights), method(kind, step, 12))
    assert verdict.radius == pytest.approx(radius(round_matrix(kind, hessians, weights, step, 12)), abs=1e-6)


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.7]))
def test_the_fixed_point_of_fedavg_and_fedprox_matches_its_closed_form(seed, mu):
    hessians, linear, weights = random_clients(seed, 4, 3)
    step = 0.8 / (np.linalg.eigvalsh(hessians).max() + mu)
    verdict = fk.stability(
        fk.quadratic(hessians, linear, weights), fk.FedProx(step=step, local_steps=7, mu=mu)
    )
    matrix = round_matrix("fedavg", hessians, weights, step, 7, mu)
    pull = np.einsum("i,ijk,ik", weights, local_maps(hessians + mu * np.eye(3), step, 7)[1], linear)
    rest = np.linalg.solve(matrix - np.eye(3), pull)
    minimiser = -np.linalg.solve(np.tensordot(weights, hessians, 1), weights @ linear)
    assert verdict.radius == pytest.approx(radius(matrix), abs=1e-9)
    assert verdict.drift == pytest.approx(np.linalg.norm(rest - minimiser), abs=1e-7)


def test_the_verdict_explains_the_example(example):
    verdict = fk.stability(example, method("lagged", 1 / 9, 9))
    q = (8 / 9) ** 9
    root = np.roots([1, -q / 2, 16 / 9 - 2 * q])[0]
    assert verdict.period == pytest.approx(2 * np.pi / abs(np.angle(root)))
    assert (verdict.oscillates, verdict.cause, verdict.rounds_per_tenfold) == (True, "method", np.inf)
    assert [verdict.smoothness, verdict.dissimilarity, verdict.eta_L, verdict.K_eta_delta] == pytest.approx(
        [9, 4, 1, 4]
    )
    assert verdict.sites.contraction.sort_index().tolist() == pytest.approx([8 / 9, 0])
    assert "local" not in " ".join(verdict.figures)
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["rounds_per_tenfold"] is None

    fedavg = fk.stability(example, method("fedavg", 1 / 9, 9))
    assert fedavg.fixed_point == pytest.approx([-3.28049], abs=1e-5)
    assert fedavg.rounds_per_tenfold == pytest.approx(-1 / np.log10(q / 2))
    assert fedavg.oscillates is False
    assert "3.28 away" in fedavg.sentence


def test_fractions_get_the_same_verdict():
    problem = fk.quadratic([[[Fraction(1)]], [[Fraction(9)]]], [[Fraction(10)], [Fraction(-10)]])
    assert fk.stability(problem, method("lagged", Fraction(1, 9), 9)).radius == pytest.approx(
        1.04158, abs=1e-5
    )
    assert fk.stability(problem, method("fedavg", Fraction(1, 9), 9)).drift == pytest.approx(
        3.28049, abs=1e-5
    )


def test_the_odd_site_has_the_largest_share_of_the_dissimilarity():
    verdict = fk.stability(fk.quadratic([[[1]], [[1]], [[5]], [[1]]]), fk.GradientDescent(step=0.1))
    assert verdict.sites.index[0] == "2"
    assert verdict.sites.dissimilarity_share.iloc[0] == pytest.approx(9 / 12)
    assert verdict.radius == pytest.approx(0.8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("local_steps", "size"), [(2, 3), (12, 3), (12, 60)])
def test_a_flat_direction_is_marginal_and_hides_no_other_mode(kind, local_steps, size):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0][:, :1]
    hessians = np.array([1.0, 9])[:, None, None]
    verdict = fk.stability(fk.quadratic(hessians * turn @ turn.T), method(kind, 1 / 9, local_steps))
    curved = radius(round_matrix(kind, hessians, [0.5, 0.5], 1 / 9, local_steps))
    assert verdict.flat_directions == size - 1
    assert verdict.rate == pytest.approx(curved, abs=1e-6)
    assert verdict.radius == pytest.approx(max(curved, 1))
    assert verdict.stable is bool(curved < 1)


def test_a_nearly_flat_direction_is_slow_and_not_flat():
    verdict = fk.stability(fk.quadratic([np.diag([1, 1e-8]), np.diag([2, 1e-8])]), method("lagged", 0.1, 2))
    assert (verdict.stable, verdict.flat_directions) == (True, 0)
    assert 1 - verdict.radius == pytest.approx(2e-9, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_steps_that_bounce_back_to_their_start_are_no_flat_direction(kind):
    verdict = fk.stability(fk.quadratic([np.diag([4, 1]), np.diag([4, 2])]), method(kind, 0.5, 2))
    assert (verdict.radius, verdict.stable, verdict.flat_directions) == (pytest.approx(1), False, 0)


def test_an_oscillation_that_never_dies_down_is_not_stable():
    verdict = fk.stability(fk.quadratic([[[4]]]), fk.GradientDescent(step=0.5))
    assert (verdict.radius, verdict.stable, verdict.period) == (pytest.approx(1), False, pytest.approx(2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("local_steps", [30, 150, 900])
def test_local_steps_that_explode_are_unstable(example, kind, local_steps):
    verdict = fk.stability(example, method(kind, 1, local_steps))
    assert verdict.stable is False
    assert verdict.radius > 1e25
    assert "ηL ≥ 2" in verdict.summary()


def numerical_radius(problem, optimiser, at):
    def round_(x):
        return fk.run(problem, optimiser, 1, x, engine="eager").params

    return radius([(round_(at + 1e-5 * e) - round_(at - 1e-5 * e)) / 2e-5 for e in np.eye(len(at))])


def test_fedavg_is_differentiated_along_the_paths_that_its_clients_really_take(logistic_clients):
    def loss(w, batch):
        scores = batch[0] @ w
        return jnp.mean(jnp.logaddexp(0, scores) - batch[1] * scores)

    dense, fedavg = fk.glm(logistic_clients), method("fedavg", 0.8, 6)
    verdict = fk.stability(dense, fedavg)
    assert verdict.radius == pytest.approx(numerical_radius(dense, fedavg, verdict.at), abs=1e-7)
    assert verdict.fixed_point == pytest.approx(fk.run(dense, fedavg, 300, engine="eager").params, abs=1e-8)
    sparse_rows = fk.glm([(sparse.csr_array(design), y) for design, y in logistic_clients])
    for other in (sparse_rows, fk.Problem(loss, logistic_clients, np.zeros(3))):
        assert fk.stability(other, fedavg).radius == pytest.approx(verdict.radius, abs=1e-7)


def test_a_separated_outcome_is_not_passed_off_as_having_a_minimiser():
    design = np.c_[np.ones(6), [0, 0, 0, 0, 1, 1]]
    verdict = fk.stability(fk.glm([(design, [0, 1, 0, 1, 1, 1])] * 2), method("lagged", 0.01, 1))
    assert verdict.guaranteed is False
    assert "No minimiser" in verdict.notes[0]


@pytest.fixture(scope="module")
def burn(data):
    table = pd.read_csv(data / "burn1000.csv")
    columns = table[["age", "gender", "race", "tbsa", "inh_inj", "flame"]]
    columns = pd.get_dummies(columns, drop_first=True).astype(float)
    design = np.c_[np.ones(len(table)), (columns - columns.mean()) / columns.std(ddof=0)]
    dead = (table.death == "Dead").to_numpy(float)
    return fk.glm({name: (design[i], dead[i]) for name, i in table.groupby("facility").indices.items()})


def test_lagged_controls_are_unstable_on_the_burn_data_and_runs_agree(burn):
    good, bad = (fk.stability(burn, method("lagged", 1 / 0.7249, steps)) for steps in (16, 32))
    assert [good.radius, bad.radius, good.smoothness] == pytest.approx([0.841, 1.146, 0.7249], abs=5e-4)
    assert fk.stability(burn, good.judged, at=np.zeros(7)).smoothness == pytest.approx(1.223, abs=5e-4)
    assert good.bounds.smoothness == pytest.approx(1.223, abs=5e-4)

    settled = fk.run(burn, good.judged, 200)
    assert settled.status != "diverged"
    assert settled.params == pytest.approx(good.at, abs=1e-8)
    cycling = fk.run(burn, bad.judged, 100)
    assert cycling.status == "diverged"
    assert cycling.history.loss.iloc[-1] < cycling.history.loss.iloc[0]


def test_a_swing_that_sinks_slowly_onto_a_cycle_is_stopped(burn):
    lagged = method("lagged", 1 / 0.7249, 24)
    assert fk.stability(burn, lagged).radius == pytest.approx(1.0012, abs=1e-4)
    assert fk.run(burn, lagged, 1500, eval_every=0).status == "diverged"


def test_runs_near_the_minimiser_of_real_tables_do_as_the_verdict_says(data):
    from studies.verdicts import study

    frame = study(data, 10, seed=4, tables=("heart",))
    assert frame.agrees.sum() == 10
    assert 0 < frame.unstable.sum() < 10


SEPARATED = np.c_[np.ones(20), np.linspace(-1, 1, 20)]
WITHOUT_MINIMISER = {
    "separated": fk.glm([(SEPARATED, SEPARATED[:, 1] > 0)] * 2),
    "sloping": fk.quadratic([np.diag([1.0, 0]), np.diag([2.0, 0])], [[1, 1], [1, 1]]),
}


@pytest.mark.parametrize("at", [None, [0, 0]])
@pytest.mark.parametrize("name", WITHOUT_MINIMISER)
def test_nothing_is_guaranteed_without_a_minimiser_wherever_the_verdict_is_taken(name, at):
    verdict = fk.stability(WITHOUT_MINIMISER[name], method("lagged", 0.1, 1), at=at)
    assert (verdict.guaranteed, verdict.stable) == (False, True)
    assert "needs a minimiser" in verdict.guarantee
    assert ("No minimiser was found" in verdict.sentence) == (at is None)
    assert not verdict.map([0.1], [1]).guaranteed.any()


def test_a_guarantee_holds_far_from_the_minimiser_too(logistic_clients):
    assert fk.stability(fk.glm(logistic_clients), method("lagged", 0.01, 1), at=[500, 0, 0]).guaranteed


@pytest.mark.parametrize("kind", ["fedavg", "fresh", "lagged"])
def test_a_step_too_short_to_see_is_slow_and_not_unstable(example, kind):
    verdict = fk.stability(example, method(kind, 1e-14, 1))
    assert (verdict.stable, verdict.radius) == (True, pytest.approx(1))


def test_a_stall_is_unstable_in_a_direction_that_is_not_the_stiffest():
    problem = fk.quadratic([np.diag([2.0, 0.5]), np.diag([0, 1.8])])  # (1 − 2)² = (1 − 0)² = 1
    verdict = fk.stability(problem, method("fedavg", 1, 2))
    assert (verdict.stable, verdict.radius) == (False, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_clients_whose_curvatures_cancel_have_their_closed_form_radius(kind):
    hessians = np.array([np.diag([-1.0, 1]), np.diag([1.0, 2])])
    verdict = fk.stability(fk.quadratic(hessians), method(kind, 0.1, 4))
    assert verdict.radius == pytest.approx(radius(round_matrix(kind, hessians, [0.5, 0.5], 0.1, 4)))
    assert verdict.stable is (kind != "fedavg")


def test_a_minimiser_of_exactly_zero_is_found_in_a_few_newton_steps(monkeypatch):
    from fedkeel.engines.eager_site import EagerSite

    hessian, calls = EagerSite.hessian, []
    monkeypatch.setattr(EagerSite, "hessian", lambda *args: calls.append(1) or hessian(*args))
    rows = np.random.default_rng(0).normal(size=(30, 6))
    problem = fk.Problem(lambda w, batch: jnp.mean((batch[0] @ w) ** 2), [(rows,)], np.ones(6))
    verdict = fk.stability(problem, fk.Newton())
    assert (verdict.point.place, verdict.at) == ("the minimiser", pytest.approx(np.zeros(6), abs=1e-25))
    assert len(calls) <= 6
