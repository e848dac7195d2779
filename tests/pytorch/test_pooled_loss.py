"""The pooled loss is the user's own loss on all rows at once, whatever it divides by."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedkeel as fk
from fedkeel.deploy.training import OwnModel

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

WEIGHT = torch.tensor([1.0, 5.0, 0.5]).double()
LABELS = [[1] * 4 + [0] * 30 + [2] * 6, [1] * 12 + [0] * 3 + [2] * 2, [1] * 5]


def clients(ignored=None):
    rng = np.random.default_rng(0)
    pairs = [(torch.tensor(rng.normal(size=(len(y), 2))), torch.tensor(y)) for y in LABELS]
    if ignored is not None:
        pairs[0][1][10:30] = ignored
    return pairs


def by_row(out, y):
    return F.cross_entropy(out, y.clamp(min=0), reduction="none")


LOSSES = {
    "class weights": (nn.CrossEntropyLoss(WEIGHT), None),
    "smoothed": (lambda out, y: F.cross_entropy(out, y, WEIGHT, label_smoothing=0.2), None),
    "ignored": (nn.CrossEntropyLoss(), -100),
    "ignore_index": (lambda out, y: 2 * F.nll_loss(out.log_softmax(1), y, ignore_index=2), None),
    "masked in the loss": (lambda out, y: F.cross_entropy(out, y.masked_fill(y == 0, -100)), None),
    "by hand": (lambda out, y: (WEIGHT[y] * by_row(out, y)).sum() / WEIGHT[y].sum(), None),
    "by their mean": (lambda out, y: (WEIGHT[y] * by_row(out, y)).mean() / WEIGHT[y].mean(), None),
    "normalised": (lambda out, y: by_row(out, y) @ F.normalize(WEIGHT[y], p=1, dim=0), None),
    "by a power": (lambda out, y: (WEIGHT[y] * by_row(out, y)).sum() * WEIGHT[y].sum() ** -1, None),
    "with a floor": (lambda out, y: ((y >= 0) * by_row(out, y)).sum() / (y >= 0).sum().clamp(min=1), -1),
    "by a Python number": (
        lambda out, y: ((y >= 0) * by_row(out, y)).sum() / max(int((y >= 0).sum()), 1),
        -1,
    ),
    "selected": (lambda out, y: by_row(out, y)[y >= 0].mean(), -1),
    "selected squares": (lambda out, y: F.mse_loss(out[y >= 0, 0], y[y >= 0].double()), -1),
    "weights over rows": (lambda out, y: (WEIGHT[y] * by_row(out, y)).mean(), None),
    "pos_weight": (
        lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).double(), pos_weight=WEIGHT),
        None,
    ),
}


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def linear():
    torch.manual_seed(0)
    return nn.Linear(2, 3).double()


def pooled(module, loss, pairs):
    value = loss(module(torch.cat([x for x, _ in pairs])), torch.cat([y for _, y in pairs]))
    return value.item(), torch.autograd.grad(value, module.weight)[0].numpy()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_a_step_are_those_of_the_pooled_rows(name, lazy):
    (loss, ignored), module = LOSSES[name], linear()
    pairs = clients(ignored)
    given = [Rows(*pair) for pair in pairs] if lazy else pairs
    problem = fk.from_torch(module, loss, given, compile=False)
    result = fk.run(problem, fk.FedAvg(step=1.0), 1, test=given[::-1])
    value, gradient = pooled(module, loss, pairs)
    assert result.history.loc[0, ["loss", "test_loss"]].tolist() == pytest.approx([value, value], rel=1e-10)
    np.testing.assert_allclose(module.weight.detach() - result.module.weight.detach(), gradient, rtol=1e-9)
    alone = [fk.from_torch(module, loss, [client], compile=False).sizes[0] for client in given]
    np.testing.assert_allclose(alone / np.sum(alone), problem.weights)  # as real sites find them


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", ["class weights", "ignored"])
def test_minibatch_gradients_add_up_to_the_pooled_one(name, compile):
    (loss, ignored), module = LOSSES[name], linear()
    pairs = [(x[: len(y) // 4 * 4], y[: len(y) // 4 * 4]) for x, y in clients(ignored)]
    problem = fk.from_torch(module, loss, pairs, compile=compile)
    assert (problem.in_loop(2) is not None) == compile
    result = fk.run(problem, fk.FedAvg(step=1e-8, local_steps=40, batch_size=2), 1)  # whole epochs everywhere
    moved = (module.weight - result.module.weight).detach() / 40e-8
    np.testing.assert_allclose(moved, pooled(module, loss, pairs)[1], rtol=1e-4)


def test_sequences_weigh_by_their_tokens_when_the_module_holds_the_loss():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 3)

        def forward(self, tokens, labels):
            return {"loss": F.cross_entropy(self.table(tokens).transpose(1, 2), labels)}

    torch.manual_seed(0)
    tokens, labels = torch.randint(5, (12, 6)), torch.randint(3, (12, 6))
    labels[:4, 1:] = -100
    given = [((tokens[rows], labels[rows]), labels[rows]) for rows in (slice(5), slice(5, None))]
    assert fk.from_torch(Tagger(), lambda out, _: out["loss"], given).sizes.tolist() == [10, 42]


def jax_rows(w, batch):
    return optax.softmax_cross_entropy_with_integer_labels(batch[0] @ w, jnp.maximum(batch[1], 0))


def class_weights(batch):
    return jnp.asarray(WEIGHT.numpy())[batch[1]]


JAX_LOSSES = {
    "average": lambda w, b: jnp.average(jax_rows(w, b), weights=class_weights(b)) + 0.1 * (w**2).sum(),
    "where": lambda w, b: jnp.mean(jax_rows(w, b), where=b[1] != 0),
    "floor": lambda w, b: (jax_rows(w, b) * (b[1] > 0)).sum() / jnp.maximum((b[1] > 0).sum(), 1),
    "with a key": lambda w, b, key=None: (class_weights(b) / class_weights(b).sum()) @ jax_rows(w, b),
}


@pytest.mark.parametrize("name", JAX_LOSSES)
def test_a_jax_loss_is_pooled_alike_in_whole_and_minibatch_steps(name):
    loss, start = JAX_LOSSES[name], np.arange(6.0).reshape(2, 3) / 10
    pairs = [(x.numpy()[: len(y) // 4 * 4], y.numpy()[: len(y) // 4 * 4]) for x, y in clients()]
    with jax.enable_x64():
        value, gradient = jax.value_and_grad(loss)(
            start, tuple(map(np.concatenate, zip(*pairs, strict=True)))
        )
    problem = fk.Problem(loss, pairs, start)
    for steps, batch_size in [(1, None), (40, 2)]:
        result = fk.run(problem, fk.FedAvg(step=1e-8, local_steps=steps, batch_size=batch_size), 1)
        assert result.history.loss[0] == pytest.approx(float(value), rel=1e-10)
        np.testing.assert_allclose((start - result.params) / (steps * 1e-8), gradient, rtol=1e-4)


def test_class_weights_give_the_pooled_log_odds():
    labels = [torch.tensor([1] * 10 + [0] * 90), torch.tensor([1] * 15 + [0] * 10)]
    pairs = [(torch.zeros(len(y), 1).double(), y) for y in labels]
    problem = fk.from_torch(nn.Linear(1, 2).double(), nn.CrossEntropyLoss(WEIGHT[:2]), pairs)
    bias = fk.run(problem, fk.LBFGS()).params["bias"]
    assert bias[1] - bias[0] == pytest.approx(np.log(5 * 25 / 100), abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (nn.CrossEntropyLoss(reduction="sum"), "is a sum over its rows"),
        (lambda out, y: by_row(out, y).mean() + (out**2).sum() / 32, "is a sum over its rows"),
        (lambda out, y: by_row(out + 0.1 * torch.randn_like(out), y).sum(), "is a sum over its rows"),
        (lambda out, y: F.cross_entropy(out, y, WEIGHT) + (out**2).mean(), "only a part of itself"),
        (lambda out, y: by_row(out, y) @ WEIGHT[y].log().softmax(0), "cannot be read"),
    ],
)
def test_a_loss_that_no_weights_would_pool_is_refused_unless_weights_are_given(loss, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.from_torch(linear(), loss, clients())
    assert fk.from_torch(linear(), loss, clients(), [1, 1, 2]).weights.tolist() == [0.25, 0.25, 0.5]


def test_an_epsilon_in_the_divisor_and_a_dice_loss_are_not_refused():
    def floored(out, y):
        return (WEIGHT[y] * by_row(out, y)).sum() / (WEIGHT[y].sum() + 1e-8)

    def dice(out, y):
        return 1 - 2 * (out[:, 0].sigmoid() * y).sum() / (out[:, 0].sigmoid() + y).sum()

    assert fk.from_torch(linear(), floored, clients()).sizes.tolist() == pytest.approx([53, 64, 25])
    assert fk.from_torch(linear(), dice, clients()).sizes.tolist() == [40, 17, 5]


def test_a_jax_loss_whose_divisor_cannot_be_read_is_refused():
    pairs, start = [(x.numpy(), y.numpy()) for x, y in clients()], np.zeros((2, 3))
    with pytest.raises(fk.InputError, match="cannot be read"):
        fk.Problem(lambda w, b: jax_rows(w, b) @ jnp.exp(jax.nn.log_softmax(1.0 * b[1])), pairs, start)


def test_a_summed_jax_loss_is_refused():
    pairs = [(x.numpy(), y.numpy()) for x, y in clients()]
    with pytest.raises(fk.InputError, match="is a sum over its rows"):
        fk.Problem(lambda w, b: jax_rows(w, b).sum() + (w**2).sum(), pairs, np.zeros((2, 3)))


def test_a_client_with_no_row_that_counts_is_named():
    with pytest.raises(fk.InputError, match="ignores every row of client 2"):
        fk.from_torch(linear(), nn.CrossEntropyLoss(ignore_index=1), clients())


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(), lambda out, y: (out[:, 0] - y).square().mean().sqrt()],
    ids=["mean", "root"],
)
def test_evaluation_forwards_a_few_batches_at_a_time_and_gives_the_same_loss(loss, lazy):
    module, seen = linear(), []
    pair = torch.randn(300, 2).double(), torch.where(torch.arange(300) % 3 == 0, -100, torch.arange(300) % 2)
    value = loss(module(pair[0]), pair[1]).item()
    module.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    problem = fk.from_torch(module, loss, [Rows(*pair) if lazy else pair])
    assert max(seen) <= 64
    seen.clear()
    assert fk.run(problem, fk.FedAvg(step=0.01, batch_size=8), 1).history.loss[0] == pytest.approx(value)
    assert max(seen) <= 32
    fk.run(problem, fk.FedAvg(step=0.01, batch_size=8), 1, test=[Rows(*pair) if lazy else pair])
    assert max(seen) <= 32


def test_a_real_site_finds_a_rare_ignored_target_in_a_lazy_dataset():
    x, y = torch.zeros(400, 2), torch.zeros(400, dtype=torch.long)
    y[[7, 8]] = -100
    problem = fk.from_torch(linear(), nn.CrossEntropyLoss(), [Rows(x, y)])
    assert OwnModel().build(problem).sizes.tolist() == [398]
