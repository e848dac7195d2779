"""Modules that the quicker ways could get wrong take the steps of a plain PyTorch loop."""

import copy

import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")
updates = pytest.importorskip("fedkeel.engines.pytorch_updates")
nn, F = torch.nn, torch.nn.functional


def check(module, clients, steps, batch_size=None, **settings):
    """One round with momentum. With a batch size, each client's rows must be alike."""
    module, ends = module.double(), []
    for x, y in clients:
        local = copy.deepcopy(module)
        optimizer = torch.optim.SGD(local.parameters(), 0.2, momentum=0.5)
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(local(x), y).backward()
            optimizer.step()
        ends.append({name: len(x) * value for name, value in local.state_dict().items()})
    rows = sum(len(x) for x, _ in clients)
    problem = fk.from_torch(module, F.cross_entropy, clients, **settings)
    result = fk.run(problem, fk.FedAvg(step=0.2, local_steps=steps, momentum=0.5, batch_size=batch_size), 1)
    by_hand = {name: sum(end[name] for end in ends) / rows for name in ends[0]}
    torch.testing.assert_close(result.module.state_dict(), by_hand, rtol=0, atol=1e-11)
    return problem


def client(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64), torch.arange(shape[0]) % 3


def test_an_embedding_keeps_its_largest_norm_under_compiled_updates():
    labels = client(6, 1)[1]
    module = nn.Sequential(nn.Embedding(9, 4, max_norm=1), nn.Flatten(), nn.Linear(8, 3))
    check(module, [(torch.randint(9, (6, 2)), labels)], updates.FEWEST_COMPILED_STEPS)


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(x)


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.8, 0.8)
        return super().forward(x)


class Shrunk(nn.Linear):
    def forward(self, x):
        output = F.linear(x, self.weight.clone())
        if self.training:
            self.weight.data.mul_(0.9)
        return output


@pytest.mark.parametrize("kind", [MaxNorm, Clamped, Shrunk])
@pytest.mark.parametrize("steps", [3, 9])
def test_what_forward_writes_to_a_parameter_is_kept(kind, steps):
    x, y = client(1, 5)
    check(kind(5, 3), [(x.repeat(4, 1), y.repeat(4)), (-x.repeat(4, 1), y.repeat(4))], steps, batch_size=2)


class Teaching(nn.Linear):
    def __init__(self, as_buffer):
        super().__init__(5, 3)
        start = self.weight.detach().clone()
        self.teacher = nn.Buffer(start) if as_buffer else nn.Parameter(start, requires_grad=False)

    def forward(self, x):
        if self.training:
            self.teacher.lerp_(self.weight.detach(), 0.1)
        return super().forward(x) + F.linear(x, self.teacher)


def test_a_moving_average_is_refused_as_a_frozen_parameter_and_trains_as_a_buffer():
    with pytest.raises(fk.InputError, match="frozen parameter teacher"):
        fk.from_torch(Teaching(as_buffer=False), F.cross_entropy, [client(6, 5)])
    check(Teaching(as_buffer=True), [client(6, 5), client(4, 5)], 3)
    table = nn.Embedding.from_pretrained(torch.randn(9, 4), max_norm=1)
    fk.from_torch(
        nn.Sequential(table, nn.Linear(4, 3)), F.cross_entropy, [(torch.arange(6), torch.arange(6) % 3)]
    )


class Wandering(nn.ModuleList):
    """Skips layers by the bits of its count of steps, where LayerDrop would draw."""

    calls = 0

    def forward(self, x):
        for bit, layer in enumerate(self):
            x = x if self.calls >> bit & 1 else x + layer(x).tanh()
        self.calls += self.training
        return x


def test_layers_that_come_and_go_are_not_compiled_anew(monkeypatch):
    patterns, compiled = set(), updates.compiled

    def noting(*settings, **named):
        return lambda *given: patterns.add(given[-1]) or compiled(*settings, **named)(*given)

    monkeypatch.setattr(updates, "compiled", noting)
    module = nn.Sequential(nn.Linear(3, 3), Wandering(nn.Linear(3, 3) for _ in range(4)))
    check(module, [client(6, 3)], 12)
    assert len(patterns) == 1


class RowByRow(nn.Sequential):
    def forward(self, x):
        return torch.cat([nn.Sequential.forward(self, row) for row in x.split(1)])


@pytest.mark.parametrize("kind", [nn.Sequential, RowByRow])
def test_instance_norm_has_its_gradient_on_a_lone_row(kind):
    clients, head = (
        [client(6, 3, 6, 6), client(1, 3, 6, 6)],
        (nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    module = kind(nn.Conv2d(3, 16, 3), nn.InstanceNorm2d(16, affine=True), nn.Conv2d(16, 3, 3), *head)
    check(module, clients, 2, compile=False)


class ViewingLargeImages(nn.Module):
    def forward(self, x):
        return x.flatten(1) if x.shape[-1] == 2 else F.adaptive_avg_pool2d(x, 2).view(len(x), -1)


def test_a_view_that_the_trial_did_not_meet_is_given_the_usual_layout():
    clients = [client(6, 3, 4, 4), client(4, 3, 6, 6)]
    problem = check(nn.Sequential(nn.Conv2d(3, 4, 3), ViewingLargeImages(), nn.Linear(16, 3)), clients, 2)
    assert problem.network.channels_last


def test_a_replayed_elu_has_its_whole_slope_at_zero():
    jax, operators = pytest.importorskip("jax"), pytest.importorskip("fedkeel.problems.pytorch.operators")
    zero = torch.zeros((), requires_grad=True)
    assert jax.grad(operators.TRAINING["elu"])(0.0) == torch.autograd.grad(F.elu(zero), zero)[0].item()
