from fractions import Fraction

import numpy as np
import pytest

import fedkeel as fk

CURVATURES, OFFSETS = np.array([1.0, 9.0, 4.0]), np.array([10.0, -10.0, 3.0])
PROBLEM = fk.quadratic(CURVATURES[:, None, None], OFFSETS[:, None])


def local_iterates(chosen, step, steps):
    """Algorithm 2 as the paper states it, a line for each round."""
    x, point, lines = 1.0, 1.0, []
    for client in chosen:
        controls = CURVATURES * point + OFFSETS
        line = [x]
        for _ in range(steps):
            gradient = CURVATURES[client] * line[-1] + OFFSETS[client]
            line.append(line[-1] - step * (gradient - controls[client] + controls.mean()))
        point, x = x, line[-1]
        lines.append(line)
    return np.array(lines)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_the_chosen_clients_endpoint_becomes_the_model(engine):
    method = fk.ClientSelection(step=0.01, local_steps=3, among=[0, 2])
    result = fk.run(PROBLEM, method, rounds=30, start=np.ones(1), keep_iterates=True, engine=engine)
    chosen = result.history.chosen[1:].astype(int)
    assert set(chosen) == {0, 2}
    assert np.ravel(result.iterates[1:]) == pytest.approx(local_iterates(chosen, 0.01, 3)[:, -1])
    assert result.ledger.exchanges == 31
    assert result.ledger.gradient_evaluations == 3 + 30 * (3 + 3)  # all refresh, and only one descends


def test_it_runs_exactly_on_fractions():
    problem = fk.quadratic([[[Fraction(1)]], [[Fraction(9)]]], [[Fraction(10)], [Fraction(-10)]])
    method = fk.ClientSelection(step=Fraction(1, 9), local_steps=2, among=[0])
    assert fk.run(problem, method, rounds=1, start=[Fraction(1)]).params[0] == Fraction(-4, 81)


def test_the_draw_is_uniform_over_the_local_iterates():
    method = fk.ClientSelection(step=0.01, local_steps=2, among=[0], keep_draw=True)
    iterates = local_iterates([0] * 3, 0.01, 2)[:, :-1].ravel()
    keywords = {"rounds": 3, "start": np.ones(1), "engine": "eager", "eval_every": 0}
    draws = np.array([fk.run(PROBLEM, method, seed=seed, **keywords).state.draw.tree for seed in range(240)])
    counts = np.isclose(draws, iterates).sum(axis=0)
    assert counts.sum() == 240
    assert ((counts - 40) ** 2 / 40).sum() < 20.5  # χ² with 5 degrees of freedom, at 0.999


def test_engines_agree_with_minibatches_and_epochs(logistic):
    method = fk.ClientSelection(
        step=0.05, local_epochs=1, batch_size=16, control_batch_size=20, keep_draw=True
    )
    compiled, eager = (fk.run(logistic, method, rounds=6, engine=name) for name in ("compiled", "eager"))
    assert compiled.params == pytest.approx(eager.params)
    assert compiled.state.draw.tree == pytest.approx(eager.state.draw.tree)
    assert compiled.ledger == eager.ledger


@pytest.mark.parametrize(
    ("among", "sampled", "cause"), [([], None, "among"), ([3], None, "0 to 2"), (None, 2, "every client")]
)
def test_an_impossible_selection_is_refused(among, sampled, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.run(PROBLEM, fk.ClientSelection(step=0.1, among=among), clients_per_round=sampled)
