"""A module on each device that is present, against the same steps by hand on the CPU."""

import copy

import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.flatten(1, 2))[0][:, -1]


MODULES = {
    "convolutional": lambda: [
        nn.Conv2d(2, 8, 3),
        nn.GroupNorm(2, 8),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32, 3),
    ],
    "recurrent": lambda: [Recurrent(4, 3, batch_first=True)],
    "attention": lambda: [
        nn.Flatten(1, 2),
        nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True),
        nn.Flatten(),
        nn.Linear(32, 3),
    ],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("kind", MODULES)
def test_a_round_in_float32_gives_the_mean_of_the_clients_own_steps(kind, device):
    torch.manual_seed(0)
    module = nn.Sequential(*MODULES[kind]())
    clients = [(x, torch.arange(12) % 3) for x in torch.randn(3, 12, 2, 4, 4)]
    ends = [copy.deepcopy(module) for _ in clients]
    for own, (x, y) in zip(ends, clients, strict=True):
        for _ in range(2):
            own.zero_grad()
            F.cross_entropy(own(x), y).backward()
            torch.optim.SGD(own.parameters(), 0.5).step()
    problem = fk.from_torch(module, F.cross_entropy, clients, device=device)
    result = fk.run(problem, fk.FedAvg(step=0.5, local_steps=2), rounds=1)
    for name, value in result.module.cpu().state_dict().items():
        mean = sum(own.state_dict()[name] for own in ends) / 3
        torch.testing.assert_close(value, mean, rtol=0, atol=1e-5 if device == "cpu" else 2e-3)  # for TF32
