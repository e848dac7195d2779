import numpy as np
import pytest

from studies import heart, heart_drift, heart_steps, hessian_similarity


@pytest.mark.parametrize(
    ("delta", "local_steps", "rounds"), [(0.01, 1, 3495), (0.01, 64, 144), (0.03, 32, 429), (0.1, 4, 1426)]
)
def test_the_benchmark_takes_the_rounds_of_the_papers_closed_form(delta, local_steps, rounds):
    alpha = hessian_similarity.rule(delta, local_steps)
    found = hessian_similarity.scores(hessian_similarity.benchmark(delta), [alpha], local_steps, rounds + 200)
    assert found == {alpha: rounds}


def test_tuning_beats_the_rule_inside_the_exact_boundary():
    line = hessian_similarity.measure(0.01, 256, horizon=300)
    assert line["tuned_rounds"] < line["rule_rounds"] == 144
    assert line["tuned_alpha"] < line["boundary"] == pytest.approx(249.7, abs=0.1)
    assert (line["stable_inside"], line["stable_outside"]) == (True, False)


def test_drift_starts_at_two_steps_and_is_less_with_shuffled_rows_or_a_proximal_term(data, monkeypatch):
    monkeypatch.setattr(heart_drift, "LOCAL_STEPS", [1, 16])
    monkeypatch.setattr(heart_drift, "SHUFFLES", 1)
    table = heart_drift.measure(heart.hospitals(data / "heart"))
    one, (fedavg, *others) = table.to_numpy()
    assert one.max() < 1e-12
    assert fedavg > 2 * max(others)
    assert len(heart_drift.plot(table).axes[0].lines) == 3


def test_a_shrinking_step_saves_no_exchanges_and_a_fixed_one_does(data, monkeypatch):
    monkeypatch.setattr(heart_steps, "LOCAL_STEPS", [2, 16])
    table = heart_steps.measure(heart.hospitals(data / "heart"))
    assert table.exchanges["fixed", 16] < table.exchanges["fixed", 2] / 2
    assert np.ptp(table.exchanges["shrinking"]) <= 5
    assert len(heart_steps.plot(table).axes) == 3
