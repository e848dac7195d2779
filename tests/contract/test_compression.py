"""Compression, on every engine and for every method that takes it."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import numpy as np
import pytest
from contract.network import NetworkEngine
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.exchange import wire
from fedkeel.exchange.integers import Integers, pack
from fedkeel.methods.compression.release import first_terms

ROWS, COLUMNS, SITES = 6, 20, 4
RNG = np.random.default_rng(0)
TRUTH = RNG.normal(size=(ROWS, COLUMNS))
INPUTS = [RNG.normal(0.1 * i, 1, (30 + 10 * i, COLUMNS)) for i in range(SITES)]
CLIENTS = [(X, X @ TRUTH.T + RNG.normal(i, 1, (len(X), ROWS))) for i, X in enumerate(INPUTS)]
MINIMISER = np.linalg.lstsq(*map(np.concatenate, zip(*CLIENTS, strict=True)))[0].T
LOCAL = {"step": 0.02, "local_steps": 3}


def loss(w, batch):
    return ((batch[0] @ w.T - batch[1]) ** 2).sum(axis=1).mean() / 2


PROBLEM = fk.Problem(loss, CLIENTS, np.zeros((ROWS, COLUMNS)))


def run(method, compression, rounds=3, engine="eager", **keywords):
    keywords = {"eval_every": 0, "stop_early": False} | keywords
    return fk.run(PROBLEM, method, rounds, compression=compression, engine=engine, **keywords)


@dataclass(frozen=True)
class TopK(fk.Compressor):
    count: int

    def encode(self, array, shared):
        places = np.argsort(-abs(array.ravel()))[: self.count]
        return places.astype(np.uint16), array.ravel()[places].astype(np.float32)

    def decode(self, code, shared, shape):
        flat = np.zeros(math.prod(shape))
        flat[code[0]] = code[1]
        return flat.reshape(shape)


class End(NamedTuple):
    end: Annotated[fk.Vector, fk.MEAN]


@dataclass(frozen=True)
class SendsModels(fk.Method):
    def client(self, site, memory, x):
        return End(site.descend(x, 0.05, 1).end), None

    def round(self, clients, state):
        return fk.State(clients.exchange(self.client, state.model).end), {}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(2, 32), st.integers(0, 70))
def test_whole_numbers_cross_the_wire_in_their_own_bits(bits, count):
    values = np.random.default_rng(count).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), count, np.int32)
    assert len(pack(values, bits)) == Integers(values, bits).nbytes == math.ceil(bits * count / 8)
    for claimed in (bits, 2):  # a sum of codes is wider than each
        back = wire.decode(wire.encode(Integers(values, claimed)))
        assert back.bits == claimed
        assert np.array_equal(back.values, values)


@pytest.mark.parametrize(
    ("method", "compression"),
    [
        (fk.FedAvg(**LOCAL, batch_size=8), fk.LowRank(rank=1)),
        (fk.Scaffold(**LOCAL, controls="fresh"), fk.Quantize(bits=5)),
        (fk.FedMedian(**LOCAL), fk.LowRank(rank=2)),
    ],
    ids=lambda value: value.label,
)
def test_all_engines_give_the_same_iterates_and_the_same_bill(method, compression):
    reference = run(method, compression)
    for engine in ("compiled", NetworkEngine):
        result = run(method, compression, engine=engine)
        np.testing.assert_allclose(result.params, reference.params, atol=1e-6)
        assert result.ledger == reference.ledger


@pytest.mark.parametrize(
    "method",
    [
        fk.FedProx(**LOCAL, mu=0.1),
        fk.FedAdam(**LOCAL, server_step=0.1),
        fk.FedNova(**LOCAL),
        fk.Scaffold(**LOCAL),
        fk.Scaffold(**LOCAL, controls="lagged"),
        fk.Scaffold(**LOCAL, momentum=0.5),
        fk.ClientSelection(**LOCAL),
        fk.TriggeredScaffold(**LOCAL),
        fk.FedTrimmedMean(**LOCAL),
        fk.Ditto(**LOCAL),
        fk.MinibatchSGD(step=0.05, batch_size=100),
        SendsModels(),
    ],
    ids=lambda method: method.label,
)
def test_a_fine_grid_changes_little_and_a_checkpoint_continues_bit_for_bit(method, tmp_path):
    fine = run(method, fk.Quantize(bits=16, down=False), 12).params
    assert np.linalg.norm(fine - run(method, None, 12).params) < 0.05 * np.linalg.norm(fine)
    unbroken = run(method, fk.LowRank(rank=2), 4)
    run(method, fk.LowRank(rank=2), 2, checkpoint=tmp_path)
    resumed = run(method, fk.LowRank(rank=2), 4, checkpoint=tmp_path)
    assert resumed.resumed_from == 2
    assert np.array_equal(resumed.params, unbroken.params)
    assert resumed.ledger == unbroken.ledger
    with pytest.raises(fk.InputError, match="another method"):
        run(method, fk.LowRank(rank=1), 4, checkpoint=tmp_path)


@pytest.mark.parametrize("compression", [fk.LowRank(rank=2), fk.Quantize(bits=3), TopK(30)], ids=str)
@pytest.mark.parametrize("controls", ["path", "lagged"])
def test_error_feedback_leaves_scaffold_at_the_pooled_least_squares(controls, compression):
    result = run(fk.Scaffold(step=0.03, local_steps=2, controls=controls), compression, 450)
    np.testing.assert_allclose(result.params, MINIMISER, atol=1e-3)


def test_a_users_compressor_follows_error_feedback_and_is_billed_for_its_arrays():
    x, errors = np.zeros((ROWS, COLUMNS)), np.zeros((SITES, ROWS, COLUMNS))
    for _ in range(5):
        updates = errors + [-0.02 * (X @ x.T - Y).T @ X / len(X) for X, Y in CLIENTS]
        least = np.sort(abs(updates).reshape(SITES, -1))[:, -10, None, None]
        sent = updates * (abs(updates) >= least)
        x, errors = x + np.tensordot(PROBLEM.weights, sent, 1), updates - sent
    result = run(fk.FedAvg(step=0.02), TopK(10), 5, engine=None)
    np.testing.assert_allclose(result.params, x, atol=1e-6)
    assert result.ledger.bytes_up == 5 * SITES * (10 * (2 + 4) + 2 * 8)  # and two scalars


def test_the_ledger_counts_packed_bits_and_moves_go_down_only_where_all_are_present():
    def per_reply(compression, **keywords):
        history = run(fk.FedAvg(**LOCAL), compression, **keywords).history
        return history[["bytes_up", "bytes_down"]].diff().iloc[-1] / keywords.get("clients_per_round", SITES)

    values, scalars = ROWS * COLUMNS, 4 * 8
    assert per_reply(fk.Quantize(bits=3)).tolist() == [values * 3 / 8 + scalars, values + 8 + 4]
    assert per_reply(fk.Quantize(bits=3), clients_per_round=2).bytes_down == 8 * values + 4
    assert per_reply(fk.LowRank(rank=2)).bytes_up <= 2 * (ROWS + COLUMNS) + scalars + 8


def test_auto_is_compressed_with_sampling_and_dropout():
    result = run(
        fk.Auto(local_steps=4), fk.Quantize(bits=4), 30, clients_per_round=3, dropout=0.1, eval_every=30
    )
    least = loss(MINIMISER, tuple(map(np.concatenate, zip(*CLIENTS, strict=True))))
    assert result.history.loss.iloc[-1] < 1.2 * least < result.history.loss[0] / 5


def test_path_scaffold_sends_one_vector_for_the_same_iterates():
    one, two = (run(fk.Scaffold(**LOCAL, clip=clip), None, 6, clients_per_round=3) for clip in (None, 1e9))
    np.testing.assert_allclose(one.params, two.params, atol=1e-12)
    assert one.ledger.bytes_up == 6 * 3 * 8 * (ROWS * COLUMNS + 2) < 0.51 * two.ledger.bytes_up


def test_the_verdict_says_what_it_covers():
    problem = fk.quadratic([[[1]], [[9]]], [[10], [-10]])
    verdict = fk.stability(
        problem, fk.Scaffold(step=0.05, local_steps=2), compression=fk.Quantize(), start=[1.0]
    )
    assert verdict.stable
    assert "without compression" in str(verdict)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fk.Quantize(bits=1), "at least 2"),
        (lambda: fk.LowRank(bits=17), "at most 16"),
        (lambda: fk.LowRank(rank=0), "rank"),
        (lambda: run(fk.FedAvg(**LOCAL), "lowrank"), "such as fk.LowRank"),
        (lambda: run(fk.LBFGS(), fk.Quantize()), "needs exact replies"),
        (lambda: run(SendsModels(), fk.Quantize(), engine="compiled"), r'updates = \("end",\)'),
    ],
)
def test_what_cannot_be_compressed_is_named(call, cause):
    with pytest.raises(fk.InputError, match=cause):
        call()


def test_an_update_that_overflows_ends_the_run():
    with jax.enable_x64():
        assert run(fk.FedAvg(step=1e9, local_steps=40), fk.LowRank(rank=1), verify=False).status == "diverged"


@pytest.mark.parametrize(("rank", "ranks"), [(1, [1, 1]), (2, [3, 1]), (3, [4, 2]), (4, [6, 2])])
def test_auto_gives_its_change_the_larger_rank_within_the_bytes_of_two_updates(rank, ranks):
    model, method = fk.Vector.of(np.zeros((30, 30))), fk.Auto().for_random_loss()
    terms = [first_terms(fk.LowRank(rank, bits=None), model, method, name) for name in method.updates]
    assert [sum(basis.size for basis in own.shared[0]) for own in terms] == [60 * own for own in ranks]
