"""`fedkeel federation`: the coordinator's commands."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App

federation = App(name="federation", result_action="return_value")


@federation.command(sort_key=0)
def create(folder: Path, /, *sites: str, address: str) -> None:
    """Create a federation: its certificates, the analyst's pass, and an invitation for each site.

    Args:
        folder: A new folder, to stay on the coordinator's machine.
        sites: The sites' names.
        address: HOST:PORT, at which the sites will reach this machine.
    """
    from fedkeel.deploy.credentials import Pass
    from fedkeel.deploy.flower import enrolment

    _list(enrolment.create(folder, sites, address))
    print(f"Whoever has {folder / Pass.FILE} can start a run: give it to the analyst alone.")
    print(f"Next: fedkeel federation start {shlex.quote(str(folder))}")


@federation.command(sort_key=1)
def start(folder: Path, /, *, listen: str | None = None) -> None:
    """Relay between the analyst and the sites, until Ctrl-C.

    Args:
        folder: The federation's folder.
        listen: HOST:PORT to listen on, where that is not the federation's address, as behind a router.
    """
    from fedkeel.deploy.flower import superlink

    superlink.serve(folder, listen, lambda news: print(news, flush=True))


@federation.command(sort_key=2)
def status(folder: Path, /) -> None:
    """Show which sites are connected.

    Args:
        folder: The analyst's pass, or the folder that holds it.
    """
    from fedkeel.deploy.credentials import Pass
    from fedkeel.deploy.flower.analyst import FlowerTransport

    transport = FlowerTransport(Pass.find(folder))
    try:
        connected = transport.connections()
    finally:
        transport.close()
    for site in transport.names:
        print(f"{site}: {'connected' if site in connected else 'not connected'}")


@federation.command(sort_key=3)
def invite(folder: Path, /, *sites: str) -> None:
    """Add sites to a federation, from its next start.

    Args:
        folder: The federation's folder.
        sites: The new sites' names.
    """
    from fedkeel.deploy.flower import enrolment

    _list(enrolment.invite(folder, sites))
    print("If the federation is running, stop and start it. Its sites reconnect by themselves.")


@federation.command(sort_key=4)
def withdraw(folder: Path, site: str, /) -> None:
    """Cancel a site's invitation, from the federation's next start.

    Args:
        folder: The federation's folder.
        site: The site's name, which can then be invited anew.
    """
    from fedkeel.deploy.flower import enrolment

    enrolment.withdraw(folder, site)
    print(f"{site} is turned away once the federation is stopped and started.")


def _list(invitations: Sequence[Path]) -> None:
    print("Send each site its invitation by a private channel; it holds that site's key:")
    for invitation in invitations:
        print(f"  {invitation}")
