"""Models of each client's own, against plain loops."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy
from contract.network import NetworkEngine

import fedkeel as fk

RNG = np.random.default_rng(0)
SLOPE, LEVELS = np.array([1.0, -2.0]), {"a": -3.0, "b": 0.0, "c": 4.0}


def rows(level, count):
    X = RNG.normal(size=(count, 2))
    return X, X @ SLOPE + level


def loss(params, batch):
    return ((batch[0] @ params["slope"] + params["head"]["level"] - batch[1]) ** 2).mean() / 2


TRAIN = {name: rows(level, 10 + 5 * i) for i, (name, level) in enumerate(LEVELS.items())}
TEST = {name: rows(level, 8) for name, level in reversed(LEVELS.items())}
START = {"slope": np.zeros(2), "head": {"level": np.zeros(())}}
SHARED, PERSONAL = (fk.Problem(loss, TRAIN, START, personal=personal) for personal in (None, ["head"]))
LOCAL = {"step": 0.25, "local_steps": 4}


def descended(w, client, steps, step=0.25, mu=0, anchor=0):
    X = np.c_[TRAIN[client][0], np.ones(len(TRAIN[client][0]))]
    for _ in range(steps):
        w = w - step * (X.T @ (X @ w - TRAIN[client][1]) / len(X) + mu * (w - anchor))
    return w


def flat(params):
    return np.r_[params["slope"], params["head"]["level"]]


@pytest.mark.parametrize("engine", ["compiled", "eager", NetworkEngine])
def test_fedper_equals_a_plain_loop_and_sends_only_what_is_shared(engine):
    slope, levels = np.ones(2), dict.fromkeys(TRAIN, 2.0)
    for _ in range(3):
        ends = {name: descended(np.r_[slope, level], name, 4) for name, level in levels.items()}
        slope, levels = (
            SHARED.weights @ [end[:2] for end in ends.values()],
            {n: e[2] for n, e in ends.items()},
        )
    start = {"slope": np.ones(2), "head": {"level": 2.0}}
    result = fk.run(PERSONAL, fk.FedAvg(**LOCAL), 3, start, engine=engine)
    for name, level in levels.items():
        np.testing.assert_allclose(flat(result.params_for(name)), np.r_[slope, level])
    own = [loss(result.params_for(name), TRAIN[name]) for name in TRAIN]
    assert result.history.loss.iloc[-1] == pytest.approx(SHARED.weights @ own)
    assert result.history.bytes_up.diff().iloc[-1] == 3 * 8 * (2 + 1)


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        (fk.Scaffold(**LOCAL), {}),
        (fk.Scaffold(**LOCAL, controls="lagged"), {"compression": fk.Quantize()}),
        (fk.FedAvg(**LOCAL), {"clients_per_round": 2, "compression": fk.LowRank()}),
        (fk.FedMedian(**LOCAL), {}),
        (fk.Auto(local_steps=3), {}),
    ],
)
def test_any_method_finds_each_clients_level_and_resumes_to_the_same_bits(method, keywords, tmp_path):
    keywords |= {"test": TEST, "engine": "eager", "eval_every": 10}
    result = fk.run(PERSONAL, method, 30, **keywords)
    fk.run(PERSONAL, method, 25, checkpoint=tmp_path, **keywords)
    resumed = fk.run(PERSONAL, method, 30, checkpoint=tmp_path, **keywords)
    for name, level in LEVELS.items():
        own = result.params_for(name)
        np.testing.assert_allclose(flat(own), np.r_[SLOPE, level], atol=0.02)
        assert result.rows[-1][f"test_loss[{name}]"] == pytest.approx(loss(own, TEST[name]), abs=1e-12)
        assert np.array_equal(flat(resumed.params_for(name)), flat(own))


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_ditto_equals_a_plain_loop(engine):
    x, own = np.zeros(3), dict.fromkeys(TRAIN, np.zeros(3))
    for _ in range(3):
        own = {name: descended(v, name, 4, mu=0.5, anchor=x) for name, v in own.items()}
        x = SHARED.weights @ [descended(x, name, 4) for name in TRAIN]
    result = fk.run(SHARED, fk.Ditto(**LOCAL, mu=0.5), 3, engine=engine)
    np.testing.assert_allclose(flat(result.params), x)
    np.testing.assert_allclose([flat(result.params_for(place)) for place in range(3)], list(own.values()))
    assert result.ledger.bytes_up == fk.run(SHARED, fk.FedAvg(**LOCAL), 3, engine=engine).ledger.bytes_up


def test_fine_tuning_starts_from_the_last_model_and_is_scored_and_billed():
    plain, tuned = (
        fk.run(SHARED, fk.FedAvg(**LOCAL), 3, fine_tune=steps, test=TEST, engine="eager")
        for steps in (None, 6)
    )
    assert np.array_equal(flat(tuned.params), flat(plain.params))
    assert tuned.ledger.gradient_evaluations - plain.ledger.gradient_evaluations == 6 * SHARED.rows.sum()
    for name in TRAIN:
        np.testing.assert_allclose(flat(tuned.params_for(name)), descended(flat(plain.params), name, 6))
        own = loss(tuned.params_for(name), TEST[name])
        assert tuned.rows[-1][f"test_fine_tuned_loss[{name}]"] == pytest.approx(own)
    other = fk.run(
        SHARED, fk.FedAvg(**LOCAL), 3, fine_tune=fk.LocalWork(step=0.1, local_steps=2), engine="eager"
    )
    np.testing.assert_allclose(flat(other.params_for("b")), descended(flat(plain.params), "b", 2, step=0.1))


def test_auto_fine_tunes_with_no_step_given():
    last = fk.run(SHARED, None, 5, fine_tune=40, test=TEST, engine="eager").rows[-1]
    assert last["test_fine_tuned_loss"] < last["test_loss"] / 10


def test_one_held_out_set_scores_every_clients_model():
    def error(params, batch):
        return abs(batch[0] @ params["slope"] + params["head"]["level"] - batch[1]).mean()

    last = fk.run(PERSONAL, fk.FedAvg(**LOCAL), 20, test=TEST["b"], metrics=error, engine="eager").rows[-1]
    assert [last[f"test_error[{name}]"] for name in LEVELS] == pytest.approx([3, 0, 4], abs=1e-3)
    assert last["test_error"] == pytest.approx(7 / 3, abs=1e-3)


def test_a_callback_saves_whole_models_and_the_shared_file_holds_nothing_personal(tmp_path):
    def save(row, params, result):
        result.save(tmp_path / f"{row['round']}", client="c")
        return {"level": float(result.params_for("c")["head"]["level"])}

    result = fk.run(PERSONAL, fk.FedAvg(**LOCAL), 2, callback=save, engine="eager")
    first = descended(np.zeros(3), "c", 4)[2]
    assert (
        result.history.level[1]
        == safetensors.numpy.load_file(tmp_path / "1")["head.level"]
        == pytest.approx(first)
    )
    result.save(tmp_path / "shared")
    assert list(safetensors.numpy.load_file(tmp_path / "shared")) == ["slope"]


@pytest.mark.parametrize(("compile", "engine"), [(True, None), (False, None), (False, "torch-batched")])
def test_fedbn_equals_plain_pytorch(compile, engine):
    torch = pytest.importorskip("torch")
    nn, entropy = torch.nn, torch.nn.functional.cross_entropy
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    clients = [(torch.randn(12, 3) * (1 + i) + i, torch.randint(2, (12,))) for i in range(3)]
    plain = [copy.deepcopy(module) for _ in clients]
    for _ in range(3):
        for own, (x, y) in zip(plain, clients, strict=True):
            optimizer = torch.optim.SGD(own.parameters(), 0.25)
            for _ in range(4):
                optimizer.zero_grad()
                entropy(own(x), y).backward()
                optimizer.step()
        states = [own.state_dict() for own in plain]
        mean = {key: sum(state[key] for state in states) / 3 for key in states[0] if not key.startswith("1.")}
        for own in plain:
            own.load_state_dict(mean, strict=False)
    problem = fk.from_torch(module, entropy, clients, personal=["1.*"], compile=compile)
    result = fk.run(problem, fk.FedAvg(**LOCAL), 3, engine=engine, test=clients)
    for place, (own, (x, y)) in enumerate(zip(plain, clients, strict=True)):
        torch.testing.assert_close(
            result.module_for(place).state_dict(), own.state_dict(), atol=1e-5, rtol=1e-4
        )
        assert result.rows[-1][f"test_loss[{place}]"] == pytest.approx(entropy(own.eval()(x), y).item(), 1e-4)
    assert not result.module[1].running_mean.any()


def test_ditto_without_a_pull_trains_each_client_alone_buffers_included():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    clients = [(torch.randn(12, 3) + i, torch.randn(12, 2)) for i in range(2)]
    both, second = (
        fk.from_torch(module, torch.nn.MSELoss(), c, compile=False) for c in (clients, clients[1:])
    )
    ditto, alone = fk.run(both, fk.Ditto(**LOCAL, mu=0), 3), fk.run(second, fk.FedAvg(**LOCAL), 3)
    torch.testing.assert_close(ditto.module_for(1).state_dict(), alone.module.state_dict())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fk.Problem(loss, TRAIN, START, personal=["haed.*"]), r"matches nothing.*head.level, slope"),
        (lambda: fk.run(PERSONAL, fk.GradientDescent(step=0.1), 1), "GradientDescent does not call"),
        (
            lambda: fk.run(PERSONAL, fk.FedAvg(**LOCAL), 1, test={"d": TEST["a"]}),
            "no training client is called d",
        ),
        (lambda: fk.run(PERSONAL, fk.FedAvg(**LOCAL), 1, tol=1e-3), "each client has its own"),
        (lambda: fk.run(SHARED, fk.FedAvg(**LOCAL), 0).params_for("d"), "no client 'd'"),
        (lambda: fk.run(SHARED, fk.FedAvg(**LOCAL), 0, fine_tune=0.5), "whole number"),
        (
            lambda: fk.run(SHARED, None, 0, fine_tune=fk.LocalWork(step=1e9, local_steps=99)),
            "diverged at client a",
        ),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(fk.InputError, match=cause):
        call()


def test_the_verdict_does_not_claim_to_cover_personal_arrays():
    verdict = fk.stability(PERSONAL, fk.FedAvg(**LOCAL))
    assert verdict.stable is None
    assert "personal" in str(verdict)


def with_garbage(kind, garbage):
    @dataclass(frozen=True, kw_only=True)
    class Faulty(kind):
        def client(self, site, memory, x, step):
            vote, memory = super().client(site, memory, x, step)
            return vote._replace(change=vote.change + garbage if site.index == 1 else vote.change), memory

    return Faulty(**LOCAL)


@pytest.mark.parametrize("kind", [fk.FedMedian, fk.FedTrimmedMean])
@pytest.mark.parametrize("garbage", [0, 1e9, -np.inf, np.nan])
def test_one_clients_garbage_leaves_the_median_among_the_others(kind, garbage):
    ends = np.array([descended(np.zeros(3), name, 4) for name in TRAIN])
    ends[1] += np.inf if np.isnan(garbage) else garbage
    result = fk.run(SHARED, with_garbage(kind, garbage), 1, engine="eager")
    np.testing.assert_allclose(flat(result.params), np.median(ends, axis=0))


def test_the_trimmed_mean_is_scipys():
    stats, values = pytest.importorskip("scipy.stats"), RNG.normal(size=(10, 4))
    np.testing.assert_allclose(
        fk.FedTrimmedMean(step=1, trim=0.2).middle(values), stats.trim_mean(values, 0.2)
    )


def test_a_client_with_absurd_rows_does_not_make_the_median_look_diverged():
    clients = [rows(0, 20) for _ in range(4)] + [tuple(1e30 * RNG.normal(size=v.shape) for v in TRAIN["a"])]
    result = fk.run(fk.Problem(loss, clients, START), fk.FedMedian(**LOCAL), 40, engine="eager")
    assert result.status == "budget"
    np.testing.assert_allclose(result.params["slope"], SLOPE, atol=1e-6)


def test_a_comparison_keeps_the_personal_arrays_except_in_its_centralised_baseline():
    last = fk.compare(PERSONAL, [fk.FedAvg(**LOCAL)], 10, progress=False).history.groupby("method").loss.min()
    assert last["FedAvg"] < 1e-3 < 1 < last["Centralised descent"]


def test_the_median_combines_shared_buffers_and_sends_no_personal_one():
    def with_means(params, batch, buffers):
        return loss(params, batch), dict.fromkeys(buffers, batch[1].mean())

    buffers = {"own": np.zeros(()), "shared": np.zeros(())}
    problem = fk.Problem(with_means, TRAIN, START, buffers=buffers, personal="own")
    result = fk.run(problem, fk.FedMedian(step=0.1), 1)
    means = [y.mean() for _, y in TRAIN.values()]
    assert [result.buffers_for(name)["own"] for name in TRAIN] == pytest.approx(means)
    assert result.buffers == pytest.approx({"own": 0, "shared": np.median(means)})
