"""Late, repeated, missing and damaged replies."""

import gc
import itertools
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from deploy.simulated import TIMEOUT, Mean, Network, OpenScaffold, altered, constant_sites, logistic_sites
from hypothesis import given
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.deploy.protocol import Envelope
from fedkeel.engines.choice import connect
from fedkeel.errors import Absent

QUIET = {"eval_every": 0, "stop_early": False}


@pytest.fixture
def network(tmp_path):
    return Network.of(constant_sites([1, 2, 3], rows=[10, 30, 60]), tmp_path)


def silence(network, *sites):
    network.fault = lambda site, request, reply: [] if site in sites else [reply]


def test_all_six_arrival_orders_give_the_same_bits(tmp_path):
    network = Network.of(constant_sites([1e16, 1, -1e16], rows=[1, 1, 1]), tmp_path)
    results = set()
    for order in itertools.permutations("abc"):
        network.order = lambda arrived, order=order: sorted(arrived, key=lambda item: order.index(item[0]))
        network.links = {site: object() for site in order}
        results.add(fk.run(network.problem(), Mean(), rounds=1, **QUIET).params.item())
    assert results == {(1e16 * (1 / 3) + 1 / 3) - 1e16 * (1 / 3)}


def test_training_with_a_quorum_goes_on_without_a_silent_site_and_reports_it(network):
    problem = network.problem(quorum=2)
    silence(network, "c")
    result = fk.run(problem, Mean(), rounds=1, **QUIET)
    assert result.params.item() == pytest.approx(1.75, abs=1e-15)
    assert result.history["absent"].iloc[-1] == 1
    assert problem.sites.absences == [(1, "c", f"no reply in {TIMEOUT} s")]
    assert network.now == TIMEOUT


def test_without_a_quorum_a_run_waits_for_a_silent_site_then_stops_and_names_it(network):
    problem = network.problem()
    silence(network, "c")
    with pytest.raises(Absent, match="site c: no reply in 60 s") as stopped:
        fk.run(problem, Mean(), rounds=1, **QUIET)
    assert (list(stopped.value.causes), network.now) == (["c"], TIMEOUT)


@pytest.mark.parametrize("silent", ["bc", "abc"])
def test_a_round_below_the_quorum_ends_the_run(network, silent):
    problem = network.problem(quorum=2)
    silence(network, *silent)
    with pytest.raises(Absent, match="the quorum is 2"):
        fk.run(problem, Mean(), rounds=1, **QUIET)


def test_a_method_that_needs_every_site_takes_no_quorum(tmp_path):
    with pytest.raises(fk.InputError, match="Newton"):
        fk.run(Network.of(logistic_sites(), tmp_path).problem(quorum=2), fk.Newton())


def test_a_site_that_replies_and_leaves_does_not_close_the_round(network):
    problem = network.problem(quorum=1)

    def fault(site, request, reply):
        network.links.pop("a", None)
        return [reply] if site == "a" or network.now > 0 else []

    network.fault = fault
    assert fk.run(problem, Mean(), rounds=1, **QUIET).params.item() == pytest.approx(2.5)


def test_a_site_that_stays_away_is_waited_for_only_once(network):
    problem = network.problem(quorum=2)
    del network.links["c"]
    fk.run(problem, Mean(), rounds=10, **QUIET)
    assert network.now == TIMEOUT
    assert {cause for _, _, cause in problem.sites.absences} == {"not connected"}


def test_a_repeated_and_a_stale_reply_are_not_averaged_in(network):
    problem, stale = network.problem(), {}

    def fault(site, request, reply):
        if site not in stale:
            stale[site] = altered(reply, lambda told: told._replace(value=told.value * 0 + 100))
            return [reply]
        return [stale[site], reply, reply] if site == "b" else [reply]

    network.fault = fault
    assert fk.run(problem, Mean(), rounds=2, **QUIET).params.item() == pytest.approx(2.5, abs=1e-15)


def test_a_reply_that_came_too_late_changes_nothing_and_the_next_is_accepted(network):
    problem, late = network.problem(quorum=2), []
    second = problem.sites.session.number + 2

    def fault(site, request, reply):
        if site == "c" and request.number == second:
            late.append(reply)
            return []
        return [*late, reply] if site == "c" else [reply]

    network.fault = fault
    result = fk.run(problem, Mean(), rounds=3, **QUIET)
    assert result.history["counted"].tolist()[1:] == [111, 22, 332]
    assert result.params.item() == pytest.approx(2.5)


def test_a_discarded_exchange_leaves_the_sites_memory_as_it_was(network):
    result = fk.run(network.problem(), Mean(discard_in_round=2), rounds=4, **QUIET)
    assert result.history["counted"].tolist()[1:] == [111, 222, 222, 333]


def test_an_absent_and_restarted_site_returns_with_its_control(tmp_path):
    network = Network.of(constant_sites([1, 2, 3], rows=[10, 30, 60]), tmp_path)
    problem, method = network.problem(quorum=2), OpenScaffold(step=0.125, local_steps=2)
    engine = connect(problem, method)
    state = method.start(engine, problem.start)
    for round_ in range(1, 6):
        silence(network, *("c" if 2 <= round_ <= 4 else ""))
        engine.begin(round_)
        state, observed = method.round(engine, state)
        assert state.control.tree.item() == pytest.approx(2.5)
        network.restart("c")
    # With c = 2.5 and its own control of 3, it moves exactly as the others do.
    assert observed["disagreement"] == pytest.approx(0, abs=1e-15)
    assert state.model.tree.item() == pytest.approx(-5 * 2 * 0.125 * 2.5)
    assert engine.exchange(method.client_shows).each.ravel() == pytest.approx([1, 2, 3])
    assert connect(problem, method).exchange(method.client_shows).each.ravel().tolist() == [0, 0, 0]


@given(
    st.sampled_from(["path", "lagged", "fresh"]),
    st.lists(st.sets(st.sampled_from("abc"), max_size=2), min_size=4, max_size=4),
)
def test_the_servers_control_stays_the_mean_of_all_sites_controls(tmp_path_factory, controls, absences):
    network = Network.of(logistic_sites(), tmp_path_factory.mktemp("sites"))
    problem, method = network.problem(quorum=1), OpenScaffold(step=0.2, local_steps=2, controls=controls)
    engine = connect(problem, method)
    state = method.start(engine, problem.start)
    for round_, absent in enumerate(absences, 1):
        silence(network, *absent)
        engine.begin(round_)
        state, _ = method.round(engine, state)
    silence(network)
    engine.begin(0)
    each = engine.exchange(method.client_shows).each
    np.testing.assert_allclose(state.control.tree, problem.weights @ each, atol=1e-14)


@given(st.integers(0, 2**32))
def test_a_network_that_loses_repeats_and_reorders_changes_no_bit(tmp_path_factory, seed):
    rng, method = random.Random(seed), fk.Scaffold(step=0.2, local_steps=2, batch_size=16)
    network = Network.of(logistic_sites(), tmp_path_factory.mktemp("sites"))
    requests, replies, lost = [], [], set()

    def fault(site, request, reply):
        requests.append((site, request.pack()))
        replies.append((site, reply))
        old_site, old_request = rng.choice(requests)
        network.on_the_way += [(old_site, network.nodes[old_site].answer(old_request)), rng.choice(replies)]
        if rng.random() < 0.3:
            network.restart(site)
        if rng.random() < 0.3 and (site, request.number) not in lost:
            lost.add((site, request.number))
            return [reply[: rng.randrange(20)]]
        return [reply] * rng.choice([1, 2])

    network.fault, network.order = fault, lambda arrived: rng.sample(arrived, len(arrived))
    there = fk.run(network.problem(), method, rounds=4, **QUIET)
    here = fk.run(logistic_sites(), method, rounds=4, engine="eager", **QUIET)
    assert (there.params.tobytes(), there.ledger) == (here.params.tobytes(), here.ledger)


DAMAGE = {
    "noise": lambda reply: b"\xff" * 40,
    "a cut body": lambda reply: reply[:-9],
    "a vector that would broadcast": lambda reply: altered(
        reply, lambda told: told._replace(value=told.value.map(lambda leaf: leaf[0]))
    ),
    "a missing field": lambda reply: altered(reply, lambda told: told._replace(value=None)),
    "text": lambda reply: altered(reply, lambda told: told._replace(value="100")),
    "another kind of reply": lambda reply: altered(reply, lambda told: [1, 2]),
    "two values for one site": lambda reply: altered(
        reply, lambda told: told._replace(counts=np.zeros(2, int))
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_malformed_reply_is_named_and_never_averaged_in(network, damage):
    exact, training = network.problem(), network.problem(quorum=2)
    network.fault = lambda site, request, reply: [DAMAGE[damage](reply) if site == "c" else reply]
    with pytest.raises(Absent, match=r"^site c: its reply was malformed\nThe result"):
        fk.run(exact, Mean(), rounds=1, **QUIET)
    assert fk.run(training, Mean(), rounds=1, **QUIET).params.item() == pytest.approx(1.75)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("quorum", [None, 2])
def test_a_reply_that_is_not_finite_ends_the_run_with_the_last_finite_model(network, value, quorum):
    problem = network.problem(quorum)
    second = problem.sites.session.number + 2

    def fault(site, request, reply):
        spoil = site == "b" and request.number == second
        return [altered(reply, lambda told: told._replace(value=told.value + value)) if spoil else reply]

    network.fault = fault
    result = fk.run(problem, Mean(), rounds=3, **QUIET)
    assert (result.status, result.params.item()) == ("diverged", pytest.approx(2.5))
    assert "round 2: site b" in result.message


def test_a_file_that_changes_in_mid_run_is_noticed_even_with_a_quorum(network, tmp_path):
    def edit(row, params):
        (tmp_path / "b.data").write_text("b" if row["round"] == 1 else "B")

    with pytest.raises(Absent, match="site b: its data changed in mid-run"):
        fk.run(network.problem(quorum=2), Mean(), rounds=3, callback=edit, **QUIET)
    assert fk.run(network.problem(), Mean(), rounds=1).status == "budget"


def test_versions_that_do_not_match_are_named(network):
    def fault(site, request, reply):
        return [replace(Envelope.unpack(reply), version="0.0.9").pack() if site == "b" else reply]

    network.fault = fault
    with pytest.raises(Absent, match=f"site b: it runs fedkeel 0.0.9\nThis is fedkeel {fk.__version__}"):
        network.connect()
    reply = Envelope.unpack(network.nodes["a"].answer(Envelope("s", 1, "hello", version="7.0").pack()))
    assert reply.reasons == (f"it runs fedkeel {fk.__version__}, not 7.0",)


def test_an_excluded_site_is_never_contacted_and_a_misspelt_one_is_an_error(network, tmp_path):
    assert network.connect(exclude=["b"]).names == ["a", "c"]
    assert "request" not in (tmp_path / "b" / "site.log").read_text()
    with pytest.raises(fk.InputError, match="no site z to exclude"):
        network.connect(exclude=["z"])


def test_memory_and_disk_do_not_grow_with_the_rounds(tmp_path):
    size = 100_000  # a model of 0.8 MB
    rng = np.random.default_rng(0)
    problem = fk.glm({name: (rng.normal(size=(1, size)) / 1e3, [1.0]) for name in "abcde"}, family="gaussian")
    network, held = Network.of(problem, tmp_path), {}

    def vary_and_measure(row, params):
        network.links = dict.fromkeys(
            rng.choice(list("abcde"), rng.choice([1, 1, 1, 2]), replace=False).tolist(), 0
        )
        if row["round"] in (20, 200):
            gc.collect()
            on_disk = sum(path.stat().st_size for path in tmp_path.glob("*/memory/*/*"))
            held[row["round"]] = tracemalloc.get_traced_memory()[0], on_disk

    tracemalloc.start()
    try:
        method = fk.Scaffold(step=0.1, local_steps=1)
        fk.run(network.problem(quorum=1), method, rounds=200, callback=vary_and_measure, **QUIET)
    finally:
        tracemalloc.stop()
    assert held[200][0] - held[20][0] < 3 * 8 * size
    assert held[200][1] <= 5 * 2 * 8.01 * size
