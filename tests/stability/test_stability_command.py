import json

import numpy as np
import pandas as pd
import pytest
from stability.closed_forms import radius, round_matrix

from fedkeel.cli import main
from studies.sampled_radii import true_growth

LAGGED = ["--method", "scaffold", "--controls", "lagged", "--step", "0.4", "--local-steps"]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The command for a linear model on two files, and the sites' Hessians on standardised columns."""
    folder, rng = tmp_path_factory.mktemp("sites"), np.random.default_rng(0)
    columns = [rng.normal(5, spread, 60) for spread in (1, 4)]
    for name, x in zip(("north", "south"), columns, strict=True):
        pd.DataFrame({"x": x, "y": x + rng.normal(size=60)}).to_csv(folder / f"{name}.csv", index=False)
    designs = [np.c_[np.ones(60), (x - np.mean(columns)) / np.std(columns)] for x in columns]
    command = ["stability", *map(str, sorted(folder.iterdir())), "--formula", "y ~ x"]
    return command, np.array([design.T @ design / 60 for design in designs])


@pytest.mark.parametrize("local_steps", [2, 40])
def test_json_holds_the_verdict_on_standardised_columns(sites, capsys, local_steps):
    command, hessians = sites
    assert main([*command, *LAGGED, str(local_steps), "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    expected = radius(round_matrix("lagged", hessians, [0.5, 0.5], 0.4, local_steps))
    assert verdict["radius"] == pytest.approx(expected)
    assert (verdict["stable"], verdict["guaranteed"]) == (local_steps == 2, False)
    assert verdict["smoothness"] == pytest.approx(np.linalg.eigvalsh(hessians).max())
    assert verdict["dissimilarity"] == pytest.approx(np.linalg.norm(hessians[0] - hessians[1], 2) / 2)


def test_the_text_keeps_the_three_statements_apart_and_out_saves_them(sites, capsys, tmp_path):
    command, hessians = sites
    assert main([*command, *LAGGED, "40", "--rounds", "80", "--out", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    for statement in ("Guaranteed: no.", "Stable:     no.", "Observed:   a run of this method. Diverged"):
        assert statement in text
    most = json.loads((tmp_path / "verdict.json").read_text(encoding="utf-8"))["max_local_steps"]
    below, above = (radius(round_matrix("lagged", hessians, [0.5, 0.5], 0.4, k)) for k in (most, most + 1))
    assert below < 1 < above
    assert "Unstable" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "map.csv").stable.any()


def test_without_a_method_the_best_pair_is_judged(sites, capsys):
    assert main([*sites[0], "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["stable"]
    assert verdict["local_steps"] == verdict["best"]["local_steps"]


def test_advice_that_cannot_be_given_is_said_to_be_missing(sites, capsys):
    assert main([*sites[0], "--method", "newton", "--advise"]) == 0
    assert "No advice" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "fedavg"], "needs --step"),
        (["--step", "1", "--checkpoint-every", "3"], "add --rounds"),
        (["--step", "-1"], "step"),
    ],
)
def test_bad_usage_exits_with_two(sites, capsys, flags, cause):
    assert main([*sites[0], *flags]) == 2
    assert cause in capsys.readouterr().err


def test_sampling_and_dropouts_reach_the_verdict_the_map_and_the_page(sites, capsys, tmp_path):
    command, hessians = sites
    flags = "--method fedavg --step 0.4 --local-steps 2 --clients-per-round 1 --dropout 0.3 --json --out"
    assert main([*command, *flags.split(), str(tmp_path)]) == 0
    verdict, rng = json.loads(capsys.readouterr().out), np.random.default_rng(0)
    assert verdict["radius"] == pytest.approx(
        true_growth("fedavg", hessians, np.full(2, 0.5), 0.4, 2, 1, 0.3, rng), rel=0.02
    )
    assert verdict["noise_parts"]["sampling"] > verdict["noise_floor"] / 2 > 0
    step, local_steps, mapped = pd.read_csv(tmp_path / "map.csv").iloc[6][["step", "local_steps", "radius"]]
    truth = true_growth("fedavg", hessians, np.full(2, 0.5), step, local_steps, 1, 0.3, rng)
    assert mapped == pytest.approx(truth, rel=0.03)
    assert "Chance of dropping out" in (tmp_path / "report.html").read_text(encoding="utf-8")
