"""Bytes against accuracy under compression, at ten unlike sites of Fashion-MNIST.

    python benchmarks/fewer_bytes.py FOLDER [--network mlp] [--rounds 100] [--seeds 0 1 2]

FOLDER holds the four gzip files, as Debian's dataset-fashion-mnist installs them. Accuracy is the mean over
the last five rounds. Bytes are those of the whole run, against the same method without compression.
"""

import argparse
from pathlib import Path

import fashion
import jax
import numpy as np

import fedkeel as fk

LOCAL = {"batch_size": 32, "local_steps": 40}
METHODS = {"fedavg": fk.FedAvg(step=0.1, **LOCAL), "auto": fk.Auto(**LOCAL)}
COMPRESSORS = {
    "8-bit": fk.Quantize(bits=8),
    "2-bit": fk.Quantize(bits=2),
    "rank-4": fk.LowRank(rank=4),
    "rank-2": fk.LowRank(rank=2),
    "rank-20": fk.LowRank(rank=20),
}
USUAL = ["8-bit", "2-bit", "rank-4", "rank-2"]


def measure(problem, method, compression, seed, options, accuracy):
    def late(row, params):
        return {"accuracy": accuracy(params)} if row["round"] > options.rounds - 5 else None

    settings = {"seed": seed, "eval_every": 0, "progress": False, "callback": late}
    settings["clients_per_round"] = fashion.SPLITS[options.split].per_round
    result = fk.run(problem, method, options.rounds, compression=compression, **settings)
    return 100 * result.history.accuracy.mean(), result.ledger.bytes_up, result.ledger.bytes_down


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--network", choices=fashion.NETWORKS, default="mlp")
    parser.add_argument("--split", choices=fashion.SPLITS, default="dirichlet")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--compressors", nargs="+", choices=COMPRESSORS, default=USUAL)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()

    train, test = fashion.load(options.folder)
    scorer, test = jax.jit(fashion.NETWORKS[options.network].accuracy), jax.device_put(test)
    problems = {seed: fashion.build(train, options.network, options.split, seed) for seed in options.seeds}
    print("| Method | Compression | Accuracy, % | Fewer bytes up | Fewer bytes down |\n" + "| --- " * 5 + "|")
    for method in map(METHODS.get, options.methods):
        whole = None
        for compression in [None, *map(COMPRESSORS.get, options.compressors)]:
            runs = [
                measure(problem, method, compression, seed, options, lambda x: float(scorer(x, test)))
                for seed, problem in problems.items()
            ]
            accuracy, *sent = np.mean(runs, axis=0)
            whole = whole or sent
            up, down = np.divide(whole, sent)
            name = compression.label if compression else "none"
            print(
                f"| {type(method).__name__} | {name} | {accuracy:.1f} | {up:.0f}× | {down:.1f}× |", flush=True
            )


if __name__ == "__main__":
    main()
