"""The workloads and the stopwatch that every peer script shares (NumPy only).

All are FedAvg with plain SGD on the clients, in float32. Every peer starts from
the same weights and walks each client's rows in stored order (no shuffling), so
peers that also follow `cohort` end at the same loss, up to rounding.
"""

import argparse
import functools
import json
import math
import os
import statistics
import time
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    name: str
    model: str  # "logistic", "dense", "cnn" or, in PyTorch alone, "regularised" or one in torch_modules.py
    layers: tuple  # weight shapes, PyTorch's way round: (out, in, ...)
    clients: int
    rows: int
    features: int
    classes: int
    per_round: int
    batch: int
    steps: int
    lr: float
    warmup: int  # rounds left out of the median
    timed: int  # rounds in the median

    @property
    def rounds(self):
        return self.warmup + self.timed


_MLP = ((200, 784), (200, 200), (10, 200))
_CNN = ((32, 1, 5, 5), (64, 32, 5, 5), (512, 3136), (10, 512))
WORKLOADS = {
    w.name: w
    for w in (
        Workload("W1", "logistic", ((1, 13),), 4, 200, 13, 2, 4, 4, 100, 0.01, 5, 30),
        Workload("W2", "dense", ((10, 784),), 100, 600, 784, 10, 20, 20, 30, 0.01, 5, 20),
        Workload("W3", "dense", _MLP, 100, 600, 784, 10, 10, 20, 30, 0.05, 3, 15),
        Workload("W4", "cnn", _CNN, 100, 600, 784, 10, 10, 20, 10, 0.05, 2, 6),
        Workload("W5", "regularised", _MLP, 100, 600, 784, 10, 10, 20, 30, 0.05, 3, 15),
        Workload("M1", "lstm", (), 8, 320, 32, 10, 8, 16, 20, 0.5, 2, 10),
        Workload("M2", "transformer", (), 8, 160, 32, 10, 8, 16, 10, 0.05, 1, 5),
        Workload("M3", "resnet", (), 8, 160, 3072, 10, 8, 16, 10, 0.05, 1, 4),
        Workload("M4", "resnet, channels last", (), 8, 160, 3072, 10, 8, 16, 10, 0.05, 1, 4),
        Workload("M5", "lora", (), 8, 48, 32, 10, 8, 16, 3, 0.05, 1, 4),
    )
}
WORDS = 100


@functools.cache
def data(w):
    """Features (client, row, feature) and labels (client, row): class means plus noise."""
    rng = np.random.default_rng(0)
    means = 0.3 * rng.standard_normal((w.classes, w.features), dtype=np.float32)
    y = rng.integers(w.classes, size=(w.clients, w.rows))
    x = rng.random((w.clients, w.rows, w.features), dtype=np.float32)
    for rows, labels in zip(x, y, strict=True):
        rows[:] = 3 * (rows - 0.5) + means[labels]
    if w.model in ("lstm", "transformer", "lora"):  # words, each of which two classes share
        x = (x % 1 * 20 + y[..., None] * WORDS // w.classes).astype(np.int64) % WORDS
    return x, y


def initial_weights(w):
    """[weight, bias, weight, bias, ...]"""
    rng = np.random.default_rng(1)
    weights = []
    for shape in w.layers:
        bound = math.prod(shape[1:]) ** -0.5
        weights.append(rng.uniform(-bound, bound, shape).astype(np.float32))
        weights.append(np.zeros(shape[0], np.float32))
    return weights


def cohort(w, round_):
    """The clients that train in this round."""
    return np.random.default_rng([2, round_]).permutation(w.clients)[: w.per_round].tolist()


def probe(w):
    """The rows on which the loss is checked, after the timed part."""
    x, y = data(w)
    n = min(w.rows, 1000 // w.clients)
    return x[:, -n:].reshape(-1, w.features), y[:, -n:].reshape(-1)


def parser(description):
    p = argparse.ArgumentParser(description=description)
    p.add_argument("workload", choices=WORKLOADS)
    return p


def process_age():
    """Seconds since this process started, interpreter start-up included (Linux)."""
    with open("/proc/self/stat") as f:
        ticks = int(f.read().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


class Stopwatch:
    def __init__(self, peer, w):
        self.peer, self.w, self.ends = peer, w, []

    def end_of_round(self):
        if not self.ends:
            self.first_round_s = process_age()
        self.ends.append(time.perf_counter())

    def report(self, loss_before, loss_after, **settings):
        """Print the JSON line; refuse to if the run did not finish or did not learn."""
        if len(self.ends) != self.w.rounds:
            raise SystemExit(f"ran {len(self.ends)} of {self.w.rounds} rounds")
        if not loss_after < loss_before:
            raise SystemExit(f"the loss did not fall: {loss_before} -> {loss_after}")
        seconds = np.diff(self.ends)[-self.w.timed :]
        result = {
            "peer": self.peer,
            "workload": self.w.name,
            "ms_per_round": round(1000 * statistics.median(seconds), 2),
            "first_round_s": round(self.first_round_s, 2),
            "loss": [round(float(v), 5) for v in (loss_before, loss_after)],
            **settings,
        }
        print(json.dumps(result), flush=True)
