import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel import report
from fedkeel.report.pages.page import cell
from fedkeel.report.plots import style

EXAMPLE = fk.quadratic([[[1.0]], [[9.0]]], [[10.0], [-10.0]])


def test_the_example_shows_contracting_clients_and_a_server_that_converges_or_swings():
    before = matplotlib.rcParams["axes.grid"]
    first, second, one, nine = report.plot_two_clients().axes
    assert first.get_title("left").endswith("slope 8/9")
    assert second.get_title("left").endswith("slope 0")
    assert one.lines[-1].get_ydata() == pytest.approx((4 / 9) ** np.arange(31), abs=1e-12)
    assert nine.lines[-1].get_ydata()[1:5] == pytest.approx([-0.91168, -1.24282, 0.77380, 1.48237], abs=1e-5)
    assert nine.get_title("left").endswith("a growing oscillation")
    assert matplotlib.rcParams["axes.grid"] == before


def test_a_partitions_bars_are_its_counts():
    figure = report.plot_partition(["a", "b", "$b", "a", "a"], [[0, 1, 2], [3, 4]])
    assert figure._repr_png_().startswith(b"\x89PNG")
    lowest, middle, _ = (band.get_paths()[0] for band in figure.axes[0].collections)
    assert [lowest.contains_point(point) for point in [(0, 0.5), (0, 1.5), (1, 0.5)]] == [True, False, False]
    assert [middle.contains_point(point) for point in [(0, 1.5), (0, 2.5), (1, 1.9)]] == [True, False, True]


def test_a_partition_with_many_labels_is_a_heat_map():
    labels = np.arange(600) % 30
    image = report.plot_partition(labels, np.split(np.arange(600), 4)).axes[0].images[0]
    assert (image.get_array() == np.full((30, 4), 5)).all()


def test_the_forest_plot_has_each_sites_own_slope_and_the_reason_where_there_is_none():
    x = np.arange(12.0)
    noise = np.tile([1, -1, -1, 1], 3) / 10  # orthogonal to 1 and to x
    sites = {"a": pd.DataFrame({"x": x, "y": 2 * x + noise}), "b": pd.DataFrame({"x": x, "y": 3 * x + noise})}
    fit = fk.fit("y ~ x", sites | {"c": sites["a"][:2]}, by_site=True)
    [panel] = report.plot_forest(fit).axes
    assert panel.collections[1].get_offsets()[:2, 0].tolist() == pytest.approx([2, 3])
    assert [label.get_text() for label in panel.get_yticklabels()] == ["a", "b", "c", "Pooled"]
    assert [text.get_text() for text in panel.texts] == ["too few rows"]
    with pytest.raises(fk.InputError, match="choose from x"):
        report.plot_forest(fit, ["z"])
    for plot, cure in [(report.plot_validation, "validate=True"), (report.plot_survival, "curves=")]:
        with pytest.raises(fk.InputError, match=cure):
            plot(fit)


@pytest.mark.parametrize(
    ("step", "rounds", "eval_every"), [(1e3, 200, 1), (1e200, 3, 1), (0.1, 0, 1), (0.1, 4, 0)]
)
def test_a_run_that_overflows_or_shows_no_loss_has_a_page(step, rounds, eval_every, tmp_path):
    method = fk.FedAvg(step=step, local_steps=2)
    result = fk.run(
        EXAMPLE, method, rounds, np.ones(1), eval_every=eval_every, stop_early=False, engine="eager"
    )
    text = report.run_report(result, tmp_path).read_text(encoding="utf-8")
    assert ("verdict bad" in text) == (step > 1)


def test_a_comparison_in_which_everything_diverges_says_so(tmp_path):
    grid = fk.grid(fk.GradientDescent, step=[1e3, 1e200])
    comparison = fk.compare(EXAMPLE, grid, 50, start=np.ones(1), baselines=False)
    assert "No setting ran without diverging" in comparison.report(tmp_path).read_text(encoding="utf-8")


def test_a_comparisons_lines_are_the_best_settings_losses():
    grid = fk.grid(fk.GradientDescent, step=[0.001, 0.01])
    comparison = fk.compare(EXAMPLE, grid, 5, start=np.ones(1), baselines=False)
    for panel, cost in zip(comparison.plot().axes, [1, 2, 32], strict=True):
        assert panel.lines[0].get_xydata() == pytest.approx(
            np.c_[cost * np.arange(6), 2.5 * 0.95 ** np.arange(0, 12, 2)]
        )


@settings(max_examples=30)
@given(st.text("$\\_^{}a\n\x00<&", max_size=40))
def test_any_name_can_be_drawn(name):
    figure = style.Plot()
    label = figure.text(0, 0, style.plain(name))
    figure.savefig(io.StringIO(), format="svg")
    assert not matplotlib.cbook.is_math_text(label.get_text())


@settings(max_examples=50)
@given(st.lists(st.text("ab $", max_size=30), unique=True, max_size=6), st.sampled_from(["", "x" * 40]))
def test_different_names_get_different_labels(names, common):
    labels = style.labels([common + name + common for name in names], 20)
    assert len(set(labels)) == len(names)
    assert all(len(label.replace("\\$", "$")) <= 23 for label in labels)


def test_a_long_label_keeps_the_word_that_tells_it_apart():
    names = [
        f"Royal Infirmary and Foundation Trust, {side} wing, export of 2019" for side in ("east", "west")
    ]
    assert style.labels(names, 24) == ["Royal In…east wing, exp…", "Royal In…west wing, exp…"]


def test_a_map_shows_its_whole_grid_and_a_setting_that_lies_beyond_it():
    chart = fk.stability_map(EXAMPLE, steps=[0.01, 0.1], local_steps=[1, 2])
    axes = report.plot_stability_map(chart, mark=(1e6, 300)).axes[0]
    assert axes.get_xlim()[0] < 0.01 < 1e6 < axes.get_xlim()[1]
    assert axes.get_ylim()[0] < 1 < 300 < axes.get_ylim()[1]


def test_the_calibration_has_no_dot_for_a_few_rows():
    x = np.r_[np.tile([-0.2, 0.2], 60), 4]  # the last row is alone in the highest tenth of risk
    y = np.r_[np.tile([0, 1, 0, 1, 1, 0], 20), 1]
    fit = fk.fit("y ~ x", pd.DataFrame({"x": x, "y": y, "s": np.arange(121) // 61}), site="s", validate=True)
    assert fit.validation.calibration["rows"].min() >= 10
    assert report.plot_calibration(fit).axes[0].lines[1].get_xdata().max() < 0.9


@pytest.mark.parametrize(
    ("method", "tone"),
    [
        (fk.Scaffold(step=0.1), "good"),
        (fk.FedAvg(step=0.1, local_steps=9), "neutral"),  # stable, but it settles in the wrong place
        (fk.FedAvg(step=1e9, local_steps=99), "bad"),
    ],
)
def test_a_verdict_is_green_only_if_the_method_settles_at_the_minimiser(method, tone, tmp_path):
    text = report.stability_report(fk.stability(EXAMPLE, method), tmp_path).read_text(encoding="utf-8")
    assert f"verdict {tone}" in text
    assert ("<h2>Modes" in text) == (tone != "bad")  # an overflow has none to draw


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e300, max_value=1e300))
def test_a_number_in_a_table_is_right_to_four_digits(value):
    assert float(cell(value).replace("−", "-").replace(",", "")) == pytest.approx(value, rel=6e-4)


@pytest.mark.parametrize(("large", "names"), [(0, ["Pooled"]), (2, ["0", "1", "Pooled"]), (41, [])])
def test_a_forest_of_many_sites_names_only_those_with_an_estimate_and_only_up_to_forty(large, names):
    generator = np.random.default_rng(0)
    site = np.repeat(np.arange(large + 9), [10] * large + [2] * 9)
    frame = pd.DataFrame({"site": site, **{name: generator.normal(size=len(site)) for name in "xy"}})
    [panel] = report.plot_forest(fk.fit("y ~ x", frame, site="site", by_site=True)).axes
    assert [label.get_text() for label in panel.get_yticklabels()] == names
