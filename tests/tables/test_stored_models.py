"""Models of each released format still open. Never write these files again: migrate on reading."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedkeel as fk

FORMULA = "ill ~ age + C(ward)"
NUMBERS = np.arange(60)
ROWS = pd.DataFrame(
    {"age": 40 + NUMBERS * 7 % 31, "ward": np.array(list("abc"))[NUMBERS % 3], "ill": NUMBERS**2 % 11 % 2}
)


def test_a_model_of_format_1_opens_whole():
    stored, pooled = (
        fk.load(Path(__file__).parent / "stored" / "format-1"),
        smf.logit(FORMULA, ROWS).fit(disp=0),
    )
    assert stored.params.to_dict() == pytest.approx(pooled.params.to_dict(), abs=1e-8)
    assert stored.bse.to_dict() == pytest.approx(pooled.bse.to_dict(), abs=1e-8)
    np.testing.assert_allclose(stored.predict(ROWS), pooled.predict(ROWS), atol=1e-8)


@pytest.mark.parametrize("name", ["text.csv", "labelled.dta", "garbled.csv"])
def test_a_model_of_format_1_reads_cells_as_it_did_when_it_was_fitted(name, tmp_path):
    folder = Path(__file__).parent / "stored" / "format-1-cells"
    stored = fk.load((folder / name).with_suffix(".json"))
    stored.save(tmp_path)
    for model in (stored, fk.load(tmp_path)):
        np.testing.assert_allclose(
            model.predict(folder / name), pd.read_csv(folder / "predictions.csv")[name].dropna()
        )
