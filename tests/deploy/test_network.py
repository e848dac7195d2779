"""Proxies, slow and broken lines, certificates and clocks, against a real SuperLink on loopback."""

import itertools
import random
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from deploy.lines import Echo, Hub, until

import fedkeel as fk
from fedkeel.deploy import progress
from fedkeel.deploy.analyst import session as sessions
from fedkeel.deploy.credentials import Invitation
from fedkeel.deploy.flower import enrolment, messages, superlink, supernode
from fedkeel.exchange.pieces import Pieces

pytestmark = pytest.mark.xdist_group("network")

NAMES = [f"site{number}" for number in range(12)]
BODY = random.Random(0).randbytes(1_000_000)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hub = Hub(tmp_path_factory.mktemp("hub"), NAMES)
    yield hub
    hub.link.stop()


@pytest.fixture
def site(unused=iter(NAMES)):  # noqa: B008
    return next(unused)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(messages, "PART_BYTES", 2**16)
    monkeypatch.setattr(supernode, "FIRST_WAIT_SECONDS", 0.01)


def echoed(session, site, body=BODY):
    return session.call("request", [site], body).bodies[site] == body[::-1]


def test_a_proxys_503_is_named_once_and_outlasted(hub, site, caplog):
    with Echo(hub, site, refusals=3) as echo, hub.session() as session:
        assert echoed(session, site, b"before")
        echo.line.refusals = 3
        echo.line.cut()
        assert echoed(session, site, b"after")
    first = f"cannot reach 127.0.0.1:{hub.port}: the proxy answered 503 Service Unavailable; trying again"
    assert (caplog.messages.count(first), "invitation" in caplog.text) == (2, False)


def test_a_dropped_connection_costs_some_parts_and_not_the_message(hub, site, caplog):
    with Echo(hub, site) as echo, hub.session() as session:
        echo.line.cuts = [len(BODY) // 2, 3 * len(BODY) // 2]
        assert echoed(session, site)
        assert (echo.requests, echo.joins, echo.line.cuts) == (1, 1, [])
        assert max(echo.line.moved.values()) < 1.4 * len(BODY)
    assert "the connection was dropped" in caplog.text


def test_a_request_that_was_handed_out_and_lost_is_sent_again(hub, site):
    with Echo(hub, site) as echo, hub.session() as session:
        assert echoed(session, site, b"first")
        for cut in (1, 500, 1500, 3000, 5000):  # in each call of an exchange
            echo.line.cuts = [sum(echo.line.moved.values()) + cut]
            assert echoed(session, site, f"cut at {cut}".encode())


def test_on_a_slow_line_a_message_crosses_once_and_its_progress_is_shown(hub, site, monkeypatch, caplog):
    monkeypatch.setattr(sessions, "FIRST_RESEND_SECONDS", 0.01)
    monkeypatch.setattr(progress, "EVERY_SECONDS", 0)
    with Echo(hub, site, bytes_per_second=500_000) as echo, hub.session() as session:
        assert echoed(session, site)
        assert (echo.requests, max(echo.line.moved.values()) < 1.05 * len(BODY)) == (1, True)
    for what in ("receiving a request", "sending a reply", site):
        assert any(line.startswith(f"{what}: ") and line.endswith(" MB") for line in caplog.messages)


def test_a_reply_that_stalls_does_not_hold_up_another(hub, site):
    other, go_on, arrived = NAMES[-1], threading.Event(), []
    with Echo(hub, site) as slow, Echo(hub, other) as quick, hub.session() as session:
        transport, push, count = session.transport, slow.node._client.PushObject, itertools.count()
        slow.node._client.PushObject = lambda part: (next(count) < 5 or go_on.wait()) and push(part)
        request = sessions.Envelope("s", 1, "request", BODY).pieces()
        until(lambda: slow.joins and quick.joins)
        transport.send({site: request})
        until(lambda: transport.receive() or transport._pending[site].reply)
        transport.receive()
        transport.send({other: sessions.Envelope("s", 1, "request", b"short").pieces()})
        arrived += until(transport.receive)
        go_on.set()
        arrived += until(transport.receive)
    bodies = [(name, sessions.Envelope.unpack(payload).body) for name, payload in arrived]
    assert bodies == [(other, b"trohs"), (site, BODY[::-1])]


def test_a_second_process_with_one_invitation_is_turned_away(hub, site, monkeypatch):
    monkeypatch.setattr(supernode, "STALE_SECONDS", 0)
    with Echo(hub, site) as first, hub.session() as session:
        assert echoed(session, site, b"one")
        with Echo(hub, site) as second:
            loser = until(lambda: next((echo for echo in (first, second) if echo.ended), None))
            assert "another process has joined with this invitation" in str(loser.ended)
            assert echoed(session, site, b"two")


def test_a_process_that_is_replaced_while_it_computes_sends_nothing_more(hub, site):
    with Echo(hub, site) as first, hub.session() as session:
        later = []
        first.before_reply = lambda: (later.append(Echo(hub, site)), until(lambda: later[0].joins))
        assert echoed(session, site, b"one")
        with later[0]:
            assert "another process" in str(until(lambda: first.ended))


def test_a_wrong_clock_is_named(hub, site, monkeypatch):
    late = datetime.now(UTC) + timedelta(hours=1)
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: late)
    monkeypatch.setattr(
        supernode, "datetime", mock.Mock(now=lambda zone: datetime.now(zone) + timedelta(hours=1))
    )
    with Echo(hub, site) as echo:
        assert "s ahead of the coordinator's" in str(until(lambda: echo.ended))


@pytest.mark.parametrize(("years", "cause"), [(-11, "has expired"), (1, "is not valid yet")])
def test_a_certificate_that_is_out_of_date_is_called_that(tmp_path, monkeypatch, years, cause):
    then = datetime.now(UTC) + timedelta(days=365 * years)
    monkeypatch.setattr(enrolment, "datetime", mock.Mock(now=lambda zone: then))
    monkeypatch.setattr("fedkeel.deploy.flower.analyst.WAITS_SECONDS", ())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (path,) = enrolment.create(tmp_path, ["york"], f"127.0.0.1:{listener.getsockname()[1]}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")

        def shake_hands():
            for _ in range(2):
                with listener.accept()[0] as client, pytest.raises(OSError):  # noqa: PT011
                    context.wrap_socket(client, server_side=True)

        threading.Thread(target=shake_hands, daemon=True).start()
        with pytest.raises(supernode.TurnedAway, match=cause):
            supernode.SuperNode(Invitation.read(path), Pieces, print).serve()
        with pytest.raises(fk.InputError, match=cause):
            fk.connect(tmp_path)


def test_the_messages_of_an_analyst_that_was_killed_are_freed(monkeypatch):
    from flwr.proto.message_pb2 import ObjectTree
    from flwr.supercore.corestate import in_memory_corestate

    state = superlink.create_app(
        superlink._config("127.0.0.1", 1), mock.Mock()
    ).state.linkstate_factory.state()
    run = state.create_run(None, None, None, {}, "any", None, None, "flwr-serverapp")
    task = state.get_run_info(run_ids=[run])[0].primary_task_id
    assert state.claim_task(task)
    assert state.activate_task(task)
    state.object_store.preregister(run, ObjectTree(object_id="0" * 64))
    superlink.free_ended_runs(state)
    assert len(state.object_store) == 1
    monkeypatch.setattr(in_memory_corestate, "now", lambda: datetime.now(UTC) + timedelta(minutes=5))
    superlink.free_ended_runs(state)
    assert len(state.object_store) == 0
