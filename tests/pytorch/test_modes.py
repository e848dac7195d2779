"""What a module asks of autograd runs as PyTorch would run it, or is refused by name."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedkeel as fk
from fedkeel.deploy.training import OwnModel

torch = pytest.importorskip("torch")
nn = torch.nn


class Through(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner, self.last = nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self.inner, self.first(x)))


def problem_of(module, rows=8):
    generator = torch.Generator().manual_seed(0)
    client = torch.randn(rows, 2, generator=generator), torch.randn(rows, 1, generator=generator)
    return fk.from_torch(module, nn.MSELoss(), [client]), client


def faint_and_without_gradient(layer, h):
    with torch.no_grad():
        aside = layer(h)
    return h + 1e-6 * aside


def checkpointed(reentrant):
    return lambda layer, h: torch.utils.checkpoint.checkpoint(layer, h, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "middle",
    [faint_and_without_gradient, checkpointed(False), lambda f, h: f(h) if torch.is_grad_enabled() else h],
)
def test_a_step_is_pytorchs(middle):
    import torch.utils.checkpoint

    module = Through(middle)
    problem, (x, y) = problem_of(module)
    result = fk.run(problem, fk.FedAvg(step=0.1, local_optimizer="adam"), 1)
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    nn.functional.mse_loss(module(x), y).backward()
    optimizer.step()
    for name, value in module.state_dict().items():
        np.testing.assert_allclose(result.params[name], value, atol=1e-5)


def test_reentrant_checkpointing_is_refused():
    import torch.utils.checkpoint  # noqa: F401

    with pytest.raises(fk.InputError, match="use_reentrant=False"):
        problem_of(Through(checkpointed(True)))


def test_a_gradient_accumulation_hook_is_refused():
    on_tensor, on_node = nn.Linear(2, 1), nn.Linear(2, 1)
    on_tensor.bias.register_post_accumulate_grad_hook(lambda parameter: None)
    node = torch.autograd.graph.get_gradient_edge(on_node.bias).node
    node.register_hook(lambda *_: None)
    for module in (on_tensor, on_node):
        with pytest.raises(fk.InputError, match="bias has a gradient-accumulation hook"):
            problem_of(module)


@pytest.mark.parametrize(
    ("mode", "name"), [(lambda: torch.autocast("cpu"), "autocast"), (torch.inference_mode, "inference_mode")]
)
def test_an_enclosing_mode_is_refused(mode, name):
    module = nn.Linear(2, 1)
    problem, _ = problem_of(module)
    with mode(), pytest.raises(fk.InputError, match=name):
        fk.run(problem, fk.FedAvg(step=0.1), 1)
    with mode(), pytest.raises(fk.InputError, match=name):
        problem_of(module)


def test_an_enclosing_no_grad_changes_nothing():
    module, method = Through(lambda layer, h: layer(h).relu()), fk.FedAvg(step=0.1, batch_size=4)
    with torch.no_grad():
        inside = fk.run(problem_of(module)[0], method, 2)
    np.testing.assert_equal(inside.params, fk.run(problem_of(module)[0], method, 2).params)


def test_sites_tell_what_is_frozen_and_nothing_that_trains():
    def about(rows=8, frozen=1.0, buffer=1.0, attribute=1.0):
        module = nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.BatchNorm1d(3), nn.Linear(3, 1))
        module[0].weight.fill_(frozen), module[0].bias.zero_(), module[1].running_mean.normal_()
        module.register_buffer("scale", torch.tensor(buffer), persistent=False)
        module.table = torch.tensor(attribute)
        return OwnModel().about(problem_of(module, rows)[0])

    assert about() == about(rows=11)
    assert all(about() != about(**{name: 1.001}) for name in ("frozen", "buffer", "attribute"))


def test_sites_tell_the_arrays_that_a_jax_loss_holds():
    def about(rows, backbone):
        def loss(w, batch):
            return jnp.mean((batch[0] @ backbone @ w - 1) ** 2)

        return OwnModel().about(fk.Problem(loss, [(np.ones((rows, 2)),)], np.zeros(2)))

    assert about(5, np.eye(2)) == about(9, np.eye(2)) != about(5, 2 * np.eye(2))
