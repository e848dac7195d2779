"""The time of a verdict on the heart data, and its cost and memory on models of 50,000 parameters.

python -m benchmarks.verdict DATA [--parameters 50000]
"""

import argparse
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.special import expit

import fedkeel as fk

FORMULA = "disease ~ age + sex + C(cp) + trestbps + fbs + C(restecg) + thalach + exang + oldpeak"
CLIENTS, ROWS, ENTRIES, LOCAL_STEPS = 10, 2000, 30, 10


def seconds(work):
    began = time.perf_counter()
    value = work()
    return time.perf_counter() - began, value


def heart(folder):
    files = sorted((Path(folder) / "heart").glob("*.csv"))
    command = [sys.executable, "-m", "fedkeel", "stability", *files, "--formula", FORMULA, "--step", "1"]
    for flags in (
        "--local-steps 16 --controls lagged",
        "--local-steps 64",
        "--local-steps 16 --method fedavg",
        "--local-steps 16 --controls lagged --clients-per-round 2",
        "--local-steps 16 --method fedavg --clients-per-round 2 --dropout 0.2 --batch-size 16",
    ):
        whole = [*command, *flags.split()]
        took = min(
            seconds(lambda c=whole: subprocess.run(c, check=True, capture_output=True))[0] for _ in range(2)
        )
        print(f"heart, {flags}: {took:.2f} s with start-up")


def wide_logistic(parameters):
    """Sparse rows whose common columns differ from client to client, as words do."""
    rng, clients = np.random.default_rng(0), []
    truth = rng.normal(size=parameters)
    for client in range(CLIENTS):
        columns = ((parameters ** rng.random(ROWS * ENTRIES)).astype(int) + 2 * client) % parameters
        rows = np.repeat(np.arange(ROWS), ENTRIES)
        design = sparse.csr_array((np.full(len(rows), ENTRIES**-0.5), (rows, columns)), (ROWS, parameters))
        clients.append((design, rng.random(ROWS) < expit(design @ truth)))
    return fk.glm(clients, l2=1e-3)


def cheap_jax(parameters):
    """A diagonal quadratic, whose gradient is one pass over the model: the worst case for a verdict."""
    rng = np.random.default_rng(0)
    clients = [(rng.uniform(1, 2 + client, (1, parameters)) / 200,) for client in range(CLIENTS)]
    return fk.Problem(lambda w, batch: (batch[0] @ (w - 1) ** 2).mean() / 2, clients, np.zeros(parameters))


def in_rounds(name, problem, controls):
    method = fk.Scaffold(step=10, local_steps=LOCAL_STEPS, controls=controls)
    fk.run(
        problem, method, 1, eval_every=0
    )  # a round's time is without compilation, and the verdict's with it
    one_round = seconds(lambda: fk.run(problem, method, 20, eval_every=0, stop_early=False))[0] / 20
    took, verdict = seconds(lambda: fk.stability(problem, method))
    print(
        f"{name}, {controls}: radius {verdict.radius:.4f} ± {verdict.tolerance:g} "
        f"in {took:.1f} s, the time of {took / one_round:.0f} rounds"
    )
    return method


def wide(parameters):
    in_rounds(f"{parameters:,} parameters of a very cheap JAX loss", cheap_jax(parameters), "lagged")
    problem = wide_logistic(parameters)
    for controls in ("lagged", "path"):
        method = in_rounds(f"{parameters:,} sparse columns", problem, controls)
    tracemalloc.start()
    fk.stability(problem, method)
    peak, state = tracemalloc.get_traced_memory()[1], 8 * parameters * (CLIENTS + 2)
    print(f"peak memory {peak / 1e6:.0f} MB, {peak / state:.0f} times the method's state")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", nargs="?", help="the folder of public tables; without it the heart data is skipped"
    )
    parser.add_argument("--parameters", type=int, default=50_000, help="0 to skip the large model")
    options = parser.parse_args()
    if options.data:
        heart(options.data)
    if options.parameters:
        wide(options.parameters)


if __name__ == "__main__":
    main()
