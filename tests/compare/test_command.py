import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fedkeel.cli import main


@pytest.fixture
def words(sets, tmp_path):
    frames = {f"={name}": pd.DataFrame(np.c_[rows], columns=[*"abcy"]) for name, rows in sets[0].items()}
    pd.concat(frames, names=["site"]).reset_index("site").to_csv(tmp_path / "all.csv", index=False)
    return ["compare", str(tmp_path / "all.csv"), "--site", "site", "--formula", "y ~ a + b + c"]


def test_the_command_tunes_a_grid_and_writes_its_report(words, tmp_path, capsys):
    out = tmp_path / "out"
    flags = "--method fedavg,newton --step 0.1,1 --local-steps 1 --local-steps 4 --rounds 8"
    words += [*flags.split(), "--out", str(out)]
    assert main([*words, "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    pooled = smf.logit("y ~ a + b + c", pd.read_csv(tmp_path / "all.csv")).fit(disp=0)
    assert record["summary"][0]["method"] == "Newton"
    assert record["summary"][0]["loss"] == pytest.approx(-pooled.llf / pooled.nobs)
    runs = pd.read_csv(out / "runs.csv").query("method == 'FedAvg'")
    assert runs[["step", "local_steps"]].to_numpy().tolist() == [[0.1, 1], [0.1, 4], [1, 1], [1, 4]]
    assert not pd.read_csv(out / "alone.csv").site.str.startswith("=").any()
    assert record["verdict"] in (out / "report.html").read_text(encoding="utf-8")

    saved = {path: path.stat().st_mtime_ns for path in (out / "runs").iterdir()}
    assert main(words) == 0
    assert record["verdict"] in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in (out / "runs").iterdir()} == saved


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method fedmagic", "choose from"),
        ("--step big", "--step takes numbers"),
        ("--local-steps 1.5", "whole numbers"),
        ("--step 0", "above 0"),
        ("--controls late", "'lagged'"),
        ("--method newton --mu 1", "takes --mu"),
        ("--rounds 0", "rounds"),
    ],
)
def test_a_bad_flag_exits_2_with_its_cause(words, flags, cause, capsys):
    assert main([*words, *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_dropouts_leave_out_the_methods_that_need_every_site(words, capsys):
    assert (
        main(
            [*words, *["--step", "0.5", "--local-steps", "2", "--rounds", "3", "--dropout", "0.3", "--json"]]
        )
        == 0
    )
    methods = {row["method"] for row in json.loads(capsys.readouterr().out)["summary"]}
    assert {"FedAvg", "Auto", "Newton"} & methods == {"FedAvg", "Auto"}
