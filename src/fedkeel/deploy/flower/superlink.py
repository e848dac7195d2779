"""The coordinator's server: Flower's SuperLink, with TLS, that admits the invited sites and the analyst."""

import gc
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import uvicorn
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    ISOLATION_MODE_PROCESS,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    TRANSPORT_TYPE_GRPC_RERE,
    Status,
)
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig
from flwr.superlink.main import create_app
from starlette.middleware import Middleware

from fedkeel.deploy.credentials import Roster, split_address
from fedkeel.deploy.flower.gate import AnalystOnly, HeldPolls, Traffic
from fedkeel.deploy.flower.store import ShelvingStore
from fedkeel.errors import InputError

SWEEP_SECONDS = 15.0


def serve(folder: Path, listen: str | None = None, ready: Callable[[str], None] = print) -> None:
    """Serve the federation in `folder` until interrupted, at its own address unless `listen` names another.

    The SuperLink only relays: it runs no app and keeps no lasting file, so it can be restarted at any time.
    """
    roster = Roster.read(folder / Roster.FILE)
    address = listen or roster.address
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {address}: {error.strerror}. If the federation is not running already, "
            "give an address of this machine with --listen HOST:PORT"
        ) from None
    # asyncio sets this only on sockets that it made; without it every answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    app = create_app(_config(host, port), SuperLinkLifespan)
    factory = app.state.linkstate_factory
    # Flower has made a state already, around a store of its own.
    factory.objectstore_factory.store_instance, factory.state_instance = ShelvingStore(), None
    state = factory.state()
    for site, key in roster.sites.items():
        state.create_node(
            NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), HEARTBEAT_DEFAULT_INTERVAL, name=site
        )
    app.user_middleware.insert(0, Middleware(AnalystOnly, token_hash=roster.analyst))
    app.user_middleware += [Middleware(Traffic), Middleware(HeldPolls, state=state)]
    threading.Thread(target=_sweep, args=[state], daemon=True).start()

    config = uvicorn.Config(
        app,
        ssl_certfile=folder / "server.pem",
        ssl_keyfile=folder / "server.key",
        log_level="critical",
        ws="none",
        timeout_graceful_shutdown=1,
    )
    config.load()
    # A finished request's bodies lie in circles of references. Collect those often, and pass over the rest.
    gc.freeze()
    gc.set_threshold(1000, 1, 1)
    ready(f"listening on {address} for {', '.join(roster.sites)}")
    uvicorn.Server(config).run([listener])


def free_ended_runs(state: LinkState) -> None:
    """Flower ends the run of an analyst who has been silent for a minute, but would keep its messages."""
    for run in state.get_run_info(statuses=[Status.FINISHED]):
        state.cleanup_run(run.run_id)


def _sweep(state: LinkState) -> None:
    while True:
        time.sleep(SWEEP_SECONDS)
        free_ended_runs(state)


def _config(host: str, port: int) -> SuperLinkLifespanConfig:
    return SuperLinkLifespanConfig(
        host=host,
        port=port,
        insecure=False,
        enable_supernode_auth=True,
        isolation=ISOLATION_MODE_PROCESS,  # starts no executor, so no bundle runs here either
        runtime_dependency_install=False,
        simulation=False,
        database=FLWR_IN_MEMORY_DB_NAME,
        authn_plugin=NoOpControlAuthnPlugin(),  # AnalystOnly stands in front
        superexec_auth_secret=None,
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        # The rest configures Flower's older gRPC servers and its enterprise edition, which stay off.
        control_address=f"{host}:{port}",
        fleet_api_address=None,
        health_server_address=None,
        certificates=None,
        ssl_ca_certfile=None,
        ssl_certfile=None,
        ssl_keyfile=None,
        enable_event_log=False,
        event_log_plugin=None,
        fleet_event_log_plugin=None,
        artifact_provider=None,
    )
