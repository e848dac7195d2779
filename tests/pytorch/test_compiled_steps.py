"""Local steps that are replayed in JAX, against the same steps by PyTorch."""

import random

import numpy as np
import pytest
from scipy import stats

import fedkeel as fk
from fedkeel.engines import compiled_steps
from fedkeel.randomness import coins, fold

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def classes(shape=(5,), sizes=(14, 30, 3)):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(n, *shape, generator=generator, dtype=torch.float64) + i, torch.arange(n) % 3)
        for i, n in enumerate(sizes)
    ]


def both_routes(module, loss, clients, method, **settings):
    """Whether the local steps were compiled, once the result is seen to be PyTorch's own."""
    problems = [fk.from_torch(module.double(), loss, clients, compile=compile) for compile in (True, False)]
    ours, own = (fk.run(problem, method, rounds=2, **settings) for problem in problems)
    assert ours.engine == "torch"
    assert ours.ledger == own.ledger
    torch.testing.assert_close(ours.module.state_dict(), own.module.state_dict(), rtol=0, atol=1e-11)
    return problems[0].in_loop(method.batch_size) is not None


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5, momentum=0.3), nn.ELU())
        self.last = nn.Linear(4, 3)

    def forward(self, x):
        y = self.inner(x).clone()
        y += x
        return self.last(y.relu_()[:, 1:])


@pytest.mark.parametrize(
    "method",
    [
        fk.Scaffold(step=0.1, local_steps=7, batch_size=4),
        fk.FedProx(step=0.1, local_epochs=2, batch_size=4, mu=0.5, momentum=0.5, clip=0.4),
        fk.FedAvg(step=0.1, local_steps=3, batch_size=1),
    ],
    ids=lambda method: method.label,
)
def test_batch_norm_and_writes_in_place_give_pytorchs_own_model(method, monkeypatch):
    monkeypatch.setattr(compiled_steps, "MOST_STEPS", 3)
    assert both_routes(Residual(), F.cross_entropy, classes(), method)


FEDAVG = fk.FedAvg(step=0.1, local_steps=3, batch_size=6)


def test_a_convolution_with_batch_norm_gives_pytorchs_own_model():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    assert both_routes(nn.Sequential(*layers, nn.Linear(12, 3)), F.cross_entropy, classes((2, 7, 6)), FEDAVG)


def test_padded_tokens_class_weights_and_ignored_targets_keep_their_meaning():
    module = nn.Sequential(nn.Embedding(7, 2, padding_idx=1), nn.Flatten(), nn.Linear(10, 3))
    clients = [(x.mul(3).long() % 7, y) for x, y in classes()]
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5, 2]).double(), ignore_index=2)
    assert both_routes(module, loss, clients, FEDAVG)


class ThroughAView(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y[:, :1].mul_(2)
        return y


class OtherAtSixRows(nn.Linear):
    def forward(self, x):
        y = F.elu(super().forward(x))
        return y.cumsum(1) if len(x) == 6 else y


@pytest.mark.parametrize("kind", [ThroughAView, OtherAtSixRows])
def test_what_a_replay_would_miss_is_left_to_pytorch(kind):
    assert not both_routes(kind(5, 3), F.cross_entropy, classes(), FEDAVG)


@pytest.mark.parametrize("shows_in_the_loss", [True, False])
def test_a_coefficient_that_a_callback_changes_takes_effect(shows_in_the_loss):
    penalty = [0.0]

    def loss(output, target):
        size = output.pow(2).mean()
        return F.cross_entropy(output, target) + penalty[0] * (
            size if shows_in_the_loss else size - size.detach()
        )

    def anneal(row, params):
        penalty[0] = 0.5 if row["round"] == 1 else 0.0

    assert not both_routes(Residual(), loss, classes(), FEDAVG, callback=anneal)


class Encoder(nn.Module):
    """With padding, some of the last client's rows have every key masked."""

    def __init__(self, mask):
        super().__init__()
        self.mask, self.places = mask, nn.Embedding(4, 6)
        self.layer = nn.TransformerEncoderLayer(6, 2, 5, 0.0, batch_first=True)

    def forward(self, x):
        padding, x = x[..., 0] > 1.5, x + self.places(torch.arange(4))
        if self.mask == "padding":
            return self.layer(x, src_key_padding_mask=padding)[:, -1, :3]
        query, key, value = (part[:, None] for part in x.split(2, -1))
        causal = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.3)
        scores = (query @ key.transpose(2, 3)).masked_fill(~torch.ones(4, 4).tril().bool(), -torch.inf)
        return self.layer(x)[:, 0, :3] + (causal + scores.softmax(-1) @ value)[:, 0, 1:, 0]


@pytest.mark.parametrize("mask", ["padding", "causal"])
def test_attention_with_its_masks_gives_pytorchs_own_model(mask):
    assert both_routes(Encoder(mask), F.cross_entropy, classes((4, 6)), FEDAVG, eval_every=0)


class Gated(nn.GRU):
    packs = False

    def forward(self, x):
        if self.packs:
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, [2] * len(x), True))[1][-1]
        outputs, ends = super().forward(x if self.batch_first else x.transpose(0, 1))
        return outputs.mean(int(self.batch_first))[:, -3:] + ends[0] - ends[-1] / 2


def test_a_gru_gives_pytorchs_own_model_unless_its_rows_are_packed():
    module = Gated(2, 3, 2, batch_first=True, bidirectional=True)
    assert both_routes(module, F.cross_entropy, classes((4, 2)), FEDAVG)
    module.packs = True
    assert not both_routes(module, F.cross_entropy, classes((4, 2)), FEDAVG)


def test_a_gru_with_dropout_and_no_bias_passes_the_check_against_pytorch():
    module = Gated(2, 3, 2, bias=False, dropout=0.4).double()
    assert fk.from_torch(module, F.cross_entropy, classes((4, 2))).in_loop(6) is not None


class Pooling(nn.Linear):
    def forward(self, x):
        first, second = super().forward(x).relu().repeat(1, 1, 2).unbind(1)  # with ties, and zeros at a bound
        both = torch.cat([first[:, None], second[:, None]], 1)
        gate = torch.where(first > second, 1 - first, second).clamp(0, 0.7)
        return (both.max(1).values + both.mean(1) * gate * (1 + first).rsqrt())[:, 1:4]


def test_maxima_and_bounds_share_out_their_slopes_as_pytorch_does():
    assert both_routes(Pooling(5, 3), F.cross_entropy, classes((2, 5)), FEDAVG)


def test_the_usual_losses_on_probabilities_and_with_outliers_give_pytorchs_own_model():
    def loss(output, target):
        first, second, third = output.unbind(1)
        robust = F.huber_loss(second, target, delta=0.3) + F.smooth_l1_loss(third, target, beta=0.4)
        saturating = F.binary_cross_entropy((first * 300).sigmoid(), target) / 300
        smooth = F.softplus(second, 2).sqrt().log().mean()
        return saturating + robust + smooth + F.l1_loss(third.relu(), target)

    module = nn.Sequential(nn.Linear(5, 4), nn.PReLU(), nn.Linear(4, 3))
    assert both_routes(module, loss, [(x, y / 2) for x, y in classes()], FEDAVG)


class Codes(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, 3)

    def forward(self, codes):
        codes = codes.long()
        return self.table(codes[:, 0]) * (codes[:, :1] * codes[:, 1:]).double() / 1e4


def test_narrow_integers_that_the_module_widens_do_not_wrap():
    clients = [(x.mul(40).abs().clamp(max=127).to(torch.int8), y) for x, y in classes((2,))]
    assert both_routes(Codes(), F.cross_entropy, clients, FEDAVG)


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("middle", [nn.ReLU, nn.Dropout])
def test_a_module_that_draws_from_a_private_generator_is_not_replayed(make, middle):
    generator = make(0)

    def loss(output, target):
        return F.cross_entropy(output * (1 if generator.random() > 1e-9 else 2), target)

    problem = fk.from_torch(nn.Sequential(nn.Linear(5, 3), middle()).double(), loss, classes())
    assert problem.in_loop(6) is None


def test_dropout_keeps_its_share_rescales_it_and_follows_the_seed():
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(4000, 1, bias=False)).double()
    nn.init.zeros_(module[1].weight)
    problem = fk.from_torch(module, lambda out, _: -out.mean(), [(torch.ones(3, 4000), torch.ones(3))] * 2)
    method, state = fk.FedAvg(step=0.75, local_steps=4, batch_size=2), torch.get_rng_state()
    first, again, other = (fk.run(problem, method, 1, seed=seed).params["1.weight"][0] for seed in (1, 1, 2))
    assert problem.in_loop(2) is not None
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(first, again)
    np.testing.assert_allclose(
        fk.run(problem, method, 1, seed=1, engine="eager").params["1.weight"][0], first
    )
    assert not np.array_equal(first, other)
    # Each weight counts the times that its input was kept, in 2 clients × 4 steps × 2 rows.
    kept = 4 * first
    np.testing.assert_allclose(kept, kept.round(), atol=1e-9)
    assert (kept.mean(), kept.var()) == pytest.approx(stats.binom.stats(16, 0.75), rel=0.06)


def test_the_coins_of_neighbouring_keys_are_fair_and_unrelated():
    a, b = (coins(fold(np.uint32(7), number), (100_000,), 0.3) for number in (0, 1))
    assert stats.binomtest(int(a.sum()), a.size, 0.3).pvalue > 0.001
    for other in (b, np.roll(a, 1)):
        assert stats.pearsonr(a, other).pvalue > 0.001
