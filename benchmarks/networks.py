"""Untuned Auto against tuned methods, on networks that are trained from scratch on Fashion-MNIST.

    python benchmarks/networks.py FOLDER [--cases mlp:dirichlet cnn:iid ...] [--cache FILE]

FOLDER holds the four gzip files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import functools
from pathlib import Path

import fashion
import jax
import tuning

EXCHANGES, LOCAL = 40, {"batch_size": 32, "local_steps": 40}
CASES = ["mlp:dirichlet", "cnn:dirichlet", "lstm:dirichlet", "transformer:dirichlet"]


def contest(case, train, test, seeds, cache):
    network, split = case.split(":")
    scorer = jax.jit(fashion.NETWORKS[network].accuracy)

    @functools.cache
    def build(seed):
        return fashion.build(train, network, split, seed), lambda params: float(scorer(params, test))

    return tuning.Contest(case, build, EXCHANGES, LOCAL, seeds, cache, 5, fashion.SPLITS[split].per_round)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    known = f"NETWORK:SPLIT, of {', '.join(fashion.NETWORKS)} and of {', '.join(fashion.SPLITS)}"
    parser.add_argument("--cases", nargs="+", default=CASES, help=known)
    tuning.add_options(parser, methods=["FedAvgM", "FedAdam", "AdamW"])
    options = parser.parse_args()

    train, test = fashion.load(options.folder)
    for case in options.cases:
        rivals = tuning.families(options.methods)
        contest(case, train, jax.device_put(test), options.seeds, options.cache).report(rivals)


if __name__ == "__main__":
    main()
