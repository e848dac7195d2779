"""A site's machine: a full disk, its files, and what Linux can show of Windows."""

import ast
import errno
import json
import os
import sys
import tracemalloc
from pathlib import Path, PureWindowsPath
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from deploy.simulated import Mean, Network, constant_sites
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.deploy.credentials import file_name
from fedkeel.deploy.progress import Transfer
from fedkeel.deploy.site import claim, log
from fedkeel.errors import Absent
from fedkeel.exchange import shelf, spill, tensors
from fedkeel.exchange.pieces import Pieces

QUIET = {"eval_every": 0, "stop_early": False}


@pytest.fixture
def network(tmp_path):
    return Network.of(constant_sites([1, 2, 3], rows=[10, 30, 60]), tmp_path)


@pytest.mark.parametrize("writer", ["log.write", "memory_store.write"])
def test_a_site_outlasts_a_full_disk_and_names_it(network, monkeypatch, writer):
    problem, (part, method) = network.problem(), writer.split(".")
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    monkeypatch.setattr(getattr(network.nodes["b"], part), method, full)
    with pytest.raises(Absent, match=r"^site b: its disk is full"):
        fk.run(problem, Mean(), rounds=1, **QUIET)
    monkeypatch.undo()
    assert fk.run(problem, Mean(), rounds=1, **QUIET).params.item() == pytest.approx(2.5)


def test_a_log_is_readable_by_its_owner_alone_also_an_older_one(network, tmp_path):
    (old := tmp_path / "old.log").touch(0o644)
    log.SiteLog(old)
    assert {path.stat().st_mode & 0o777 for path in (old, tmp_path / "a" / "site.log")} == {0o600}


def test_a_folder_in_use_admits_no_second_process_and_keeps_its_memory(tmp_path, monkeypatch, capsys):
    from fedkeel.deploy.flower import enrolment

    monkeypatch.setattr(claim, "ENDING_SECONDS", 0)
    (invitation,) = enrolment.create(tmp_path, ["york"], "127.0.0.1:1")
    (released := invitation.with_suffix(".site") / "released").mkdir(parents=True)
    with claim.claimed(released.parent):
        assert main(["join", str(invitation), "york.csv", "--allow", "age", "--forget"]) == 2
    assert ("another process is answering" in capsys.readouterr().err, released.exists()) == (True, True)


def test_the_time_out_counts_from_the_last_progress_and_nothing_is_sent_again(network):
    problem, held = network.problem(), []
    network.fault = lambda site, request, reply: held.append((site, reply)) or []

    def under_way():
        if network.now == 500:
            network.on_the_way += held
        return dict.fromkeys("abc", Transfer(int(network.now) // 50, 10))

    network.under_way = under_way
    assert fk.run(problem, Mean(), rounds=1, **QUIET).params.item() == pytest.approx(2.5)
    assert (len(held), network.now) == (3, 500)


def test_a_child_under_a_windows_code_page_names_any_site_and_leaves_standard_input_empty(
    tmp_path, monkeypatch
):
    from deploy.lines import until

    from fedkeel.deploy.flower import enrolment
    from fedkeel.deploy.flower.loopback import free_port
    from fedkeel.deploy.processes import Child

    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    enrolment.create(tmp_path / "federation", ["Łódź"], f"127.0.0.1:{free_port()}")
    child = Child("superlink", tmp_path / "out")
    try:
        child.tell(
            json.dumps({"federation": str(tmp_path / "federation"), "scratch": str(tmp_path / "none")})
        )
        assert until(child.said).endswith("for Łódź")
        if sys.platform == "linux":
            assert Path(f"/proc/{child.process.pid}/fd/0").readlink() == Path(os.devnull)
    finally:
        child.stop()
    assert child.process.returncode == 0


def test_the_package_uses_nothing_that_only_posix_has():
    modules = {"fcntl", "grp", "pwd", "pty", "resource", "termios"}
    calls = {"fork", "kill", "killpg", "setsid", "getuid", "fchmod", "statvfs", "sysconf", "uname", "symlink"}
    names = {f"os.{call}" for call in calls} | {f"signal.SIG{s}" for s in ("KILL", "HUP", "ALRM", "PIPE")}
    found = []
    for path in Path(fk.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.alias(name=name) | ast.ImportFrom(module=name) if name in modules:
                    found.append((path.name, name))
                case ast.Attribute(ast.Name(owner), name) if f"{owner}.{name}" in names:
                    found.append((path.name, name))
    assert found == []


@pytest.mark.parametrize("secure", [True, False])
def test_the_analysts_memory_does_not_grow_with_the_sites(tmp_path, secure):
    size = 250_000  # a 2 MB model

    def peak(names):
        (folder := tmp_path / names).mkdir()
        rows = np.random.default_rng(0).normal(size=(1, size)) / 1e3
        problem = fk.glm(dict.fromkeys(names, (rows, [1.0])), family="gaussian")
        network, files = Network.of(problem, folder, secure=secure), []

        def keep(site, request, reply):
            files.append((site, folder / f"{site}.reply"))
            files[-1][1].write_bytes(reply)
            return []

        def receive():  # the sites have done their work, so what is allocated from here is the analyst's
            if not tracemalloc.is_tracing():
                tracemalloc.start()
            site, path = files.pop()
            payload = bytearray(path.stat().st_size)
            with path.open("rb") as file:
                file.readinto(payload)
            return [(site, payload)]

        def send(payloads, send=network.send):
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            send(payloads)

        peaks, remote = [], network.problem()
        network.fault, network.receive, network.send = keep, receive, send
        try:
            fk.run(remote, fk.FedAvg(step=0.1, local_steps=1), rounds=2, **QUIET)
        finally:
            tracemalloc.stop()
        return max(peaks) / (8 * size)

    assert 2 <= peak("abcdefgh") < peak("abc") + 0.25


@given(st.lists(st.binary(max_size=5), max_size=5), st.integers(0, 30), st.integers(0, 30))
def test_pieces_read_as_their_bytes_do(parts, start, stop):
    assert Pieces(*parts).read(start, stop) == b"".join(parts)[start:stop]


@given(
    st.dictionaries(
        st.text("abc", min_size=1),
        arrays(st.sampled_from("?bBhHiIqQefd"), array_shapes(min_dims=0, min_side=0)),
    )
)
def test_arrays_are_laid_out_as_safetensors_reads_and_writes_them(given):
    ours = bytes(tensors.write({name: array.T for name, array in given.items()}))
    for name, array in given.items():
        np.testing.assert_array_equal(safetensors.numpy.load(ours)[name], array.T, strict=True)
        np.testing.assert_array_equal(tensors.read(safetensors.numpy.save(given))[name], array, strict=True)


def test_running_sums_on_disk_give_the_history_and_average_of_the_iterates(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "LEAST_BYTES", 0)
    monkeypatch.setattr(spill, "PIECES_HELD", 1)
    rows = np.random.default_rng(0).normal(size=(2, 3, 2 * spill.PIECE + 7)) / 300
    problem = fk.glm({"a": (rows[0], [1.0, 2, 3]), "b": (rows[1], [3.0, 0, 1])}, family="gaussian")
    method, remote = fk.FedAvg(step=0.5, local_steps=2), Network.of(problem, tmp_path).problem()
    keywords = {"keep_iterates": True, "checkpoint": tmp_path / "saves"}
    fk.run(remote, method, rounds=2, **keywords)
    result = fk.run(remote, method, rounds=3, **keywords)
    assert result.resumed_from == 2
    losses = ((rows @ result.average - [[1, 2, 3], [3, 0, 1]]) ** 2).mean() / 2
    assert result.history["average_loss"].iloc[-1] == pytest.approx(losses)
    moves = np.diff(result.iterates, axis=0)
    lengths = np.linalg.norm(moves, axis=1)
    np.testing.assert_allclose(result.average, np.mean(result.iterates[1:], axis=0), atol=1e-15)
    np.testing.assert_allclose(result.history["move"][1:], lengths)
    cosines = (moves[1:] * moves[:-1]).sum(axis=1) / (lengths[1:] * lengths[:-1])
    np.testing.assert_allclose(result.history["move_cosine"][2:], cosines)


@pytest.mark.parametrize("full", [False, True])
def test_replies_that_wait_on_disk_give_the_same_bits_in_any_order_of_arrival(tmp_path, monkeypatch, full):
    rows = np.random.default_rng(0).normal(size=(4, 3, 20_000)) / 300
    problem = fk.glm(
        {name: (X, [1.0, 2, 3]) for name, X in zip("abcd", rows, strict=True)}, family="gaussian"
    )
    network, method = Network.of(problem, tmp_path), fk.FedAvg(step=0.5, local_steps=2)
    held = fk.run(network.problem(), method, rounds=2, **QUIET).params
    monkeypatch.setattr(shelf, "LEAST_BYTES", 0)
    if full:
        monkeypatch.setattr(shelf._File, "append", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
    network.order = lambda replies: replies[::-1]
    np.testing.assert_array_equal(fk.run(network.problem(), method, rounds=2, **QUIET).params, held)
    np.testing.assert_allclose(held, fk.run(problem, method, rounds=2, **QUIET).params, atol=1e-15)


def test_the_coordinators_parts_lie_on_disk_until_their_message_is_freed(monkeypatch):
    from flwr.app import ConfigRecord
    from flwr.supercore.inflatable.inflatable_object import get_object_tree

    from fedkeel.deploy.flower.store import ShelvingStore

    monkeypatch.setattr(shelf, "FILE_BYTES", 2**21)
    store, parts = ShelvingStore(), [ConfigRecord({"bytes": os.urandom(2**20)}) for _ in range(3)]
    for part in parts:
        store.preregister(1, get_object_tree(part))
        assert store.get(part.object_id) == b""
        store.put(part.object_id, part.deflate())
    assert [store.get(part.object_id) for part in parts] == [part.deflate() for part in parts]
    streams = {entry.content._file.stream for entry in store.store.values()}
    store.delete_objects_in_run(1)
    assert [stream.closed for stream in streams] == [True, True]


def test_a_module_that_is_handed_over_after_its_steps_trains_as_one_that_is_copied(monkeypatch):
    torch = pytest.importorskip("torch")
    from fedkeel.problems.pytorch import network

    module, rows = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)), torch.randn(2, 10, 3)
    problem = fk.from_torch(module, torch.nn.MSELoss(), [(x, x) for x in rows], compile=False)
    method = fk.Scaffold(step=0.1, local_epochs=2, batch_size=4)
    copied = fk.run(problem, method, rounds=3)
    monkeypatch.setattr(network, "LEAST_BYTES", 0)
    handed = fk.run(problem, method, rounds=3)
    np.testing.assert_equal((handed.params, handed.buffers), (copied.params, copied.buffers))


@given(
    st.lists(st.sampled_from(["CON", "aux", "Nul", "COM1", "lpt9", ".", " ", ":", "%", "york"]), min_size=1)
)
def test_every_site_has_a_file_name_of_its_own_that_windows_allows(parts):
    name = file_name("".join([*parts, ".json"]))
    assert not PureWindowsPath(name).is_reserved()
    assert name == name.rstrip(". ")
    assert unquote(name) == "".join([*parts, ".json"])


def test_a_site_named_like_a_device_is_invited_under_its_own_name(tmp_path):
    assert main(["federation", "create", str(tmp_path), "CON", "Concord", "--address", "localhost:9092"]) == 0
    invited = {path.name: json.loads(path.read_text())["site"] for path in tmp_path.glob("invitations/*")}
    assert invited == {"%43ON.json": "CON", "Concord.json": "Concord"}
