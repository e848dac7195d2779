"""Personal models under feature shift, and robust means under garbage, on Fashion-MNIST.

    python benchmarks/personal.py FOLDER [--parts shift garbage] [--seeds 0 1 2]

FOLDER holds the four gzip files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import copy
from dataclasses import dataclass
from pathlib import Path

import fashion
import jax
import numpy as np

import fedkeel as fk

QUIET = {"eval_every": 0, "progress": False, "stop_early": False}
STEPS = [0.003, 0.01, 0.03, 0.1, 0.3]
SPLITS = {"IID": {"by": "iid"}, "Dirichlet(1)": {"alpha": 1.0}, "Dirichlet(0.1)": {"alpha": 0.1}}
SCANNERS = {
    "plain": lambda x, rng: x,
    "faint": lambda x, rng: 0.4 + 0.2 * x,
    "bright": lambda x, rng: 3 * np.sqrt(x),
    "noisy": lambda x, rng: x + rng.normal(0, 0.3, x.shape),
    "uneven": lambda x, rng: x + np.linspace(-1, 1, x.shape[1]),
}


def shifted(pair, rows, rng):
    """Clients with the same classes, each seen through a scanner of its own."""
    parts = rng.permutation(len(pair[0]))[: rows * len(SCANNERS)].reshape(len(SCANNERS), rows)
    return {
        name: (scan(pair[0][part], rng).astype("f4"), pair[1][part].astype(np.int64))
        for (name, scan), part in zip(SCANNERS.items(), parts, strict=True)
    }


def plain_fedbn(module, clients, rounds, steps, step):
    """FedBN in PyTorch alone, with exact gradients and clients of one size."""
    import torch

    models = [copy.deepcopy(module) for _ in clients]
    for _ in range(rounds):
        for model, rows in zip(models, clients.values(), strict=True):
            (x, y), optimizer = map(torch.from_numpy, rows), torch.optim.SGD(model.parameters(), step)
            for _ in range(steps):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
        states = [model.state_dict() for model in models]
        shared = [name for name in states[0] if not name.startswith("1.")]
        mean = {name: torch.stack([state[name] for state in states]).mean(0) for name in shared}
        for model in models:
            model.load_state_dict(mean, strict=False)
    return models


def shift(train, test, seeds):
    import torch
    from torch import nn

    local, scores = {"local_steps": 10, "batch_size": 32}, {}
    for seed in seeds:
        rng = np.random.default_rng(seed)
        clients, held_out = shifted(train, 500, rng), shifted(test, 2000, rng)
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
        shared, fedbn = (
            fk.from_torch(module, nn.CrossEntropyLoss(), clients, personal=personal, compile=False)
            for personal in (None, ["1.*"])
        )
        if seed == seeds[0]:
            exact, rows = (
                copy.deepcopy(module).double(),
                {k: (x.astype(float), y) for k, (x, y) in clients.items()},
            )
            problem = fk.from_torch(exact, nn.CrossEntropyLoss(), rows, personal=["1.*"], compile=False)
            ours = fk.run(problem, fk.FedAvg(step=0.1, local_steps=3), 5, **QUIET)
            apart = max(
                (value - ours.module_for(name).state_dict()[key]).abs().max()
                for name, model in zip(clients, plain_fedbn(exact, rows, 5, 3, 0.1), strict=True)
                for key, value in model.state_dict().items()
            )
            print(f"After 5 rounds in float64, FedBN is within {apart:.1e} of plain PyTorch, in every value.")
        runs = [("FedAvg", shared, fk.FedAvg(step=step, **local)) for step in STEPS]
        runs += [("FedBN", fedbn, fk.FedAvg(step=step, **local)) for step in STEPS]
        runs += [("Ditto", shared, fk.Ditto(step=step, **local)) for step in STEPS]
        runs += [("Auto", shared, fk.Auto(**local)), ("Auto, with FedBN", fedbn, fk.Auto(**local))]
        for name, problem, method in runs:
            tuning = 20 if problem is shared and name != "Ditto" else None
            last = fk.run(problem, method, 20, seed=seed, test=held_out, fine_tune=tuning, **QUIET).rows[-1]
            for label, column in [
                (name, "test_accuracy"),
                (f"{name}, fine-tuned", "test_fine_tuned_accuracy"),
            ]:
                if column in last:
                    by_step = scores.setdefault(label, {}).setdefault(method.local_work.step, [])
                    by_step.append((last[column], last[f"{column}_worst"]))
    print("| Method | Best step | Accuracy, % | At the worst client |\n| --- | --- | --- | --- |")
    for label, by_step in scores.items():
        step = max(by_step, key=lambda step, by_step=by_step: np.mean(by_step[step], axis=0)[0])
        overall, worst = 100 * np.mean(by_step[step], axis=0)
        print(f"| {label} | {step or 'its own'} | {overall:.1f} | {worst:.1f} |", flush=True)


def faulty(kind):
    @dataclass(frozen=True, kw_only=True)
    class Faulty(kind):
        """Client 0 adds noise of this size to minus ten times its change."""

        garbage: float = 0

        def client(self, site, memory, x, step):
            reply, memory = super().client(site, memory, x, step)
            noise = x.like(jax.random.normal(jax.random.key(site.key), x.size))
            lies = (site.index == 0) & (self.garbage > 0)
            change = fk.where(lies, self.garbage * noise - 10 * reply.change, reply.change)
            return reply._replace(change=change), memory

    return Faulty


def garbage(train, test, seeds):
    network = fashion.NETWORKS["mlp"]
    kinds = {kind.__name__: faulty(kind) for kind in (fk.FedAvg, fk.FedMedian, fk.FedTrimmedMean)}
    print("| Labels | " + " | ".join(kinds) + " |\n" + "| --- " * 4 + "|")
    for label, split in SPLITS.items():
        scores = {name: [] for name in kinds}
        for seed in seeds:
            parts, rng = fk.partition(train[1], 10, seed=seed, **split), np.random.default_rng(seed)
            start = [fashion.layer(rng, *shape) for shape in network.shapes]
            problem = fk.Problem(network.loss, [(train[0][part], train[1][part]) for part in parts], start)
            for name, kind in kinds.items():
                methods = (kind(step=0.1, local_steps=40, batch_size=32, garbage=size) for size in (0.0, 1.0))
                results = (fk.run(problem, method, 30, seed=seed, **QUIET) for method in methods)
                scores[name].append([network.accuracy(result.params, test) for result in results])
        cells = ("{:.1f} → {:.1f}".format(*100 * np.mean(pairs, axis=0)) for pairs in scores.values())
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=["shift", "garbage"], default=["shift", "garbage"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    train, test = fashion.load(options.folder)
    for part in options.parts:
        {"shift": shift, "garbage": garbage}[part](train, test, options.seeds)


if __name__ == "__main__":
    main()
