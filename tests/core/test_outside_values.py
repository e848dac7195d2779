"""What a run reads from outside its arguments: the user's arrays, globals and functions."""

from dataclasses import dataclass
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest

import fedkeel as fk
from fedkeel.problems.trial import telling_places

SLOPE = fk.Problem(lambda x, batch: x * batch[0].mean(), [(np.ones(2),)], 0.0)


def test_a_new_problem_reads_the_new_value_of_a_global():
    def loss(x, batch):
        return x * batch[0].mean() * slope + (x * offsets).sum()

    for slope, offsets in [(1.0, np.zeros(2)), (2.0, np.zeros(2)), (2.0, np.ones(2))]:
        result = fk.run(fk.Problem(loss, [(np.ones(2),)], 0.0), fk.GradientDescent(step=1), rounds=1)
        assert result.params == -slope - offsets.sum()


def test_a_schedule_is_called_in_every_round_of_every_run():
    def schedule(round_):
        return steps.get(round_, 0.5)

    for steps, total in [({0: 1.0}, 2), ({0: 4.0, 1: 0.0}, 4.5)]:  # noqa: B007
        assert fk.run(SLOPE, fk.FedAvg(step=schedule), rounds=3).params == -total


def test_a_schedule_with_a_negative_step_is_refused():
    with pytest.raises(fk.InputError, match=r"step of -0\.5"):
        fk.run(SLOPE, fk.FedAvg(step=lambda round_: 0.5 - round_), rounds=3)


def test_later_changes_to_the_users_arrays_do_not_reach_a_problem():
    rows = np.array([1.0, 3.0])
    problem = fk.Problem(lambda x, batch: x * jnp.mean(batch[0]), [(rows,)], 0.0)
    rows[:] = np.nan
    assert fk.run(problem, fk.GradientDescent(step=1), rounds=1).params == -2


def test_the_trial_rows_hold_every_class_and_a_rare_mask():
    labels, masks = np.zeros(500, int), np.ones((500, 4))
    labels[[17, 18]], masks[333, 2] = (1, 2), 0
    places = telling_places([(labels[:300], masks[:300]), (labels[300:], masks[300:])])
    assert {(0, 17), (0, 18), (1, 33)} <= set(places)


def test_whole_numbers_of_numpy_among_fractions_stay_exact():
    problem = fk.quadratic([[[np.int64(1)]], [[Fraction(9)]]])
    result = fk.run(problem, fk.GradientDescent(step=Fraction(1, 9)), rounds=40, start=1)
    assert result.params[0] == Fraction(4, 9) ** 40


def test_a_method_that_takes_a_root_is_not_called_exact():
    result = fk.run(fk.quadratic([[[4]]]), fk.FedAvg(step=Fraction(1, 4), clip=1), rounds=1, start=1)
    assert (result.engine, result.params[0]) == ("compiled", 0.75)


def test_a_method_may_hold_an_array(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Scaled(fk.GradientDescent):
        scales: np.ndarray | None = None

    scales = np.ones(2000)
    assert "Scaled" in repr(fk.run(SLOPE, Scaled(step=1, scales=scales), 1, checkpoint=tmp_path))
    scales[1000] = 2
    with pytest.raises(fk.InputError, match="another method"):
        fk.run(SLOPE, Scaled(step=1, scales=scales), 2, checkpoint=tmp_path)


@pytest.mark.parametrize("engine", ["torch", 3])
def test_an_engine_that_cannot_run_the_problem_is_refused(engine):
    with pytest.raises(fk.InputError, match="engine"):
        fk.run(SLOPE, fk.FedAvg(step=1), engine=engine)


def test_a_callback_adds_plain_numbers_and_cannot_replace_the_runs_own(tmp_path):
    def run(rounds, callback, **more):
        return fk.run(SLOPE, fk.FedAvg(step=1), rounds, callback=callback, **more)

    for rounds in (1, 2):
        history = run(rounds, lambda row, x: row | {"size": jnp.abs(x)}, checkpoint=tmp_path).history
    assert (history["size"].dtype, history["size"][1:].tolist()) == (float, [1, 2])
    with pytest.raises(fk.InputError, match="returned 'loss'"):
        run(1, lambda row, x: {"loss": 0.0})


def test_later_changes_to_the_users_arrays_do_not_reach_a_glm():
    x, y = np.ones((2, 1)), np.array([1.0, 3.0])
    problem = fk.glm([(x, y)], family="gaussian")
    x[:], y[:] = 5, 0
    assert fk.run(problem, fk.Newton()).params == pytest.approx([2])


def test_class_weights_keep_their_meaning_when_the_largest_client_has_one_class():
    def loss(x, batch):
        weights = 1 + 2 * batch[0]
        return x * (weights * batch[0]).sum() / weights.sum()

    problem = fk.Problem(loss, [(np.zeros(8, int),), (np.array([0, 1]),)], 0.0)
    assert fk.run(problem, fk.GradientDescent(step=1), rounds=1).params == pytest.approx(-3 / 12)


def test_a_loss_that_takes_no_lone_row_runs_on_whole_clients():
    problem = fk.Problem(
        lambda x, b: x * b[0].squeeze()[:, 0].mean(), [(np.ones((n, 2)),) for n in (2, 3)], 0.0
    )
    assert fk.run(problem, fk.GradientDescent(step=1), rounds=1).params == pytest.approx(-1)
