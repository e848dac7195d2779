"""Private training at real sites, which hold the budget, draw the noise and take nothing on trust."""

import functools
import importlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from deploy.hospitals import table
from deploy.simulated import NO_LIMITS, Network, network_of
from privacy.test_training import PRIVACY, TRUTH, sites
from safetensors import safe_open

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.deploy import rehearsal
from fedkeel.deploy.site.data import SiteData
from fedkeel.deploy.site.membership import Membership
from fedkeel.deploy.site.node import Node
from fedkeel.deploy.site.private import private_round
from fedkeel.engines.choice import connect
from fedkeel.engines.private import PrivateRows
from fedkeel.errors import Absent, Refused
from fedkeel.methods.private import COUNT, Noisy, Query
from fedkeel.privacy.accounting import Mechanism
from fedkeel.privacy.budget import Balance, Budget, Charge, Plan
from fedkeel.privacy.limits import Declined
from fedkeel.privacy.sampled import from_grid

CALL = {"privacy": PRIVACY, "rounds": 8}


def network(folder, problem, budgets=(5, 5, 5), secure=True):
    def node(name, place):
        (file := folder / f"{name}.data").write_text(name)
        data = SiteData(file, lambda: {name: problem.subset([place])}, folder / name, "")
        budget = Budget(data.folder / "budget.json", budgets[place] and Balance(budgets[place], 1e-4))
        return Node(data, Membership(name, data.folder, NO_LIMITS, secure, None), budget=budget)

    return Network({name: functools.partial(node, name, place) for place, name in enumerate(problem.names)})


def left(sites):
    return [round(node.budget.left.epsilon, 1) for node in sites.nodes.values()]


@pytest.fixture(scope="module")
def problem():
    return sites(3, 4000)


@pytest.fixture(scope="module")
def blind():
    """Its gradient is zero in all but the first of many values, so that the others show the noise."""
    return fk.Problem(
        lambda w, batch: (w[0] * batch[0]).mean(), [(np.full(200, 50.0),)] * 3, np.zeros(10_000)
    )


@dataclass(frozen=True)
class Own(fk.Method):
    """An analyst's own task, which would send an exact gradient if a site ran it."""

    def client(self, site, memory, query):
        return Noisy(site.gradient(site.problem.start).flat()), None


def asked(sites, mechanism, clip=1.0, model=None, steps=1):
    problem = sites.connect().problem().replaced(recipe=PrivateRows())
    model = problem.start.flat() if model is None else model
    query = Query(model, clip, Charge(Plan("by hand", 1e-5, (mechanism,)), 0, steps))
    return from_grid(connect(problem, Own()).exchange(Own().client, query).sums)


def test_sites_with_a_budget_train_privately_and_in_no_other_way(problem, tmp_path):
    sites = network(tmp_path, problem, (7, 7, None))
    remote = sites.connect().problem()
    assert remote.rows.sum() == 3
    assert not remote.sizes_known
    first, second = (fk.run(remote, privacy=PRIVACY, rounds=rounds) for rounds in (60, 8))
    assert first.params @ TRUTH / np.linalg.norm(first.params) / np.linalg.norm(TRUTH) > 0.98
    assert not first.privacy.seeded
    assert 2.99 < second.epsilon <= 3
    assert left(sites) == [1, 1, np.inf]
    with pytest.raises(Refused, match="private requests only"):
        fk.run(remote, fk.FedAvg(step=0.1), rounds=1)
    with pytest.raises(fk.InputError, match="for simulations"):
        fk.run(remote, privacy=fk.Privacy(epsilon=0.1, unit="client"))


def test_no_seed_reaches_a_site(problem, tmp_path):
    remote = network(tmp_path, problem, (7, 7, 7)).connect().problem()
    assert (fk.run(remote, **CALL, seed=1).params != fk.run(remote, **CALL, seed=1).params).all()


@pytest.mark.parametrize(("secure", "wholes"), [(True, 1), (False, 3)])
def test_noise_is_shared_in_a_secure_sum_and_whole_outside_it(blind, tmp_path, secure, wholes):
    sums = asked(network(tmp_path, blind, secure=secure), Mechanism(2.0, 10, 0.25))
    assert sums[1:-2].std() == pytest.approx(2 * wholes**0.5, rel=0.05)
    # Whatever the task, about a quarter of the 600 rows were taken, and each was clipped from 50 to 1.
    assert 90 < sums[0] < 210
    assert sums[-2:] == pytest.approx(COUNT * sums[0], abs=12 * wholes**0.5)


def test_a_request_cannot_buy_less_noise_or_more_rows_than_it_pays_for(blind, tmp_path):
    sites = network(tmp_path, blind)
    for mechanism, steps in [(Mechanism(0.5, 1, 1), 1), (Mechanism(2.0, 10, 0.25), 5), (Mechanism(0.0), 1)]:
        with pytest.raises(Refused):
            asked(sites, mechanism, steps=steps)
    for terms in [{"clip": 0.0}, {"clip": np.nan}, {"clip": np.inf}, {"model": np.zeros(3)}]:
        with pytest.raises(Absent, match="no round of private training"):
            asked(sites, Mechanism(2.0, 1, 0.25), **terms)
    assert left(sites) == [5, 5, 5]
    assert np.isfinite(asked(sites, Mechanism(2.0, 1, 0.25), model=np.full(10_000, np.nan))).all()
    with pytest.raises(Refused, match="is spent"):
        asked(sites, Mechanism(2.0, 1, 0.25))


def test_a_table_is_not_trained_on(tmp_path):
    node = network_of(tmp_path, {"a": table(50, 0)}).nodes["a"]
    with pytest.raises(Declined, match="holds a table"):
        private_round(node.data.sources, (), 1, print)


def test_no_site_pays_for_a_run_that_one_cannot_afford(problem, tmp_path):
    sites = network(tmp_path, problem, (5, 2, 5))
    with pytest.raises(fk.InputError, match=r"site 1 has ε = 2 .* Nothing was spent"):
        fk.run(sites.connect().problem(), **CALL)
    assert left(sites) == [5, 2, 5]


def test_neither_a_restart_nor_a_checkpoint_restores_any_budget(problem, tmp_path):
    sites, saved = network(tmp_path, problem), {"checkpoint": tmp_path / "saves", "checkpoint_every": 4}

    def crash(row, params):
        if row["round"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fk.run(sites.connect().problem(), **CALL, **saved, callback=crash)
    for site in sites.names:
        sites.restart(site)
    resumed = fk.run(sites.connect().problem(), **CALL, **saved)
    assert resumed.rounds == 8 - 3
    assert "every round of its plan" in resumed.message
    assert left(sites) == [2, 2, 2]
    assert fk.run(sites.connect().problem(), **CALL, **saved).rounds <= 5
    with pytest.raises(fk.InputError, match="has ε = 2"):
        fk.run(sites.connect().problem(), **CALL)


def test_a_run_that_loses_a_site_keeps_the_model_that_it_has_paid_for(problem, tmp_path):
    sites = network(tmp_path, problem)

    def cut(row, params):
        if row["round"] == 5:
            sites.fault = lambda site, request, reply: [reply] * (site != "2")

    result = fk.run(sites.connect().problem(), **CALL, callback=cut)
    assert result.rounds == 5
    assert "Stopped after round 5 of 8: site 2" in result.message


MODEL = """
import numpy as np, torch, fedkeel as fk
from torch import nn

def build(files, middle=nn.ReLU()):
    torch.manual_seed(0)
    clients = {file.stem: (np.load(file), (np.load(file).sum(axis=1) > 0).astype(int)) for file in files}
    module = nn.Sequential(nn.Linear(3, 4), middle, nn.Linear(4, 2))
    problem = fk.from_torch(module, nn.functional.cross_entropy, clients, compile=False)
    return {"problem": problem, "test": clients[files[0].stem]}

def normed(files):
    return build(files, nn.BatchNorm1d(4))
"""


def test_the_command_states_its_privacy_in_all_that_it_writes(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    started = rehearsal._started
    monkeypatch.setattr(rehearsal, "_started", lambda sites, scratch, flower: started(sites, scratch, False))
    Path("private_model.py").write_text(MODEL)
    for name in "abc":
        np.save(name, np.random.default_rng(0).normal(size=(4567, 3)).astype(np.float32))

    def train(function, flags):
        return main(["train", f"private_model:{function}", *f"a.npy b.npy c.npy --rounds 8 {flags}".split()])

    for flags, seeded in [("", True), ("--engine flower --budget 3", False)]:
        assert train("build", f"--epsilon 3 --delta 1e-5 --out out --json {flags}") == 0
        record = json.loads(capsys.readouterr().out)
        assert 2.99 < record["epsilon"] <= 3
        assert record["privacy"]["seeded"] == seeded
        assert record["rows"] is None
        assert bool(record["scores"]) == seeded
        with safe_open("out/weights.safetensors", "np") as weights:
            assert json.loads(weights.metadata()["privacy"]) == record["privacy"]
        page = Path("out/report.html").read_text()
        assert "δ = 1e-05 for adding or removing one row" in page
        assert ("seed" in page) == seeded
        assert "4,567" not in page
        assert "13,701" not in page
    assert train("normed", "--epsilon 3 --engine flower --budget 3") == 2
    assert "BatchNorm1d" in capsys.readouterr().err
    assert train("build", "--delta 1e-5") == 2


@pytest.mark.parametrize("real", [False, True])
def test_an_audit_passes_training_and_catches_both_sabotaged_versions(real, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "studies")
    study = importlib.import_module("training_audit")
    problem, included = study.planted_problem(500)
    problem = network(tmp_path, problem).connect().problem() if real else problem
    sound, *sabotaged = (study.proven_epsilon(problem, included, version, 1, 8) for version in study.VERSIONS)
    assert sound <= 1 < min(sabotaged)
