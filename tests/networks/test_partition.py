import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.problems.partition import label_counts

LABELS = np.arange(20_000) % 10


@settings(max_examples=150)
@given(
    labels=st.lists(st.integers(0, 4), min_size=2, max_size=60),
    share=st.floats(0, 1),
    by=st.sampled_from(["iid", "dirichlet", "shards", "quantity"]),
    alpha=st.sampled_from([1e-4, 0.1, 50]),
)
def test_every_row_goes_to_one_client_and_none_is_empty(labels, share, by, alpha):
    clients = max(1, int(share * len(labels) / (2 if by == "shards" else 1)))
    parts = fk.partition(labels, clients, by=by, alpha=alpha)
    assert len(parts) == clients
    assert all(len(part) for part in parts)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_shares_have_the_distribution_s_variance(alpha):
    labels, clients = np.arange(200_000) % 200, 10
    shares = label_counts(labels, fk.partition(labels, clients, alpha=alpha)).to_numpy() / 1000
    variance = (1 / clients) * (1 - 1 / clients) / (clients * alpha + 1)
    assert shares.var() == pytest.approx(variance, rel=0.2)


def test_shards_give_equal_clients_at_most_two_labels():
    counts = label_counts(LABELS, fk.partition(LABELS, 20, by="shards"))
    assert set(counts.sum(axis=1)) == {1000}
    assert (counts > 0).sum(axis=1).max() == 2


def test_quantity_skews_sizes_and_iid_does_not_and_neither_skews_labels():
    for by, uneven in [("quantity", True), ("iid", False)]:
        counts = label_counts(LABELS, fk.partition(LABELS, 5, by=by, alpha=1))
        sizes = counts.sum(axis=1)
        assert (sizes.max() > sizes.min() + 1) == uneven
        np.testing.assert_allclose(counts.loc[sizes.idxmax()] / sizes.max(), 0.1, atol=0.02)


def test_one_seed_gives_one_split_whatever_the_labels_are_called():
    names = np.array(list("abcdefghij"))[LABELS]
    first, again, other = (
        fk.partition(y, 4, seed=seed) for y, seed in [(LABELS, 1), (names, 1), (LABELS, 2)]
    )
    assert all(map(np.array_equal, first, again))
    assert not np.array_equal(first[0], other[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], 3), "at least 3 rows"),
        ((np.eye(4), 2), "one label per row"),
        (([0, np.nan, 1], 2), "row 1 is missing"),
        ((["a", None], 2), "none missing"),
        (([0, 1], 2, "random"), "by must be"),
        (([0, 1], 2, "dirichlet", 0), "alpha"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(arguments, message):
    with pytest.raises(fk.InputError, match=message):
        fk.partition(*arguments)


def test_synthetic_has_the_published_shapes_and_variances():
    train, test = fk.synthetic(1, 1)
    assert len(train) == len(test) == 30
    for (features, labels), (_, held) in zip(train, test, strict=True):
        rows = len(labels) + len(held)
        assert rows >= 50
        assert features.shape == (int(0.9 * rows), 60)
    centred = np.concatenate([features - features.mean(axis=0) for features, _ in train])
    np.testing.assert_allclose(centred.var(axis=0), np.arange(1, 61) ** -1.2, rtol=0.1)


@pytest.mark.parametrize(
    ("keywords", "spread"), [({"beta": 3}, 3), ({"beta": 0}, 60**-0.5), ({"iid": True}, 0)]
)
def test_beta_is_the_standard_deviation_of_the_clients_centres(keywords, spread):
    train, _ = fk.synthetic(clients=200, **keywords)
    assert np.std([features.mean() for features, _ in train]) == pytest.approx(spread, rel=0.15, abs=0.01)
