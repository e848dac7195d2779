"""`fk.connect`."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from fedkeel.deploy.federation import RemoteFederation
from fedkeel.deploy.papers import Pass
from fedkeel.deploy.roll_call import TIMEOUT_SECONDS, RollCall
from fedkeel.deploy.transport import Transport
from fedkeel.values import check_number


def connect(
    federation: str | PathLike[str],
    *,
    timeout: float = TIMEOUT_SECONDS,
    exclude_sites: Iterable[str] = (),
    quorum: int | None = None,
) -> RemoteFederation:
    """The sites of a running federation, to pass as the data of `fk.fit`. Use it in a `with` block.

    Args:
        federation: the analyst's pass, or the federation's folder that holds it.
        timeout: the seconds to wait for a site in each exchange.
        exclude_sites: sites that are not contacted at all.
        quorum: for training only: how many sites must answer in each round. By default all must.
    """
    excluded = [exclude_sites] if isinstance(exclude_sites, str) else exclude_sites
    return greet(dial(Path(federation)), timeout, excluded, quorum)


def dial(path: Path) -> Transport:
    from fedkeel.deploy.flower.analyst import FlowerTransport

    return FlowerTransport(Pass.find(path))


def greet(
    transport: Transport, timeout: float, exclude: Iterable[str], quorum: int | None
) -> RemoteFederation:
    """The federation behind a transport, which it then owns."""
    try:
        check_number("timeout", timeout)
        return RemoteFederation(RollCall(transport, timeout), exclude, quorum)
    except BaseException:
        transport.close()
        raise
