"""What a site runs, what it logs, and what never leaves it."""

import struct
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import FORMULA, table
from deploy.simulated import Network, logistic_sites, network_of
from hypothesis import given
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.deploy.protocol import Call, Envelope, Farewell, Hello, Work
from fedkeel.deploy.site import answer
from fedkeel.deploy.training import OwnModel
from fedkeel.engines import eager
from fedkeel.engines.federation import SourceTask
from fedkeel.errors import Absent
from fedkeel.exchange import reduce, wire
from fedkeel.privacy.limits import Limits
from fedkeel.tables.agree.survey_task import AskTypes
from fedkeel.tables.study import Study

HEART = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"


@pytest.fixture
def tables():
    return {"leeds": table(120, 1), "york": table(90, 2)}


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


MARKERS = {"name": "Zebedee Quux", "ward": "marker-ward", "age": "6l.73", "days": 123.456789}


@pytest.mark.parametrize("third", [{}, {"hull": table(60, 3)}], ids=["alone", "in secure sums"])
@pytest.mark.parametrize("column", MARKERS)
def test_a_marker_planted_in_a_row_is_in_no_message(tmp_path, tables, column, third):
    tables["york"] = tables["york"].astype(object)
    tables["york"].loc[7, column] = marker = MARKERS[column]
    network = network_of(tmp_path, tables | third, limits=Limits(own_figures=True))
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
    reply = Envelope.unpack(
        network.nodes["york"].answer(Envelope("s", 1, "hello", wire.encode(Hello())).pack())
    )
    assert (reply.kind, reply.body, reply.reasons) == ("failure", b"", ("it cannot write its log",))


@dataclass(frozen=True)
class Unknown(SourceTask):
    def client(self, source):
        return None


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return network_of(tmp_path_factory.mktemp("site"), {"york": table(90, 2)}).nodes["york"]


def call(task, client="client"):
    return wire.encode(Call(np.frombuffer(wire.encode(Work(task, client, ())), np.uint8)))


def reply_to(node, body):
    reply_to.count = getattr(reply_to, "count", 0) + 1
    return Envelope.unpack(node.answer(Envelope("s", reply_to.count, "ask", body).pack()))


def test_a_site_runs_only_the_client_functions_of_tasks_that_it_has_installed(node, tmp_path, monkeypatch):
    canary = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"open({str(canary)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Unknown, "__module__", "planted")
        foreign = call(Unknown())
    assert reply_to(node, foreign).reasons == ("the task planted:Unknown is not installed here",)
    assert reply_to(node, call(AskTypes(Study().json), "__eq__")).kind == "failure"
    code = replace(Study.of("died ~ age"), where=f"open({str(canary)!r}, 'w')")
    assert reply_to(node, call(AskTypes(code.json))).kind == "failure"
    assert not canary.exists()


def test_a_table_answers_no_task_that_does_not_declare_what_it_reveals(node):
    assert reply_to(node, call(Unknown())).kind == "failure"


def test_a_request_cannot_name_files_outside_the_sites_memory(node):
    assert reply_to(node, wire.encode(Farewell({"..": []}))).kind == "failure"
    assert node.log.path.exists()


@given(st.binary(max_size=200), st.integers(0, 400))
def test_a_site_survives_any_bytes(node, noise, place):
    request = Envelope("t", place, "ask", call(AskTypes(Study.of(FORMULA).json))).pack()
    for payload in (noise, request[:place] + noise + request[place:]):
        assert node.answer(payload)
    assert reply_to(node, wire.encode(Hello())).kind == "answer"


def test_a_fit_without_a_site_says_so(tmp_path, tables):
    fit = fk.fit(FORMULA, network_of(tmp_path, tables).connect(exclude=["york"]))
    assert (fit.rows, fit.to_dict()["excluded_sites"]) == (120, ["york"])
    assert "york" in fit.summary()


def test_the_heart_fit_passes_the_default_guards(data):
    assert main(["fit", *map(str, data.glob("heart/*.csv")), "--formula", HEART, "--dry-run"]) == 0


@pytest.mark.parametrize(
    ("job", "fields"),
    [
        (lambda sites: fk.fit("died ~ . - name", sites), set()),
        (lambda sites: fk.fit("Surv(days, died) ~ poly(age, 2) + ward", sites), set()),
        (lambda sites: fk.describe(sites), set()),
        # The shapes and names of the arrays, and the untrained model of one site.
        (None, {"Form.shapes", "Form.about", "Form.scores", "Start.model", "Start.buffers"}),
    ],
)
def test_by_default_all_but_names_and_types_is_a_sum(tmp_path, tables, monkeypatch, job, fields):
    replies, gather = [], reduce.gather
    for module in (answer, eager):
        monkeypatch.setattr(module, "gather", lambda parts: replies.append(gather(parts)) or replies[-1])
    if job is None:
        sites = Network.of(logistic_sites(), tmp_path, secure=True).connect()
        fk.run(sites.problem(OwnModel()), fk.Auto(batch_size=16), rounds=3)
    else:
        job(network_of(tmp_path, tables | {"hull": table(60, 3)}).connect())
    kinds = {type(reply) for reply in replies}
    assert len(kinds) >= 2
    declared = (
        (kind, *pair) for kind in kinds for pair in zip(kind._fields, reduce.reductions(kind), strict=True)
    )
    used = {
        (type(reply), name)
        for reply in replies
        for name, value in reply._asdict().items()
        if value is not None
    }
    sums = (fk.MEAN, fk.SUM, fk.TOTAL)
    assert {
        f"{k.__name__}.{name}" for k, name, how in declared if how not in sums and (k, name) in used
    } == fields
