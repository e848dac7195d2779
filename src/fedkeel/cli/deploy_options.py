"""The flags that take a command to real sites, shared by every command that can go there."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cyclopts import Group, Parameter

from fedkeel.cli.method_options import flag
from fedkeel.cli.table_options import TableOptions
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.deploy.analyst.engine import RemoteProblem
    from fedkeel.deploy.analyst.federation import RemoteFederation
    from fedkeel.engines.federation import Federation
    from fedkeel.tables.study import Study

READING = ("columns", "sheet", "separator", "decimal", "encoding", "header_line")
SITES_OWN = ("min_cell", "min_rows_per_parameter", "own_figures", "budget", "keep_sites")


@Parameter(name="*", group=Group("Real sites", sort_key=20), negative="", show_default=False)
@dataclass(frozen=True, kw_only=True)
class DeployOptions:
    engine: Literal["flower"] | None = None
    """Rehearse: start a real SuperLink, and a SuperNode for each file, on this machine."""
    federation: Path | None = None
    """Use a running federation in place of files: the analyst's pass, or the folder that holds it."""
    dry_run: bool = False
    """List what the sites would refuse, with their reasons. Nothing is computed or remembered."""
    timeout: float | None = None
    """Seconds to wait for a site in each exchange; 300 by default."""
    quorum: int | None = None
    """In training, go on if this many sites answer a round. A fit always needs them all."""
    min_cell: int | None = None
    """In a rehearsal or a dry run on files, every site's smallest cell; 3 by default."""
    min_rows_per_parameter: float | None = None
    """Likewise, every site's fewest rows per parameter; 3 by default."""
    own_figures: bool = False
    """Likewise, let every site show its own figures, as --by-site and --validate need."""
    budget: float | None = None
    """Likewise, let every site answer private requests only, up to this total of epsilon."""
    keep_sites: Path | None = None
    """A folder in which rehearsed sites keep their logs and memory."""

    @property
    def remote(self) -> bool:
        """Whether the sites run their own code, guards included."""
        return self.engine is not None or self.federation is not None or self.dry_run

    @contextlib.contextmanager
    def open(
        self, files: Sequence[Path], table: TableOptions, study: "Study", checkpoint: Path | None = None
    ) -> Iterator["Federation"]:
        """The sites that the flags name. Whatever this starts, it stops."""
        from fedkeel.tables.site.source import open_sites

        if self.quorum is not None:
            raise InputError(
                "an exact result needs every site, so --quorum is only for train; use --exclude-site"
            )
        self.check(files)
        if not self.remote:
            yield table.open(files, study)
            return
        given = table.keywords()
        if self.federation is not None and (theirs := [name for name in ("site", *READING) if name in given]):
            raise InputError(
                f"each site says how its file is read: {flag(theirs[0])} belongs to `fedkeel join`"
            )
        settings = {
            "site_column": table.site,
            "reading": {name: given[name] for name in READING if name in given},
        }
        with self._sites(files, settings, checkpoint, study.exclude_sites) as federation:
            yield open_sites(federation, study=study)

    @contextlib.contextmanager
    def open_training(
        self,
        target: str,
        files: Sequence[Path],
        checkpoint: Path | None = None,
        exclude_sites: Sequence[str] = (),
    ) -> Iterator["RemoteProblem"]:
        """The problem of sites that joined with `--train`. Rehearsed ones join with `target`."""
        from fedkeel.deploy.training import OwnModel

        if self.dry_run:
            raise InputError("--dry-run checks a formula against the sites' tables; train has none")
        self.check(files)
        with self._sites(files, {"train": target}, checkpoint, exclude_sites) as federation:
            if unknown := [
                name
                for name in exclude_sites
                if name.casefold() not in map(str.casefold, federation.excluded)
            ]:
                raise InputError(f"there is no site {unknown[0]} to exclude")
            yield federation.problem(OwnModel())

    def check(self, files: Sequence[Path]) -> None:
        """Refuse flags that would have no effect."""
        given = [field.name for field in fields(self) if getattr(self, field.name) is not field.default]
        if self.federation is None:
            if given and not self.remote:
                raise InputError(f"{flag(given[0])} is for real sites: add --engine flower or --federation")
            if not files:
                raise InputError("give one file for each site, or a running federation with --federation")
        elif files:
            raise InputError(
                "a federation's sites hold their own files; give FILES or --federation, not both"
            )
        elif theirs := [name for name in given if name in SITES_OWN]:
            raise InputError(f"{flag(theirs[0])} is for a rehearsal; a real site decides that when it joins")

    @contextlib.contextmanager
    def _sites(
        self, files: Sequence[Path], settings: dict[str, Any], checkpoint: Path | None, exclude: Sequence[str]
    ) -> Iterator["RemoteFederation"]:
        from fedkeel.deploy.analyst.federation import flower_transport, open_federation
        from fedkeel.deploy.analyst.session import TIMEOUT_SECONDS
        from fedkeel.deploy.rehearsal import local_sites
        from fedkeel.deploy.site.settings import stated_budget
        from fedkeel.privacy.limits import Limits

        with contextlib.ExitStack() as stack:
            if self.federation is not None:
                transport = flower_transport(self.federation)
            else:
                chosen = {name: getattr(self, name) for name in Limits._fields}
                limits = Limits(
                    **{name: limit for name, limit in chosen.items() if limit is not None}
                ).checked()
                keep = self.keep_sites or (checkpoint and checkpoint / "sites")
                sites = local_sites(
                    files,
                    settings | {"limits": limits, "budget": stated_budget(self.budget, None)},
                    keep,
                    flower=self.engine is not None,
                )
                transport = stack.enter_context(sites)
            # Other names are hospitals within a site, which the study leaves out.
            whole = [site for site in transport.names if site.casefold() in map(str.casefold, exclude)]
            timeout = TIMEOUT_SECONDS if self.timeout is None else self.timeout
            yield stack.enter_context(open_federation(transport, timeout, whole, self.quorum))
