"""A checkpoint of a run across sites holds none of the sites' memory, and still continues bit for bit."""

import shutil
from pathlib import Path

import pytest
from deploy.simulated import AsGiven, Network, logistic_sites

import fedkeel as fk

CALL = {
    "method": fk.Scaffold(step=0.1, local_steps=3, batch_size=8),
    "rounds": 9,
    "clients_per_round": 2,
    "eval_every": 0,
}


class Killed(Exception):
    pass


def killed_after(round_, problem, folder):
    def kill(row, params):
        if row["round"] == round_:
            raise Killed

    with pytest.raises(Killed):
        fk.run(problem, **CALL, checkpoint=folder, checkpoint_every=2, callback=kill)


def assert_resumes(network, folder, from_round):
    for site in network.names:
        network.restart(site)
    resumed = fk.run(network.problem(), **CALL, checkpoint=folder, checkpoint_every=2)
    unbroken = fk.run(logistic_sites(), **CALL, engine="eager")
    assert resumed.resumed_from == from_round
    assert (resumed.params.tobytes(), resumed.ledger) == (unbroken.params.tobytes(), unbroken.ledger)


@pytest.fixture
def network(tmp_path):
    return Network.of(logistic_sites(), tmp_path)


@pytest.mark.parametrize("politely", [False, True])
def test_a_coordinator_that_ran_past_its_last_save_resumes_from_it(network, tmp_path, politely):
    federation = network.connect()
    problem = federation.problem(AsGiven())
    killed_after(6, problem, tmp_path / "saves")
    if politely:
        federation.close()
    assert_resumes(network, tmp_path / "saves", from_round=4)


def test_the_sites_keep_what_the_save_before_a_damaged_one_needs(network, tmp_path):
    killed_after(8, network.problem(), tmp_path / "saves")
    max((tmp_path / "saves").glob("round-*")).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="damaged"):
        assert_resumes(network, tmp_path / "saves", from_round=4)


def test_the_sites_keep_what_the_last_save_before_a_full_disk_needs(network, tmp_path, monkeypatch):
    rename = Path.replace

    def full_after_round_two(self, target):
        if target.name.startswith("round-") and any(target.parent.glob("round-*")):
            raise OSError("No space left on device")
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):  # noqa: PT031
        patch.setattr(Path, "replace", full_after_round_two)
        killed_after(9, network.problem(), tmp_path / "saves")
    assert_resumes(network, tmp_path / "saves", from_round=2)


def test_a_checkpoint_from_before_a_site_changed_its_file_is_refused(network, tmp_path):
    killed_after(3, network.problem(), tmp_path / "saves")
    (tmp_path / "b.data").write_text("other rows")
    with pytest.raises(fk.InputError, match="another problem"):
        fk.run(network.problem(), **CALL, checkpoint=tmp_path / "saves")


def test_a_site_that_lost_its_memory_says_so_and_does_not_start_from_zero(network, tmp_path):
    killed_after(5, network.problem(), tmp_path / "saves")
    shutil.rmtree(tmp_path / "b" / "memory")
    network.restart("b")
    with pytest.raises(fk.InputError, match="site b: it has lost its memory"):
        fk.run(network.problem(), **CALL, checkpoint=tmp_path / "saves")


def test_a_run_without_a_checkpoint_leaves_no_memory_at_the_sites(network, tmp_path):
    federation = network.connect()
    problem = federation.problem(AsGiven())
    fk.run(problem, **CALL)
    assert list(tmp_path.glob("*/memory/*"))
    federation.close()
    assert not list(tmp_path.glob("*/memory/*"))
