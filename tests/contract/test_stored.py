"""Checkpoints of each released format still continue. Never write these files again: migrate on reading."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import fedkeel as fk
from fedkeel.exchange import wire
from fedkeel.exchange.stable_names import saved_as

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


FILES = sorted(STORED.glob("format-*/*.fedkeel"))


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("file", FILES, ids=[f"{file.parent.name}-{file.stem}" for file in FILES])
def test_a_stored_checkpoint_continues_on_any_engine(file, engine, tmp_path):
    shutil.copy(file, tmp_path / "round-0000000001.fedkeel")
    resumed = fk.run(PROBLEM, METHODS[file.stem], 2, checkpoint=tmp_path, engine=engine)
    unbroken = fk.run(PROBLEM, METHODS[file.stem], 2, engine=engine)
    assert resumed.resumed_from == 1
    # These saves are older than Auto's check against the start, which changes only the model that it shows.
    ends = [
        run.state.point.tree if file.stem == "auto-minibatch" else run.params for run in (resumed, unbroken)
    ]
    np.testing.assert_allclose(*ends, rtol=1e-6)
    assert resumed.ledger.exchanges == unbroken.ledger.exchanges


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"newton"}))
def test_a_save_holds_no_module_path_and_continues_on_another_engine(name, tmp_path):
    method = METHODS[name]
    fk.run(PROBLEM, method, 1, checkpoint=tmp_path, engine="eager")
    assert b"fedkeel." not in next(tmp_path.iterdir()).read_bytes()
    assert b"fedkeel." not in wire.encode(method.resolve(size=4, sampled=False).memory(PROBLEM.start))
    resumed = fk.run(PROBLEM, method, 2, checkpoint=tmp_path, engine="compiled")
    assert resumed.resumed_from == 1
    np.testing.assert_allclose(resumed.params, fk.run(PROBLEM, method, 2).params, rtol=1e-6)


def test_a_moved_and_renamed_class_reads_what_it_saved():
    @saved_as("test.Moved")
    class Before(NamedTuple):
        value: int

    saved = wire.encode(Before(3))

    @saved_as("test.Moved")
    class After(NamedTuple):
        value: int

    assert type(wire.decode(saved)) is After
