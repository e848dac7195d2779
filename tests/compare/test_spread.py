"""Sweeps that are interrupted, or that run in other processes and on a real Dask cluster on loopback."""

import json
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pandas as pd
import pytest

import fedkeel as fk
from fedkeel.analysis.compare import spread
from fedkeel.analysis.compare.saved import Saved
from fedkeel.analysis.compare.sweep import HELD, Sweep
from fedkeel.cli import main

GRID = fk.grid(fk.FedAvg, step=[0.1, 0.3], local_steps=[1, 2, 3, 4, 5, 6])
SHORT = {"rounds": 5, "baselines": False}


@pytest.fixture(scope="module")
def local(logistic):
    return fk.compare(logistic, GRID, **SHORT)


def test_an_interrupted_sweep_continues_without_repeating_a_run(logistic, local, tmp_path, monkeypatch):
    done, carry_out = [], Sweep.carry_out

    def counted(sweep, batch):
        if len(done) == 4 and not (tmp_path / "interrupted").exists():
            (tmp_path / "interrupted").touch()
            raise KeyboardInterrupt
        done.extend(batch)
        return carry_out(sweep, batch)

    monkeypatch.setattr(Sweep, "carry_out", counted)
    with pytest.raises(KeyboardInterrupt):
        fk.compare(logistic, GRID, checkpoint=tmp_path, jobs=1, **SHORT)
    continued = fk.compare(logistic, GRID, checkpoint=tmp_path, jobs=1, **SHORT)
    assert sorted(done) == list(range(12))
    assert continued.reused == 4
    pd.testing.assert_frame_equal(continued.history, local.history, check_exact=True)
    assert not HELD


def test_an_interrupt_stops_the_batches_on_other_cores(logistic, tmp_path, monkeypatch):
    monkeypatch.setattr(Saved, "save", mock.Mock(side_effect=KeyboardInterrupt))
    methods = fk.grid(fk.FedAvg, step=[1e-9, 2e-9], local_steps=2)  # which would take a billion rounds
    methods += fk.grid(fk.FedAvg, step=[1e300, 2e300], local_steps=3)
    monkeypatch.setattr(spread, "CORES", 2)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        fk.compare(logistic, methods, 10**9, tol=1e-9, baselines=False, checkpoint=tmp_path)
    assert threading.active_count() <= before


def test_saved_runs_serve_only_the_calls_that_would_repeat_them(sets, logistic, tmp_path):
    def reused(problem=logistic, methods=GRID[:1], **changes):
        return fk.compare(problem, methods, checkpoint=tmp_path, **SHORT | changes).reused

    assert (reused(), reused(), reused(methods=GRID[:2])) == (0, 1, 1)
    assert reused(rounds=6) == reused(start=np.ones(3)) == reused(seeds=[1]) == reused(fk.glm(sets[1])) == 0
    assert reused(fk.glm(sets[0], l2=0.1)) == reused(clients_per_round=2) == 0
    assert (reused(validation=sets[1]), reused(validation=sets[2]), reused(validation=sets[2])) == (0, 0, 1)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert (reused(), reused()) == (0, 1)


def test_threads_give_the_local_results(logistic, local):
    with joblib.parallel_config("threading"):
        pd.testing.assert_frame_equal(fk.compare(logistic, GRID, jobs=2, **SHORT).history, local.history)


@pytest.fixture(scope="module")
def cluster():
    """A scheduler and two worker processes, which their nannies restart."""
    distributed, psutil = map(pytest.importorskip, ["distributed", "psutil"])
    addresses = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **addresses) as running,
        distributed.Client(running, set_as_default=False) as client,
    ):
        processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        yield client


class Arrival:
    """Leaves a line in a file named after each process that unpickles it."""

    def __init__(self, folder):
        self.path = str(folder / "arrivals")

    def __reduce__(self):
        def arrive(path):
            with Path(path).open("a") as file:
                file.write(f"{os.getpid()}\n")

        return arrive, (self.path,)


def test_a_cluster_gives_the_local_results_and_each_worker_gets_the_data_once(
    cluster, logistic, local, tmp_path
):
    marked = logistic.replaced(mark=Arrival(tmp_path))
    with joblib.parallel_config("dask", client=cluster):
        spread = fk.compare(marked, GRID, **SHORT)
    pd.testing.assert_frame_equal(spread.history, local.history, check_exact=True)
    arrivals = [int(line) for line in (tmp_path / "arrivals").read_text().split() if int(line) != os.getpid()]
    assert sorted(arrivals) == sorted(cluster.run(os.getpid).values())
    assert not any(
        cluster.run(lambda dask_worker: [n for n in dask_worker.plugins if "fedkeel" in n]).values()
    )


def test_the_command_takes_a_schedulers_address(cluster, tmp_path, capsys):
    generator = np.random.default_rng(0)
    pd.DataFrame(
        {"y": generator.normal(size=30), "x": generator.normal(size=30), "s": [1, 2, 3] * 10}
    ).to_csv(tmp_path / "a.csv", index=False)
    words = [
        "compare",
        str(tmp_path / "a.csv"),
        *["--site", "s", "--formula", "y~x", "--method", "gd", "--rounds", "3", "--json"],
    ]
    before = cluster.run(lambda dask_worker: dask_worker.state.executed_count)
    assert main([*words, "--scheduler", cluster.scheduler.address]) == 0
    assert cluster.run(lambda dask_worker: dask_worker.state.executed_count) != before
    spread = json.loads(capsys.readouterr().out)
    assert main(words) == 0
    assert json.loads(capsys.readouterr().out) == spread


def test_a_killed_worker_loses_nothing(cluster, logistic, local, tmp_path):
    workers, victim = set(cluster.run(os.getpid).values()), tmp_path / "victim"

    def die_once(row, params):
        if row["round"] == 3 and os.getpid() in workers:
            try:
                victim.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    spread = fk.compare(logistic, GRID, callback=die_once, scheduler=cluster, **SHORT)
    assert victim.exists()
    pd.testing.assert_frame_equal(spread.history, local.history, rtol=1e-9)


def test_an_error_at_a_worker_reaches_the_caller(cluster, logistic):
    def fail(row, params):
        raise ZeroDivisionError("in the callback")

    with pytest.raises(ZeroDivisionError, match="in the callback"):
        fk.compare(logistic, GRID[:2], callback=fail, scheduler=cluster, **SHORT)


def test_what_is_no_address_is_refused(logistic):
    pytest.importorskip("distributed")
    with pytest.raises(fk.InputError, match="tcp://HOST:8786"):
        fk.compare(logistic, GRID, scheduler=7, **SHORT)
