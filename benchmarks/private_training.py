"""Private training on Fashion-MNIST: its accuracy over ten sites, and the time of a step beside Opacus's.

python benchmarks/private_training.py accuracy FOLDER [--networks mlp cnn] [--rounds 400] [--seed 0]
python benchmarks/private_training.py speed FOLDER [--networks mlp cnn] [--batch 256]
"""

import argparse
import statistics
import time
import warnings

import fashion
import torch
from torch import nn

import fedkeel as fk

PRIVACY = fk.Privacy(epsilon=3, delta=1e-5)
WARM_UP, STEPS, REPEATS = 2, 40, 5


def mlp():
    layers = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


def head():
    return nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)


def cnn():
    return nn.Sequential(nn.Conv2d(1, 16, 6, 2, 1), nn.Tanh(), nn.Conv2d(16, 32, 4, 3), nn.Tanh(), *head())


def pooling_cnn():
    """That of Tramèr and Boneh (2021)."""
    first = nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)
    return nn.Sequential(*first, nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1), *head())


NETWORKS = {"mlp": mlp, "cnn": cnn, "pooling-cnn": pooling_cnn}


def images(pair):
    """Scaled by round numbers, since the rows' own mean and deviation are not public."""
    return (3 * (pair[0] - 0.25)).reshape(-1, 1, 28, 28), pair[1].astype(int)


def accuracy(name, train, test, options):
    torch.manual_seed(options.seed)
    parts = fk.partition(train[1], 10, by="dirichlet", alpha=0.1, seed=options.seed)
    clients = [(train[0][part], train[1][part]) for part in parts]
    problem = fk.from_torch(NETWORKS[name](), nn.CrossEntropyLoss(), clients)
    result = fk.run(
        problem, privacy=PRIVACY, rounds=options.rounds, test=test, eval_every=0, seed=options.seed
    )
    epochs = result.privacy.sampling_rate * result.rounds
    print(
        f"{name}: {result.rows[-1]['test_accuracy']:.2%} at ε = {result.epsilon:.3f}, {epochs:.0f} epochs",
        flush=True,
    )


def ours(name, train, batch):
    """Whole rounds of `fk.run`: the sample, clipping, noise, the server's step and the history."""
    problem = fk.from_torch(NETWORKS[name](), nn.CrossEntropyLoss(), [train])
    method = fk.PrivateSGD(step=0.1, clip=1, sampling_rate=batch / len(train[1]))

    def timed():
        began = time.process_time()
        fk.run(problem, method, STEPS, privacy=PRIVACY, progress=False)
        return (time.process_time() - began) / STEPS

    return timed


def opacus(name, train, batch, mode):
    """Its batches are gathered by one indexing, which is far quicker than its own loader."""
    from opacus import PrivacyEngine

    module, rows = NETWORKS[name](), torch.utils.data.TensorDataset(*map(torch.as_tensor, train))
    made = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 0.1),
        criterion=(loss := nn.CrossEntropyLoss()),
        data_loader=torch.utils.data.DataLoader(rows, batch),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
        poisson_sampling=mode != "ew",  # which that mode does not take
    )
    module, optimizer, loss = made[0], made[1], made[2] if mode == "ghost" else loss

    def timed(steps=STEPS):
        times = []
        for _ in range(WARM_UP + steps):
            inputs, targets = rows[torch.nonzero(torch.rand(len(rows)) < batch / len(rows))[:, 0]]
            optimizer.zero_grad()
            loss(module(inputs), targets).backward()
            optimizer.step()
            times.append(time.process_time())
        return (times[-1] - times[WARM_UP - 1]) / steps

    return timed


def speed(name, train, test, options):
    """CPU time on one thread, with seeded noise on both sides. The two that matter are timed in turns."""
    modes = {mode: opacus(name, train, options.batch, mode) for mode in options.modes}
    first = {mode: timed(2) for mode, timed in modes.items()}
    fastest = min(first, key=first.get)
    timers = ours(name, train, options.batch), modes[fastest]
    timers[0]()  # to compile
    own, theirs = map(
        statistics.median, zip(*([timed() for timed in timers] for _ in range(REPEATS)), strict=True)
    )
    tried = ", ".join(f"{mode} {seconds * 1e3:.1f}" for mode, seconds in first.items())
    print(
        f"{name}: {own * 1e3:.1f} ms, Opacus {fastest} {theirs * 1e3:.1f} ms, {theirs / own:.2f}× ({tried})",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("folder")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--modes", nargs="+", default=["hooks", "functorch", "ew", "ghost"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    train, test = map(images, fashion.load(options.folder))
    for name in options.networks:
        {"accuracy": accuracy, "speed": speed}[options.measure](name, train, test, options)
