from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.analysis.compare import sweep

ONE = np.ones(1)


def assert_equals_run(comparison, problem, **keywords):
    for index, row in comparison.table.iterrows():
        alone = fk.run(problem, comparison.methods[row.method, row.setting], seed=row.seed, **keywords)
        assert (row.status, row.message) == (alone.status, alone.message)
        together = comparison.history[comparison.history.run == index][alone.history.columns]
        pd.testing.assert_frame_equal(
            together.reset_index(drop=True), alone.history, rtol=1e-7, atol=1e-9, check_dtype=False
        )


def test_a_vectorised_grid_with_seeds_equals_separate_runs(logistic, monkeypatch):
    grid = fk.grid(fk.Scaffold, step=[0.05, 0.2], local_steps=3, batch_size=8)
    with monkeypatch.context() as patch:
        patch.setattr(sweep.Plan, "run", None)  # so none of them can have run by itself
        comparison = fk.compare(logistic, grid, rounds=40, seeds=[3, 7], eval_every=3, baselines=False)
    assert_equals_run(comparison, logistic, rounds=40, eval_every=3)
    assert comparison.table.loss.nunique() == 4


@settings(max_examples=8)
@given(steps=st.lists(st.floats(0.01, 0.4), min_size=2, max_size=2, unique=True), stop_early=st.booleans())
def test_runs_side_by_side_end_where_they_would_alone(two_clients, steps, stop_early):
    grid = fk.grid(fk.Scaffold, step=[*steps, 1e9], local_steps=[2, 12], controls="lagged")
    keywords = {"rounds": 70, "start": ONE, "stop_early": stop_early, "tol": 1e-3}
    comparison = fk.compare(two_clients, grid, baselines=False, **keywords)
    assert (comparison.table.status == "diverged").sum() >= 2
    for row in comparison.table.itertuples():
        alone = fk.run(two_clients, comparison.methods[row.method, row.setting], **keywords)
        assert (row.status, row.rounds) == (alone.status, alone.rounds)
        assert alone.message.startswith(row.message)
        assert row.loss == pytest.approx(alone.history.loss.iloc[-1], rel=1e-6, abs=1e-12)


def test_sampled_and_adaptive_runs_equal_separate_runs(logistic):
    sampled = fk.compare(
        logistic, fk.grid(fk.FedAvg, step=[0.1, 0.2]), 4, 2, clients_per_round=2, baselines=False
    )
    assert_equals_run(sampled, logistic, rounds=4, clients_per_round=2)
    assert_equals_run(fk.compare(logistic, [fk.Newton(), fk.LBFGS()], 4, baselines=False), logistic, rounds=4)


@pytest.fixture(scope="module")
def example(two_clients):
    methods = [
        fk.grid(fk.FedAvg, step=1 / 9, local_steps=[2, 9]),
        fk.grid(fk.Scaffold, step=1 / 9, local_steps=[2, 64], controls=["lagged", "fresh"]),
    ]
    return fk.compare(two_clients, methods, rounds=60, start=ONE)


def test_each_measure_cuts_the_runs_at_the_same_spending(example):
    # With fresh controls and K = 2 a round is x ← (16/81) x, for 2 exchanges and 6 gradients.
    for budget, rounds in [({"exchanges": 7}, 3), ({"gradient_evaluations": 12}, 2)]:
        fresh = example.at(**budget).set_index("method").loc["Scaffold (fresh)"]
        assert fresh.loss == pytest.approx(2.5 * (16 / 81) ** (2 * rounds))
    history = example.history[example.history.setting == fresh.setting]
    assert (
        example.at(bytes=history.bytes.iloc[2] + 1).set_index("method").loss["Scaffold (fresh)"] == fresh.loss
    )
    assert example.budgets["exchanges"] == 60
    assert (example.summary.spent <= example.summary.budget).all()


def test_diverged_runs_stay_in_the_table_and_are_never_the_best(example):
    diverged = example.table.query("status == 'diverged' and method != 'Centralised descent'")
    assert sorted(diverged.method) == ["Scaffold (fresh)", "Scaffold (lagged)"]
    assert (diverged.local_steps == 64).all()
    assert example.best["Scaffold (lagged)"].local_steps == 2
    assert example.at(exchanges=1, tuned=False).diverged.tolist()[-2:] == [1, 1]
    assert list(example.best)[-1] == "FedAvg"  # it drifts
    assert "2 of 6 federated runs diverged" in example.verdict


def test_centralised_descent_is_tuned_around_the_pooled_curvature(example):
    assert example.best["Centralised descent"].step == 0.2  # 1/5, which solves the example in one step


def test_each_site_alone_reaches_its_own_minimiser(two_clients):
    alone = fk.compare(two_clients, [fk.FedAvg(step=1 / 9, local_steps=9)], rounds=40, start=ONE).alone
    assert alone.rows.tolist() == [1, 1]
    # The best fixed step is centralised descent's 0.2, which shrinks both sites' errors by 0.8.
    ends = np.array([-10 + 11 * 0.8**40, 10 / 9 - 0.8**40 / 9])
    assert alone.loss.tolist() == pytest.approx(2.5 * ends**2)


def test_the_cost_to_reach_a_loss_is_that_of_the_closed_form(example):
    table = example.to_reach(2.5 * (16 / 81) ** 10 * 1.01).set_index("method")
    assert table.loc["Scaffold (fresh)", ["rounds", "exchanges", "gradient_evaluations"]].tolist() == [
        5,
        10,
        30,
    ]
    assert table.loc["FedAvg"].drop("setting").isna().all()


def test_among_equal_scores_the_faster_setting_wins(logistic):
    comparison = fk.compare(logistic, fk.grid(fk.GradientDescent, step=[0.7, 1.0, 0.8]), 600, baselines=False)
    assert comparison.table.loss.std() < 1e-14
    assert comparison.best["GradientDescent"].step == 1.0


def test_tuning_reads_validation_rows_and_reports_test_rows_over_paired_seeds(sets, logistic):
    flipped = {name: (design, 1 - outcome) for name, (design, outcome) in sets[1].items()}
    methods = {
        "tuned": fk.grid(fk.Scaffold, step=[0.001, 0.2], local_steps=3, batch_size=8),
        "fixed": fk.grid(fk.Scaffold, step=[0.1], local_steps=3, batch_size=8),
    }
    comparison = fk.compare(logistic, methods, 5, seeds=2, validation=flipped, test=sets[2], baselines=False)
    assert comparison.best["tuned"].step == 0.001  # the worse on training and on test rows

    design, outcome = map(np.concatenate, zip(*sets[2].values(), strict=True))

    def losses(method):
        scores = [design @ fk.run(logistic, method, 5, seed=seed).params for seed in range(2)]
        return np.array([np.mean(np.logaddexp(0, score) - outcome * score) for score in scores])

    first, second = comparison.at(exchanges=5).itertuples()
    tuned, fixed = losses(comparison.best["tuned"]), losses(comparison.best["fixed"])
    assert (first.test_loss, first.test_loss_sd) == pytest.approx((tuned.mean(), tuned.std(ddof=1)))
    paired = fixed - tuned
    assert (second.difference, second.difference_sd) == pytest.approx((paired.mean(), paired.std(ddof=1)))


def test_a_metric_is_tuned_in_its_own_direction(sets, logistic):
    grid = fk.grid(fk.GradientDescent, step=[0.001, 0.5])
    start = np.array([-1.0, 1, 0])
    comparison = fk.compare(logistic, grid, 9, start=start, validation=sets[1], tune_by="accuracy")
    assert comparison.goal.tuned_on == "validation_accuracy"
    assert comparison.best["GradientDescent"].step == 0.5
    assert comparison.alone.validation_accuracy.between(0, 1).all()


def test_a_callback_sees_each_run_in_order_and_adds_columns(two_clients):
    seen = []

    def callback(row, params):
        seen.append(row["round"])
        return {"x": params[0]}

    grid = fk.grid(fk.GradientDescent, step=[0.1, 0.05])
    comparison = fk.compare(two_clients, grid, 2, start=ONE, callback=callback, baselines=False)
    assert seen == [1, 2, 1, 2]
    assert comparison.history.x.dropna().tolist() == pytest.approx([0.5, 0.25, 0.75, 0.5625])


class Reply(NamedTuple):
    gradient: Annotated[fk.Vector, fk.MEAN]


@dataclass(frozen=True)
class Branching(fk.Method):
    """Branches on a value without saying so, and therefore cannot be vectorised."""

    step: float

    def client(self, site, memory, x):
        return Reply(site.gradient(x)), None

    def round(self, clients, state):
        gradient = clients.exchange(self.client, state.model).gradient
        return fk.State(state.model - (self.step if gradient.norm() > 0 else 0) * gradient), {}


def test_a_users_method_that_cannot_be_traced_is_compared_all_the_same(two_clients):
    comparison = fk.compare(two_clients, fk.grid(Branching, step=[0.1, 0.05]), 2, start=ONE, baselines=False)
    assert comparison.table.loss.tolist() == pytest.approx([2.5 * 0.5**4, 2.5 * 0.75**4])


def test_settings_that_print_alike_are_kept_apart_and_repeats_run_once(two_clients):
    methods = [fk.FedAvg(step=lambda _: 0.1), fk.FedAvg(step=lambda _: 0.05), *[fk.FedAvg(step=0.02)] * 2]
    comparison = fk.compare(two_clients, methods, 1, start=ONE, baselines=False)
    assert comparison.at(exchanges=1, tuned=False).loss.tolist() == pytest.approx(
        2.5 * np.square([0.5, 0.75, 0.9])
    )


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"methods": []}, "empty"),
        ({"methods": [fk.FedAvg]}, "methods must hold"),
        ({"methods": "fedavg"}, "methods must hold"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"seeds": 10**12}, "holds 100,000"),
        ({"rounds": 0}, "rounds"),
        ({"eval_every": 0}, "eval_every"),
        ({"jobs": 0}, "jobs"),
        ({"tol": -1}, "tol"),
        ({"tune_by": "speed"}, "choose from loss"),
        ({"clients_per_round": 9}, "only 3 clients"),
    ],
)
def test_bad_input_is_refused_with_its_cause(logistic, keywords, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.compare(logistic, **{"methods": [fk.FedAvg(step=0.1)], **keywords})


def test_test_rows_cannot_be_tuned_on(sets, logistic):
    with pytest.raises(fk.InputError, match="never tuned on"):
        fk.compare(logistic, [fk.Newton()], test=sets[2], tune_by="test_loss")


def test_a_budget_is_one_measure(example):
    with pytest.raises(fk.InputError, match="one budget"):
        example.at(exchanges=3, bytes=100)


def test_fractions_are_compared_exactly():
    problem = fk.quadratic([[[Fraction(1)]], [[Fraction(9)]]], [[Fraction(10)], [Fraction(-10)]])
    grid = fk.grid(fk.Scaffold, step=[Fraction(1, 9), Fraction(1, 10)], controls="lagged")
    comparison = fk.compare(problem, grid, 3, start=[Fraction(1)])
    assert comparison.table.loss[0] == float(Fraction(5, 2) * Fraction(4, 9) ** 6)
    assert comparison.best["Scaffold (lagged)"].step == Fraction(1, 9)


def test_the_baseline_runs_once_and_is_paired_with_every_seed(logistic):
    comparison = fk.compare(logistic, [fk.Scaffold(step=0.1, local_steps=3, batch_size=8)], 3, seeds=[7, 3])
    first, second = comparison.at(exchanges=3).sort_values("difference").itertuples()
    assert {first.seeds, second.seeds} == {1, 2}
    assert second.difference == pytest.approx(second.loss - first.loss)
    assert second.difference_sd == pytest.approx(np.nanmax([first.loss_sd, second.loss_sd]))


def test_a_best_step_at_the_end_of_its_grid_is_pointed_out(two_clients):
    def notes(steps):
        return fk.compare(
            two_clients, fk.grid(fk.GradientDescent, step=steps), 3, start=ONE, baselines=False
        ).notes

    assert "at an end of its grid" in notes([0.01, 0.02, 0.1])[0]
    assert not notes([0.1, 0.2, 0.3])


def test_a_run_too_short_to_be_called_diverged_is_still_said_to_have_lost_ground(two_clients):
    grid = fk.grid(fk.GradientDescent, step=[0.1, 0.5])  # a round multiplies x by 0.5, and by −1.5
    comparison = fk.compare(two_clients, grid, 3, start=ONE, baselines=False)
    assert comparison.verdict.endswith("No federated run diverged, but 1 ended above the starting loss.")


def test_a_budget_that_buys_a_method_no_round_is_pointed_out(two_clients):
    methods = [fk.GradientDescent(step=0.1), fk.FedAvg(step=0.1, local_steps=9)]
    [note] = fk.compare(two_clients, methods, 3, start=ONE, baselines=False).notes
    assert note == "At equal gradient evaluations, the budget does not take FedAvg past the start."


def test_dropouts_are_those_of_a_run_and_a_saved_sweep_tells_them_apart(logistic, tmp_path):
    methods = fk.grid(fk.FedAvg, step=[0.1, 0.3], local_steps=2)
    for dropout in (0.5, 0):
        comparison = fk.compare(logistic, methods, 6, dropout=dropout, baselines=False, checkpoint=tmp_path)
        alone = [fk.run(logistic, method, 6, dropout=dropout).rows[-1]["loss"] for method in methods]
        assert comparison.table.loss.tolist() == pytest.approx(alone)


def test_compression_is_that_of_a_run_and_spares_centralised_descent(tmp_path):
    rng = np.random.default_rng(0)
    problem = fk.glm([(X, X[:, 0]) for X in rng.normal(size=(3, 5, 2000)) / 40], family="gaussian")
    methods, sent = list(fk.grid(fk.FedAvg, step=[0.5, 1.0], local_steps=2)), {}
    for compression in (fk.Quantize(bits=4), None):
        comparison = fk.compare(problem, methods, 3, compression=compression, checkpoint=tmp_path)
        last = comparison.history.query("round == 3").groupby("method")
        alone = [fk.run(problem, method, 3, compression=compression).rows[-1] for method in methods]
        for column in ("loss", "bytes_up"):
            assert list(last.get_group("FedAvg")[column]) == pytest.approx([row[column] for row in alone])
        sent[compression is None] = last["bytes_up"].max()
    assert sent[False]["FedAvg"] < sent[True]["FedAvg"] / 4
    assert sent[False]["Centralised descent"] == sent[True]["Centralised descent"]
    with pytest.raises(fk.InputError, match="Newton needs exact replies"):
        fk.compare(problem, [*methods, fk.Newton()], 3, compression=fk.Quantize())


def test_held_out_rows_are_scored_in_pieces_that_follow_each_methods_batches():
    torch = pytest.importorskip("torch")
    seen, rows = [], torch.randn(2, 300, 2)
    (module := torch.nn.Linear(2, 2)).register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    problem = fk.from_torch(module, torch.nn.MSELoss(), [(x[:20], x[:20]) for x in rows])
    method, keywords = fk.FedAvg(step=0.1, batch_size=5), {"rounds": 1, "validation": (rows[0], rows[0])}
    seen.clear()
    loss, most = fk.run(problem, method, **keywords).rows[-1]["validation_loss"], max(seen)
    comparison = fk.compare(problem, [method], baselines=False, **keywords)
    assert (comparison.history["validation_loss"].iloc[-1], max(seen)) == (loss, most)
    assert most < 300


def test_settings_on_many_rows_go_side_by_side_and_end_where_they_would_alone(logistic, monkeypatch):
    monkeypatch.setattr("fedkeel.engines.schedule.THREADED_WORK", 0)
    monkeypatch.setattr("fedkeel.engines.schedule.CORES", 2)
    together = mock.Mock(wraps=sweep.run_in_lockstep)
    monkeypatch.setattr(sweep, "run_in_lockstep", together)
    methods = fk.grid(fk.Scaffold, step=[0.1, 0.3], local_steps=3)
    comparison = fk.compare(logistic, methods, 4, baselines=False)
    alone = [fk.run(logistic, method, 4).rows[-1]["loss"] for method in methods]
    assert list(comparison.history.query("round == 4")["loss"]) == pytest.approx(alone, rel=1e-12)
    assert together.call_count == 1
