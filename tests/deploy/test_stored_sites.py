"""What 0.2.0 saved after two rounds, on files and at three sites. Never write these files again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedkeel as fk
from fedkeel.deploy.analyst.federation import open_federation
from fedkeel.deploy.credentials import Invitation
from fedkeel.deploy.rehearsal import local_sites
from fedkeel.deploy.training import OwnModel

FILES = [Path(f"{name}.csv") for name in "abc"]
FORMULA = "y ~ x + z + g"
CALL = {"method": fk.Scaffold(step=0.2, local_steps=3), "rounds": 4}
MODEL = """
import fedkeel as fk, pandas as pd
def build(files):
    tables = {file.stem: pd.read_csv(file) for file in files}
    return fk.glm({name: (t[["x", "z"]].to_numpy(), t.y.to_numpy(float)) for name, t in tables.items()})
"""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "stored"))


def test_a_fit_on_files_continues_unless_a_row_has_changed():
    changed = [pd.read_csv(file) for file in FILES]
    changed[0].loc[3, "x"] += 0.01
    with pytest.raises(fk.InputError, match="another problem"):
        fk.fit(FORMULA, dict(zip("abc", changed, strict=True)), **CALL, checkpoint="files")
    resumed = fk.fit(FORMULA, FILES, **CALL, checkpoint="files").run
    assert resumed.resumed_from == 2
    np.testing.assert_allclose(resumed.params, fk.fit(FORMULA, FILES, **CALL).run.params, rtol=1e-10)


def test_a_fit_at_real_sites_continues_in_secure_sums():
    with (
        local_sites(FILES, {}, "fit-sites", flower=False) as sites,
        open_federation(sites, 9, (), None) as there,
    ):
        resumed = fk.fit(FORMULA, there, **CALL, checkpoint="fit")
    assert (resumed.run.resumed_from, resumed.secure_sums) == (2, True)
    np.testing.assert_allclose(resumed.run.params, fk.fit(FORMULA, FILES, **CALL).run.params, rtol=1e-10)


def test_training_at_real_sites_continues_in_secure_sums():
    Path("model.py").write_text(MODEL)
    with local_sites(FILES, {"train": "model:build"}, "train-sites", flower=False) as sites:
        problem = open_federation(sites, 9, (), None).problem(OwnModel())
        resumed, unbroken = fk.run(problem, **CALL, checkpoint="train"), fk.run(problem, **CALL)
    assert resumed.resumed_from == 2
    np.testing.assert_allclose(resumed.params, unbroken.params, rtol=1e-10)


def test_an_invitation_that_does_not_count_the_sites_opens():
    fields = {"address": "host:1", "authority": "certificate", "site": "york", "key": "key"}
    Path("york.json").write_text(json.dumps({"kind": "a site's invitation", "format": 1, **fields}))
    assert Invitation.read(Path("york.json")) == Invitation(**fields, sites=0)
