"""Untuned Auto against the best of a step grid on Fashion-MNIST.

    python benchmarks/networks.py FOLDER [--cases mlp:dirichlet cnn:dirichlet ...] [--cache FILE]

FOLDER holds the four gzip files, as Debian's dataset-fashion-mnist installs them. The grid's best setting is
chosen by its test accuracy, which favours it.
"""

import argparse
import json
from pathlib import Path

import fashion
import jax
import numpy as np

import fedkeel as fk

EXCHANGES, LOCAL = 40, {"batch_size": 32, "local_steps": 40}
CASES = ["mlp:dirichlet", "mlp:iid", "mlp:sampled", "cnn:dirichlet"]


def measure(problem, method, seed, per_round, accuracy, every_round):
    """The test accuracy after each round, or after the last, and the gradient evaluations."""
    scored = (lambda row, params: {"accuracy": accuracy(params)}) if every_round else None
    settings = {"seed": seed, "clients_per_round": per_round, "eval_every": 0, "stop_early": False}
    result = fk.run(problem, method, EXCHANGES, callback=scored, progress=False, **settings)
    assert result.ledger.exchanges <= EXCHANGES
    curve = [row["accuracy"] for row in result.rows[1:]] if every_round else [accuracy(result.params)]
    return curve, result.ledger.gradient_evaluations


def compare(case, train, test, options, cache):
    network, split = case.split(":")
    per_round, scorer = fashion.SPLITS[split].per_round, jax.jit(fashion.NETWORKS[network].accuracy)

    def accuracy(params):
        return float(scorer(params, test))

    grid = [
        method for kind in (fk.FedAvg, fk.Scaffold) for method in fk.grid(kind, step=options.steps, **LOCAL)
    ]
    autos = []
    for seed in options.seeds:
        problem = fashion.build(train, network, split, seed)
        autos.append(measure(problem, fk.Auto(**LOCAL), seed, per_round, accuracy, every_round=True))
        for method in grid:
            if (key := f"{case} {seed} {method.label}") not in cache:
                cache[key] = measure(problem, method, seed, per_round, accuracy, every_round=False)

    def mean(method):
        runs = [cache[f"{case} {seed} {method.label}"] for seed in options.seeds]
        return np.mean([curve[-1] for curve, _ in runs]), np.mean([cost for _, cost in runs])

    best = max(grid, key=mean)
    target, cost = mean(best)
    curves = np.array([curve for curve, _ in autos])
    reached = np.flatnonzero(curves.mean(axis=0) >= target)
    print(
        f"| {case} | {target:.3f} ({type(best).__name__}, {best.step}) | {curves[:, -1].mean():.3f} "
        f"| {curves[:, -1].min():.3f} | {reached[0] + 1 if len(reached) else 'never'} "
        f"| {np.mean([spent for _, spent in autos]) / cost:.3f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    known = f"NETWORK:SPLIT, of {', '.join(fashion.NETWORKS)} and of {', '.join(fashion.SPLITS)}"
    parser.add_argument("--cases", nargs="+", default=CASES, help=known)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", nargs="+", type=float, default=[0.003, 0.01, 0.03, 0.1])
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the grid's runs")
    options = parser.parse_args()

    train, test = fashion.load(options.folder)
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    print(
        "| Case | Best of the grid | Auto | Its worst seed | Exchanges to match | Gradient evaluations, × |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for case in options.cases:
        compare(case, train, jax.device_put(test), options, cache)
        if options.cache:
            options.cache.write_text(json.dumps(cache, indent=1))


if __name__ == "__main__":
    main()
