"""How the cost of a round grows with ragged clients, large populations, wide rows and checkpoints.

python -m benchmarks.scale DATA [NAME ...]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import fedkeel as fk

RNG = np.random.default_rng(0)


def seconds(call, repeats=3):
    """The best of a few calls, after one that compiles."""
    call()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def ms_per_round(problem, method, rounds=20, **settings):
    def call():
        return fk.run(problem, method, rounds, eval_every=0, stop_early=False, **settings)

    return 1000 * seconds(call) / call().rounds


def logistic(x, y, sizes):
    cuts = np.cumsum(sizes)[:-1]
    return fk.glm(list(zip(np.split(x, cuts), np.split(y, cuts), strict=True)), l2=1 / len(y))


def random_logistic(sizes, columns=20):
    x = RNG.normal(size=(sum(sizes), columns))
    return logistic(x, RNG.logistic(size=len(x)) < x[:, 0], sizes)


def hospitals(data):
    table = pd.read_csv(data / "ist.csv.gz", low_memory=False).sort_values("HOSPNUM")
    x = pd.get_dummies(table[["RXASP", "AGE", "SEX", "RSBP", "RCONSC"]], drop_first=True).to_numpy(float)
    x = np.column_stack([np.ones(len(x)), (x - x.mean(0)) / x.std(0)])
    real = table.groupby("HOSPNUM").size().to_numpy()
    equal = [len(part) for part in np.array_split(x, len(real))]
    for method in [fk.GradientDescent(step=0.5), *fk.grid(fk.Scaffold, step=0.05, local_steps=[10, 100])]:
        a, b = (
            ms_per_round(logistic(x, table.ID14.to_numpy(), sizes), method, 100) for sizes in (real, equal)
        )
        print(f"466 hospitals, {method.label}: {a:.2f} ms, in equal parts {b:.2f} ms: {a / b:.2f}×")


def ragged(_):
    for clients in (1000, 10_000):
        problem = random_logistic(RNG.lognormal(3, 1.2, clients).astype(int) + 1)
        for method in [
            fk.Scaffold(step=0.05, local_steps=10),
            fk.FedAvg(step=0.05, local_epochs=1, batch_size=16),
            fk.Newton(),
            fk.Auto(),
        ]:
            print(f"{problem}, {method.label}: {ms_per_round(problem, method, 10):.1f} ms")


def population(_):
    for clients in (1000, 10_000, 100_000):
        method = fk.Scaffold(step=0.05, local_steps=10, batch_size=8)
        ms = ms_per_round(random_logistic([20] * clients), method, 300, clients_per_round=100)
        print(f"100 of {clients} clients, {method.label}: {ms:.2f} ms")


def wide(_):
    for columns in (5000, 50_000):
        parts = [
            sparse.random_array((columns // 10, columns), density=30 / columns, rng=RNG) for _ in range(10)
        ]
        problem = fk.glm([(x, RNG.integers(2, size=x.shape[0])) for x in parts], l2=1 / columns)
        for method in [fk.Scaffold(step=1, local_steps=10), fk.LBFGS(), fk.Auto()]:
            print(f"sparse {problem}, {method.label}: {ms_per_round(problem, method, 5):.1f} ms")


def checkpoints(_):
    sys.path.insert(0, str(Path(__file__).parent / "peers"))
    import ours
    import workloads

    w = workloads.WORKLOADS["W3"]
    problem = ours.through_jax(w)[0]
    for kind in (fk.FedAvg, fk.Scaffold):
        method, times = kind(step=w.lr / 5, local_steps=w.steps, batch_size=w.batch), {False: [], True: []}
        fk.run(problem, method, 2, clients_per_round=w.per_round, eval_every=0)
        for saving in (False, True) * 2:
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                settings = {"checkpoint": folder if saving else None, "stop_early": False, "eval_every": 0}
                fk.run(problem, method, 600, clients_per_round=w.per_round, **settings)
                times[saving].append(time.perf_counter() - began)
        plain, saved = min(times[False]), min(times[True])
        print(f"600 rounds of W3, {kind.__name__}: {plain:.1f} s, with checkpoints {saved / plain - 1:+.1%}")


def memory(_):
    import torch

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def train(clients, rounds):
        method = fk.FedAvg(step=0.05, local_steps=5, batch_size=20)
        fk.run(fk.from_torch(module, loss, clients), method, rounds, clients_per_round=10, eval_every=rounds)

    nn, loss = torch.nn, torch.nn.CrossEntropyLoss()
    module = nn.Sequential(nn.Linear(784, 1200), nn.ReLU(), nn.Linear(1200, 10))
    clients = [(torch.randn(100, 784), torch.randint(10, (100,))) for _ in range(1000)]
    train(clients[:20], 2)  # loads the libraries and the compiler
    before = peak()
    train(clients, 30)
    print(f"10 of 1000 clients, 299 MB of rows, a 3.6 MB module: {peak() - before:.0f} MB more than for 20")


BENCHMARKS = {f.__name__: f for f in (hospitals, ragged, population, wide, checkpoints, memory)}


def main(data, *names):
    if len(names) == 1:
        return BENCHMARKS[names[0]](Path(data))
    for name in names or BENCHMARKS:  # a process each, so that one's memory is not another's
        subprocess.run([sys.executable, "-m", "benchmarks.scale", data, name], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
