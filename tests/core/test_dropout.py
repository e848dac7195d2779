"""Clients that are drawn and do not reply."""

from fractions import Fraction

import jax
import numpy as np
import pytest

import fedkeel as fk
from fedkeel.randomness import cohort, replying

CURVATURES, SLOPES = np.array([1.0, 2, 3, 4, 5]), np.array([3.0, -1, 0, 2, -4])


def scalars(kind=float):
    return fk.quadratic([[[kind(h)]] for h in CURVATURES], [[kind(b)] for b in SLOPES])


def test_each_client_drops_out_at_the_chance_given_and_on_its_own():
    present = np.array([np.isin(range(6), replying(1, r, np.arange(6), 0.3)) for r in range(1, 4001)])
    assert present.mean(axis=0) == pytest.approx(0.7, abs=0.025)
    assert np.abs(np.corrcoef(np.hstack([present[1:], present[:-1]]).T) - np.eye(12)).max() < 0.06
    for r in range(1, 30):
        assert replying(1, r, np.array([1, 4]), 0.3).tolist() == [i for i in (1, 4) if present[r - 1, i]]


@pytest.mark.parametrize("engine", ["compiled", "eager", "exact"])
def test_scaffold_with_dropouts_follows_the_paper_on_every_engine(engine):
    x, own, expected, counts = 1.0, np.zeros(5), [], []
    for number in range(1, 26):
        present = replying(7, number, cohort(7, number, 5, 3), 0.6)
        y, offset = np.full(len(present), x), own.mean() - own[present]
        for _ in range(2):
            y -= (CURVATURES[present] * y + SLOPES[present] + offset) / 8
        own[present] = (x - y) * 4 - offset
        x = y.mean() if len(present) else x
        expected.append(x)
        counts.append(len(present))
    kind = Fraction if engine == "exact" else float
    method = fk.Scaffold(step=kind(0.125), local_steps=2)
    options = {"clients_per_round": 3, "seed": 7, "keep_iterates": True, "engine": engine, "rest": 1e-9}
    result = fk.run(scalars(kind), method, 25, [kind(1)], dropout=0.6, **options)
    assert 0 in counts
    assert result.history.replied[1:].tolist() == counts
    assert np.ravel(result.iterates[1:]).astype(float) == pytest.approx(expected, abs=1e-12)


def test_a_client_that_drops_out_is_sent_the_model_and_sends_nothing():
    result = fk.run(scalars(), fk.FedAvg(step=0.1), 30, clients_per_round=2, dropout=0.5)
    whole = fk.run(scalars(), fk.FedAvg(step=0.1), 30, clients_per_round=2).ledger
    assert (result.ledger.exchanges, result.ledger.bytes_down) == (30, whole.bytes_down)
    assert result.ledger.bytes_up == whole.bytes_up * result.history.replied.sum() / 60


def test_cohorts_of_new_sizes_compile_nothing(caplog):
    rng = np.random.default_rng(0)
    problem = fk.glm([(rng.normal(size=(20, 3)), rng.random(20) > 0.5) for _ in range(12)])
    method = fk.Scaffold(step=0.1, local_steps=3)
    fk.run(problem, method, 2, dropout=0.01)
    with jax.log_compiles():
        result = fk.run(problem, method, 40, dropout=0.6)
    assert result.history.replied.nunique() > 5
    assert "Compiling" not in caplog.text


def test_auto_goes_on_through_dropouts():
    result = fk.run(scalars(), rounds=150, start=[5.0], dropout=0.7)
    assert (result.history.replied == 0).any()
    assert abs(result.params[0]) < 0.1


@pytest.mark.parametrize("dropout", [-0.1, 1, "a"])
def test_a_dropout_that_is_no_chance_is_refused(dropout):
    with pytest.raises(fk.InputError, match="dropout"):
        fk.run(scalars(), fk.FedAvg(step=0.1), dropout=dropout)


def test_a_method_that_needs_every_client_refuses_dropouts():
    with pytest.raises(fk.InputError, match="leave out dropout"):
        fk.run(scalars(), fk.Newton(), dropout=0.1)
