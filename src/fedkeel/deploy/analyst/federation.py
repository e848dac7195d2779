"""`fk.connect`, and the federation of real sites that it gives."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedkeel.deploy.analyst.engine import Absence, RemoteProblem
from fedkeel.deploy.analyst.replies import reply_form, require, tree_form, well_formed
from fedkeel.deploy.analyst.session import NEEDS_ALL, TIMEOUT_SECONDS, Absent, Refused, Session, Transport
from fedkeel.deploy.analyst.versions import Versions
from fedkeel.deploy.credentials import Pass
from fedkeel.deploy.protocol import Ask, Build, Built, Release, fields_reduced_by, printable
from fedkeel.engines.federation import Federation, Recipe
from fedkeel.errors import InputError
from fedkeel.exchange import wire
from fedkeel.exchange.reduce import EACH, MEAN, SUM, TOTAL, by_field
from fedkeel.exchange.task import ClientFunction, task_and_name
from fedkeel.values import check_count, check_number
from fedkeel.vector import Vector, is_finite

RELEASE_SECONDS = 5.0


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
    return open_federation(flower_transport(Path(federation)), timeout, excluded, quorum)


def flower_transport(path: Path) -> Transport:
    from fedkeel.deploy.flower.analyst import FlowerTransport

    return FlowerTransport(Pass.find(path))


def open_federation(
    transport: Transport, timeout: float, exclude: Iterable[str], quorum: int | None
) -> RemoteFederation:
    """The federation behind a transport, which it then owns."""
    try:
        check_number("timeout", timeout)
        return RemoteFederation(Session(transport, timeout), exclude, quorum)
    except BaseException:
        transport.close()
        raise


class RemoteFederation(Federation):
    """Sites behind a transport. A site (a node) holds one hospital or several; `names` lists the hospitals.

    Args:
        exclude: sites that are never contacted.
        quorum: how many sites must answer in a round of training. By default all must.
    """

    engine = "flower"

    def __init__(self, session: Session, exclude: Iterable[str] = (), quorum: int | None = None) -> None:
        self.session, self.quorum, self.excluded = session, quorum, list(exclude)
        self.absences: list[Absence] = []
        """Each round that went on without a site."""
        self.memories: list[Versions] = []  # of the runs whose sites remember anything
        invited = session.transport.names
        if unknown := [site for site in self.excluded if site not in invited]:
            raise InputError(f"there is no site {unknown[0]} to exclude; the sites are {', '.join(invited)}")
        if not (sites := [site for site in invited if site not in self.excluded]):
            raise InputError("every site is excluded")
        check_count("quorum", quorum, optional=True)
        if quorum is not None and quorum > len(sites):
            raise InputError(f"the quorum is {quorum}, but there are only {len(sites)} sites")

        self.hospitals: dict[str, list[str]] = self._from_all("hello", dict.fromkeys(sites), _hospitals_form)
        super().__init__(list(itertools.chain(*self.hospitals.values())))
        for hospital, count in Counter(self.names).items():
            if count > 1:
                holders = " and ".join(site for site, held in self.hospitals.items() if hospital in held)
                raise InputError(f"{holders} both hold a hospital named {hospital}; one must rename it")

    def without(self, sites: Iterable[str]) -> RemoteFederation:
        """The other sites, over the same connection."""
        return RemoteFederation(self.session, [*self.excluded, *sites], self.quorum)

    def refusals(
        self, begin: Callable[[RemoteFederation], object]
    ) -> tuple[dict[str, list[str]], InputError | None]:
        """Each refusing site's reasons, and the fault that the other sites then met, if any.

        `begin` holds a study's first exchanges. Some refusals come only once the levels are agreed, so it
        is repeated without the sites that have refused until none does.
        """
        reasons: dict[str, list[str]] = {}
        while len(reasons) < len(self.hospitals):
            try:
                begin(self.without(reasons) if reasons else self)
                break
            except Refused as refused:
                reasons |= refused.reasons
            except InputError as error:
                return reasons, error
        return {site: reasons[site] for site in self.hospitals if site in reasons}, None

    def _from_all(
        self, kind: str, requests: Mapping[str, Any], form: Callable[[str, Any], Hashable]
    ) -> dict[str, Any]:
        """Each site's answer to its request; all of them, or an error that names those missing."""
        bodies = {site: wire.encode(request) for site, request in requests.items()}
        replies = self.session.call(kind, bodies)
        answers, malformed = well_formed(replies.bodies, form)
        if replies.missing or malformed:
            raise Absent(replies.missing | malformed, NEEDS_ALL)
        return answers

    def ask(self, client: ClientFunction, *message: Any) -> Any:
        def per_hospital(how: Any, value: Any) -> Any:
            return list(itertools.chain(*value)) if how is EACH else value

        return by_field(per_hospital, super().ask(client, *message))

    def replies(self, client: ClientFunction, message: tuple[Any, ...]) -> Any:
        """One reply for each site, already merged over its hospitals, so that no small one stands alone."""

        def form(site: str, reply: Any) -> Hashable:
            count = len(self.hospitals[site])
            return reply_form(reply, lambda each: require(type(each) is list and len(each) == count))

        replies = self._from_all(
            "ask", dict.fromkeys(self.hospitals, Ask(*task_and_name(client), message)), form
        )
        sums = {site: fields_reduced_by(reply, MEAN, SUM, TOTAL) for site, reply in replies.items()}
        if spoilt := [site for site, values in sums.items() if not is_finite(values)]:
            raise Absent(dict.fromkeys(spoilt, "its reply is not finite"), NEEDS_ALL)
        return replies.values()

    def problem(self, recipe: Recipe) -> RemoteProblem:
        """The run starts from the model of the first site."""

        def form(site: str, built: Built) -> None:
            require(isinstance(built, Built) and set(built.hospitals) <= set(self.hospitals[site]))
            require(len(built.hospitals) == len(built.rows) == len(built.sizes))
            require(isinstance(built.start, Vector) or not built.hospitals)
            require(is_finite(built) and all(size > 0 for size in [*built.rows, *built.sizes]))

        builds = dict.fromkeys(self.hospitals, Build(recipe))
        parts = {site: part for site, part in self._from_all("build", builds, form).items() if part.hospitals}
        if not parts:
            raise InputError("no site has any rows to use")
        models = {site: (tree_form((part.start, part.buffers)), part.about) for site, part in parts.items()}
        first = next(iter(models))
        if odd := [site for site, model in models.items() if model != models[first]]:
            causes = dict.fromkeys(odd, f"its model has other parameters than that of {first}")
            raise Absent(causes, "Start every site with the same model.")
        return RemoteProblem(self, recipe, parts)

    def close(self) -> None:
        """Let the sites drop the memory that no checkpoint needs, and disconnect."""
        keep: dict[str, dict[str, list[str]]] = {}
        for versions in self.memories:
            for site in versions.members:
                keep.setdefault(site, {})[versions.run] = versions.checkpointed(site)
        try:
            if keep:
                with contextlib.suppress(InputError):  # a site that misses this drops them with age
                    bodies = {site: wire.encode(Release(runs)) for site, runs in keep.items()}
                    self.session.call("release", bodies, quorum=0, timeout=RELEASE_SECONDS)
        finally:
            self.session.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _hospitals_form(_: str, names: Any) -> None:
    require(type(names) is list and names and all(printable(name) == name for name in names))
