import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy

import fedkeel as fk
from fedkeel.cli import main

MODELS = """
import numpy as np
import fedkeel as fk

def rows(seed, count=20):
    x = np.random.default_rng(seed).normal(seed, 1, (count, 3)).astype("f4")
    return x, x[:, :1] - x[:, 1:2]

def in_jax():
    print("building")
    params = {"layer": {"w": np.asfortranarray(np.arange(6, dtype="f4").reshape(3, 2) / 9)}}
    loss = lambda params, batch: ((batch[0] @ params["layer"]["w"] - batch[1]) ** 2).mean()
    return {"problem": fk.Problem(loss, [rows(0), rows(1)], params), "test": {"=a": rows(2), "b": rows(3)}}

def module():
    import torch
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 3) for _ in range(3)]
    layers[0].requires_grad_(False)
    layers[2].weight = layers[1].weight
    return torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))

def in_torch(files):
    import torch
    arrays = {file.stem: rows(*map(int, file.read_text().split())) for file in files}
    clients = {name: tuple(map(torch.tensor, pair)) for name, pair in arrays.items()}
    return fk.from_torch(module(), torch.nn.MSELoss(), clients)

def not_a_problem():
    return 3
"""
FEDADAM = "--method fedadam --step 0.05 --local-steps 3 --batch-size 8 --beta1 0.5 --rounds 3"
METHOD = fk.FedAdam(step=0.05, local_steps=3, batch_size=8, beta1=0.5)


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    (tmp_path / "my_models.py").write_text(MODELS)
    (tmp_path / "north.txt").write_text("0 12")
    (tmp_path / "south.txt").write_text("1 30")
    return __import__("my_models")


def train(line):
    return main(["train", *line.split()])


def test_train_saves_what_fk_run_gives(models, tmp_path, capsys):
    assert train(f"my_models:in_jax {FEDADAM} --out model --json") == 0
    record = json.loads(capsys.readouterr().out)
    expected = fk.run(method=METHOD, rounds=3, **models.in_jax())
    assert record["scores"]["test_loss_worst"] == pytest.approx(expected.history.test_loss_worst.iloc[-1])
    with safetensors.safe_open("model/weights.safetensors", "np") as file:
        assert file.metadata()["fedkeel_format_version"] == "1"
        np.testing.assert_array_equal(file.get_tensor("layer.w"), expected.params["layer"]["w"])
    np.testing.assert_allclose(pd.read_csv("model/history.csv").loss, expected.history.loss)
    assert "FedAdam" in (tmp_path / "model/report.html").read_text()


def test_a_torch_module_loads_its_saved_weights_strictly(models, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    assert train("my_models.py:in_torch north.txt south.txt --rounds 2 --local-steps 4 --out model") == 0
    problem = models.in_torch([tmp_path / "north.txt", tmp_path / "south.txt"])
    expected = fk.run(problem, fk.Auto(batch_size=32, local_steps=4), 2).module.state_dict()
    saved = load_file("model/weights.safetensors")
    models.module().load_state_dict(saved, strict=True)
    torch.testing.assert_close(saved, dict(expected), rtol=0, atol=0)


def test_training_across_sites_gives_the_simulation_s_weights_and_counters(models, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("flwr")
    assert train(f"my_models:in_torch north.txt south.txt {FEDADAM} --engine flower --out model") == 0
    problem = models.in_torch([tmp_path / "north.txt", tmp_path / "south.txt"])
    expected = fk.run(problem, METHOD, 3)
    saved = safetensors.numpy.load_file("model/weights.safetensors")
    assert saved.keys() == expected.params.keys() | expected.buffers.keys()
    for name, value in (expected.params | expected.buffers).items():
        np.testing.assert_allclose(saved[name], value, atol=1e-5, strict=True)
    assert saved["3.num_batches_tracked"] == 9


def test_a_diverged_run_exits_with_3_and_spares_an_earlier_model(models, tmp_path, capsys):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights.safetensors").write_text("earlier")
    assert train("my_models:in_jax --method gd --step 1000 --out model") == 3
    assert "Diverged" in capsys.readouterr().err
    assert (tmp_path / "model/weights.safetensors").read_text() == "earlier"
    assert (tmp_path / "model/diverged/history.csv").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("my_models", "must be module:function"),
        ("no_such_module:build", "there is no module no_such_module"),
        ("missing.py:build", "there is no file missing.py"),
        ("my_models:build", "has no function build"),
        ("my_models:not_a_problem", "it returned int"),
        ("my_models:in_torch", "without files"),
        ("my_models:in_jax north.txt", "with files"),
        ("my_models:in_torch east.txt", "there is no file east.txt"),
        ("my_models:in_jax --step 0.1", "auto does not take --step"),
        ("my_models:in_jax --quorum 1", "is for real sites"),
    ],
)
def test_bad_usage_exits_with_2_and_the_cause(models, capsys, line, message):
    assert train(line) == 2
    assert message in capsys.readouterr().err


def test_the_flags_of_compression_and_personal_models_give_the_run_of_python(models, capsys):
    pytest.importorskip("torch")
    flags = "--compression quantize --bits 6 --personal 3 --personal 4.bias --fine-tune 2 --dropout 0.3"
    assert train(f"my_models:in_torch north.txt south.txt {FEDADAM} {flags} --json --out out") == 0
    record = json.loads(capsys.readouterr().out)
    problem = models.in_torch([Path("north.txt"), Path("south.txt")])
    problem.keep_personal(["3", "4.bias"])
    result = fk.run(problem, METHOD, 3, compression=fk.Quantize(bits=6), fine_tune=2, dropout=0.3)
    assert (record["compression"], record["bytes_up"]) == ("Quantize(bits=6)", result.ledger.bytes_up)
    own = safetensors.numpy.load_file("out/clients/south.safetensors")
    np.testing.assert_equal(own, {k: v.numpy() for k, v in result.module_for("south").state_dict().items()})
    assert own.keys() - safetensors.numpy.load_file("out/weights.safetensors") == set(record["personal"])


@pytest.mark.parametrize("flags", ["--rank 2", "--bits 4", "--compression quantize --rank 2"])
def test_a_setting_of_compression_without_its_compressor_is_refused(models, capsys, flags):
    assert train(f"my_models:in_jax {flags}") == 2
    assert "needs --compression" in capsys.readouterr().err
