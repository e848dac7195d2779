"""Whether a setting trains a network."""

import re

import numpy as np
import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")


def digits(relabel=lambda y: y):
    X, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    X = torch.tensor(X / 16, dtype=torch.float32)
    parts = fk.partition(y, 4, alpha=0.3)
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10))
    clients = [(X[rows], torch.tensor(relabel(y[rows]))) for rows in parts]
    return fk.from_torch(module, torch.nn.CrossEntropyLoss(), clients)


@pytest.fixture(scope="module")
def problem():
    return digits()


def fedavg(step):
    return fk.FedAvg(step=step, local_steps=10, batch_size=32)


def test_a_dead_network_is_not_called_stable_and_the_step_named_learns(problem):
    result = fk.run(problem, fedavg(3.0), 60, metrics="accuracy")
    assert result.history.train_accuracy.iloc[-1] < 0.3
    assert result.status == "diverged"
    assert fk.stability(problem, fedavg(3.0), at=result).stable is False
    assert not fk.stability(problem, fedavg(3.0), at=result.params).stable
    verdict = fk.stability(problem, fedavg(3.0))
    assert verdict.stable is False
    for step in (float(re.search(r"step=([\d.]+)", result.message)[1]), verdict.advice.step):
        assert fk.run(problem, fedavg(step), 60, metrics="accuracy").history.train_accuracy.iloc[-1] > 0.9


@pytest.mark.parametrize("step", [0.003, 0.1])
def test_a_setting_that_trains_is_stable_at_a_tenth_of_the_cost_and_no_factor_is_printed(problem, step):
    verdict, result = fk.stability(problem, fedavg(step)), fk.run(problem, fedavg(step))
    assert (verdict.stable, verdict.training.rounds, result.status) == (True, 10, "budget")
    assert not re.search("radius|factor", verdict.summary())
    assert "point" not in vars(verdict.subject)  # no curvature was measured
    assert fk.stability(problem, fedavg(step), at=result).stable


def test_a_dead_network_that_has_learnt_only_the_common_class_is_diverged():
    result = fk.run(digits(relabel=lambda y: np.where(y < 3, y, 3)), fedavg(4.0), 60)
    assert 0.3 < result.history.loss.iloc[-1] / result.history.loss[0] < 0.6
    assert (result.status, "Try step=" in result.message) == ("diverged", True)


def test_a_quick_fall_from_the_first_plateau_is_no_collapse():
    from studies.small_networks import on_digits

    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    result = fk.run(
        on_digits(nn.Sequential(*layers), 4, 1.0), fk.FedAvgM(step=0.09, local_steps=10, batch_size=16), 30
    )
    assert (result.status, result.history.loss.iloc[-1] < 0.4) == ("budget", True)
