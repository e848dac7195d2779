"""The sites of one session: meeting them, and adding up their messages until a request is answered."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from fedkeel.deploy.analyst.replies import Read, read, require, well_formed
from fedkeel.deploy.analyst.session import NEEDS_ALL, Session
from fedkeel.deploy.analyst.versions import Versions
from fedkeel.deploy.protocol import Call, Greeting, Hello, Meeting, Withheld, digest, printable
from fedkeel.errors import Absent
from fedkeel.exchange import wire
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.pieces import Buffer, Pieces
from fedkeel.exchange.shelf import Shelf
from fedkeel.privacy import words
from fedkeel.privacy.budget import Balance
from fedkeel.privacy.pool import Continuation, Masked
from fedkeel.privacy.roster import LEAST_SITES, Member, fingerprint, groups
from fedkeel.privacy.shares import Flaw, Garbled, Share, from_share
from fedkeel.vector import Vector

MOST_MEETINGS = 10
"""In one request. Each restart of a site calls for one."""

Form = Callable[[str, Any], Hashable]


class Absence(NamedTuple):
    round: int
    site: str
    cause: str


class Answers(NamedTuple):
    clear: dict[str, Any]
    """The replies that were sent apart. A run's large ones are `Shelved`, and still encoded."""
    total: Any
    """The secure sum of the others, if there is one."""
    missing: dict[str, str]
    """Why each remaining site has no part in either."""
    flaw: str
    """Why the replies have no value, if they have none."""
    cost: Ledger
    """Of the secure sum's messages, and of every trip after the first."""
    number: int
    """Of the request, after which the sites name what they remember of it."""
    steps: list[int] | None
    """Those that suit the arrays of this reply."""


class Sites:
    def __init__(
        self, session: Session, invited: Sequence[str], excluded: Collection[str], quorum: int | None
    ) -> None:
        """An excluded site is contacted only if the others have agreed to add with it."""
        self.session, self._greetings = session, dict[str, Greeting]()
        self.quorum = quorum
        self.absences: list[Absence] = []
        self.held_back = 0
        """Each round that went on without a site."""
        self.memories: list[Versions] = []  # of the runs whose sites remember anything
        self._greet([site for site in invited if site not in excluded])
        agreed = {site for greeting in self._greetings.values() if greeting.adds for site in greeting.roster}
        self._greet([site for site in invited if site in excluded and site in agreed])
        self.names = [site for site in invited if site in self._greetings]
        willing = [site for site in self.names if self._greetings[site].adds]
        self.members = willing if len(willing) >= LEAST_SITES else []
        """The sites whose replies are added before they are read."""
        self.meeting, self._jointly = "", False
        if missing := self._meet(self.members):
            raise Absent(missing, NEEDS_ALL)

    @functools.cached_property
    def hospitals(self) -> dict[str, list[str]]:
        return {site: list(self._greetings[site].member.hospitals) for site in self.names}

    @property
    def _roster(self) -> list[Member]:
        return [self._greetings[site].member for site in self.members]

    @property
    def fingerprint(self) -> str:
        return fingerprint({member.name: member.identity for member in self._roster})

    @functools.cached_property
    def groups(self) -> list[list[str]]:
        """The sets of sites that answer a round, or miss it, together."""
        return groups(self._roster) + [[site] for site in self.names if site not in self.members]

    def budgets(self) -> dict[str, Balance]:
        """What each site now has left for private requests."""
        self._greet(self.names)
        return self.left

    @property
    def left(self) -> dict[str, Balance]:
        """The same when they were last greeted."""
        return {site: left for site in self.names if (left := self._greetings[site].budget)}

    def _greet(self, sites: Sequence[str]) -> None:
        if sites:
            take = functools.partial(read, form=_greeting_form)
            replies = self.session.call("hello", sites, wire.encode(Hello()), take=take)
            greetings, malformed = well_formed(replies.bodies)
            if replies.missing or malformed:
                raise Absent(replies.missing | malformed, NEEDS_ALL)
            self._greetings |= greetings

    def _meet(self, sites: Sequence[str]) -> dict[str, str]:
        """Tell these sites the others' keys, and return why any has not taken them."""
        body = wire.encode(Meeting(self._roster))
        self.meeting = digest(body)
        return self.session.call("meeting", sites, body).missing if sites else {}

    def request(
        self,
        call: Call,
        sites: Sequence[str],
        form: Form,
        needed: int | None = None,
        model: Vector | None = None,
    ) -> Answers:
        """`form` tells whether a reply that was sent apart is well formed. `needed` sites must answer."""
        present = [site for site in sites if site in self.members]
        spent = Ledger()
        for attempt in itertools.count(1):
            if present and not self.meeting:
                self._meet(present)
            body = wire.in_pieces(call._replace(meeting=self.meeting, present=present, jointly=self._jointly))
            trips = _Trips(self.session, present, form, model, call.steps)
            answers = trips.run(sites, body, needed)
            answers = answers._replace(cost=answers.cost.plus(spent))
            if answers.flaw == Flaw.UNSURE.value and not self._jointly:
                self._jointly, spent = True, answers.cost.plus(Ledger(exchanges=1))
                continue
            self.held_back += answers.flaw == Flaw.STEEP.value
            lost = [site for site in present if site in answers.missing]
            if not trips.strangers or attempt >= MOST_MEETINGS:
                if lost and needed is None:  # the others may have got further
                    self.meeting = ""
                return answers
            self._greet(trips.strangers)
            self._meet([site for site in present if site in trips.strangers or site not in lost])
        raise AssertionError


class _Trips:
    """The messages of one attempt at a request."""

    def __init__(
        self, session: Session, present: list[str], form: Form, model: Vector | None, steps: list[int] | None
    ) -> None:
        self.session, self.present, self.form, self.model, self.steps = session, present, form, model, steps
        self.clear: dict[str, Any] = {}
        self.missing: dict[str, str] = {}
        self.strangers: list[str] = []
        self.cost, self.flaw = Ledger(), ""

    def run(self, sites: Sequence[str], body: Pieces, needed: int | None) -> Answers:
        masked, number = self._call("request", sites, body, needed), self.session.number
        value = None
        while masked and len(masked) == len(self.present):
            first = masked[min(masked)]
            total = first.share
            self.cost = self.cost.plus(Ledger(bytes_up=payload_bytes(total.words) * len(masked)))
            if first.sealed:
                continuation = Continuation(Share(None, total.words), first.boxes)
            else:
                try:
                    value, flaw, best = from_share(total, self.steps or ())
                except Garbled as error:
                    raise Absent({}, f"There is no result: {error}.") from None
                self.flaw, self.steps = (
                    flaw.value if flaw else self.flaw,
                    None if self.steps is None else best,
                )
                if value is not None:
                    break
                continuation = Continuation(steps=best)
            self.cost = self.cost.plus(Ledger(1, bytes_down=payload_bytes(continuation) * len(masked)))
            del masked, first, total  # the next sum is as large
            masked = self._call("sum", self.present, wire.in_pieces(continuation))
        if masked and value is None and not (self.flaw or self.missing.keys() & set(self.present)):
            self.strangers = list(self.present)  # they are not at the same point of the request
            self.missing |= dict.fromkeys(masked, "its reply did not fit the others'")
        return Answers(self.clear, value, self.missing, self.flaw, self.cost, number, self.steps)

    def _call(
        self, name: str, sites: Sequence[str], body: Pieces, needed: int | None = None
    ) -> dict[str, Masked]:
        """Keep the replies that are complete, and return those that are parts of a sum.

        Shares are added as they arrive, which is exact in any order. Each then holds the sum of its form.
        Floats are not, so a run's other replies wait on disk to be added in the sites' order.
        """
        sums: dict[Hashable, Share] = {}
        shelf = Shelf()

        def form(site: str, reply: Any) -> Hashable:
            if isinstance(reply, Masked):
                require(site in self.present and type(reply.share.words) is list)
                shapes = tuple((array.shape, array.dtype) for array in reply.share.words)
                return Masked, reply.sealed, jax.tree.structure(reply.share.template), shapes
            return None if reply is None or isinstance(reply, Withheld) else self.form(site, reply)

        def kind(reply: Any) -> type:
            return type(reply) if reply is None or isinstance(reply, Masked | Withheld) else object

        def take(site: str, body: Buffer) -> Read | None:
            taken = read(site, body, form, self.model, kind)
            if taken is not None and taken.kind is object and self.model is not None:
                return taken._replace(reply=shelf.put(body) or taken.reply)
            if taken is None or not isinstance(taken.reply, Masked):
                return taken
            share = taken.reply.share
            if (total := sums.setdefault(taken.form, share)) is not share:
                total.words[:] = map(words.add_to, total.words, share.words)
            return taken._replace(reply=taken.reply._replace(share=total))

        replies = self.session.call(name, sites, body, needed, take=take)
        good, malformed = well_formed(replies.bodies)
        self.missing |= replies.missing | malformed
        self.strangers += replies.strangers
        for site, reply in good.items():
            if isinstance(reply, Withheld):
                self.flaw, reply = reply
            if reply is not None and not isinstance(reply, Masked):
                self.clear[site] = reply
        return {site: reply for site, reply in good.items() if isinstance(reply, Masked)}


def _greeting_form(site: str, greeting: Greeting) -> None:
    require(isinstance(greeting, Greeting) and greeting.member.name == site and greeting.member.hospitals)
    require(all(printable(name) == name for name in greeting.member.hospitals))


def every(hospitals: Mapping[str, Sequence[str]]) -> list[str]:
    return list(itertools.chain(*hospitals.values()))
