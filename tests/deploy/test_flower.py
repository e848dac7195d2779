"""Real SuperLinks and SuperNodes, with TLS, on loopback."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
from deploy.hospitals import FORMULA, table, written
from deploy.lines import PATIENCE, until

import fedkeel as fk
from fedkeel.cli import main
from fedkeel.deploy.analyst.federation import open_federation
from fedkeel.deploy.credentials import Invitation, Pass, Roster
from fedkeel.deploy.flower import analyst, enrolment
from fedkeel.deploy.flower.loopback import free_port
from fedkeel.deploy.interrupts import postponing_ctrl_c
from fedkeel.tables.specify import specify
from fedkeel.tables.study import Study

pytestmark = pytest.mark.xdist_group("flower")

HEART = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"
SCAFFOLD = fk.Scaffold(step=0.5, local_steps=5)
MARKER = "Zebedee Quux"
INTERRUPTIBLE = """
import signal, sys, fedkeel.cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner in the background passes on "ignore"
sys.exit(fedkeel.cli.main())
"""


def children_of(pid):
    listing = subprocess.run(["ps", "-eo", "pid=,ppid=,args="], capture_output=True, text=True, check=True)
    lines = [line.split(None, 2) for line in listing.stdout.splitlines()]
    return [
        int(child) for child, parent, command in lines if int(parent) == pid and "deploy.flower" in command
    ]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state[:1] not in ("", "Z")


class Consortium:
    """A coordinator and two sites, each started with the command that its operator would type."""

    def __init__(self, folder):
        self.folder, self.home, self.processes = folder, folder / "federation", {}
        self.address = f"127.0.0.1:{free_port()}"
        york = table(90, 2)
        york.loc[3, "name"] = MARKER
        self.files = written(folder, leeds=table(120, 1), york=york)
        assert main(["federation", "create", str(self.home), "leeds", "york", "--address", self.address]) == 0

    def launch(self, who, *arguments, **options):
        with (self.folder / f"{who}.out").open("w") as output:
            command = [sys.executable, "-m", "fedkeel", *map(str, arguments)]
            self.processes[who] = subprocess.Popen(command, stdout=output, stderr=output, **options)
        return self.processes[who]

    def said(self, who):
        return (self.folder / f"{who}.out").read_text()

    def start(self):
        self.launch(
            "coordinator", "federation", "start", self.home, env=os.environ | {"FLWR_LOG_LEVEL": "DEBUG"}
        )
        until(lambda: "listening" in self.said("coordinator"))

    def join(self, site):
        invitation = self.home / "invitations" / f"{site}.json"
        self.launch(
            site, "join", invitation, self.folder / f"{site}.csv", "--allow", "name,age,sex,ward,died"
        )

    def kill(self, who):
        process = self.processes.pop(who)
        children = children_of(process.pid)
        process.kill()
        process.wait()
        until(lambda: not any(map(is_running, children)))


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    consortium = Consortium(tmp_path_factory.mktemp("consortium"))
    try:
        consortium.start()
        for path in consortium.files:
            consortium.join(path.stem)
        until(lambda: all("joined" in consortium.said(path.stem) for path in consortium.files))
        yield consortium
    finally:
        for who in list(consortium.processes):
            consortium.kill(who)


def test_the_heart_fit_and_scaffold_over_four_supernodes_equal_those_in_memory(data):
    files = sorted(data.glob("heart/*.csv"))
    with fk.rehearse(files) as federation:
        started = children_of(os.getpid())
        fit = fk.fit(HEART, federation)
        scaffold = fk.fit(HEART, federation, method=SCAFFOLD, rounds=10)
    assert (len(started), any(map(is_running, started))) == (5, False)
    here = fk.fit(HEART, files)
    assert (fit.engine, fit.sites, fit.rows, fit.secure_sums) == ("flower", here.sites, here.rows, True)
    np.testing.assert_allclose(fit.params, here.params, rtol=0, atol=1e-10)
    np.testing.assert_allclose(fit.bse, here.bse, rtol=0, atol=1e-10)
    here = fk.fit(HEART, files, method=SCAFFOLD, rounds=10)
    assert scaffold.history["round"].iloc[-1] == 10
    np.testing.assert_allclose(scaffold.last_params, here.last_params, rtol=0, atol=1e-10)


def test_ctrl_c_stops_all_that_a_rehearsal_started(tmp_path):
    (tmp_path / "temporary").mkdir()
    (file,) = written(tmp_path, leeds=table(120, 1))
    endless = [
        "--method",
        "fedavg",
        "--step",
        "1e-6",
        "--rounds",
        "100000",
        "--keep-sites",
        tmp_path / "sites",
    ]
    command = [sys.executable, "-c", INTERRUPTIBLE, "fit", file, "--formula", FORMULA, "--engine", "flower"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen([*command, *endless], env=environment, stderr=subprocess.PIPE) as process:
        try:
            log = tmp_path / "sites" / "leeds" / "site.log"
            until(lambda: process.poll() is not None or (log.exists() and "exchange" in log.read_text()))
            started = children_of(process.pid)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, len(started), b"Traceback" in errors) == (130, 2, False), errors.decode()
    assert not any(map(is_running, started))
    assert not list((tmp_path / "temporary").iterdir())


def test_an_interrupt_that_arrives_during_garbage_collection_is_not_lost():
    probe = """
import gc, signal, time
from fedkeel.deploy.interrupts import heeding_ctrl_c
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(*_):
    gc.callbacks.clear()
    signal.raise_signal(signal.SIGINT)
try:
    with heeding_ctrl_c():
        gc.callbacks.append(interrupt)
        gc.collect()
        for _ in range(3000):
            time.sleep(0.01)
except KeyboardInterrupt:
    print("stopped")
"""
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "stopped\n"


@pytest.mark.parametrize(("presses", "finished"), [(1, True), (2, False)])
def test_only_a_second_interrupt_breaks_into_a_call_of_flowers(presses, finished):
    def call():
        with postponing_ctrl_c():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            done.append(True)

    done, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
        assert (bool(done), signal.getsignal(signal.SIGINT)) == (finished, signal.default_int_handler)
    finally:
        signal.signal(signal.SIGINT, before)


def test_the_analysts_commands_give_what_they_give_on_the_files(consortium, capsys):
    def output(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def there_and_here(*arguments):
        return output(*arguments, "--federation", consortium.home), output(*arguments, *consortium.files)

    there, here = there_and_here("fit", "--formula", FORMULA)
    assert there["coefficients"] == pytest.approx(here["coefficients"], abs=1e-10)
    assert (there["engine"], there["exchanges"]) == ("flower", here["exchanges"] + 1)  # for the sites' sizes
    there, here = there_and_here("stability", "--formula", FORMULA, "--method", "scaffold", "--step", "0.5")
    assert (there["radius"], there["stable"]) == (pytest.approx(here["radius"], abs=1e-6), True)
    there, here = there_and_here("describe", "--variables", "age")
    for cell in there["cells"] + here["cells"]:  # real sites read quartiles from coarse bins
        del cell["q1"], cell["median"], cell["q3"]
    assert there == here
    assert main(["federation", "status", str(consortium.home)]) == 0
    assert capsys.readouterr().out == "leeds: connected\nyork: connected\n"


def test_a_marker_in_a_row_reaches_neither_the_analyst_nor_the_coordinators_log(consortium, capsys):
    assert main(["fit", "--formula", "died ~ name", "--federation", str(consortium.home)]) == 2
    assert MARKER not in "".join(capsys.readouterr())
    assert "PushMessages" in consortium.said("coordinator")
    assert MARKER not in consortium.said("coordinator")


def test_an_uninvited_site_is_turned_away(consortium, tmp_path):
    (foreign,) = enrolment.create(tmp_path / "other", ["york"], consortium.address)
    genuine = Invitation.read(consortium.home / "invitations" / "york.json")
    replace(genuine, key=Invitation.read(foreign).key).write(foreign)
    stranger = consortium.launch("stranger", "join", foreign, consortium.files[1], "--allow", "age")
    assert stranger.wait(PATIENCE) == 2
    assert "turned york away" in consortium.said("stranger")


def test_only_the_analyst_can_start_a_run_and_only_at_the_true_coordinator(consortium, tmp_path):
    analyst_pass = Pass.find(consortium.home)
    with pytest.raises(fk.InputError, match="does not accept this pass"):
        analyst.FlowerTransport(replace(analyst_pass, token="a guess"))
    with httpx.Client(
        verify=ssl.create_default_context(cadata=analyst_pass.authority), timeout=PATIENCE
    ) as site:
        for path in ("v1/control/start-run", "v1/control/register-node", "v1/runtime/acquire-task", "docs"):
            assert site.post(f"https://{consortium.address}/{path}").status_code == 403
        unsized = site.post(f"https://{consortium.address}/v1/fleet/push-object", content=iter([b"rows"]))
        assert unsized.status_code == 413
    enrolment.create(tmp_path / "other", ["york"], consortium.address)
    with pytest.raises(fk.InputError, match="is not the federation that this pass is for"):
        fk.connect(tmp_path / "other")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_bundle_with_altered_code_does_not_run_at_a_site(consortium, tmp_path):
    from flwr.cli.build import build_fab_from_files

    canary = tmp_path / "ran"
    assert b'clientapp = "absent:app"' in analyst.BUNDLE["pyproject.toml"]
    code = f"open({str(canary)!r}, 'w')\nfrom flwr.clientapp import ClientApp\napp = ClientApp()\n"
    bundle, _ = build_fab_from_files(analyst.BUNDLE | {"absent.py": code.encode()})
    transport = analyst.FlowerTransport(Pass.find(consortium.home), bundle)
    with open_federation(transport, PATIENCE, (), None) as federation:
        assert fk.fit(FORMULA, federation).rows == 210
    assert not canary.exists()


def test_a_run_outlives_kill_9_of_a_site_and_of_the_superlink(consortium):
    def break_things(row, params):
        if row["round"] == 2:
            consortium.kill("york")
            until(lambda: list(federation.session.transport.connections()) == ["leeds"])
            consortium.join("york")
        if row["round"] == 4:
            consortium.kill("coordinator")
            consortium.start()

    with fk.connect(consortium.home, timeout=PATIENCE) as federation:
        problem = specify(federation, Study.of(FORMULA)).problem()
        unbroken = fk.run(problem, SCAFFOLD, rounds=6, eval_every=0)
        broken = fk.run(problem, SCAFFOLD, rounds=6, eval_every=0, callback=break_things)
    assert (broken.params.tobytes(), broken.ledger) == (unbroken.params.tobytes(), unbroken.ledger)


def test_a_message_whose_upload_broke_off_does_not_hold_up_its_site(consortium, monkeypatch):
    with fk.connect(consortium.home, timeout=150) as federation:  # Flower alone would wait 180 s
        client = federation.session.transport._runtime

        def break_off(request):
            monkeypatch.undo()
            raise httpx.WriteTimeout("the line went down")

        monkeypatch.setattr(client, "PushObject", break_off)
        assert fk.fit(FORMULA, federation).rows == 210


def test_flower_is_imported_with_its_calls_home_switched_off():
    probe = (
        "import fedkeel.deploy.flower.superlink, os, sys; from flwr.supercore import telemetry; "
        "print(telemetry.FLWR_TELEMETRY_ENABLED, os.environ['FLWR_DISABLE_UPDATE_CHECK'], "
        "'ray' in sys.modules)"
    )
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "1"}
    assert subprocess.check_output([sys.executable, "-c", probe], env=environment, text=True) == "0 1 False\n"


def test_a_site_whose_own_code_fails_shows_it_and_does_not_keep_trying(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text("def build(files):\n    return 1 / 0\n")
    (invitation,) = enrolment.create(Path("new"), ["york"], f"127.0.0.1:{free_port()}")
    assert main(["join", str(invitation), "model.py", "--train", "model:build"]) == 2
    assert capfd.readouterr().err.count("ZeroDivisionError") == 1


def test_a_withdrawn_site_leaves_the_roll_and_is_invited_anew_with_another_key(tmp_path):
    enrolment.create(tmp_path, ["leeds", "york"], "localhost:9092")
    before = Roster.read(tmp_path / Roster.FILE).sites
    assert main(["federation", "withdraw", str(tmp_path), "york"]) == 0
    assert list(Roster.read(tmp_path / Roster.FILE).sites) == ["leeds"]
    assert main(["federation", "invite", str(tmp_path), "york"]) == 0
    after = Roster.read(tmp_path / Roster.FILE).sites
    assert [after[site] == before[site] for site in before] == [True, False]


def test_keys_are_readable_by_their_owner_alone(tmp_path):
    enrolment.create(tmp_path / "new", ["St Mary's / north"], "localhost:9092")
    modes = {path.stat().st_mode & 0o777 for path in Path(tmp_path).rglob("*") if path.is_file()}
    assert modes == {0o600}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("federation create new a --address nowhere", "write HOST:PORT"),
        ("federation create new a A --address localhost:1", "already a site named A"),
        ("federation create old a --address localhost:1", "is not empty"),
        ("federation start new", "is not a federation's roll"),
        ("federation withdraw old b", "no site b"),
        ("join old/analyst.json a.csv --allow age", "it is an analyst's pass"),
        ("join old/invitations/a.json a.csv", "--allow age"),
        ("fit --formula y~x", "give one file for each site"),
        ("fit a.csv --formula y~x --timeout 5", "--timeout is for real sites"),
        ("fit a.csv --formula y~x --federation old", "not both"),
        ("fit --formula y~x --federation old --min-cell 1", "a real site decides"),
        ("fit --formula y~x --federation old --quorum 1", "needs every site"),
        ("fit --formula y~x --federation old --site ward", "belongs to `fedkeel join`"),
        ("fit --formula y~x --federation old", "cannot reach the federation"),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as deaf:  # holds a port on which nothing listens
        deaf.bind(("127.0.0.1", 0))
        enrolment.create(Path("old"), ["a"], f"127.0.0.1:{deaf.getsockname()[1]}")
        assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err
