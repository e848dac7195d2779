"""What a site refuses, what it logs, and what never leaves it."""

import contextlib
import json
import struct
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import FORMULA, table, written
from deploy.simulated import network_of, refusal
from fedkeel.deploy.site.guards import Limits
from hypothesis import given
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.deploy.analyst.session import Absent, Refused
from fedkeel.deploy.protocol import Ask, Envelope, Release
from fedkeel.exchange import wire
from fedkeel.exchange.task import Task
from fedkeel.tables.agree.agreement import AskTypes
from fedkeel.tables.fitting.model import specify
from fedkeel.tables.study import Study

HEART = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"


@pytest.fixture
def tables():
    return {"leeds": table(120, 1), "york": table(90, 2)}


@pytest.mark.parametrize(("people", "refused"), [(1, True), (2, True), (3, False)])
def test_a_level_of_fewer_than_three_people_is_refused_without_naming_it(tmp_path, tables, people, refused):
    tables["york"].loc[: people - 1, "ward"] = "prison"
    network = network_of(tmp_path, tables)
    if refused:
        assert refusal(network, "age ~ C(ward)") == {"york": "C(ward) has a cell of fewer than 3 people"}
        assert b"prison" not in b"".join(network.record)
    else:
        assert "C(ward)[T.prison]" in fk.fit("age ~ C(ward)", network.connect()).params


def test_a_rare_outcome_is_refused(tmp_path, tables):
    tables["york"]["died"] = np.arange(90) < 2
    assert "died has a cell of fewer than 3" in refusal(network_of(tmp_path, tables))["york"]


def test_a_small_cell_counts_only_in_an_interaction_that_the_formula_has(tmp_path, tables):
    york = tables["york"]
    york.loc[york.ward == "west", "sex"] = [1] + [0] * 29
    network = network_of(tmp_path, tables)
    assert fk.fit(FORMULA, network.connect()).reached
    assert refusal(network, "died ~ sex * C(ward)") == {
        "york": "sex:C(ward) has a cell of fewer than 3 people"
    }


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("died ~ age + I(age == 101)", {}),
        ("died ~ age + I(days * (age > 100))", {}),
        ("died ~ I(exp(-(age - 101) ** 2))", {}),
        ("died ~ age", {"where": "age < 101"}),
        ("died ~ age", {"missing": {"age": 101}}),
    ],
)
def test_an_expression_or_filter_that_singles_out_one_person_is_refused(tmp_path, tables, formula, options):
    tables["york"].loc[5, "age"] = 101
    reasons = refusal(network_of(tmp_path, tables), formula, **options)
    assert "singles out fewer than 3 people" in reasons["york"]


@pytest.mark.parametrize(("rows", "refused"), [(11, True), (12, False)])
def test_a_site_needs_three_rows_per_parameter(tmp_path, tables, rows, refused):
    network = network_of(tmp_path, tables | {"york": table(rows, 2)})
    if refused:
        assert refusal(network, "days ~ age + C(ward)") == {"york": "it has fewer than 3 rows per parameter"}
    else:
        assert fk.fit("days ~ age + C(ward)", network.connect()).rows == 132


def test_a_site_sets_its_own_limits(tmp_path, tables):
    tiny = {"york": table(5, 2)}
    assert fk.fit("days ~ age + sex", network_of(tmp_path, tiny, limits=Limits(1, 0)).connect()).rows == 5
    assert "fewer than 35 people" in refusal(network_of(tmp_path, tables, limits=Limits(35)))["york"]


def test_a_batch_of_one_row_and_a_shared_baseline_are_refused(tmp_path, tables):
    network = network_of(tmp_path, tables)
    assert "a batch" in refusal(network, method=fk.FedAvg(step=0.1, batch_size=1))["york"]
    assert "single people" in refusal(network, "Surv(days, died) ~ age", shared_baseline=True)["york"]


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "died ~ days"},
        {"formula": "died ~ age", "where": "days > 9"},
        {"formula": "died ~ age", "weights": "days"},
        {"formula": "died ~ stay", "rename": {"days": "stay"}},
    ],
)
def test_a_column_that_the_site_did_not_list_cannot_be_used(tmp_path, tables, options):
    federation = network_of(tmp_path, tables, allowed=["age", "died"]).connect()
    with pytest.raises(Absent, match="does not allow its use"):
        fk.fit(data=federation, **options)


def test_the_analyst_cannot_reach_hidden_columns_or_rows_by_reading_the_file_otherwise(tmp_path, tables):
    federation = network_of(tmp_path, tables, allowed=["age", "died"]).connect()
    honest = fk.fit("died ~ .", federation).params
    assert list(honest.index) == ["Intercept", "age"]
    for reading in ({"columns": "name,days,sex,ward,age,died", "header_line": 1}, {"header_line": 7}):
        pd.testing.assert_series_equal(fk.fit("died ~ .", federation, **reading).params, honest)


def test_guards_apply_to_a_node_of_several_hospitals_and_no_small_one_is_shown_apart(tmp_path, tables):
    tables["leeds"]["hospital"] = ["tiny"] + ["big"] * 119
    tables["york"]["hospital"] = "minster"
    network = network_of(tmp_path, tables, site_column="hospital")
    across = fk.fit(FORMULA, network.connect())
    pooled = fk.fit(FORMULA, pd.concat(tables.values()), site="hospital")
    pd.testing.assert_series_equal(across.params, pooled.params, rtol=0, atol=1e-10)
    assert sorted(across.sites) == pooled.sites
    assert "hospitals apart" in refusal(network, validate=True)["leeds"]
    assert "hospitals apart" in refusal(network, method=fk.FedAvg(step=0.5), clients_per_round=1)["leeds"]
    assert "singles out" in refusal(network, exclude_sites=["tiny"])["leeds"]


@pytest.mark.parametrize(("held_out", "refused"), [("tiny", True), ("big other", True), ("big", False)])
def test_leaving_hospitals_out_shows_neither_side_if_it_is_small(tmp_path, tables, held_out, refused):
    tables["leeds"]["hospital"] = ["tiny"] + ["big"] * 60 + ["other"] * 59
    federation = network_of(tmp_path, {"leeds": tables["leeds"]}, site_column="hospital").connect()
    likelihood = specify(federation, Study.of(FORMULA)).likelihood
    likelihood = likelihood.with_recipe(held_out=tuple(held_out.split()))
    for request in (likelihood.totals, likelihood.problem):
        with pytest.raises(Refused, match="hospitals apart") if refused else contextlib.nullcontext():
            request()


MARKERS = {"name": "Zebedee Quux", "ward": "marker-ward", "age": "6l.73", "days": 123.456789}


@pytest.mark.parametrize("column", MARKERS)
def test_a_marker_planted_in_a_row_is_in_no_message(tmp_path, tables, column):
    tables["york"] = tables["york"].astype(object)
    tables["york"].loc[7, column] = marker = MARKERS[column]
    network = network_of(tmp_path, tables)
    requests = [
        lambda sites: fk.describe(sites),
        lambda sites: fk.describe(sites, by="ward"),
        lambda sites: fk.describe(sites, by="name"),
        lambda sites: fk.fit("died ~ .", sites),
        lambda sites: fk.fit("died ~ C(days)", sites),
        lambda sites: fk.fit("died ~ log(age - 70)", sites),
        lambda sites: fk.fit(f"{FORMULA} + days", sites, by_site=True, validate=True, errors="robust"),
        lambda sites: fk.fit("Surv(days, died) ~ age + C(ward)", sites, test_hazards=True, curves=[20]),
        lambda sites: fk.fit("Surv(days, died) ~ sex", sites, shared_baseline=True),
        lambda sites: fk.fit("days ~ sex", sites, method=fk.Scaffold(step=0.5, local_steps=2), rounds=3),
    ]
    errors = []
    for request in requests:
        try:
            request(network.connect())
        except fk.InputError as error:
            errors.append(str(error))
    assert 0 < len(errors) < len(requests)
    seen = b"".join(network.record) + "".join(errors).encode()
    assert str(marker).encode() not in seen
    assert isinstance(marker, str) or struct.pack("<d", marker) not in seen


def test_the_log_holds_every_request_what_was_sent_and_the_error_that_was_not(tmp_path, tables):
    tables["york"] = tables["york"].astype({"days": object})
    tables["york"].loc[39, "days"] = "12o"
    network = network_of(tmp_path, tables)
    fk.fit(FORMULA, network.connect())
    with pytest.raises(Absent, match="site york") as stopped:
        fk.fit("died ~ days", network.connect())
    log = (tmp_path / "york" / "site.log").read_text()
    assert log.count("  request ") == len(network.record) // 4
    assert all(text in log for text in (FORMULA, "hessian=[[", "line 41", '"12o"'))
    assert "12o" not in str(stopped.value)


def test_nothing_is_sent_if_the_log_cannot_be_written(tmp_path, tables):
    network = network_of(tmp_path, tables)
    (tmp_path / "york" / "site.log").unlink()
    (tmp_path / "york" / "site.log").mkdir()
    with pytest.raises(OSError, match=r"site\.log"):
        network.nodes["york"].answer(Envelope("s", 1, "hello", wire.encode(None)).pack())


@dataclass(frozen=True)
class Unknown(Task):
    pass


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return network_of(tmp_path_factory.mktemp("site"), {"york": table(90, 2)}).nodes["york"]


def reply_to(node, body):
    reply_to.count = getattr(reply_to, "count", 0) + 1
    return Envelope.unpack(node.answer(Envelope("s", reply_to.count, "ask", body).pack()))


def test_a_site_runs_only_the_halves_of_tasks_that_it_has_installed(node, tmp_path, monkeypatch):
    canary = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"open({str(canary)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Unknown, "__module__", "planted")
        foreign = wire.encode(Ask(Unknown(), "client", ()))
    assert reply_to(node, foreign).reasons == ("the task planted:Unknown is not installed here",)
    assert reply_to(node, wire.encode(Ask(AskTypes(Study().json), "__eq__", ()))).kind == "failure"
    code = replace(Study.of("died ~ age"), where=f"open({str(canary)!r}, 'w')")
    assert reply_to(node, wire.encode(Ask(AskTypes(code.json), "client", ()))).kind == "failure"
    assert not canary.exists()


def test_a_request_cannot_name_files_outside_the_sites_memory(node):
    assert reply_to(node, wire.encode(Release({"..": []}))).kind == "failure"
    assert node.log.path.exists()


@given(st.binary(max_size=200), st.integers(0, 400))
def test_a_site_survives_any_bytes(node, noise, place):
    request = Envelope(
        "t", place, "ask", wire.encode(Ask(AskTypes(Study.of(FORMULA).json), "client", ()))
    ).pack()
    for payload in (noise, request[:place] + noise + request[place:]):
        assert node.answer(payload)
    assert reply_to(node, wire.encode(None)).kind == "answer"


def test_a_dry_run_lists_each_refusing_site_and_term_and_exclusion_is_printed(tmp_path, tables, capsys):
    tables["york"].loc[0, "ward"] = "prison"
    tables["hull"] = table(14, 3).assign(died=np.arange(14) % 2, sex=np.arange(14) // 7)
    command = ["fit", *map(str, written(tmp_path, **tables)), "--formula", FORMULA, "--json", "--dry-run"]
    assert main(command) == 2
    assert json.loads(capsys.readouterr().out)["refusals"] == {
        "york": ["C(ward) has a cell of fewer than 3 people"],
        "hull": ["it has fewer than 3 rows per parameter"],
    }
    assert main([*command, "--exclude-site", "york", "--min-rows-per-parameter", "2"]) == 0
    assert json.loads(capsys.readouterr().out)["excluded_sites"] == ["york"]
    assert main([*command, "--exclude-site", "yrok"]) == 2
    assert "no site yrok" in capsys.readouterr().err


def test_a_fit_without_a_site_says_so(tmp_path, tables):
    fit = fk.fit(FORMULA, network_of(tmp_path, tables).connect(exclude=["york"]))
    assert (fit.rows, fit.to_dict()["excluded_sites"]) == (120, ["york"])
    assert "york" in fit.summary()


def test_the_heart_fit_passes_the_default_guards(data):
    assert main(["fit", *map(str, data.glob("heart/*.csv")), "--formula", HEART, "--dry-run"]) == 0
