import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SUBJECTS = {"04": "deed", "07": "quality", "09": "belief", "10": "message"}


@pytest.fixture
def one_thread():
    """On a busy machine, PyTorch's threads spend each small operation waiting for one another."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def example(name, *needs):
    for library in needs:
        pytest.importorskip(library)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_feddyn_reaches_the_pooled_least_squares_with_public_names_only():
    names = example("feddyn", "torch")
    inputs, targets = (np.concatenate(part) for part in zip(*names["clients"], strict=True))
    pooled = np.linalg.lstsq(np.c_[inputs, np.ones(len(inputs))], targets)[0].ravel()
    params = names["result"].params
    np.testing.assert_allclose([*params["weight"].ravel(), *params["bias"]], pooled, atol=1e-3)
    assert names["verdict"].stable
    assert "FedDyn" in str(names["comparison"])
    text = (EXAMPLES / "feddyn.py").read_text()
    assert "from fedkeel" not in text


def test_flax_trains_and_its_running_mean_is_that_of_the_trained_layer():
    names = example("flax_model", "flax")
    result, inputs = names["result"], np.concatenate([x for x, _ in names["train"]])
    assert result.history.test_accuracy.iloc[-1] > 0.75
    dense = result.params["Dense_0"]
    hidden = inputs @ dense["kernel"] + dense["bias"]
    gaps = (result.buffers["batch_stats"]["BatchNorm_0"]["mean"] - hidden.mean(axis=0)) / hidden.std(axis=0)
    assert np.abs(gaps).max() < 0.2


def test_equinox_trains_and_keeps_its_state():
    names = example("equinox_model", "equinox")
    losses = names["result"].history.test_loss
    assert losses.iloc[-1] < losses.iloc[0] / 2
    batch = tuple(map(np.concatenate, zip(*names["test"], strict=True)))
    own, _ = names["loss"](names["result"].params, batch, names["state"], names["jax"].random.key(0), False)
    assert own == pytest.approx(losses.iloc[-1], rel=1e-4)


@pytest.fixture
def pretrained(one_thread):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors", etag_timeout=5)
    except Exception as error:  # each HTTP library has errors of its own
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


@pytest.mark.usefixtures("pretrained")
def test_lora_on_a_pretrained_model_saves_an_adapter(tmp_path, monkeypatch):
    lines = [f"0 {subject} | a {word} of size {n}" for subject, word in SUBJECTS.items() for n in range(40)]
    (tmp_path / "data.noun").write_text("\n".join(lines))
    flags = ["--rounds", "2", "--local-steps", "2", "--out", str(tmp_path / "adapter")]
    monkeypatch.setattr("sys.argv", ["lora.py", str(tmp_path), *flags])
    result = example("lora", "peft")["result"]
    assert result.problem.start.size == 4 * 2 * 8 * 384 + 4 * 385
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.usefixtures("pretrained")
def test_fine_tuning_a_pretrained_model_sends_only_its_head():
    names = example("hugging_face", "torch", "transformers")
    result = names["result"]
    assert result.history.test_accuracy.iloc[-1] > 0.9
    assert result.params.keys() == {"head.weight", "head.bias"}
    assert result.ledger.bytes_up < 3 * result.rounds * 3 * 770 * 4  # under three heads per site and round
