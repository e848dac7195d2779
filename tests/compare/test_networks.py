import numpy as np
import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")


def test_a_module_with_batch_statistics_is_compared_and_each_site_keeps_its_own():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))

    def client(shift):
        inputs = torch.randn(24, 2) + shift
        return inputs, (inputs[:, 0] > shift).long()

    clients, held = [client(0), client(5)], [client(0), client(5)]
    loss = torch.nn.functional.cross_entropy
    grid = fk.grid(fk.FedAvg, step=[0.01, 0.3], local_steps=3)
    comparison = fk.compare(fk.from_torch(module, loss, clients), grid, 4, test=held)
    assert comparison.table.test_accuracy.between(0, 1).all()

    best = next(method for method in comparison.best.values())
    steps = 4 * getattr(best, "local_steps", 1)
    for site, row in zip(clients, comparison.alone.itertuples(), strict=True):
        alone = fk.run(
            fk.from_torch(module, loss, [site]), fk.FedAvg(step=best.step, local_steps=steps), 1
        ).module
        with torch.no_grad():
            losses = [float(loss(alone.eval()(inputs), targets)) for inputs, targets in held]
        assert row.test_loss == pytest.approx(np.mean(losses), rel=1e-4)
