"""Masked words add up to the plain sum, whatever the numbers."""

import functools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.privacy import counts, roster
from fedkeel.privacy.limits import Limits, Refusal
from fedkeel.privacy.masks import Keys
from fedkeel.privacy.shares import Flaw, Garbled, Share, from_share, to_share


def met(count):
    keys = [Keys(f"site {number:03d}") for number in range(count)]
    members = {}
    for each in keys:
        identity = Ed25519PrivateKey.generate()
        public = identity.public_key().public_bytes_raw().hex()
        members[each.name] = roster.Member(each.name, (), public, each.public, Limits()).signed(identity)
    for each in keys:
        each.members = members
    return keys


def masked(replies, steps=None, flaws=None):
    keys, flaws = met(len(replies)), flaws or [None] * len(replies)
    return [
        each.masked(to_share(reply, steps=steps, flaw=flaw), each.members, 1, b"request")
        for each, reply, flaw in zip(keys, replies, flaws, strict=True)
    ]


def summed(replies, steps=None, flaws=None):
    return from_share(functools.reduce(Share.plus, masked(replies, steps, flaws)), steps or ())


@given(st.lists(st.floats(-1e30, 1e30).filter(lambda x: x == 0 or abs(x) > 1e-20), min_size=3, max_size=6))
def test_a_sum_of_floats_is_the_exact_sum_to_the_last_bit_or_the_next(values):
    exact = float(sum(map(Fraction, values)))
    assert summed(values).value == pytest.approx(exact, rel=2.3e-16, abs=0)


def test_nothing_cancels_between_large_and_small_parts():
    assert summed([1e16, 1.0, -1e16]).value == 1


@given(st.lists(st.floats(-1e150, 1e150).filter(lambda x: x == 0 or abs(x) > 1e-150), min_size=3, max_size=3))
def test_fractions_add_exactly(values):
    squares = [Fraction(value) ** 2 for value in values]
    assert summed(squares).value == sum(squares)


def test_whole_numbers_stay_whole_unless_a_site_sends_a_fraction():
    total = summed([(1, 0, np.array([1, 2])), (2, 0.5, np.array([3, 4])), (3, 0, np.array([0, -9]))]).value
    assert (total[0], total[1], total[2].tolist()) == (6, 0.5, [4, -3])
    assert (total[0].dtype.kind, total[2].dtype.kind) == ("i", "i")


KEYS = st.one_of(st.text(max_size=90), st.tuples(st.text(max_size=5), st.integers(), st.none()))


@given(st.lists(st.dictionaries(KEYS, st.integers(1, 10**8), max_size=4), min_size=3, max_size=3))
def test_counts_add_by_key(parts):
    tables = (counts.to_table(Counter(part), 1024) for part in parts)
    assert counts.from_table(sum(tables)) == sum(map(Counter, parts), Counter())


def test_the_sum_of_counts_does_not_show_how_they_were_shared_out():
    whole = counts.to_table(Counter(a=3, b=1), 256)
    assert np.array_equal(whole, counts.to_table(Counter(a=1), 256) + counts.to_table(Counter(a=2, b=1), 256))


def test_too_many_keys_are_noticed():
    with pytest.raises(counts.Overfull):
        counts.from_table(counts.to_table(Counter(range(400)), 256))


@pytest.mark.parametrize("sites", [3, 40])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_a_model_costs_four_bytes_a_value_and_keeps_six_digits(sites, scale):
    models = list((scale * np.random.default_rng(0).normal(size=(sites, 5000))).astype(np.float32))
    first = summed(models, steps=[])
    assert first.value is None
    assert masked(models, first.steps)[0].words[-1].nbytes == 4 * 5000
    total, exact = summed(models, first.steps).value, np.sum(models, axis=0, dtype=float)
    assert total.dtype == np.float32
    assert np.abs(total - exact).max() <= 1e-6 * np.abs(exact).max()


@pytest.mark.parametrize("factor", [1e-6, 100, 1e6])
def test_a_step_that_no_longer_suits_gives_no_value(factor):
    models = list(np.random.default_rng(0).normal(size=(3, 100)).astype(np.float32))
    assert summed([factor * model for model in models], summed(models, steps=[]).steps).value is None


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e60])
def test_a_site_that_cannot_reply_spoils_the_sum_so_that_the_others_do_not_show(bad):
    shares = masked([np.ones(4), np.ones(4), np.full(4, bad)])
    total = functools.reduce(Share.plus, shares)
    assert from_share(total).flaw is Flaw.NOT_FINITE
    unflagged = total._replace(words=[0 * total.words[0], *total.words[1:]])
    assert np.abs(from_share(unflagged).value - 2).min() > 1e6


def test_any_but_the_whole_set_of_shares_is_noise():
    a, b, _ = masked([np.zeros(2000)] * 3)
    for part in (a, a.plus(b)):
        assert np.unpackbits(part.words[1].view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)
        with pytest.raises(Garbled):
            from_share(part)


def test_a_number_masks_once():
    keys = met(3)[0]
    keys.masked(to_share(1.0), keys.members, 5, b"")
    with pytest.raises(Refusal, match="twice"):
        keys.masked(to_share(2.0), keys.members, 5, b"")


@given(st.integers(3, 80))
def test_neighbours_are_mutual_and_groups_have_three_sites_or_more(count):
    names = [str(number) for number in range(count)]
    near = {name: roster.neighbours(name, names) for name in names}
    assert all(name in near[other] for name in names for other in near[name])
    assert {len(others) for others in near.values()} == {min(count - 1, 32)}
    groups = roster.groups([roster.Member(name, (), "", "", Limits()) for name in names])
    assert sorted(name for group in groups for name in group) == sorted(names)
    assert 3 <= min(map(len, groups)) <= max(map(len, groups)) <= 5
