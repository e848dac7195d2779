"""The engine for accelerators, run on the CPU against the one that takes clients one by one."""

import numpy as np
import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")
nn = torch.nn


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[:, None])[0][:, 0]


def problem(*middle):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 6), *middle, nn.Linear(6, 3)).double()
    clients = [(torch.randn(n, 5).double() + i, torch.arange(n) % 3) for i, n in enumerate([12, 30, 12, 3])]
    return fk.from_torch(module, nn.CrossEntropyLoss(), clients, compile=False)


@pytest.fixture
def widths(monkeypatch):
    """How many clients took each batched loop."""
    from fedkeel.engines import pytorch_batched

    seen, together = [], pytorch_batched._loops_at_once

    def counted(loops):
        finished = together(loops)
        seen.append(len(finished))
        return finished

    monkeypatch.setattr(pytorch_batched, "_loops_at_once", counted)
    return seen


def assert_as_one_by_one(problem, method):
    batched, single = (fk.run(problem, method, 2, engine=engine) for engine in ("torch-batched", "torch"))
    torch.testing.assert_close(batched.module.state_dict(), single.module.state_dict(), rtol=0, atol=1e-11)
    assert batched.ledger == single.ledger


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (fk.Scaffold(step=0.1, local_steps=3, batch_size=4), [3, 3]),
        (fk.FedProx(step=0.1, local_epochs=1, batch_size=8, mu=1, momentum=0.5, clip=0.3), [2, 2]),
        (fk.Scaffold(step=0.1, local_steps=2, controls="lagged"), [2, 2]),
        (fk.Auto(batch_size=4, local_steps=3), [3, 3]),
        (fk.FedAvg(step=0.1, local_epochs=1, batch_size=11), []),  # the last batch has one row
        (fk.GradientDescent(step=0.1), []),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_clients_side_by_side_give_the_result_of_one_by_one(method, expected, widths):
    assert_as_one_by_one(problem(nn.BatchNorm1d(6), nn.Tanh()), method)
    assert widths == expected


def test_a_module_that_vmap_refuses_goes_one_by_one(widths):
    assert_as_one_by_one(problem(Recurrent(6, 6, batch_first=True)), fk.FedAvg(step=0.1, batch_size=3))


def test_dropout_side_by_side_follows_the_seed(widths):
    noisy, method = problem(nn.Dropout(0.5)), fk.FedAvg(step=0.1, local_steps=2)
    first, other, again = (fk.run(noisy, method, 1, seed=s, engine="torch-batched").params for s in (1, 2, 1))
    assert np.array_equal(first["0.weight"], again["0.weight"])
    assert not np.array_equal(first["0.weight"], other["0.weight"])
    assert widths == [2, 2, 2]
