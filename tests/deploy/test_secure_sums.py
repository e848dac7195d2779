"""Runs in secure sums, and a hub that misbehaves."""

import functools
import itertools
import random
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from deploy.simulated import AsGiven, Network, logistic_sites
from deploy.test_engine import METHODS

import fedkeel as fk
from fedkeel.deploy.protocol import Call, Envelope, Meeting, Memory, Run, Work, digest, version_name
from fedkeel.deploy.site.membership import Membership
from fedkeel.engines.engine import PartialSum
from fedkeel.errors import Absent, Refused
from fedkeel.exchange import wire
from fedkeel.privacy import masks
from fedkeel.privacy.limits import Limits
from fedkeel.privacy.pool import Masked
from fedkeel.privacy.shares import Garbled, Share, from_share

QUIET = {"eval_every": 0, "stop_early": False}
SEVEN = (40, 70, 120, 30, 50, 60, 20)


def secure(problem, folder, limits=Limits(1, 0)):  # noqa: B008
    return Network.of(problem, folder, secure=True, limits=limits)


def wide_network(sites=3):
    rng = np.random.default_rng(0)
    clients = {
        name: (rng.normal(size=(30, 50)).astype(np.float32), rng.normal(size=30).astype(np.float32))
        for name in "abcdefg"[:sites]
    }
    start = {"w": rng.normal(size=(50, 8)).astype(np.float32) / 7, "v": np.ones(8, np.float32) / 8}
    return fk.Problem(lambda p, b: jnp.mean((jnp.tanh(b[0] @ p["w"]) @ p["v"] - b[1]) ** 2), clients, start)


@pytest.mark.parametrize("method", [*METHODS, fk.Auto(batch_size=16)], ids=lambda method: method.label)
def test_every_method_runs_on_totals_alone(method, tmp_path):
    problem, network = logistic_sites(), secure(logistic_sites(), tmp_path)
    remote = network.problem()
    network.record = []
    there = fk.run(remote, method, rounds=4)
    np.testing.assert_allclose(
        there.params, fk.run(problem, method, rounds=4, engine="eager").params, rtol=1e-9
    )
    replies = [wire.decode(Envelope.unpack(reply).body) for reply in network.record[1::2]]
    assert all(isinstance(reply, Masked) for reply in replies)


def test_a_model_takes_one_trip_and_four_bytes_a_value_once_its_size_is_known(tmp_path):
    problem, method = wide_network(), fk.FedAvg(step=0.05, local_steps=2)
    there = fk.run(secure(problem, tmp_path).problem(), method, rounds=6, **QUIET)
    here = fk.run(problem, method, rounds=6, engine="eager", **QUIET)
    np.testing.assert_allclose(there.params[1], here.params["w"], atol=1e-6)
    assert there.ledger.exchanges == 6 + 1
    rest = np.diff(there.history["bytes_up"])[1:] / 3 - 4 * 400
    assert (rest == rest[0]).all()
    assert 0 < rest[0] < 1000  # the short array and the counts


def test_a_killed_run_ends_on_the_same_bits(tmp_path):
    network = secure(wide_network(), tmp_path)
    call = {"method": fk.Scaffold(step=0.2, local_steps=3, batch_size=8), "rounds": 12, **QUIET}
    unbroken = fk.run(network.problem(), **call)
    fk.run(network.problem(), **call | {"rounds": 7}, checkpoint=tmp_path / "saves")
    for site in network.names:
        network.restart(site)
    resumed = fk.run(network.problem(), **call, checkpoint=tmp_path / "saves")
    assert resumed.resumed_from == 7
    assert [leaf.tobytes() for leaf in resumed.params] == [leaf.tobytes() for leaf in unbroken.params]
    assert resumed.ledger == unbroken.ledger


@pytest.mark.parametrize("seed", range(3))
def test_no_mask_serves_twice_across_resends_replays_and_restarts(tmp_path, monkeypatch, seed):
    rng, used, pad = random.Random(seed), [], masks._padded
    monkeypatch.setattr(masks, "_padded", lambda share, pads: used.extend(pads) or pad(share, pads))
    network, method = secure(wide_network(), tmp_path), fk.Scaffold(step=0.2, local_steps=2)
    unbroken, problem, requests = fk.run(network.problem(), method, rounds=8, **QUIET), network.problem(), []

    def fault(site, request, reply):
        requests.append((site, request.pack()))
        old_site, old_request = rng.choice(requests)
        network.on_the_way.append((old_site, network.nodes[old_site].answer(old_request)))
        if rng.random() < 0.1:
            network.restart(site)
        return [reply] * rng.choice([0, 1, 1, 1, 1, 1, 1, 2])

    network.fault, problem.sites.session.timeout = fault, 10_000
    there = fk.run(problem, method, rounds=8, **QUIET)
    assert there.params[1].tobytes() == unbroken.params[1].tobytes()
    assert len(set(used)) == len(used) > 100  # of each key, one site adds the stream and one subtracts it


def test_with_a_quorum_a_silent_site_drops_out_with_its_group(tmp_path):
    problem, method = logistic_sites(SEVEN), fk.GradientDescent(step=0.5)
    network = secure(problem, tmp_path)
    remote = network.problem(quorum=4)
    link = network.links.pop("b")

    def return_after_round_two(row, params):
        if row["round"] == 2:
            network.restart("b")
            network.links["b"] = link

    there = fk.run(remote, method, rounds=3, callback=return_after_round_two, **QUIET)
    without = fk.run(problem.subset([3, 4, 5, 6]), method, rounds=2).params
    np.testing.assert_allclose(there.params, fk.run(problem, method, rounds=1, start=without).params)
    assert there.history["absent"].tolist()[1:] == [3, 3, 0]


def test_with_too_few_sites_for_two_groups_nobody_may_be_absent(tmp_path, caplog):
    network = secure(logistic_sites(SEVEN[:4]), tmp_path)
    remote = network.problem(quorum=3)
    assert "allows no absence" in caplog.text
    del network.links["b"]
    with pytest.raises(Absent, match="drops out with b"):
        fk.run(remote, fk.GradientDescent(step=0.5), rounds=1, **QUIET)


def test_sites_that_allow_their_own_figures_come_and_go_alone(tmp_path):
    problem, method = logistic_sites(), fk.FedAvg(step=0.5, local_steps=2)
    remote = secure(problem, tmp_path, Limits(own_figures=True)).problem()
    for sampled in (1, 2):
        there, here = (
            fk.run(each, method, rounds=5, clients_per_round=sampled) for each in (remote, problem)
        )
        np.testing.assert_allclose(there.params, here.params)


def test_sites_are_drawn_by_groups(tmp_path):
    problem, method = logistic_sites(SEVEN), fk.GradientDescent(step=0.5)
    there = fk.run(secure(problem, tmp_path).problem(), method, rounds=1, clients_per_round=3).params
    groups = (fk.run(problem.subset(group), method, rounds=1).params for group in ([0, 1, 2], [3, 4, 5, 6]))
    assert any(np.allclose(there, params) for params in groups)


def test_a_reply_that_is_not_finite_ends_the_run_and_names_no_site(tmp_path):
    problem = fk.quadratic([[[1.0]], [[1.0]], [[1e9]]], [[1.0], [1.0], [1.0]])
    result = fk.run(secure(problem, tmp_path).problem(), fk.FedAvg(step=1, local_steps=50), **QUIET)
    assert result.status == "diverged"
    assert "a site replied with a value that is not finite" in result.message


class Gradient(NamedTuple):
    total: Annotated[Any, fk.SUM]
    each: Annotated[Any, fk.EACH] = None


@dataclass(frozen=True)
class Prying(fk.Method):
    def memory(self, model):
        return 0.0

    def client(self, site, count, x):
        return Gradient(site.gradient(x)), count

    def client_each(self, site, count, x):
        return Gradient(None, site.gradient(x).flat()), count

    def client_first(self, site, count, x):
        return Gradient((site.index == 0) * site.gradient(x)), count


class Hub:
    """Sends the sites what it likes, in a session that an honest analyst has opened."""

    def __init__(self, folder, rows=SEVEN[:4]):
        self.network = secure(logistic_sites(rows), folder)
        self.problem = self.network.problem()
        self.sites, self.numbers = self.problem.sites, itertools.count(1000)

    def call(self, client="client", present=None, x=0.0, memory=None, indices=None):
        start, present = self.problem.start, self.sites.names if present is None else present
        work = wire.encode(
            Work(Prying(), client, (start.like(np.full(start.size, x)),), np.uint32(0), [], Prying())
        )
        indices = {name: place for place, name in enumerate(indices or present)}
        run = Run(AsGiven(), indices, 1.0, memory)
        return Call(np.frombuffer(work, np.uint8), run, meeting=self.sites.meeting, present=list(present))

    def send(self, message, sites=None, number=None):
        envelope = Envelope(self.sites.session.id, number or next(self.numbers), "any", wire.encode(message))
        nodes = self.network.nodes
        return [Envelope.unpack(nodes[site].answer(envelope.pack())) for site in sites or self.sites.names]


def total(replies):
    return from_share(
        functools.reduce(Share.plus, (wire.decode(reply.body).share for reply in replies))
    ).value


def test_the_hub_reads_the_total_and_no_smaller_sum(tmp_path):
    hub = Hub(tmp_path)
    replies = hub.send(hub.call())
    assert isinstance(total(replies), PartialSum)
    for some in itertools.chain(*(itertools.combinations(replies, count) for count in (1, 2, 3))):
        with pytest.raises(Garbled):
            total(some)


def test_different_requests_to_two_sites_give_noise(tmp_path):
    hub = Hub(tmp_path)
    replies = hub.send(hub.call(x=1.0), "a", 2000) + hub.send(hub.call(), "bcd", 2000)
    with pytest.raises(Garbled):
        total(replies)


def test_a_replayed_number_gets_the_old_bytes_or_nothing(tmp_path):
    hub = Hub(tmp_path)
    first = hub.send(hub.call(), "a", 2000)
    assert hub.send(hub.call(x=1.0), "a", 2000) == first
    hub.send(hub.call(), "a", 2001)
    assert hub.send(hub.call(x=1.0), "a", 2000)[0].kind == "stranger"
    hub.send(Meeting(hub.sites._roster), "a", 2002)
    assert hub.send(hub.call(x=1.0), "a", 2000)[0].kind == "stranger"
    hub.network.restart("a")
    assert hub.send(hub.call(x=1.0), "a", 2000)[0].kind == "stranger"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"present": "bcd"}, "a sum without a"),
        ({"present": ""}, "only within a secure sum"),
        ({"indices": "bcd"}, "--own-figures"),
        ({"client": "client_each"}, "--own-figures"),
        ({"client": "client_first"}, "--own-figures"),
    ],
)
def test_no_request_gives_a_sum_without_one_site_or_of_one_alone(tmp_path, change, reason):
    hub = Hub(tmp_path)
    hub.send(hub.call())
    for reply in hub.send(hub.call(**change), "bcd"):
        assert (reply.kind, reply.body) == ("refusal", b"")
        assert reason in reply.reasons[0]


def test_one_sites_memory_cannot_be_set_back_alone(tmp_path):
    hub = Hub(tmp_path)
    hub.send(hub.call(memory=Memory("run", {}, [])), number=2000)
    version = version_name(hub.sites.session.id, 2000)
    replies = hub.send(hub.call(memory=Memory("run", dict.fromkeys("bcd", version), [version])), number=2001)
    assert {reply.kind for reply in replies} == {"refusal"}


@pytest.mark.parametrize("resigned", [False, True])
def test_a_swapped_key_is_refused(tmp_path, resigned):
    hub = Hub(tmp_path, SEVEN)
    (tmp_path / "hub").mkdir()
    own = Membership("g", tmp_path / "hub", Limits(1, 0), True, None).greet("s", ["g"]).member
    *others, last = hub.sites._roster
    meeting = Meeting([*others, own if resigned else last._replace(key=own.key)])
    reply = hub.send(meeting, "a")[0]
    if not resigned:  # it is not of a's own group, so it is checked when its mask is made
        reply = hub.send(hub.call()._replace(meeting=digest(wire.encode(meeting))), "a")[0]
    assert reply.kind == "refusal"
    assert ("differs in g" if resigned else "not signed by that site") in reply.reasons[0]


def test_a_changed_roster_needs_each_operators_word(tmp_path):
    problem = logistic_sites(SEVEN[:4])
    network = secure(problem, tmp_path)
    assert network.connect(exclude=["d"]).problem(AsGiven()).names == list("abc")
    with pytest.raises(Refused, match=r"the roster is (\S+), not") as refused:
        network.connect()
    offered = refused.value.causes[0].split()[3].rstrip(",")
    for node in network.nodes.values():
        node.membership.approved = offered
    assert network.problem().names == list("abcd")
    for site in network.names:
        network.restart(site)
    assert network.problem().names == list("abcd")
    with pytest.raises(Refused, match="a sum without d"):
        network.connect(exclude=["d"]).problem(AsGiven())


def test_a_site_never_falls_back_to_plain_replies_at_the_analysts_word(tmp_path):
    network = secure(logistic_sites(), tmp_path)
    with pytest.raises(Refused, match="--no-secure-sums"):
        network.connect(exclude=["c"]).problem(AsGiven())
    network.problem()
    network.nodes["a"].membership.secure = None  # as with an invitation that does not count the sites
    network.names = ["a"]
    with pytest.raises(Refused, match="--no-secure-sums"):
        network.problem()


def test_a_site_that_chose_to_answer_alone_is_added_to_the_others_sum(tmp_path):
    problem, method = logistic_sites(SEVEN[:4]), fk.Scaffold(step=0.2, local_steps=3)
    network = secure(problem, tmp_path)
    network.nodes["b"].membership.secure = False
    federation = network.connect()
    assert not federation.secure_sums
    there = fk.run(federation.problem(AsGiven()), method, rounds=4)
    np.testing.assert_allclose(there.params, fk.run(problem, method, rounds=4).params)


def test_an_altered_share_gives_an_error_and_no_result(tmp_path):
    network = secure(logistic_sites(), tmp_path)
    problem = network.problem()

    def fault(site, request, reply):
        envelope = Envelope.unpack(reply)
        message = wire.decode(envelope.body)
        share = message.share._replace(words=[words + (site == "b") for words in message.share.words])
        return [replace(envelope, body=wire.encode(message._replace(share=share))).pack()]

    network.fault = fault
    with pytest.raises(Absent, match="the masks did not cancel"):
        fk.run(problem, fk.GradientDescent(step=0.5), rounds=1, **QUIET)
