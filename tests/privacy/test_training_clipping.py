"""Clipped sums against one plain backward pass for each row, and their sensitivity to any one row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fedkeel as fk
from fedkeel.engines.private import bounded_sum
from fedkeel.methods.private import LEAST_CLIP, MOST_CLIP, Query
from fedkeel.privacy.accounting import Mechanism
from fedkeel.privacy.budget import Charge, Plan
from fedkeel.privacy.sampled import GRID, SeededDraws, sensitivity
from fedkeel.problems import jax_clipping
from fedkeel.problems.row_gradients import row_gradients

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

ROWS = 12
EVERY_ROW = Charge(Plan("", 1e-5, (Mechanism(1.0),)))


class Text(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.words, self.out = nn.Embedding(40, 8, padding_idx=0), nn.Linear(8, 40)
        self.layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0, batch_first=True)
        if tied:
            self.out.weight = self.words.weight

    def forward(self, x):
        return self.out(self.layer(self.words(x)).mean(1))


class Twice(nn.Module):
    """One layer is used twice, another's weight is also read directly, and a third is not used."""

    def __init__(self):
        super().__init__()
        self.cell, self.out, self.idle = nn.Linear(20, 20), nn.Linear(20, 3), nn.Linear(2, 2)

    def forward(self, x):
        return self.out(self.cell(self.cell(x).relu_())) * self.out.weight.sum()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Branching(nn.Linear):
    def forward(self, x):
        return torch.stack([F.linear(row if row[0] > 0 else -2 * row, self.weight, self.bias) for row in x])


def convolutions():
    first, grouped = nn.Conv2d(2, 4, (3, 2), 2, (1, 0), (1, 2)), nn.Conv2d(4, 4, 3, padding="same", groups=2)
    last = nn.Conv2d(4, 30, 3, bias=False)
    return nn.Sequential(first, nn.GroupNorm(2, 4), grouped, nn.MaxPool2d(2, 1), last, nn.Flatten())


MODULES = {
    "dense": (lambda: nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 3)), (20,)),
    "convolutions": (convolutions, (2, 9, 9)),
    "signal": (lambda: nn.Sequential(nn.Conv1d(2, 3, 3, 2, 2, padding_mode="reflect"), nn.Flatten()), (2, 9)),
    "text": (lambda: Text(False), (5,)),
    "tied text": (lambda: Text(True), (5,)),
    "twice": (Twice, (20,)),
    "recurrent": (Recurrent, (5, 4)),
    "branching": (lambda: Branching(20, 3), (20,)),
}


def jax_loss(params, batch):
    x, y = batch
    hidden = jnp.tanh(x @ params["first"].T + params["bias"])
    hidden = jnp.einsum("rtj,jab->rab", hidden.reshape(len(x), 2, 15), params["second"]).reshape(len(x), -1)
    scores = (hidden @ params["shared"]) @ params["shared"].T @ params["last"]
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), y[:, None], 1).mean()


@functools.cache
def built(name):
    """The problem, and each row's gradient by plain differentiation."""
    generator = np.random.default_rng(0)
    y = generator.integers(3, size=ROWS)
    if name == "jax":
        shapes = {"first": (30, 20), "bias": (30,), "second": (15, 2, 6), "shared": (12, 5), "last": (12, 3)}
        params = {key: generator.normal(0, 0.3, shape).astype("f4") for key, shape in shapes.items()}
        x, gradient = generator.normal(size=(ROWS, 20)).astype("f4"), jax.jit(jax.grad(jax_loss))
        each = [fk.Vector.of(gradient(params, (x[[row]], y[[row]]))).flat() for row in range(ROWS)]
        return fk.Problem(jax_loss, [(x, y)], params), np.array(each)
    torch.manual_seed(0)
    make, shape = MODULES[name]
    x = torch.randint(6, (ROWS, *shape)) if "text" in name else torch.randn(ROWS, *shape)
    module, y = make(), torch.tensor(y)
    parameters = [value for _, value in sorted(module.named_parameters())]
    losses = (F.cross_entropy(module(x[[row]]), y[[row]]) for row in range(ROWS))
    each = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses]
    flat = np.array([np.concatenate([leaf.ravel() for leaf in row]) for row in each])
    return fk.from_torch(module, F.cross_entropy, [(x, y)], compile=False), flat


@pytest.mark.parametrize("name", [*MODULES, "jax"])
def test_the_sum_is_that_of_each_rows_own_clipped_gradient(name, caplog):
    problem, each = built(name)
    lengths = np.linalg.norm(each, axis=1)
    clip = float(np.median(lengths))
    parts = list(
        row_gradients(problem).clipped(problem.start, [(problem.clients[0], np.arange(ROWS))], clip, 0)
    )
    np.testing.assert_allclose(np.concatenate([part.lengths for part in parts]), lengths, rtol=1e-3)
    total = sum(np.concatenate([leaf.ravel() for leaf in part.sums]) for part in parts)
    np.testing.assert_allclose(total, 1 / np.maximum(lengths, clip) @ each, atol=5e-4)
    assert not caplog.records
    assert len(parts) == (ROWS if name in ("branching", "recurrent") else 1)


def test_a_dense_module_that_is_compiled_has_the_same_sums():
    plain, _ = built("dense")
    compiled = fk.from_torch(plain.network.module, F.cross_entropy, plain.clients)
    assert isinstance(row_gradients(compiled), jax_clipping.JaxRowGradients)
    query = Query(plain.start.flat(), 3.0, EVERY_ROW)
    np.testing.assert_allclose(
        *(bounded_sum([p], query, SeededDraws(0)) for p in (plain, compiled)), atol=1e-5
    )


def test_only_the_weights_that_need_it_have_a_gradient_for_each_row():
    problem, _ = built("twice")
    layout = row_gradients(problem)._layout(problem.clients[0])
    assert [problem.network.names[place] for place in layout.copied] == ["out.bias", "out.weight"]
    problem, _ = built("jax")
    _, products = jax_clipping._program(problem.objective, problem.start, problem.clients[0])
    ghosts = [name for name, product in zip(problem.start.tree, products, strict=True) if product]
    assert ghosts == ["first", "last", "second"]


EXTREMES = [0.0, 1.0, 1e-30, 1e-22, 1e10, 1e18, -3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", ["dense", "convolutions", "tied text", "text", "branching", "jax"])
@settings(max_examples=30)
@example(values=[0.0], whole=41, place=0, clip=LEAST_CLIP, scale=1e3)
@given(
    values=st.lists(st.sampled_from(EXTREMES) | st.floats(width=32), min_size=1, max_size=3),
    whole=st.sampled_from([0, 1, 2, 41, -100, 10**6]),
    place=st.integers(0, ROWS),
    clip=st.sampled_from([LEAST_CLIP, 0.01, 1.0, MOST_CLIP]),
    scale=st.sampled_from([1.0, 1.0, 0.0, 1e-12, 1e3, 1e12]),
)
def test_no_row_moves_the_sums_by_more_than_their_sensitivity(name, values, whole, place, clip, scale):
    """The analyst chooses the model and the clip, so those are extreme too."""
    problem, _ = built(name)
    x, y = problem.clients[0]
    row = np.resize(values if x.dtype.kind == "f" else [whole, 1], x.shape[1:])
    more = np.insert(x, place, row, axis=0), np.insert(y, place, whole)
    query = Query(problem.start.flat() * np.float32(scale), clip, EVERY_ROW)
    neighbours = problem, problem.replaced(clients=[more], rows=np.array([ROWS + 1]))
    with np.errstate(all="ignore"):
        without, with_row = (
            np.rint(bounded_sum([each], query, SeededDraws(0)) / GRID) for each in neighbours
        )
    assert np.linalg.norm(with_row - without) * GRID <= sensitivity(len(without))


def test_a_layer_that_mixes_rows_unseen_still_sees_one_row_at_a_time():
    class Copying(nn.Linear):
        def forward(self, x):  # an extreme row would turn the whole batch round
            return super().forward(x * torch.where(x.max() > 100, -1, 1))

    x, y = built("dense")[0].clients[0]
    problem = fk.from_torch(Copying(20, 3), F.cross_entropy, [(x, y)], compile=False)
    more = problem.replaced(clients=[(np.r_[x, x[:1] * 1e4], np.r_[y, 0])], rows=np.array([ROWS + 1]))
    query = Query(problem.start.flat(), 0.01, EVERY_ROW)
    without, with_row = (bounded_sum([each], query, SeededDraws(0)) for each in (problem, more))
    assert np.linalg.norm(with_row - without) <= 1.0001


def test_a_dataset_gives_the_sums_of_its_arrays_without_the_item_that_cannot_be_read(caplog):
    x, y = built("dense")[0].clients[0]

    class Items(torch.utils.data.Dataset):
        broken = False

        def __len__(self):
            return ROWS

        def __getitem__(self, row):
            if self.broken and row == ROWS - 1:
                raise OSError("truncated image")
            return torch.tensor(x[row]), int(y[row])

    module, items = nn.Linear(20, 3), Items()
    lazy, held = (
        fk.from_torch(module, F.cross_entropy, [rows], compile=False) for rows in (items, (x[:-1], y[:-1]))
    )
    items.broken, query = True, Query(held.start.flat(), 1.0, EVERY_ROW)
    ours, expected = (bounded_sum([each], query, SeededDraws(0)) for each in (lazy, held))
    np.testing.assert_allclose(ours, expected, atol=1e-6)
    assert "truncated image" in caplog.text
