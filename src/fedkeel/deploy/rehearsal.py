"""`fk.rehearse`: a whole federation on this machine, with one site for each file."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedkeel.deploy.analyst.federation import RemoteFederation, open_federation
from fedkeel.deploy.analyst.session import TIMEOUT_SECONDS, Transport
from fedkeel.deploy.interrupts import heeding_ctrl_c
from fedkeel.deploy.progress import Transfer
from fedkeel.deploy.site.settings import SiteSettings, stated_budget
from fedkeel.errors import Absent, InputError
from fedkeel.exchange.pieces import Pieces
from fedkeel.privacy.limits import MIN_CELL, MIN_ROWS_PER_PARAMETER, Limits

File = str | PathLike[str]


@contextlib.contextmanager
def rehearse(
    files: Sequence[File] | Mapping[str, File],
    *,
    site: str | None = None,
    min_cell: int = MIN_CELL,
    min_rows_per_parameter: float = MIN_ROWS_PER_PARAMETER,
    own_figures: bool = False,
    secure_sums: bool | None = None,
    budget: float | None = None,
    train: str | None = None,
    load: Iterable[str] = (),
    keep: File | None = None,
    timeout: float = TIMEOUT_SECONDS,
    quorum: int | None = None,
    **reading: Any,
) -> Iterator[RemoteFederation]:
    """Start a SuperLink and a SuperNode per file on loopback, with TLS, and stop them when the block ends.

    Args:
        files: a list of paths, or a name → path dict.
        site, min_cell, min_rows_per_parameter, own_figures, secure_sums, budget, train, load, reading: as
            each site would give them to `join`.
        keep: a folder for the sites' logs and memory, which a checkpoint needs. By default they are deleted.
        timeout, quorum: as in `fk.connect`.
    """
    limits = Limits(min_cell, min_rows_per_parameter, own_figures).checked()
    settings: dict[str, Any] = {
        "limits": limits,
        "secure": secure_sums,
        "budget": stated_budget(budget, None),
        "site_column": site,
        "reading": reading,
    }
    settings |= {"train": train, "load": list(load)}
    with (
        heeding_ctrl_c(),
        local_sites(files, settings, keep) as transport,
        open_federation(transport, timeout, (), quorum) as federation,
    ):
        yield federation


@contextlib.contextmanager
def local_sites(
    files: Sequence[File] | Mapping[str, File],
    settings: Mapping[str, Any],
    keep: File | None,
    flower: bool = True,
) -> Iterator[Transport]:
    """A transport to a site per file, with these `SiteSettings`. Without Flower they share this process."""
    from fedkeel.tables.site.source import name_tables

    named = name_tables(files)
    if not all(isinstance(path, str | PathLike) for path in named.values()):
        raise InputError("each rehearsed site reads a file of its own, so give paths, not DataFrames")
    with tempfile.TemporaryDirectory(prefix="fedkeel-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, "sites") if keep is None else Path(keep)
        sites = {
            name: SiteSettings(data=str(path), folder=str(folder / quote(name, safe=" ")), **settings)
            for name, path in named.items()
        }
        try:
            with _started(sites, Path(scratch), flower) as transport:
                yield transport
        except Absent as error:
            if keep is not None:
                raise
            advice = "The sites' own logs say more: keep them with --keep-sites DIR."
            raise Absent(error.causes, f"{error.consequence} {advice}") from None


def _started(
    sites: Mapping[str, SiteSettings], scratch: Path, flower: bool
) -> contextlib.AbstractContextManager[Transport]:
    if not flower:
        return contextlib.nullcontext(_InProcess(sites))
    from fedkeel.deploy.flower.loopback import running

    return running(sites, scratch)


class _InProcess:
    """A `Transport` that calls each site's code."""

    def __init__(self, sites: Mapping[str, SiteSettings]) -> None:
        self.names = list(sites)
        self.nodes = {name: settings.node(name, len(sites)) for name, settings in sites.items()}
        self.replies: list[tuple[str, bytes]] = []

    def connections(self) -> Mapping[str, object]:
        return self.nodes

    def under_way(self) -> Mapping[str, Transfer]:
        return {}

    def send(self, payloads: Mapping[str, Pieces]) -> None:
        self.replies += [(site, self.nodes[site].answer(bytes(sent))) for site, sent in payloads.items()]

    def receive(self) -> list[tuple[str, bytes]]:
        replies, self.replies = self.replies, []
        return replies

    def close(self) -> None:
        pass
