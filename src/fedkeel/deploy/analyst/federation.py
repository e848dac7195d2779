"""`fk.connect`, and the federation of real sites that it gives."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedkeel.deploy.analyst.engine import RemoteProblem
from fedkeel.deploy.analyst.replies import reply_form, require
from fedkeel.deploy.analyst.session import NEEDS_ALL, TIMEOUT_SECONDS, Session, Transport
from fedkeel.deploy.analyst.sites import Answers, Sites, every
from fedkeel.deploy.building import AskForm, AskSize, AskStart, Size
from fedkeel.deploy.credentials import Pass
from fedkeel.deploy.protocol import Call, Farewell, Work
from fedkeel.deploy.training import OwnModel
from fedkeel.engines.federation import Federation, Recipe
from fedkeel.errors import Absent, InputError, NonFiniteReply
from fedkeel.exchange import wire
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.reduce import MEAN, SUM, TOTAL, by_field, merge, not_summed
from fedkeel.exchange.request import Request
from fedkeel.exchange.task import ClientFunction, task_and_name
from fedkeel.privacy.budget import Balance
from fedkeel.values import check_count, check_number, fields
from fedkeel.vector import is_finite

FAREWELL_SECONDS = 5.0

log = logging.getLogger("fedkeel")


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
        exclude_sites: sites to leave out.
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
    """Sites behind a transport. A site holds one hospital or several; `names` lists the hospitals.

    Args:
        exclude: sites to leave out.
        quorum: how many sites must answer in a round of training. By default all must.
    """

    engine = "flower"

    def __init__(self, session: Session, exclude: Iterable[str] = (), quorum: int | None = None) -> None:
        self.session, self.excluded = session, list(exclude)
        invited = session.transport.names
        if unknown := [site for site in self.excluded if site not in invited]:
            raise InputError(f"there is no site {unknown[0]} to exclude; the sites are {', '.join(invited)}")
        if not (sites := [site for site in invited if site not in self.excluded]):
            raise InputError("every site is excluded")
        check_count("quorum", quorum, optional=True)
        if quorum is not None and quorum > len(sites):
            raise InputError(f"the quorum is {quorum}, but there are only {len(sites)} sites")

        self.sites = Sites(session, invited, self.excluded, quorum)
        self.hospitals, self.absences = self.sites.hospitals, self.sites.absences
        super().__init__(every(self.hospitals))
        self.silent = every({site: held for site, held in self.hospitals.items() if site in self.excluded})
        self.secure_sums = self.sites.members == self.sites.names
        if quorum is not None and len(sites) - min(map(len, self.sites.groups)) < quorum < len(sites):
            log.warning(
                "in secure sums, sites drop out in groups of three or more, so this quorum allows no absence"
            )
        for hospital, count in Counter(self.names).items():
            if count > 1:
                holders = " and ".join(site for site, held in self.hospitals.items() if hospital in held)
                raise InputError(f"{holders} both hold a hospital named {hospital}; one must rename it")

    @property
    def held_back(self) -> int:
        return self.sites.held_back

    def _answers(self, request: Request, sites: Sequence[str] | None = None, **terms: Any) -> Answers:
        """Those of all the sites asked, or an error that names those missing."""

        def form(site: str, reply: Any) -> Hashable:
            count = len(self.hospitals[site])
            return reply_form(reply, lambda each: require(type(each) is list and len(each) == count))

        task, name = task_and_name(request.client)
        work = wire.in_pieces(Work(task, name, request.message))
        answers = self.sites.request(Call(work, **terms), sites or self.sites.names, form)
        spoilt = [
            site for site, reply in answers.clear.items() if not (answers.flaw or is_finite(_sums(reply)))
        ]
        if answers.missing or spoilt:
            raise Absent(answers.missing | dict.fromkeys(spoilt, "its reply is not finite"), NEEDS_ALL)
        sent = payload_bytes((request.message, [getattr(task, field.name) for field in fields(task)]))
        cost = Ledger(1, bytes_up=payload_bytes(answers.clear), bytes_down=sent * len(self.sites.names))
        return answers._replace(cost=answers.cost.plus(cost))

    def budgets(self) -> dict[str, Balance]:
        return self.sites.budgets()

    def foresee(self, client: ClientFunction, *message: Any) -> None:
        self._answers(Request(client, message), dry=True)

    def carry(self, request: Request) -> tuple[Any, Ledger]:
        answers = self._answers(request)
        if answers.flaw:
            self.ledger = self.ledger.plus(answers.cost)
            raise NonFiniteReply(None, answers.flaw)
        replies = [*answers.clear.values(), *([] if answers.total is None else [answers.total])]
        self.shown_apart += bool(not_summed(replies[0]))
        return functools.reduce(merge, replies), answers.cost

    def problem(self, recipe: Recipe | None = None) -> RemoteProblem:
        """Without a recipe, the model that the sites joined with, to pass to `fk.run`."""
        recipe = recipe or OwnModel()
        stand_in = recipe.stand_in()
        # Only a table's guard needs the sites that are left out.
        sites = [site for site in self.sites.names if stand_in is not None or site not in self.excluded]
        parts = self._sizes(recipe, sites, counted := stand_in is not None or not self._budgeted(sites))
        if not any(size.rows for _, size in parts):
            raise InputError("no site has any rows to use")
        if stand_in is not None:
            return RemoteProblem(self.sites, recipe, parts, stand_in.start, [])
        forms = self._charged(AskForm(recipe), sites).clear
        first = sites[0]
        if odd := [site for site in sites if _first(forms[site])[:2] != _first(forms[first])[:2]]:
            cause = f"its model has other parameters, or other frozen weights, than that of {first}"
            raise Absent(dict.fromkeys(odd, cause), "Start every site with the same model.")
        start = self._charged(AskStart(recipe), sites, only=first).clear[first]
        problem = RemoteProblem(
            self.sites, recipe, parts, start.model[0], start.buffers[0], forms[first].about[0]
        )
        offers = [offer for site in sites for offer in forms[site].scores]
        problem.site_scores = tuple(name for name in offers[0] if all(name in offer for offer in offers))
        problem.sizes_known &= counted
        return problem

    def _budgeted(self, sites: Sequence[str]) -> bool:
        """Whether a site that trains has joined with a budget, and so tells nobody how many rows it has."""
        return any(left.epsilon < math.inf for site, left in self.sites.left.items() if site in sites)

    def _sizes(self, recipe: Recipe, sites: list[str], counted: bool) -> list[tuple[list[str], Size]]:
        if not counted:
            return [(sites, Size(hospitals := sum(len(self.hospitals[site]) for site in sites), hospitals))]
        sizes = self._charged(AskSize(recipe), sites)
        parts = [([site], size) for site, size in sizes.clear.items()]
        return parts + [([site for site in sites if site not in sizes.clear], sizes.total)] * bool(
            sizes.total
        )

    def _charged(self, task: Any, sites: Sequence[str], **terms: Any) -> Answers:
        answers = self._answers(Request(task.client, ()), sites, **terms)
        self.ledger = self.ledger.plus(answers.cost)
        return answers

    def close(self) -> None:
        """Let the sites drop the memory that no checkpoint needs, and disconnect."""
        keep = {versions.run: versions.checkpointed() for versions in self.sites.memories}
        try:
            if keep:
                with contextlib.suppress(InputError):  # a site that misses this drops them with age
                    body = wire.encode(Farewell(keep))
                    self.session.call("farewell", self.sites.names, body, quorum=0, timeout=FAREWELL_SECONDS)
        finally:
            self.session.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sums(reply: Any) -> Any:
    return by_field(lambda how, value: value if how in (MEAN, SUM, TOTAL) else None, reply)


def _first(reply: Any) -> list[Any]:
    """The per-hospital fields of a site's first hospital."""
    return [each[0] for each in reply]
