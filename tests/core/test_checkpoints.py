import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedkeel as fk

RNG = np.random.default_rng(0)
CLIENTS = [(RNG.normal(size=(n, 3)), RNG.integers(2, size=n)) for n in (9, 20, 14, 3)]
PROBLEM, METHOD = fk.glm(CLIENTS), fk.Scaffold(step=0.1, local_steps=3, batch_size=4)


def run(rounds, folder=None, method=METHOD, problem=PROBLEM, **more):
    return fk.run(problem, method, rounds, clients_per_round=2, checkpoint=folder, **more)


def adam():
    return fk.FedAdam(step=0.1, local_steps=3, batch_size=4, server_step=0.1)


def test_another_process_continues_bit_for_bit(tmp_path):
    script = f"""from core.test_checkpoints import *
run(3, {str(tmp_path / "a")!r}); run(3, {str(tmp_path / "b")!r}, adam())"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
    for folder, method in [("a", METHOD), ("b", adam())]:
        resumed, unbroken = run(6, tmp_path / folder, method), run(6, None, method)
        assert resumed.resumed_from == 3
        assert np.array_equal(resumed.params, unbroken.params)
        assert resumed.history.equals(unbroken.history)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": fk.Scaffold(step=0.2, local_steps=3, batch_size=4)}, "method"),
        ({"method": fk.FedAvg(step=0.1, local_steps=3, batch_size=4)}, "method"),
        ({"problem": fk.glm(CLIENTS, l2=0.1)}, "problem"),
        ({"problem": fk.glm([*CLIENTS[:3], (CLIENTS[3][0], 1 - CLIENTS[3][1])])}, "problem"),
        ({"seed": 1}, "seed"),
        ({"tol": 1e-3}, "tol"),
        ({"stop_early": False}, "stop_early"),
        ({"validation": CLIENTS[1]}, "validation"),
        ({"start": np.ones(3)}, "start"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(tmp_path, change, named):
    run(3, tmp_path)
    with pytest.raises(fk.InputError, match=f"another {named}"):
        run(6, tmp_path, **change)
    assert run(6, tmp_path).resumed_from == 3


def test_optimisers_and_schedules_are_told_apart(tmp_path):
    import optax

    def method(rate=0.1, drop=40, server_drop=50):
        optimizer = optax.adam(optax.piecewise_constant_schedule(rate, {server_drop: 0.1}))
        return fk.FedAvg(step=lambda r: 0.1 if r < drop else 0.01, server_optimizer=optimizer)

    run(2, tmp_path, method())
    for other in (method(rate=0.2), method(drop=41), method(server_drop=51)):
        with pytest.raises(fk.InputError, match="another method"):
            run(4, tmp_path, other)
    assert run(4, tmp_path, method()).resumed_from == 2


def test_other_held_out_rows_and_a_slightly_other_penalty_are_refused(tmp_path):
    def call(rounds, penalty, held):
        def loss(w, batch):
            return ((batch[0] @ w - batch[1]) ** 2).mean() + penalty * w @ w

        return run(rounds, tmp_path, problem=fk.Problem(loss, CLIENTS, np.zeros(3, "f4")), test=CLIENTS[held])

    call(1, 1e-6, 0)
    for penalty, held, named in [(2e-6, 0, "problem"), (1e-6, 1, "validation, test")]:
        with pytest.raises(fk.InputError, match=f"another {named}"):
            call(2, penalty, held)
    assert call(1, 1e-6, 0).resumed_from == 1


def test_a_file_in_place_of_the_folder_is_named():
    with pytest.raises(fk.InputError, match="must name a folder"):
        run(1, __file__)


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b""])
def test_a_damaged_file_loses_only_the_newest_save(tmp_path, damage):
    run(6, tmp_path, checkpoint_every=2)
    newest = max(tmp_path.iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        resumed = run(8, tmp_path)
    assert resumed.resumed_from == 4
    assert np.array_equal(resumed.params, run(8).params)


def test_a_full_disk_loses_only_the_newest_save(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(3, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.warns(UserWarning, match="No space left"):
            assert run(5, tmp_path).rounds == 5
    assert run(6, tmp_path).resumed_from == 3


def test_a_checkpoint_past_the_rounds_asked_for_is_refused(tmp_path):
    run(3, tmp_path)
    with pytest.raises(fk.InputError, match="at round 3"):
        run(2, tmp_path)


def test_a_newer_format_is_named(tmp_path):
    run(1, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"checkpoint 2 ", b"checkpoint 3 ", 1))
    with pytest.raises(fk.InputError, match="format 3"):
        run(2, tmp_path)
