"""`fedkeel fit`, the saved model, and `fedkeel predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from tables import oracles
from tables.oracles import HEART, patients

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.tables.export import write_csv
from fedkeel.tables.files.formats import unpack

LOCAL = ["--step", "1", "--local-steps", "10", "--rounds", "200"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def file(tmp_path):
    patients().to_csv(tmp_path / "patients.csv", index=False)
    return tmp_path / "patients.csv"


def test_the_heart_fit_says_who_lost_which_rows(data, command):
    status, text, _ = command("fit", *oracles.heart(data), "--formula", HEART)
    assert status == 0
    for fact in (
        "binomial",
        "854 of 920",
        "59 incomplete (trestbps 56",
        "0.029322",
        "0.235105",
        "-361.00278",
    ):
        assert fact in text


def test_scaffold_reaches_the_heart_fit_on_the_compiled_engine_and_fedavg_exits_3(data, command):
    heart = ["fit", *oracles.heart(data), "--formula", HEART, "--json"]
    newton = json.loads(command(*heart)[1])
    status, text, _ = command(*heart, "--method", "scaffold", "--controls", "lagged", *LOCAL)
    scaffold = json.loads(text)
    assert (status, scaffold["method"], scaffold["engine"]) == (0, "scaffold", "compiled")
    assert (newton["sites"], newton["rows"], newton["rows_dropped"]) == (4, 854, 66)
    for field in ("coefficients", "std_errors"):
        assert scaffold[field] == pytest.approx(newton[field], abs=1e-8)

    status, text, cause = command(*heart, "--method", "fedavg", *LOCAL)
    assert (status, json.loads(text)["status"], json.loads(text)["coefficients"]) == (3, "drifted", {})
    assert "settled somewhere other than the pooled answer" in cause


def test_out_holds_the_model_its_tables_and_a_report(file, command, tmp_path):
    out = tmp_path / "study"
    options = ["--site", "site", "--validate", "--test-hazards", "--curves", "4,8", "--curves-by", "group"]
    status, text, _ = command(
        "fit", file, "--formula", "Surv(day, event) ~ x", *options, "--out", out, "--json"
    )
    record = json.loads(text)
    assert status == 0
    assert {"model.json", "history.csv", "report.html", "by_site.csv", "curves.csv"} <= {
        p.name for p in out.iterdir()
    }
    assert pd.read_csv(out / "coefficients.csv")["estimate"][0] == pytest.approx(record["coefficients"]["x"])
    assert 0.5 < record["validation"]["c_index"] < 1


def test_a_failed_fit_leaves_no_earlier_estimates_in_its_folder(file, command, tmp_path):
    out = tmp_path / "study"
    fk.fit("binomial ~ x", file, site="site").save(out)
    status, _, cause = command("fit", file, "--site", "site", "--formula", "I(x > 0) ~ x", "--out", out)
    assert (status, "No finite estimate" in cause) == (3, True)
    assert not (out / "coefficients.csv").exists()
    assert command("predict", out, file)[0] == 2


@pytest.mark.parametrize("name", ["model.json", "history.csv"])
def test_a_file_that_is_no_part_of_a_fit_is_not_overwritten(file, command, tmp_path, name):
    (tmp_path / name).write_text('{"layers": 3}')
    assert command("fit", file, "--formula", "binomial ~ x", "--out", tmp_path)[0] == 2
    assert (tmp_path / name).read_text() == '{"layers": 3}'


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("gaussian ~ scale(x) + poly(z, 2) + group", {"site_intercepts": True}),
        ("poisson ~ x + offset(log(years))", {"family": "poisson", "l2": 0.1}),
        ("stage ~ x + group", {"recode": {"group": {"c": "a"}}}),
        ("Surv(day, event) ~ x + I(2 * x) + strata(group)", {"errors": "cluster"}),
    ],
)
def test_a_loaded_model_has_the_same_estimates_and_predictions(formula, options, tmp_path):
    table = patients()
    fit = fk.fit(formula, table, site="site", **options)
    fit.save(tmp_path)
    loaded = fk.load(tmp_path)
    assert loaded.summary() == fit.summary()
    assert loaded.table().equals(fit.table())
    np.testing.assert_allclose(loaded.predict(table[5:8]), fit.predict(table)[5:8], rtol=1e-13)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"version": 2', '"version": 3', 1), "version 3"),
        (lambda text: text.replace('"Intercept":', '"other":', 1), "damaged"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(damage, cause, tmp_path):
    fk.fit("binomial ~ x", patients(), site="site").save(tmp_path)
    (tmp_path / "model.json").write_text(damage((tmp_path / "model.json").read_text()))
    with pytest.raises(fk.InputError, match=cause):
        fk.load(tmp_path)


def test_predict_keeps_every_row_and_cell_and_names_an_unseen_level(command, tmp_path):
    table, new = patients(), tmp_path / "new.csv"
    fk.fit("binomial ~ x + group", table, site="site").save(tmp_path)
    new.write_text("id,group,x\n007,b,-1.50\n008,a,\n=cmd(),c,2\n")
    status, text, note = command("predict", tmp_path, new)
    written = pd.read_csv(io.StringIO(text), dtype={"id": str, "x": str})
    expected = oracles.glm("binomial ~ x + group", table, "binomial").predict([[1, -1.5, 1, 0], [1, 2, 0, 1]])
    np.testing.assert_allclose(written["prediction"], [expected[0], np.nan, expected[1]])
    assert (status, list(written["id"]), written["x"][0]) == (0, ["007", "008", "'=cmd()"], "-1.50")
    assert "1 of 3 rows" in note
    assert command("predict", tmp_path, new, "--out", new)[0] == 2

    new.write_text("group,x\nd,1\n")
    status, _, cause = command("predict", tmp_path, new)
    assert (status, '"d"' in cause, "group" in cause) == (2, True, True)


def test_a_multinomial_prediction_is_the_likeliest_class():
    table = patients()
    rows = fk.fit("stage ~ x", table, site="site").with_predictions(pd.DataFrame({"x": [-5, 5, None]}))
    assert list(rows["prediction"][:2]) == ["I", "III"]
    assert rows.iloc[2].isna().all()
    np.testing.assert_allclose(rows.filter(like="probability_")[:2].sum(axis=1), 1)


def test_a_name_that_begins_with_an_equals_sign_stays_text(tmp_path):
    fk.fit("binomial ~ `=1+x`", patients().rename(columns={"x": "=1+x"}), site="site").save(tmp_path)
    table = pd.read_csv(tmp_path / "coefficients.csv")
    assert list(table["term"]) == ["Intercept", "'=1+x"]
    assert table["estimate"].dtype == float


def test_predictions_are_utf8_whatever_the_console(tmp_path, monkeypatch):
    table = patients().replace({"a": "Zürich", "b": "合肥"})
    table.to_csv(tmp_path / "rows.csv", index=False)
    fk.fit("binomial ~ group", table).save(tmp_path / "model")
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["predict", str(tmp_path / "model"), str(tmp_path / "rows.csv")]) == 0
    assert pd.read_csv(io.BytesIO(console.buffer.getvalue()))["group"].tolist() == table["group"].tolist()


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz"])
def test_a_written_table_has_the_text_that_pandas_gives(tmp_path, name):
    table = pd.DataFrame(
        {
            "number": [1e-7, np.nan],
            "single": np.float32([0.1, 2]),
            "whole": pd.array([1, None], "Int64"),
            "text": ['a, "b"\n', None],
            "day": pd.to_datetime(["2024-01-31", None]),
            "level": pd.Categorical(["é", None]),
        }
    )
    write_csv(table, tmp_path / name)
    assert unpack(tmp_path / name)[0].decode() == table.to_csv(index=False, lineterminator="\n")


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1.234", "2.345", "NA"], ",", [1.234, 2.345, np.nan]),
        (["1,5", "-2e1", "?"], ";", [1.5, -20, np.nan]),
        (["1,5", "1.234", "7"], ";", [1.5, 1234, 7]),
        (["1.5", '"1,234.5"', "-"], ",", [1.5, 1234.5, np.nan]),
    ],
)
def test_rows_to_predict_keep_their_text_and_mean_their_numbers(tmp_path, cells, separator, values):
    fit = fk.fit("y ~ x", pd.DataFrame({"x": [1.0, 2, 4], "y": [2.0, 4, 8]}))
    (tmp_path / "new.csv").write_text("\n".join(f"{cell}{separator}id" for cell in ["x", *cells]))
    table = fit.with_predictions(tmp_path / "new.csv")
    assert table["x"].tolist() == [cell.strip('"') for cell in cells]
    np.testing.assert_allclose(table["prediction"], 2 * np.array(values))
