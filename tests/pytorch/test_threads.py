"""Clients on a thread each, with a random stream each, against PyTorch's one generator and one thread."""

import copy
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import fedkeel as fk
from fedkeel.engines import eager

torch = pytest.importorskip("torch")
streams = pytest.importorskip("fedkeel.problems.pytorch.streams")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
nn, F = torch.nn, torch.nn.functional


def clients(*shape, count=4):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(count, 10, *shape, generator=generator, dtype=torch.float64)
    return [(x, torch.arange(10) % 3) for x in rows]


def problem_of(*layers, rows=None):
    module = nn.Sequential(*layers).double()
    return fk.from_torch(module, F.cross_entropy, rows or clients(5), compile=False)


def draws():
    ones = torch.ones(6)
    return torch.cat(
        [
            *(F.dropout(ones), F.rrelu(-ones, training=True), torch.rand(6), torch.randn(6)),
            *(torch.randperm(6), torch.randint(9, (6,)), ones.multinomial(3), torch.poisson(ones)),
            *(torch.normal(ones, 2), torch.bernoulli(ones / 2), torch.distributions.Beta(ones, 2).sample()),
        ]
    )


def test_each_threads_stream_gives_what_its_seed_gives_pytorch_and_leaves_pytorchs_alone():
    def on_its_own(seed):
        with streams.own_stream(seed):
            return torch.cat([draws() for _ in range(20)])

    before = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(on_its_own, range(3)))
    assert torch.equal(torch.get_rng_state(), before)
    for seed, ours in enumerate(found):
        torch.manual_seed(seed)
        assert torch.equal(ours, torch.cat([draws() for _ in range(20)]))


def test_the_stream_covers_every_operator_whose_kernel_takes_a_generator():
    found = set()
    for registered in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        name, _, overload = registered.partition(".")
        if any(argument.name == "generator" for argument in torch._C._get_schema(name, overload).arguments):
            found.add(name.removeprefix("aten::"))
    assert found == set(streams.DRAWING)


@pytest.mark.parametrize("dropped", [0.001, 0.1, 0.5, 0.9])
def test_quick_masks_keep_their_share_and_are_unrelated(dropped):
    def kept(seed):
        with streams.own_stream(seed, quick_masks=True):
            return [(F.dropout(torch.ones(201, 499), dropped) > 0).numpy().ravel() for _ in range(2)]

    masks = np.array([*kept(0), *kept(1)])
    assert stats.binomtest(int(masks.sum()), masks.size, 1 - dropped).pvalue > 1e-3
    shifted = np.vstack([masks, np.roll(masks[0], 1)])
    assert abs(np.corrcoef(shifted) - np.eye(5)).max() < 0.03
    assert np.array_equal(kept(0), masks[:2])


class Attending(nn.TransformerEncoderLayer):
    def __init__(self, dropout):
        super().__init__(16, 2, 16, dropout, batch_first=True)

    def forward(self, x):
        return super().forward(x)[:, 0, :3]


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        state = torch.get_rng_state()
        noise = torch.randn_like(x)
        torch.set_rng_state(state)  # as people do to crop an image and its mask alike
        assert torch.equal(noise, torch.randn_like(x))
        return x + noise + np.random.normal(), y


@pytest.mark.parametrize(("dropout", "lazy"), [(0.0, False), (0.3, False), (0.3, True)])
def test_threads_change_no_result(dropout, lazy, monkeypatch):
    rows = [Augmented(*pair) if lazy else pair for pair in clients(8, 16)]
    problem, found = problem_of(Attending(dropout), rows=rows), []
    assert problem.objective.threaded(problem)
    before = torch.get_rng_state()
    for cores in (1, 4):
        monkeypatch.setattr(eager, "CORES", cores)
        found.append(fk.run(problem, fk.Scaffold(step=0.1, local_steps=3, batch_size=4), rounds=2).params)
    torch.testing.assert_close(*found, rtol=0, atol=1e-13)
    assert torch.equal(torch.get_rng_state(), before)


def test_second_derivatives_of_fused_attention_are_exact_beside_other_threads():
    problem = problem_of(Attending(0.0), rows=clients(8, 16))
    loss, x, batch = problem.objective, problem.start, problem.clients[0]
    jobs = [lambda: loss.hessian_product(x, x, batch, None), lambda: loss.gradient(x, batch, None)]
    alone = [job().flat() for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: job().flat(), jobs * 12))
    np.testing.assert_array_equal(together, alone * 12)
    assert torch.backends.cuda.flash_sdp_enabled()  # which is the switch of a CPU too


class Checkpointed(nn.Dropout):
    def forward(self, x):
        inner = super().forward
        return checkpoint(lambda y: inner(y).tanh(), x, use_reentrant=False)


class Reseeding(nn.Module):
    def forward(self, x):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return x * torch.rand_like(x[0])


class Private(nn.Module):
    generator = torch.Generator()

    def forward(self, x):
        return x * torch.rand(x.shape, generator=self.generator) if self.training else x


class SeldomDropping(Checkpointed):
    def __init__(self):
        super().__init__(1e-9)


class ReseedingInEvaluation(nn.Module):
    def forward(self, x):
        if not self.training:
            torch.manual_seed(3)
        return x


class ForwardMode(nn.Module):
    def forward(self, x):
        return sum(torch.func.jvp(torch.tanh, (x,), (torch.ones_like(x),)))


class ChoosingKernels(nn.Module):
    def forward(self, x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return x


@pytest.mark.parametrize(
    "kind",
    [Checkpointed, SeldomDropping, Reseeding, ReseedingInEvaluation, Private, ForwardMode, ChoosingKernels],
)
def test_a_module_that_handles_shared_state_itself_keeps_pytorchs_generator_and_one_thread(kind):
    problem = problem_of(nn.Linear(5, 2000), nn.Dropout(), kind(), nn.Linear(2000, 3))
    assert not problem.objective.isolated
    assert not problem.objective.threaded(problem)


@pytest.mark.parametrize("lazy", [False, True])
def test_checkpointing_keeps_its_threads_only_while_nothing_draws(lazy):
    rows = [Augmented(*pair) if lazy else pair for pair in clients(5)]
    problem = problem_of(nn.Linear(5, 2000), Checkpointed(0.0), nn.Linear(2000, 3), rows=rows)
    assert problem.objective.threaded(problem) != lazy


class Queried(torch.utils.data.TensorDataset):
    def __init__(self, *columns):
        super().__init__(*columns)
        self.database = sqlite3.connect(":memory:")

    def __getitem__(self, row):
        return super().__getitem__(*self.database.execute("select ?", (row,)).fetchone())


class SeldomFlipped(torch.utils.data.TensorDataset):
    generator = np.random.default_rng(0)

    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return -x if self.generator.random() < 0.001 else x, y


@pytest.mark.parametrize("kind", [Queried, SeldomFlipped])
def test_a_dataset_that_needs_one_thread_is_read_by_the_users(kind):
    problem = problem_of(nn.Linear(5, 2000), nn.Linear(2000, 3), rows=[kind(*pair) for pair in clients(5)])
    assert not problem.objective.threaded(problem)
    assert len(fk.run(problem, fk.FedAvg(step=0.01, local_steps=1), rounds=1).history) == 2


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_no_thread_trains_on_after_an_error_or_ctrl_c(error, monkeypatch):
    class Failing(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            reads.append(row)
            if len(reads) == failing_read and error is OSError:
                raise OSError("unreadable")
            if len(reads) == failing_read:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return super().__getitem__(row)

    monkeypatch.setattr(eager, "CORES", 2)
    reads, failing_read = [], None
    problem = problem_of(nn.Linear(5, 2000), nn.Linear(2000, 3), rows=[Failing(*pair) for pair in clients(5)])
    assert problem.objective.threaded(problem)
    failing_read = len(reads) + 100
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            fk.run(problem, fk.FedAvg(step=1e-4, local_steps=5000, batch_size=2), rounds=1, eval_every=0)
    finally:
        signal.signal(signal.SIGINT, before)
    count = len(reads)
    time.sleep(0.05)
    assert len(reads) == count < 5000


class Remembering(nn.Module):
    def forward(self, output, target):
        self.losses = F.cross_entropy(output, target, reduction="none")
        return self.losses.mean()


@pytest.mark.parametrize(
    ("loss", "shared"), [(Remembering(), True), (Remembering().forward, True), (nn.CrossEntropyLoss(), False)]
)
def test_a_loss_that_writes_to_itself_is_never_run_by_two_threads(loss, shared):
    module = nn.Sequential(nn.Linear(5, 2000), nn.Linear(2000, 3)).double()
    problem = fk.from_torch(module, loss, clients(5), compile=False)
    assert problem.objective.threaded(problem) != shared


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


class Strided(nn.Module):
    def forward(self, x):
        return x.as_strided((len(x), 36), (36, 1))


@pytest.mark.parametrize("flatten", [nn.Flatten, Viewing, Strided])
def test_channels_go_last_only_where_that_gives_the_steps_by_hand(flatten):
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), flatten(), nn.Linear(36, 3)
    rows = clients(2, 5, 5, count=1)
    problem, by_hand = problem_of(*layers, rows=rows), copy.deepcopy(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(by_hand.parameters(), 0.1, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(by_hand(rows[0][0]), rows[0][1]).backward()
        optimizer.step()
    result = fk.run(problem, fk.FedAvg(step=0.1, local_steps=3, momentum=0.5), rounds=1)
    assert bool(problem.network.channels_last) == (flatten is nn.Flatten)
    torch.testing.assert_close(result.module.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-12)
    assert result.history.loss.iloc[-1] == pytest.approx(
        F.cross_entropy(by_hand(rows[0][0]), rows[0][1]).item()
    )
    assert all(p.is_contiguous() for p in result.module.parameters())


@pytest.mark.parametrize(
    ("channels", "settings", "usual"),
    [
        (16, {"kernel_size": 1, "stride": 2}, True),
        (8, {"kernel_size": 1, "stride": 2}, False),
        (16, {"kernel_size": 3, "groups": 16}, True),
        (16, {"kernel_size": 3, "groups": 2}, False),
        (8, {"kernel_size": (5, 1)}, False),
    ],
)
def test_only_the_usual_convolutions_get_their_channels_last(channels, settings, usual):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    layers = nn.Conv2d(1, channels, 3, padding=1), nn.Conv2d(channels, 16, **settings), *head
    assert bool(problem_of(*layers, rows=clients(1, 6, 6, count=1)).network.channels_last) == usual
