"""A real SuperLink, and sites in threads that echo each request over a line of their own."""

import contextlib
import json
import os
import threading
import time
from dataclasses import replace
from unittest import mock

from deploy.relay import Relay

from fedkeel.deploy.analyst.session import Session
from fedkeel.deploy.credentials import Invitation, Pass
from fedkeel.deploy.flower import enrolment
from fedkeel.deploy.flower.analyst import FlowerTransport
from fedkeel.deploy.flower.loopback import free_port
from fedkeel.deploy.flower.supernode import SuperNode
from fedkeel.deploy.processes import Child
from fedkeel.deploy.protocol import Envelope

PATIENCE = 240  # seconds, for a busy machine


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Hub:
    def __init__(self, folder, sites):
        self.port, self.home = free_port(), folder / "federation"
        paths = enrolment.create(self.home, sites, f"127.0.0.1:{self.port}")
        self.invitations = dict(zip(sites, map(Invitation.read, paths), strict=True))
        self.link = Child("superlink", folder / "superlink.out")
        self.link.tell(json.dumps({"federation": str(self.home), "scratch": str(folder / "none")}))
        until(lambda: "listening on" in self.link.said())

    @contextlib.contextmanager
    def session(self, timeout=PATIENCE):
        with contextlib.closing(FlowerTransport(Pass.find(self.home))) as transport:
            yield Session(transport, timeout)


class Left(Exception):
    pass


class Echo:
    """It replies with the request's body backwards."""

    def __init__(self, hub, site, bytes_per_second=None, refusals=0):
        self.line, self.requests, self.joins, self.ended = Relay(hub.port, bytes_per_second), 0, 0, None
        self.line.refusals, self.before_reply = refusals, lambda: None
        with mock.patch.dict(os.environ, https_proxy=self.line.url, no_proxy=""):
            self.node = SuperNode(hub.invitations[site], self._answer, self._joined)
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def _serve(self):
        try:
            self.node.serve()
        except Exception as error:
            self.ended = error

    def _joined(self, news):
        self.joins += 1

    def _answer(self, payload):
        self.requests += 1
        self.before_reply()
        request = Envelope.unpack(payload)
        return replace(request, kind="answer", body=bytes(request.body)[::-1]).pieces()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.node._pause = mock.Mock(side_effect=Left)
        self.line.close()
        self.thread.join(PATIENCE)
