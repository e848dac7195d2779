import shlex

import pandas as pd
import statsmodels.formula.api as smf

from fedkeel.cli import main
from fedkeel.tables.synthetic_hospitals import FORMULA


def test_the_demo_shows_the_example_and_the_pooled_fit_and_its_commands_work(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    printed, folder = capsys.readouterr().out, tmp_path / "fedkeel-demo"
    assert all(text in printed for text in ("0.44444", "-0.91168", "-1.24282", "1.48237", "SYNTHETIC"))
    files = sorted(map(str, folder.glob("synthetic_*.csv")))
    pooled = smf.logit(FORMULA, pd.concat(map(pd.read_csv, files), ignore_index=True)).fit(disp=False)
    assert f"{pooled.params['age']:.6f}" in printed
    assert (folder / "two-clients.png").stat().st_size > 0
    commands = [shlex.split(line) for line in printed.splitlines() if line.startswith("  fedkeel ")]
    assert [main([words[1], *files, *words[3:]]) for words in commands] == [0, 3, 0]


def test_the_demo_never_replaces_a_changed_file(tmp_path, capsys):
    (mine := tmp_path / "synthetic_city.csv").write_text("my edits")
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "synthetic_city.csv" in capsys.readouterr().err
    assert mine.read_text() == "my edits"
