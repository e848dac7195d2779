"""Milliseconds per round on the workloads W1 to W5 and the modules M1 to M5, beside the peers.

python -m benchmarks.rounds [--repeats N] [--gpu] [W1 W2 ...]      (after `sh benchmarks/peers/setup`)

Contestants take turns, each in a fresh process, so that a slow spell of the machine hits them all.
Each keeps its best median. With --gpu, the only peer is the plain loop, in this environment.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from benchmarks.peers.workloads import WORKLOADS

PEERS = Path(__file__).parent / "peers"
VENVS = Path(os.environ.get("TMPDIR", "/tmp")) / "peers"
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
TWO_PROCESSES = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29517"

# name: (virtual environment, arguments, environment)
CONTESTANTS = {
    "fedkeel": (None, "ours.py", {}),
    "fedkeel, SCAFFOLD": (None, "ours.py --method Scaffold", {}),
    "fedkeel, from_torch": (None, "ours.py --through torch", {}),
    "fedkeel, from_torch(compile=False)": (None, "ours.py --through torch-plain", {}),
    "FedJAX, JAX 0.10": ("fedjax", "google_fedjax.py", {}),
    "FedJAX, JAX 0.4": ("fedjax-old", "google_fedjax.py", {}),
    "FedJAX, JAX 0.4, pmap": ("fedjax-old", "google_fedjax.py", TWO_DEVICES),
    "pfl, 2 processes": ("pfl", f"{TWO_PROCESSES} apple_pfl.py --threads 1", {"GLOO_SOCKET_IFNAME": "lo"}),
    "PyTorch loop, 1 thread": ("pfl", "torch_loop.py --threads 1", {}),
    "PyTorch loop, 2 threads": ("pfl", "torch_loop.py --threads 2", {}),
}
IN_JAX = [name for name in CONTESTANTS if "torch" not in name.lower() and "pfl" not in name]
MODULES = [name for name, w in WORKLOADS.items() if not w.layers]
LEFT_OUT = {
    ("FedJAX, JAX 0.4, pmap", "W4"),  # it takes many seconds a round, and a peer at its worst tells nothing
    *itertools.product(IN_JAX, ["W5", *MODULES]),
    *itertools.product(["fedkeel, from_torch(compile=False)"], set(MODULES) - {"M2"}),  # the same route
}


def measure(name, workload, gpu):
    venv, arguments, environment = CONTESTANTS[name]
    environment = environment | ({} if gpu else {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"})
    python = sys.executable if venv is None or gpu else VENVS / venv / "bin" / "python"
    command = [python, *arguments.split(), workload]
    done = subprocess.run(command, cwd=PEERS, env=os.environ | environment, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if not lines:  # the exit status says less: pfl's processes sometimes abort as they shut down
        raise SystemExit(f"{name} failed on {workload}:\n{done.stderr[-2000:]}")
    return {"name": name} | json.loads(lines[-1])


def matrix_multiply_peak():
    """GFLOP/s in float32, the better of XLA's and PyTorch's on a large square product."""
    import jax.numpy as jnp
    import torch

    a, b, best = jnp.ones((2048, 2048)), torch.ones(2048, 2048), math.inf
    for product in [lambda: (a @ a).block_until_ready(), lambda: b @ b] * 10:
        began = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best / 1e9


def gigaflops(name):
    """A round's arithmetic: each layer's forward product, and its two gradients (one for the first)."""
    w = WORKLOADS[name]
    places = [28**2, 14**2, 1, 1] if w.model == "cnn" else [1] * len(w.layers)
    products = [math.prod(shape) * count for shape, count in zip(w.layers, places, strict=True)]
    return 2 * (3 * sum(products) - products[0]) * w.batch * w.steps * w.per_round / 1e9


def main(workloads=WORKLOADS, repeats=3, gpu=False):
    names = [name for name in CONTESTANTS if not gpu or name.startswith(("fedkeel", "PyTorch"))]
    turns = [(n, w) for w in workloads for _ in range(repeats) for n in names if (n, w) not in LEFT_OUT]
    lines = pd.DataFrame(measure(*turn, gpu) for turn in turns)
    ms, first = (
        lines.pivot_table(column, "name", "workload", "min", sort=False).reindex(names)
        for column in ("ms_per_round", "first_round_s")
    )
    peers, peak = ms[~ms.index.str.startswith("fedkeel")], matrix_multiply_peak()
    pytorch = peers[~peers.index.str.startswith("FedJAX")].min()
    floor = pd.Series({w: 1000 * gigaflops(w) / peak for w in workloads if w not in MODULES}, dtype=float)
    ratios = {
        "fastest peer / fedkeel": peers.min() / ms.loc["fedkeel"],
        "fastest PyTorch peer / from_torch": pytorch / ms.loc["fedkeel, from_torch"],
        "plain loop / from_torch": ms[ms.index.str.contains("loop")].min() / ms.loc["fedkeel, from_torch"],
        "SCAFFOLD / FedAvg": ms.loc["fedkeel, SCAFFOLD"] / ms.loc["fedkeel"],
        f"fedkeel's share of {peak:.0f} GFLOP/s": floor / ms.loc["fedkeel"],
        "from_torch's share": floor / ms.loc["fedkeel, from_torch"],
    }
    print("Milliseconds per round", ms, "Seconds to the end of round 1", first, sep="\n\n")
    print(pd.DataFrame(ratios).T.round(3), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gpu", action="store_true")
    main(**vars(parser.parse_args()))
