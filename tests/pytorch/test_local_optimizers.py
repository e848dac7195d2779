"""Local optimisers take the steps of `torch.optim`, on every engine."""

import copy

import numpy as np
import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")
nn = torch.nn

OPTIMIZERS = {
    "adam": ({"weight_decay": 0.1}, lambda p: torch.optim.Adam(p, 0.05, weight_decay=0.1)),
    "adamw": ({"momentum": 0.8}, lambda p: torch.optim.AdamW(p, 0.05, betas=(0.8, 0.999))),
    "sgd": (
        {"momentum": 0.5, "weight_decay": 0.1},
        lambda p: torch.optim.SGD(p, 0.05, 0.5, weight_decay=0.1),
    ),
}


class SpareHead(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.body, self.head, self.spare = nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 2)
        self.gain, self.branches = nn.Parameter(torch.tensor(1.5)), branches

    def forward(self, x):
        head = self.spare if self.branches and x[0, 0] > 0 else self.head
        return self.gain * head(self.body(x).tanh())


def by_pytorch(module, clients, optimizer_of, steps, rounds):
    for _ in range(rounds):
        ends = []
        for x, y in clients:
            local = copy.deepcopy(module)
            optimizer = optimizer_of(local.parameters())
            for _ in range(steps):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local(x), y).backward()
                optimizer.step()
            ends.append(local.state_dict())
        module.load_state_dict({name: sum(end[name] for end in ends) / len(ends) for name in ends[0]})
    return module.state_dict()


def check(module, clients, name, engine, compile, **more):
    settings, optimizer_of = OPTIMIZERS[name]
    problem = fk.from_torch(module, nn.CrossEntropyLoss(), clients, compile=compile)
    method = fk.FedAvg(step=0.05, local_steps=5, local_optimizer=name, **settings, **more)
    result = fk.run(problem, method, 2, engine=engine, eval_every=0)
    for key, value in by_pytorch(module, clients, optimizer_of, 5, 2).items():
        np.testing.assert_allclose(result.params[key], value, rtol=1e-9, atol=1e-12, err_msg=key)
    return problem


def rows(count=6):
    torch.manual_seed(0)
    return [(torch.randn(count, 3).double(), torch.arange(count) % 2) for _ in range(2)]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("engine", ["compiled", "eager", "torch", "torch-batched"])
def test_steps_equal_pytorchs_restart_each_round_and_spare_an_unused_layer(name, engine):
    clients = rows()
    check(SpareHead().double(), clients, name, engine, compile=engine in ("compiled", "eager"))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compiled_updates_of_pytorchs_gradients_equal_its_optimisers(name, monkeypatch):
    monkeypatch.setattr("fedkeel.engines.pytorch_updates.FEWEST_COMPILED_STEPS", 1)
    clients = rows()
    clients[0][0][0, 0], clients[1][0][0, 0] = 1, -1
    check(SpareHead(branches=True).double(), clients, name, "torch", compile=False)


def test_compiled_minibatch_steps_equal_pytorchs():
    clients = [(x[:1].repeat(6, 1), y[:1].repeat(6) + i) for i, (x, y) in enumerate(rows())]
    module = SpareHead().double()
    module.body = nn.Sequential(module.body, nn.ELU())
    assert check(module, clients, "adamw", None, compile=True, batch_size=2).in_loop(2) is not None


@pytest.mark.parametrize("engine", ["torch", "eager"])
def test_a_head_decays_only_at_the_clients_that_use_it(engine):
    clients = rows()
    clients[0][0][0, 0], clients[1][0][0, 0] = 1, -1
    check(SpareHead(branches=True).double(), clients, "adamw", engine, compile=True)


@pytest.mark.parametrize("kind", [fk.Scaffold, fk.ClientSelection, fk.FedAdam])
def test_other_methods_with_local_adam_agree_between_engines(kind):
    problem = fk.glm([(x.numpy(), y.numpy()) for x, y in rows(12)], l2=0.1)
    method = kind(step=0.02, local_steps=3, batch_size=4, local_optimizer="adam")
    compiled, eager = (fk.run(problem, method, 5, engine=engine) for engine in ("compiled", "eager"))
    np.testing.assert_allclose(compiled.params, eager.params, rtol=1e-8)
    assert compiled.history.loss.iloc[-1] < compiled.history.loss.iloc[0]


def test_an_optimiser_without_a_meaning_is_refused():
    with pytest.raises(fk.InputError, match="FedNova cannot weigh the steps of adam"):
        fk.FedNova(step=0.1, local_optimizer="adam")
    with pytest.raises(fk.InputError, match="local_optimizer must be one of"):
        fk.FedAvg(step=0.1, local_optimizer="lion")
