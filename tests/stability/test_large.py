"""Verdicts from Hessian-vector products alone, and on networks."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from stability.closed_forms import radius, round_matrix

import fedkeel as fk
from fedkeel.analysis.frozen import CompiledRound


def diagonal_problem(curvatures):
    """Sparse least squares in which client i has the Hessian diag(curvatures[i])."""
    size = curvatures.shape[1]
    return fk.glm(
        [(sparse.diags_array(np.sqrt(size * c)), np.ones(size) / c.size) for c in curvatures], "gaussian"
    )


@pytest.mark.parametrize(("kind", "local_steps"), [("lagged", 2), ("lagged", 14), ("path", 6), ("fedavg", 3)])
def test_products_alone_give_the_radius_within_the_stated_tolerance(kind, local_steps):
    curvatures = np.random.default_rng(0).uniform([[1], [3]], [[2], [9]], (2, 1200))
    method = fk.FedAvg(step=1 / 9, local_steps=local_steps)
    if kind != "fedavg":
        method = fk.Scaffold(step=1 / 9, local_steps=local_steps, controls=kind)
    verdict = fk.stability(diagonal_problem(curvatures), method)
    blocks = [
        round_matrix(kind, pair[:, None, None], [0.5, 0.5], 1 / 9, local_steps) for pair in curvatures.T
    ]
    assert verdict.tolerance == pytest.approx(1e-3 * max(verdict.radius, 1))
    assert verdict.radius == pytest.approx(radius(blocks), abs=1e-3)
    assert verdict.stable is bool(radius(blocks) < 1)
    assert verdict.smoothness == pytest.approx(curvatures.max(), rel=2e-3)
    assert verdict.dissimilarity == pytest.approx(np.ptp(curvatures, axis=0).max() / 2, rel=2e-3)


def test_a_long_search_does_not_take_the_conserved_control_for_a_slow_mode():
    curvatures = np.random.default_rng(0).uniform(2, 4, (2, 1200))
    verdict = fk.stability(
        diagonal_problem(curvatures), fk.Scaffold(step=0.2, controls="lagged"), tolerance=1e-7
    )
    assert verdict.radius == pytest.approx(1 - 0.2 * curvatures.mean(axis=0).min(), abs=1e-6)


def test_a_jax_model_large_enough_for_threads_is_differentiated_too():
    curvatures = np.repeat([[2.0, 4], [6, 8]], 10_500, axis=1)
    clients = [(c[None],) for c in curvatures]
    problem = fk.Problem(lambda w, batch: jnp.mean(batch[0] @ w**2) / 2, clients, np.zeros(21_000))
    assert fk.stability(problem, fk.FedAvg(step=0.1, local_steps=2)).radius == pytest.approx(
        (0.8**2 + 0.4**2) / 2
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_jax_loss_with_ragged_clients_gets_its_radius_from_compiled_rounds(dtype, monkeypatch):
    rng, compiled, run = np.random.default_rng(0), [], CompiledRound.__call__
    monkeypatch.setattr(CompiledRound, "__call__", lambda *given: compiled.append(1) or run(*given))
    clients = [(rng.uniform(1, 3 + 2 * i, (2 + i, 300)).astype(dtype),) for i in range(4)]
    problem = fk.Problem(lambda w, batch: jnp.mean(batch[0] @ w**2) / 2, clients, np.zeros(300, dtype))
    verdict = fk.stability(problem, fk.Scaffold(step=1 / 9, local_steps=12, controls="lagged"))
    curvatures = np.array([rows.mean(axis=0) for (rows,) in clients], float)
    weights = np.arange(2, 6) / 14
    blocks = [round_matrix("lagged", column[:, None, None], weights, 1 / 9, 12) for column in curvatures.T]
    assert verdict.radius == pytest.approx(radius(blocks), abs=1e-3)
    assert len(compiled) > 20


def test_a_small_loss_that_curves_down_at_its_start_is_judged_at_its_minimiser():
    def cauchy(w, batch):
        return jnp.log1p((w - batch[0]) ** 2).mean()

    problem = fk.Problem(cauchy, [(np.full((1, 1), 3.0),)] * 2, np.zeros(1))
    verdict = fk.stability(problem, fk.GradientDescent(step=0.1))
    assert (verdict.at[0], verdict.radius) == pytest.approx((3, 1 - 0.1 * 2))
    assert (verdict.point.place, verdict.stable) == ("the minimiser", True)


def test_flat_directions_of_a_wide_model_are_marginal():
    curvatures = np.tile([[1.0, 0], [9, 0]], 600)
    verdict = fk.stability(
        diagonal_problem(curvatures), fk.Scaffold(step=1 / 9, local_steps=8, controls="fresh")
    )
    assert (verdict.radius, verdict.stable, verdict.flat_directions) == (1, True, 1)
    assert verdict.rate == pytest.approx(0.80342, abs=1e-3)


@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize(("local_steps", "cause"), [(4, "negative curvature"), (10, "method")])
def test_negative_curvature_is_told_from_a_fault_even_when_it_grows_faster(size, local_steps, cause):
    curvatures = np.random.default_rng(0).uniform(-0.5, 0.5, size) + np.zeros((2, 1))
    curvatures[:, :2] = [[1, -1], [9, -1]]
    problem = fk.Problem(
        lambda w, batch: jnp.mean(batch[0] @ w**2) / 2, [(c[None],) for c in curvatures], np.zeros(size)
    )
    method = fk.Scaffold(step=1 / 9, local_steps=local_steps, controls="lagged")
    verdict = fk.stability(problem, method, at=np.zeros(size))
    assert verdict.radius == pytest.approx((10 / 9) ** local_steps, abs=1e-3)
    assert (verdict.stable, verdict.cause, verdict.oscillates) == (False, cause, cause == "method")
    assert verdict.lowest_curvature == pytest.approx(-1, abs=1e-3)


def test_growth_that_the_pooled_loss_does_not_explain_is_the_methods_fault():
    verdict = fk.stability(fk.quadratic([[[-1]], [[3]]]), fk.FedAvg(step=0.2, local_steps=8))
    assert verdict.radius == pytest.approx((1.2**8 + 0.4**8) / 2)
    assert verdict.cause == "method"


@pytest.mark.parametrize(
    "method", [fk.FedAvg(step=0.8, local_steps=3), fk.Scaffold(step=0.8, local_steps=9, controls="lagged")]
)
def test_a_pytorch_module_gets_the_verdict_of_the_same_glm(logistic_clients, method):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(3, 1, bias=False).double()
    torch.nn.init.zeros_(module.weight)
    clients = [(torch.tensor(x), torch.tensor(y)[:, None]) for x, y in logistic_clients]
    problem = fk.from_torch(
        module, torch.nn.functional.binary_cross_entropy_with_logits, clients, compile=False
    )
    ours, theirs = fk.stability(fk.glm(logistic_clients), method), fk.stability(problem, method)
    for name in ("radius", "smoothness", "dissimilarity", "drift"):
        assert getattr(theirs, name) == pytest.approx(getattr(ours, name), abs=1e-7)
    assert theirs.guaranteed is None


def test_a_pytorch_network_matches_pytorchs_own_hessians():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(12, 15), torch.nn.Tanh(), torch.nn.Linear(15, 2))
    clients = [(torch.randn(20, 12) + shift, torch.randint(2, (20,))) for shift in (-1, 1)]
    loss, shapes = torch.nn.functional.cross_entropy, {k: v.shape for k, v in module.named_parameters()}

    def hessian(inputs, targets):
        def at(flat):
            parts = flat.split([shape.numel() for shape in shapes.values()])
            values = {k: part.view(shapes[k]) for k, part in zip(shapes, parts, strict=True)}
            return loss(torch.func.functional_call(module, values, inputs), targets)

        flat = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
        return torch.autograd.functional.hessian(at, flat, vectorize=True).double().numpy()

    hessians = np.array([hessian(*client) for client in clients])
    smoothness = np.abs(np.linalg.eigvalsh(hessians)).max()
    method = fk.Scaffold(step=0.5 / smoothness, local_steps=3, controls="lagged")
    verdict = fk.stability(fk.from_torch(module, loss, clients, compile=False), method)
    expected = radius(round_matrix("lagged", hessians, [0.5, 0.5], method.step, 3))
    assert verdict.radius == pytest.approx(expected, abs=1e-3)
    assert verdict.smoothness == pytest.approx(smoothness, rel=1e-3)
    assert verdict.dissimilarity == pytest.approx(np.linalg.norm(hessians[0] - hessians[1], 2) / 2, rel=1e-3)
    assert (verdict.local.spectrum.cause, verdict.point.place) == ("negative curvature", "the starting model")
