"""`fedkeel train` across sites, each of which builds the model that it was started with."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from fedkeel.cli import main
from fedkeel.deploy import rehearsal

pytest.importorskip("torch")

MODEL = """
import numpy as np, torch, fedkeel as fk
from torch import nn

def build(files):
    torch.manual_seed(0)
    width = {width}
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2)
    clients = {{file.stem: (np.load(file), (np.load(file).sum(axis=1) > 0).astype(int)) for file in files}}
    return fk.from_torch(nn.Sequential(*layers), nn.functional.cross_entropy, clients)
"""
SCAFFOLD = "--method scaffold --step 0.05 --local-steps 3 --batch-size 8 --rounds 3 --json"


@pytest.fixture
def train(tmp_path, monkeypatch, request):
    """Runs the command, with the sites of a rehearsal in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(rehearsal, "_started", functools.partial(_in_process, rehearsal._started))

    def run(flags, width="4", rows=(20, 50)):
        module = f"{request.node.name}_model"
        (tmp_path / f"{module}.py").write_text(MODEL.format(width=width))
        for seed, (name, count) in enumerate(zip(("leeds", "york"), rows, strict=True)):
            np.save(name, np.random.default_rng(seed).normal(seed, size=(count, 3)).astype(np.float32))
        return main(["train", f"{module}:build", "leeds.npy", "york.npy", *flags.split()])

    return run


def _in_process(started, sites, scratch, flower):
    return started(sites, scratch, False)


def test_a_network_trained_across_sites_equals_the_simulation_buffers_included(train, capsys):
    assert train(f"{SCAFFOLD} --out here") == 0
    bill = json.loads(capsys.readouterr().out)["bytes_up"]
    assert train(f"{SCAFFOLD} --out there --engine flower") == 0
    assert json.loads(capsys.readouterr().out)["bytes_up"] == bill
    here, there = (safetensors.numpy.load_file(f"{name}/weights.safetensors") for name in ("here", "there"))
    assert there.keys() == here.keys()
    for name, weights in here.items():
        np.testing.assert_allclose(there[name], weights, atol=1e-6, strict=True)


def test_the_default_method_trains_with_a_quorum(train, capsys):
    assert train("--rounds 3 --engine flower --quorum 1 --json") == 0
    assert json.loads(capsys.readouterr().out)["absences"] == []


def test_a_site_with_another_model_is_named(train, capsys):
    assert train(f"{SCAFFOLD} --engine flower", width="len(files[0].stem)") == 2
    assert (
        "site york: its model has other parameters, or other frozen weights, than that of leeds"
        in capsys.readouterr().err
    )


def test_a_site_of_two_rows_does_not_train(train, capsys):
    assert train(f"{SCAFFOLD} --engine flower", rows=(2, 50)) == 2
    assert "site leeds refuses" in capsys.readouterr().err


def test_a_rehearsal_continues_from_its_checkpoint_with_the_sites_memory(train):
    flags = f"{SCAFFOLD} --engine flower"
    assert train(f"{flags} --out unbroken") == 0
    assert train(f"{flags.replace('--rounds 3', '--rounds 2')} --checkpoint saves") == 0
    assert train(f"{flags} --checkpoint saves --out resumed") == 0
    saved = (safetensors.numpy.load_file(f"{name}/weights.safetensors") for name in ("resumed", "unbroken"))
    np.testing.assert_equal(*saved)
    assert Path("saves/sites/york/site.log").read_text().count("    asked: Scaffold") == 3
