import copy
import importlib.util
import pickle

import numpy as np
import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def classes(sizes=(10, 30, 17), features=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(n, features, generator=generator, dtype=torch.float64) + i, torch.arange(n) % 3)
        for i, n in enumerate(sizes)
    ]


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), *middle, nn.Linear(6, 3)).double()


def fedavg_by_hand(module, loss, clients, steps, count=len, **sgd):
    """One round of FedAvg with exact gradients, by torch.optim. A client weighs `count(targets)`."""
    total, states = sum(count(y) for _, y in clients), []
    for x, y in clients:
        local = copy.deepcopy(module)
        optimizer = torch.optim.SGD([p for p in local.parameters() if p.requires_grad], **sgd)
        for _ in range(steps):
            optimizer.zero_grad()
            loss(local(x), y).backward()
            optimizer.step()
        states.append((count(y) / total, local.state_dict()))
    return {name: sum(share * state[name].double() for share, state in states) for name in states[0][1]}


def assert_state(module, expected):
    for name, value in module.state_dict().items():
        torch.testing.assert_close(value.double(), expected[name], rtol=0, atol=1e-12)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    "method",
    [
        fk.Scaffold(step=0.2, local_steps=4, batch_size=8),
        fk.Scaffold(step=0.2, local_steps=3, controls="lagged"),
        fk.FedProx(step=0.2, local_epochs=2, batch_size=8, mu=0.5, momentum=0.5, clip=0.4),
        fk.Newton(),
    ],
    ids=lambda method: method.label,
)
def test_a_linear_module_has_the_iterates_of_the_glm(method, compile):
    clients = [(x, (y > 0).double()) for x, y in classes()]
    module = nn.Linear(5, 1, bias=False).double()
    nn.init.zeros_(module.weight)
    problem = fk.from_torch(
        module, lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y), clients, compile=compile
    )
    ours = fk.run(problem, method, rounds=3, keep_iterates=True)
    glm = fk.run(fk.glm([(x.numpy(), y.numpy()) for x, y in clients]), method, rounds=3, keep_iterates=True)
    assert ours.engine == ("compiled" if compile else "torch")
    np.testing.assert_allclose([it["weight"][0] for it in ours.iterates], glm.iterates, rtol=0, atol=1e-10)
    assert ours.ledger == glm.ledger


@pytest.mark.parametrize(
    ("layers", "engine"),
    [
        ((nn.ReLU(), nn.LayerNorm(6), nn.GELU()), "compiled"),
        ((nn.Tanh(), nn.LeakyReLU(0.2), nn.SiLU(), nn.Sigmoid(), nn.Softmax(1)), "compiled"),
        ((nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten()), "torch"),
    ],
)
def test_a_round_equals_torch_optim_at_each_client(layers, engine):
    module, clients = net(*layers), classes()
    method = fk.FedAvg(step=0.1, local_steps=3, momentum=0.9, weight_decay=0.01)
    result = fk.run(fk.from_torch(module, F.cross_entropy, clients), method, rounds=1)
    assert result.engine == engine
    expected = fedavg_by_hand(module, F.cross_entropy, clients, 3, lr=0.1, momentum=0.9, weight_decay=0.01)
    assert_state(result.module, expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_with_tied_maxima_equals_torch_optim(memory_format):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 2, 1), nn.MaxPool2d(2), nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 0)), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(12, 3)).double().to(memory_format=memory_format)
    nn.init.ones_(module[0].weight)  # so that different pixels tie
    clients = [(torch.randint(2, (n, 2, 7, 6)).double(), torch.arange(n) % 3) for n in (5, 9)]
    result = fk.run(fk.from_torch(module, F.cross_entropy, clients), fk.FedAvg(step=0.1), rounds=1)
    assert result.engine == "compiled"
    assert_state(result.module, fedavg_by_hand(module, F.cross_entropy, clients, 1, lr=0.1))


class Peeking(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.sum() > 30 else 1)


CLASS_WEIGHTS = torch.tensor([1.0, 5, 2]).double()


def masked(clients):
    clients[0][1][:4] = -100
    return clients


@pytest.mark.parametrize(
    ("module", "loss", "clients", "count"),
    [
        (Peeking(5, 3).double(), F.cross_entropy, classes(), len),
        (net(), nn.CrossEntropyLoss(CLASS_WEIGHTS), classes(), lambda y: CLASS_WEIGHTS[y].sum()),
        (net(), nn.CrossEntropyLoss(reduction="sum"), classes((9, 9)), len),
        (net(), F.cross_entropy, masked(classes()), lambda y: int((y >= 0).sum())),
    ],
    ids=["branch on values", "class weights", "sum", "ignored targets"],
)
def test_what_padding_would_change_is_left_to_pytorch(module, loss, clients, count):
    result = fk.run(fk.from_torch(module, loss, clients), fk.FedAvg(step=0.01, local_steps=2), rounds=1)
    assert result.engine == "torch"
    assert_state(result.module, fedavg_by_hand(module, loss, clients, 2, count, lr=0.01))


def test_batch_norm_statistics_are_averaged_and_its_counter_takes_the_maximum():
    module, clients = net(nn.BatchNorm1d(6)), classes()
    problem = fk.from_torch(module, F.cross_entropy, clients)
    trained = fk.run(problem, fk.FedAvg(step=0.1, local_steps=2), rounds=1).module
    assert_state(trained, fedavg_by_hand(module, F.cross_entropy, clients, 2, lr=0.1))
    # 17 rows in batches of 4 end with a batch of one row, which BatchNorm alone would refuse.
    trained = fk.run(problem, fk.FedAvg(step=0.1, local_epochs=1, batch_size=4), rounds=1).module
    counter = trained[1].num_batches_tracked
    assert (counter.item(), counter.dtype, counter.ndim) == (8, torch.int64, 0)


def test_a_method_without_local_steps_updates_running_statistics():
    module, clients = net(nn.BatchNorm1d(6)), classes()
    result = fk.run(fk.from_torch(module, F.cross_entropy, clients), fk.GradientDescent(step=0.1), rounds=1)
    assert_state(result.module, fedavg_by_hand(module, F.cross_entropy, clients, 1, lr=0.1))


def test_dropout_follows_the_seed_and_leaves_the_user_alone():
    module = net(nn.Dropout(0.5)).eval()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    problem = fk.from_torch(module, F.cross_entropy, classes())
    method = fk.FedAvg(step=0.1, local_steps=3)
    first, other = (fk.run(problem, method, rounds=2, seed=seed) for seed in (1, 2))
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.rand(3)
    again = fk.run(pickle.loads(pickle.dumps(problem)), method, rounds=2, seed=1)
    assert np.array_equal(first.params["0.weight"], again.params["0.weight"])
    assert not np.array_equal(first.params["0.weight"], other.params["0.weight"])
    assert_state(module, before)
    assert not module.training
    assert all(p.grad is None for p in module.parameters())


@pytest.mark.parametrize("compile", [True, False])
def test_frozen_weights_are_not_sent_and_tied_ones_stay_tied(compile):
    module, clients = net(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), classes()
    module[3].weight = module[1].weight
    module[0].requires_grad_(False)
    problem = fk.from_torch(module, F.cross_entropy, clients, compile=compile)
    result = fk.run(problem, fk.FedAvg(step=0.1, local_steps=2), rounds=1)
    assert_state(result.module, fedavg_by_hand(module, F.cross_entropy, clients, 2, lr=0.1))
    assert torch.equal(result.module[0].weight, module[0].weight)
    assert result.module[3].weight is result.module[1].weight
    assert result.ledger.bytes_down == 3 * 8 * (36 + 6 + 6 + 18 + 3)


class Keywords(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class WholeDict(nn.Linear):
    def forward(self, batch):
        return super().forward(torch.cat([batch["left"], batch["right"]], 1))


class Counted(torch.utils.data.Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets, self.reads = inputs, targets, 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        self.reads += 1
        return {name: value[row] for name, value in self.inputs.items()}, self.targets[row]


@pytest.mark.parametrize("kind", [Keywords, WholeDict])
@pytest.mark.parametrize("lazy", [False, True])
def test_dict_inputs_and_datasets_give_the_result_of_tensors(kind, lazy):
    plain, module = nn.Linear(5, 3).double(), kind(5, 3).double()
    module.load_state_dict(plain.state_dict())
    tensors = classes((600, 900))
    clients = [({"left": x[:, :2], "right": x[:, 2:]}, y) for x, y in tensors]
    clients = [Counted(*client) for client in clients] if lazy else clients
    method = fk.Scaffold(step=0.1, local_steps=3, batch_size=4)
    problem = fk.from_torch(module, F.cross_entropy, clients)
    tried = clients[0].reads if lazy else 0
    result = fk.run(problem, method, rounds=2, eval_every=0)
    expected = fk.run(fk.from_torch(plain, F.cross_entropy, tensors), method, rounds=2, eval_every=0)
    np.testing.assert_allclose(result.params["weight"], expected.params["weight"], atol=1e-12)
    assert tried < 60
    assert not lazy or clients[0].reads - tried == 2 * 3 * 4


def test_a_method_that_stalls_in_dropouts_noise_has_not_converged():
    result = fk.run(
        fk.from_torch(net(nn.Dropout(0.5)), F.cross_entropy, classes()), fk.LBFGS(), 400, eval_every=0
    )
    assert result.status == "budget"
    assert "noise" in result.message


def test_a_lazy_dataset_that_draws_nothing_keeps_auto_exact():
    clients = [Counted({"left": x[:, :2], "right": x[:, 2:]}, y) for x, y in classes()]
    result = fk.run(fk.from_torch(Keywords(5, 3).double(), F.cross_entropy, clients), eval_every=0)
    assert result.status == "converged"


def test_sites_may_pad_their_texts_to_different_lengths():
    module = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 3)).double()
    clients = [(torch.randint(9, (n, length)), torch.arange(n) % 3) for n, length in [(6, 5), (8, 7)]]
    result = fk.run(fk.from_torch(module, F.cross_entropy, clients), fk.FedAvg(step=0.1), rounds=1)
    assert_state(result.module, fedavg_by_hand(module, F.cross_entropy, clients, 1, lr=0.1))


def test_clients_on_threads_give_the_result_by_hand_and_restore_the_thread_count():
    module = nn.Sequential(nn.Linear(5, 300), nn.ELU(), nn.Linear(300, 200), nn.Linear(200, 3)).double()
    threads, clients = torch.get_num_threads(), classes((10, 30, 700))
    result = fk.run(fk.from_torch(module, F.cross_entropy, clients), fk.FedAvg(step=0.01, local_steps=2), 1)
    assert_state(result.module, fedavg_by_hand(module, F.cross_entropy, clients, 2, lr=0.01))
    assert torch.get_num_threads() == threads


def test_held_out_accuracy_is_that_of_the_trained_module():
    x, y = classes((40,), seed=5)[0]
    problem = fk.from_torch(net(nn.ReLU()), F.cross_entropy, classes())
    result = fk.run(problem, fk.FedAvg(step=0.1, local_steps=2), rounds=2, test=(x, y))
    expected = (result.module(x).argmax(1) == y).double().mean().item()
    assert result.history["test_accuracy"].iloc[-1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ([(torch.zeros(4, 7), torch.zeros(4, dtype=torch.long))], "fails on client 0"),
        ({"a": (torch.zeros(4, 5), torch.zeros(3, dtype=torch.long))}, "client a differ in their number"),
        (
            {"a": (torch.full((4, 5), torch.nan), torch.zeros(4, dtype=torch.long))},
            "client a has NaN in row 0",
        ),
        ([*classes(), (torch.zeros(1, 6), torch.tensor([1]))], "fails on client 3"),
        ([*classes(), (torch.zeros(1, 5), torch.tensor([7]))], "Target 7"),
        ([torch.utils.data.TensorDataset(torch.zeros(0, 5), torch.zeros(0))], "no rows"),
    ],
)
def test_bad_clients_are_named_before_any_work(clients, message):
    with pytest.raises(fk.InputError, match=message):
        fk.from_torch(net(), F.cross_entropy, clients)


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"fedkeel\[torch\]"):
        fk.from_torch(None, None, [])
