"""Checkpoints of each released format still continue. Never write these files again: migrate on reading."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fedkeel as fk

STORED = Path(__file__).parent / "stored"
ROWS = np.arange(72).reshape(24, 3) ** 2 % 7 - 3.0
PROBLEM = fk.glm([(ROWS[:9], ROWS[1:10, 0] > -2), (ROWS[9:], ROWS[:15, 1] > 0)], l2=0.125)
LOCAL = {"step": 0.125, "local_steps": 3}
METHODS = {
    "gd": fk.GradientDescent(step=0.125),
    "fedavg": fk.FedAvg(**LOCAL, batch_size=4),
    "scaffold": fk.Scaffold(**LOCAL, controls="lagged"),
    "selection": fk.ClientSelection(**LOCAL),
    "triggered": fk.TriggeredScaffold(**LOCAL),
    "fedadam": fk.FedAdam(**LOCAL),
    "fednova": fk.FedNova(**LOCAL),
    "newton": fk.Newton(),
    "lbfgs": fk.LBFGS(),
    "auto": fk.Auto(),
    "auto-minibatch": fk.Auto(batch_size=4, local_steps=3),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_checkpoint_of_format_1_continues(name, tmp_path):
    shutil.copy(STORED / "format-1" / f"{name}.fedkeel", tmp_path / "round-0000000001.fedkeel")
    resumed, unbroken = (fk.run(PROBLEM, METHODS[name], 2, checkpoint=folder) for folder in (tmp_path, None))
    assert resumed.resumed_from == 1
    np.testing.assert_allclose(resumed.params, unbroken.params, rtol=1e-6)
    assert resumed.ledger.exchanges == unbroken.ledger.exchanges
