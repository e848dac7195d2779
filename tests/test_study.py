"""The commands of the manual's study print what it shows, and run at sites with the default guards."""

import contextlib
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from deploy.simulated import network_of

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.cli.deploy_options import DeployOptions
from fedkeel.tables.synthetic_hospitals import write_hospitals

PAGE = (Path(__file__).parents[1] / "docs" / "study.md").read_text(encoding="utf-8")
STEPS = re.findall(r"^```sh\n(.*?)^```\n\n```\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def hospitals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hospitals(Path("fedkeel-demo"))


def commands(text):
    for line in text.replace("\\\n", "").splitlines():
        words = shlex.split(line)[1:]
        yield [
            str(found) for word in words for found in (sorted(Path().glob(word)) if "/*" in word else [word])
        ]


def test_the_study_prints_what_the_manual_shows(capsys):
    assert len(STEPS) == 5
    for text, shown in STEPS:
        assert {main(command) for command in commands(text)} == {0}
        printed = capsys.readouterr().out.splitlines()
        assert [line for line in shown.splitlines() if line and line not in printed] == []


def test_sites_that_remember_every_request_accept_the_whole_study(tmp_path, monkeypatch, capsys):
    networks = {}

    @contextlib.contextmanager
    def simulated(self, files, *_):
        if (names := tuple(file.stem for file in files)) not in networks:
            (folder := tmp_path / f"sites-{len(networks)}").mkdir()
            networks[names] = network_of(folder, {file.stem: pd.read_csv(file) for file in files})
        yield networks[names].connect()

    monkeypatch.setattr(DeployOptions, "_sites", simulated)
    for command in (command for text, _ in STEPS for command in commands(text)):
        assert main(command + ["--engine", "flower"] * (command[0] != "contrast")) == 0
    assert not re.search("refuse|hidden", capsys.readouterr().out)
    assert fk.load("study").secure_sums
    difference = pd.read_csv("study/effect.csv", index_col="measure").loc["difference"]
    assert (difference["estimate"], difference["std_error"]) == pytest.approx((-0.081, 0.0276), abs=0.002)
