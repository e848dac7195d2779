"""A method states its local work in one place, in its own words."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

import fedkeel as fk


@dataclass(frozen=True, kw_only=True)
class Renamed(fk.Method):
    lr: float
    tau: int
    rows: int | None = None
    momentum: float = 0.5  # the server's

    local_names: ClassVar = {"step": "lr", "local_steps": "tau", "batch_size": "rows", "momentum": None}


@dataclass(frozen=True, kw_only=True)
class Standard(fk.Method):
    step: float
    local_steps: int
    alpha: float


def test_other_names_are_declared_once():
    method = Renamed(lr=0.1, tau=5, rows=8)
    assert method.local_work == fk.LocalWork(step=0.1, local_steps=5, batch_size=8)
    assert method.with_local_work(step=0.2, local_steps=3, batch_size=None) == Renamed(lr=0.2, tau=3)
    assert [method.setting_name(name) for name in ("step", "momentum", "clip")] == ["lr", None, None]


def test_standard_names_need_no_declaration():
    method = Standard(step=0.1, local_steps=5, alpha=1.0)
    assert method.local_work == fk.LocalWork(step=0.1, local_steps=5)
    assert method.with_local_work(step=0.3, batch_size=None) == Standard(step=0.3, local_steps=5, alpha=1.0)
    with pytest.raises(fk.InputError, match="Standard has no setting for batch_size"):
        method.with_local_work(batch_size=4)


def test_steps_and_epochs_replace_each_other():
    by_epoch = fk.FedAvg(step=0.1, local_epochs=2, batch_size=8)
    assert by_epoch.local_work.steps_for(20) == 6
    by_step = by_epoch.with_local_work(local_steps=4)
    assert by_step == fk.FedAvg(step=0.1, local_steps=4, batch_size=8)
    assert by_step.with_local_work(local_epochs=2) == by_epoch


def test_built_in_methods_state_their_work():
    assert fk.LBFGS().local_work is None
    assert fk.FedAdam(step=0.1).local_work.server_optimizer is not None
    assert fk.FedProx(step=0.1, mu=2.0, weight_decay=0.5).local_work.added_curvature == 2.5
    assert fk.Scaffold(step=0.1, controls="lagged", control_batch_size=4).local_work.batch_sizes == (4,)
    assert fk.ClientSelection(step=0.1).local_work.selects_client


@pytest.mark.parametrize(("names", "named"), [({"rate": "step"}, "'rate'"), ({"step": "eta"}, "'eta'")])
def test_a_wrong_declaration_is_named(names, named):
    class Wrong(Standard):
        local_names = names

    with pytest.raises(fk.InputError, match=named):
        _ = Wrong(step=0.1, local_steps=1, alpha=1.0).local_work
