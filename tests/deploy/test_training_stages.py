"""Compression, personal models and held-out scores at real sites, in secure sums."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from deploy.simulated import Network

import fedkeel as fk
from fedkeel.deploy.protocol import Envelope
from fedkeel.errors import Absent, Refused
from fedkeel.methods.personal import Personalised
from fedkeel.privacy.limits import Limits

RNG = np.random.default_rng(0)
SIDE = 120
TRUTH = RNG.normal(size=(SIDE, 2)) @ RNG.normal(size=(2, SIDE)) / SIDE
START = {"body": np.zeros((SIDE, SIDE), "f4"), "head": np.zeros(SIDE, "f4")}
FEDAVG = fk.FedAvg(step=0.05, local_steps=2)


def rows(level, count):
    X = RNG.normal(size=(count, SIDE)).astype("f4")
    return X, (X @ TRUTH + level).astype("f4")


def loss(params, batch):
    return ((batch[0] @ params["body"] + params["head"] - batch[1]) ** 2).sum(axis=1).mean() / 2


TRAIN = {name: rows(level, 20) for level, name in enumerate("abc")}
TEST = {name: rows(level, 4 + level) for level, name in enumerate("abc")}
SHARED, PERSONAL = (fk.Problem(loss, TRAIN, START, personal=personal) for personal in (None, "head"))


def sites(problem, folder, held_out=None, own_figures=False, **keywords):
    folder.mkdir(exist_ok=True)
    network = Network.of(problem, folder, secure=True, limits=Limits(own_figures=own_figures), **keywords)
    for node in network.nodes.values():
        for name, source in node.data.sources.items():
            source.held_out = {"test": held_out[name]} if name in (held_out or ()) else {}
    return network


def run(problem, method=FEDAVG, rounds=3, **keywords):
    engine = "eager" if problem.simulated else None
    return fk.run(problem, method, rounds, engine=engine, **{"eval_every": 0} | keywords)


@pytest.mark.parametrize(("compression", "least"), [(fk.LowRank(rank=2), 35), (fk.Quantize(bits=4), 5)])
def test_secure_sums_give_the_simulations_model_in_fewer_bytes_on_the_wire(compression, least, tmp_path):
    def last_round(compression):
        network = sites(SHARED, tmp_path / str(bool(compression)))
        problem, network.record = network.connect().problem(), []
        result = run(problem, compression=compression)
        down, up = (sum(len(Envelope.unpack(sent).body) for sent in network.record[at::2]) for at in (-6, -5))
        return result, up, down

    (plain, *whole), (result, up, down) = last_round(None), last_round(compression)
    np.testing.assert_allclose(
        result.params[0], run(SHARED, compression=compression).params["body"], atol=2e-3
    )
    billed = [run.history.bytes_up.diff().iloc[-1] for run in (plain, result)]
    assert billed[0] > least * billed[1]
    assert billed[1] < up < billed[1] + 3 * 2500  # framing, which does not grow with the model
    assert down < whole[1] / 3


def test_a_sum_has_room_for_every_hospital_of_a_site(tmp_path):
    problem = fk.Problem(loss, dict.fromkeys("abcdefghi", TRAIN["b"]), START)
    network = sites(problem, tmp_path, homes={"x": range(7), "y": [7], "z": [8]})
    there, here = (
        run(p, rounds=1, compression=fk.Quantize(bits=2)) for p in (network.connect().problem(), problem)
    )
    np.testing.assert_allclose(there.params[1], here.params["head"], rtol=1e-5)
    assert abs(here.params["head"]).min() > 0


@pytest.mark.parametrize(
    ("problem", "method", "keywords"),
    [
        (PERSONAL, fk.Scaffold(step=0.05, local_steps=2), {"eval_every": 1}),
        (PERSONAL, FEDAVG, {"compression": fk.Quantize(bits=16), "fine_tune": 2}),
        (SHARED, fk.Ditto(step=0.05, local_steps=2), {}),
        (SHARED, FEDAVG, {"fine_tune": 2}),
    ],
)
def test_a_sites_own_model_stays_there_and_its_scores_come_as_totals(problem, method, keywords, tmp_path):
    there = run(sites(problem, tmp_path, TEST).connect().problem(), method, **keywords)
    here = run(problem, method, test=TEST, **keywords)
    totals = [name for name in here.rows[-1] if name.endswith("loss")]
    assert "test_loss" in totals
    assert [there.rows[-1][name] for name in totals] == pytest.approx(
        [here.rows[-1][n] for n in totals], 1e-3
    )
    assert not any("[" in name for name in there.rows[-1])
    for name in TRAIN:
        (file,) = (tmp_path / name / "models").iterdir()
        for array, values in safetensors.numpy.load_file(file).items():
            np.testing.assert_allclose(values, here.params_for(name)[array], atol=1e-3)
    assert there.params[1].any() != bool(problem.personal)
    with pytest.raises(fk.InputError, match="stayed at its site"):
        there.params_for("a")


def test_a_score_is_given_only_if_every_site_offers_it(tmp_path):
    result = run(sites(SHARED, tmp_path, {"a": TEST["a"]}).connect().problem(), rounds=1)
    assert "test_loss" not in result.rows[-1]


def test_a_held_out_set_under_the_smallest_cell_is_left_out(tmp_path):
    there = run(sites(SHARED, tmp_path, TEST | {"a": rows(9, 2)}).connect().problem(), rounds=1)
    here = run(SHARED, rounds=1, test={name: TEST[name] for name in "bc"})
    assert there.rows[-1]["test_loss"] == pytest.approx(here.rows[-1]["test_loss"], 1e-4)


@pytest.mark.parametrize("method", [FEDAVG, Personalised(FEDAVG, (True, False), ())])
def test_a_site_declines_a_run_that_would_send_its_personal_arrays(method, tmp_path):
    problem = sites(PERSONAL, tmp_path).connect().problem()
    with pytest.raises(Absent, match="keeps as personal"):
        run(problem.replaced(personal=()), method)


def test_the_median_needs_the_sites_consent_to_be_seen_apart(tmp_path):
    method = fk.FedMedian(step=0.05, local_steps=2)
    with pytest.raises(Refused, match=r"shows sites apart.*--own-figures"):
        run(sites(SHARED, tmp_path / "no").connect().problem(), method)
    there = run(sites(SHARED, tmp_path / "yes", own_figures=True).connect().problem(), method)
    np.testing.assert_allclose(there.params[0], run(SHARED, method).params["body"], atol=1e-6)


def test_a_compressed_run_resumes_to_the_same_bits_and_goes_on_under_a_quorum(tmp_path):
    method, keywords = replace(FEDAVG, batch_size=8), {"compression": fk.LowRank(rank=2)}
    network = sites(PERSONAL, tmp_path)
    unbroken = run(network.connect().problem(), method, 4, **keywords)
    for rounds in (2, 4):
        with network.connect() as federation:
            resumed = run(federation.problem(), method, rounds, checkpoint=tmp_path / "saves", **keywords)
    assert resumed.resumed_from == 2
    assert np.array_equal(resumed.params[0], unbroken.params[0])
    whole_models = run(network.connect(quorum=3).problem(), method, 2, **keywords).history.bytes_down.diff()[
        2
    ]
    assert whole_models > 3 * START["body"].nbytes
