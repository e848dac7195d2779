"""The processes of a rehearsal: a SuperLink and the sites' SuperNodes, all on 127.0.0.1."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from fedkeel.deploy.credentials import Pass
from fedkeel.deploy.flower import enrolment
from fedkeel.deploy.flower.analyst import FlowerTransport
from fedkeel.deploy.processes import Child
from fedkeel.deploy.site.settings import SiteSettings
from fedkeel.errors import InputError

HOST = "127.0.0.1"
MOST_SITES = 50  # each is a process of about 300 MB
START_SECONDS = 300


@contextlib.contextmanager
def running(sites: Mapping[str, SiteSettings], scratch: Path) -> Iterator[FlowerTransport]:
    """The analyst's transport, once every site has joined. The SuperLink deletes `scratch` when it ends."""
    if len(sites) > MOST_SITES:
        raise InputError(
            f"a rehearsal starts a process for each file, and at most {MOST_SITES}, not {len(sites)}; "
            "put several hospitals in one file and name their column with --site"
        )
    if HOST not in (direct := os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))):
        os.environ["no_proxy"] = f"{direct},{HOST}".lstrip(",")  # a hospital's proxy cannot reach loopback
    children: dict[str, Child] = {}
    try:
        link = children["the coordinator"] = Child("superlink", scratch / "superlink.out")
        for number, name in enumerate(sites):
            children[f"site {name}"] = Child("supernode", scratch / f"{number}.out")
        federation = scratch / "federation"
        invitations = enrolment.create(federation, list(sites), f"{HOST}:{free_port()}")
        link.tell(json.dumps({"federation": str(federation), "scratch": str(scratch)}))
        _await(children, lambda: "listening on" in link.said())
        for (name, settings), invitation in zip(sites.items(), invitations, strict=True):
            children[f"site {name}"].tell(replace(settings, invitation=str(invitation)).to_json())
        _await(children, lambda: all("joined " in children[f"site {name}"].said() for name in sites))
        yield _Watched(Pass.read(federation / Pass.FILE), children)
    finally:
        for child in children.values():
            child.dismiss()
        for child in children.values():
            child.stop()


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class _Watched(FlowerTransport):
    """Nobody would start a rehearsed site again, so there is no point in waiting for one that has ended."""

    def __init__(self, analyst_pass: Pass, children: Mapping[str, Child]) -> None:
        self._children = children
        super().__init__(analyst_pass)

    def connections(self) -> dict[str, object]:
        _check(self._children)
        return super().connections()


def _await(children: Mapping[str, Child], ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not ready():
        _check(children)
        if time.monotonic() > deadline:
            raise InputError(f"the rehearsal's processes did not start in {START_SECONDS} s")
        time.sleep(0.05)


def _check(children: Mapping[str, Child]) -> None:
    for who, child in children.items():
        if (status := child.process.poll()) is not None:
            cause = child.said().rpartition("fedkeel: ")[2]
            raise InputError(f"{who} stopped: {cause or f'exit status {status}'}")
