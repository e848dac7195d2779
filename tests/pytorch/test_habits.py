"""Modules and losses as people write them, against a loop of torch.optim."""

import copy
import random

import numpy as np
import pytest
from pytorch.test_from_torch import F, assert_state, classes, fedavg_by_hand, net, nn, torch

import fedkeel as fk

TWO_STEPS = fk.FedAvg(step=0.1, local_steps=2)


class WarmingUp(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(self.calls / 3, 1)


class ClippedBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.2, 0.2))


class Clipping(nn.Linear):
    def forward(self, x):
        return ClippedBackward.apply(super().forward(x))


@pytest.mark.parametrize("kind", [WarmingUp, Clipping])
def test_python_state_and_a_backward_pass_of_its_own_act_as_in_pytorch(kind):
    module, clients = kind(5, 3).double(), classes((2, 30, 600))
    problem = fk.from_torch(module, F.cross_entropy, clients)
    for _ in range(2):
        trained = fk.run(problem, TWO_STEPS, rounds=1).module
        assert_state(trained, fedavg_by_hand(module, F.cross_entropy, clients, 2, lr=0.1))


def test_hooks_see_every_step_and_can_mask_a_gradient():
    module, seen = net(), []
    module[0].weight.register_hook(torch.zeros_like)
    module.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    problem = fk.from_torch(module, F.cross_entropy, classes())
    seen.clear()
    trained = fk.run(problem, TWO_STEPS, rounds=1, eval_every=0).module
    assert seen == [10, 10, 30, 30, 17, 17]
    assert trained[0].weight.equal(module[0].weight)


def test_a_pruned_module_trains_and_stays_pruned():
    from torch.nn.utils import prune

    module = net()
    prune.l1_unstructured(module[0], "weight", 0.5)
    trained = fk.run(fk.from_torch(module, F.cross_entropy, classes()), TWO_STEPS, rounds=1).module
    assert (trained[0].weight_orig != module[0].weight_orig).equal(module[0].weight_mask.bool())


def test_the_loss_in_the_history_is_that_of_evaluation_mode():
    class Tempered(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if self.training else 2)

    module, ((x, y),) = Tempered(5, 3).double(), classes((20,))
    history = fk.run(fk.from_torch(module, F.cross_entropy, [(x, y)]), TWO_STEPS, rounds=0).history
    assert history.loss[0] == pytest.approx(F.cross_entropy(module.eval()(x), y).item())


def test_row_0_has_the_users_running_statistics_whatever_the_method_does_first():
    module, ((x, y),) = net(nn.BatchNorm1d(6)), classes((20,))
    lagged = fk.Scaffold(step=0.1, controls="lagged")
    history = fk.run(fk.from_torch(module, F.cross_entropy, [(x, y)]), lagged, rounds=0).history
    assert history.loss[0] == pytest.approx(F.cross_entropy(module.eval()(x), y).item())


@pytest.mark.filterwarnings("error:Using a target size")
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.BCEWithLogitsLoss()])
def test_squeeze_takes_a_batch_of_one_row(loss, compile):
    module, clients = nn.Linear(5, 1).double(), [(x, (y > 0).double()) for x, y in classes((1, 9))]
    problem = fk.from_torch(module, lambda out, y: loss(out.squeeze(), y), clients, compile=compile)
    expected = fedavg_by_hand(module, lambda out, y: loss(out[:, 0], y), clients, 2, lr=0.1)
    assert_state(fk.run(problem, TWO_STEPS, rounds=1).module, expected)


def test_outputs_that_would_be_compared_with_every_target_are_refused():
    with pytest.raises(fk.InputError, match="target size"):
        fk.from_torch(nn.Linear(5, 1), nn.MSELoss(), [(x, y.double()) for x, y in classes()])


def test_a_penalty_on_the_users_own_module_is_refused():
    module = net()
    with pytest.raises(fk.InputError, match=r"reads 0\.weight .* weight_decay="):
        fk.from_torch(module, lambda out, y: F.cross_entropy(out, y) + module[0].weight.norm(), classes())


def test_a_mask_that_only_a_small_client_has_keeps_its_meaning():
    def masked(out, y):
        return (y[:, 3] * ((out - y[:, :3]) ** 2).sum(1)).sum() / y[:, 3].sum()

    module, clients = net(), [(x, torch.ones(len(x), 4).double()) for x, _ in classes((200, 6))]
    clients[1][1][2, 3] = 0.25
    result = fk.run(fk.from_torch(module, masked, clients), TWO_STEPS, rounds=1)
    assert_state(result.module, fedavg_by_hand(module, masked, clients, 2, lambda y: y[:, 3].sum(), lr=0.1))


def test_draws_from_numpy_and_python_follow_the_seed():
    class Shaken(nn.Linear):
        def forward(self, x):
            return super().forward(x) * random.random() * np.random.rand()

    problem = fk.from_torch(Shaken(5, 3), F.cross_entropy, classes())
    before = random.getstate(), np.random.get_state()[2]
    first, again, other = (fk.run(problem, TWO_STEPS, rounds=1, seed=s).params["bias"] for s in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert (random.getstate(), np.random.get_state()[2]) == before


def test_sparse_bags_have_the_curvature_of_their_linear_layer():
    tokens, labels = (
        torch.randint(4, (12, 3), generator=torch.Generator().manual_seed(0)),
        torch.arange(12) % 2,
    )
    bag, linear = nn.EmbeddingBag(4, 2, sparse=True).double(), nn.Linear(4, 2, bias=False).double()
    linear.weight.data = bag.weight.data.T.clone()
    ours, expected = (
        fk.run(
            fk.from_torch(module, F.mse_loss, [(x, F.one_hot(labels).double())], compile=False),
            fk.Newton(),
            1,
        )
        for module, x in [(bag, tokens), (linear, F.one_hot(tokens).double().mean(1))]
    )
    np.testing.assert_allclose(ours.params["weight"], expected.params["weight"].T, atol=1e-8)


def test_later_changes_to_the_users_tensors_do_not_reach_a_problem():
    module, clients = net(), classes()
    expected = fedavg_by_hand(module, F.cross_entropy, clients, 2, lr=0.1)
    problem = fk.from_torch(module, F.cross_entropy, clients, compile=False)
    clients[0][0].zero_()
    trained = fk.run(problem, TWO_STEPS, rounds=1, start=dict(module.named_parameters())).module
    assert_state(trained, expected)


def test_a_checkpoint_of_other_layers_is_refused(tmp_path):
    def run(module, rounds):
        return fk.run(
            fk.from_torch(module, F.cross_entropy, classes()), TWO_STEPS, rounds, checkpoint=tmp_path
        )

    module = net(nn.BatchNorm1d(6), nn.Dropout(0.1))
    run(module, 1)
    for layer, name in [(1, "momentum"), (2, "p")]:
        other = copy.deepcopy(module)
        setattr(other[layer], name, 0.2)
        with pytest.raises(fk.InputError, match="another problem"):
            run(other, 2)
    assert run(module, 2).resumed_from == 1


@pytest.mark.parametrize("compile", [True, False])
def test_a_token_or_class_out_of_range_is_named_before_any_work(compile):
    clients = classes()
    clients[2][1][5] = 3
    with pytest.raises(fk.InputError, match="client 2: Target 3"):
        fk.from_torch(net(), F.cross_entropy, clients, compile=compile)
    tokens = [(torch.ones(n, 4, dtype=torch.long), torch.arange(n) % 2) for n in (40, 30)]
    tokens[1][0][7] = torch.tensor([0, 0, 0, 4])
    with pytest.raises(fk.InputError, match="client 1"):
        fk.from_torch(nn.EmbeddingBag(4, 2), F.cross_entropy, tokens, compile=compile)


def test_auto_shows_a_model_only_with_the_running_statistics_that_it_was_checked_with():
    module, clients = net(nn.BatchNorm1d(6)), classes()
    x, y = (torch.cat(column) for column in zip(*clients, strict=True))
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
    problem = fk.from_torch(module, F.cross_entropy, clients, compile=False)
    history = fk.run(problem, fk.Auto(batch_size=4, local_steps=10), 6).history
    assert history.gain_over_start.min() < 0
    assert history.loss.max() == history.loss[0]
