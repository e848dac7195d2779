"""Real sites' code behind a network that is a Python list, with a clock that only waiting moves."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest
from deploy.hospitals import FORMULA, written

import fedkeel as fk
from fedkeel.deploy.analyst.federation import RemoteFederation
from fedkeel.deploy.analyst.session import Session
from fedkeel.deploy.protocol import Envelope
from fedkeel.deploy.site.data import SiteData
from fedkeel.deploy.site.membership import Membership
from fedkeel.deploy.site.node import Node
from fedkeel.deploy.site.settings import SiteSettings
from fedkeel.engines.federation import Recipe
from fedkeel.errors import Refused
from fedkeel.exchange import wire
from fedkeel.privacy.limits import Limits

TIMEOUT = 60
NO_LIMITS = Limits(1, 0)  # a quadratic client counts as one row


@dataclass(frozen=True)
class AsGiven(Recipe):
    def build(self, source):
        return source


class Network:
    """`fault(site, request, reply)` gives the payloads that arrive in place of a site's reply."""

    def __init__(self, makers):
        self.makers = makers
        self.nodes = {site: make() for site, make in makers.items()}
        self.names = list(makers)
        self.links = dict.fromkeys(makers, 0)
        self.fault = lambda site, request, reply: [reply]
        self.order = list
        self.record = None
        self.now = 0.0
        self.on_the_way = []

    @classmethod
    def of(cls, problem, folder, homes=None, secure=False, limits=NO_LIMITS):
        """A site for each client of `problem`, or for each entry of `homes`: site → its clients' places."""

        def maker(site, places):
            (folder / f"{site}.data").write_text(site)
            sources = {problem.names[place]: problem.subset([place]) for place in places}

            def make():
                data = SiteData(folder / f"{site}.data", lambda: sources, folder / site, "")
                return Node(data, Membership(site, data.folder, limits, secure, None))

            return make

        homes = homes or {name: [place] for place, name in enumerate(problem.names)}
        return cls({site: maker(site, places) for site, places in homes.items()})

    def connect(self, quorum=None, exclude=()):
        return RemoteFederation(Session(self, TIMEOUT, lambda: self.now), exclude, quorum)

    def problem(self, quorum=None):
        return self.connect(quorum).problem(AsGiven())

    def restart(self, site):
        self.nodes[site] = self.makers[site]()
        self.links[site] = object()

    def connections(self):
        return dict(self.links)

    def under_way(self):
        return {}

    def send(self, payloads):
        for site, pieces in payloads.items():
            payload = bytes(pieces)
            reply = self.nodes[site].answer(payload)
            if self.record is not None:
                self.record += [payload, reply]
            self.on_the_way += [(site, part) for part in self.fault(site, Envelope.unpack(payload), reply)]

    def receive(self):
        arrived, self.on_the_way = self.order(self.on_the_way), []
        self.now += not arrived
        return arrived

    def close(self):
        pass


def altered(reply, change):
    """A site's reply with `change` applied to the reduced fields of its outcome."""
    envelope = Envelope.unpack(reply)
    outcome = wire.decode(envelope.body)
    return replace(envelope, body=wire.encode(outcome._replace(total=change(outcome.total)))).pack()


def constant_sites(values, rows):
    """Sites a, b, c, … whose gradient is everywhere their value, weighed by `rows`."""
    problem = fk.quadratic(np.zeros((len(values), 1, 1)), np.array(values, float)[:, None], weights=rows)
    return problem.replaced(names=list("abcdefgh"[: len(values)]))


class Told(NamedTuple):
    value: Annotated[Any, fk.MEAN]
    counts: Annotated[Any, fk.EACH]


@dataclass(frozen=True)
class Mean(fk.Method):
    """The model becomes the mean of the sites' values. Each site counts the replies of its that were used."""

    discard_in_round: int = 0

    def memory(self, model):
        return 0

    def client(self, site, count, x):
        return Told(site.gradient(x), count), count + 1

    def round(self, clients, state):
        reply = clients.exchange(self.client, state.model)
        if clients.round == self.discard_in_round:
            clients.discard()
        return fk.State(reply.value), {"counted": int("".join(map(str, 1 + reply.counts)))}


class Controls(NamedTuple):
    each: Annotated[Any, fk.EACH]


@dataclass(frozen=True, kw_only=True)
class OpenScaffold(fk.Scaffold):
    """SCAFFOLD whose sites can be asked for their controls."""

    def client_shows(self, site, own):
        return Controls(own.flat()), own


def logistic_sites(rows=(40, 70, 120), columns=3, seed=0):
    rng = np.random.default_rng(seed)
    clients = {}
    for name, count in zip("abcdefgh", rows, strict=False):
        X = rng.normal(rng.normal(size=columns), size=(count, columns))
        clients[name] = X, (rng.random(count) < 1 / (1 + np.exp(-X.sum(axis=1)))).astype(float)
    return fk.glm(clients)


def network_of(folder, tables, **settings):
    def maker(path):
        site = SiteSettings(data=str(path), folder=str(folder / path.stem), **settings)
        return lambda: site.node(path.stem, len(tables))

    network = Network({path.stem: maker(path) for path in written(folder, **tables)})
    network.record = []
    return network


def refusal(network, formula=FORMULA, **options):
    with pytest.raises(Refused) as refused:
        fk.fit(formula, network.connect(), **options)
    return "; ".join(refused.value.causes)
