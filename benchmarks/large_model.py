"""Peak memory of FedAvg across real sites on loopback, in copies of the model. For Linux.

    python benchmarks/large_model.py MEGABYTES SITES [--no-secure-sums] [--watched]

With --watched the loss is evaluated and a checkpoint saved in each round. The program's own memory is what
the same run takes with a model of next to no size.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LAYERS = 16


def build(files):
    import torch
    from torch import nn

    import fedkeel as fk

    torch.manual_seed(0)
    rows = torch.from_numpy(np.load(files[0]))
    width = rows.shape[1]
    module = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
    # A large module is never compiled. If the tiny one were, the compiler would count as the program's own.
    return fk.from_torch(module, nn.functional.mse_loss, {files[0].stem: (rows, rows)}, compile=False)


def peak(process):
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def peaks(width, sites, *flags):
    import fedkeel as fk

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"site{number}.npy") for number in range(int(sites))]
        for seed, file in enumerate(files):
            np.save(file, np.random.default_rng(seed).normal(size=(12, int(width))).astype(np.float32))
        os.chdir(Path(__file__).parent)
        secure = False if "--no-secure-sums" in flags else None
        watched = {"checkpoint": Path(folder, "saves"), "checkpoint_every": 1}
        looks = watched if "--watched" in flags else {"eval_every": 0}
        with fk.rehearse(files, train="large_model:build", secure_sums=secure, timeout=3600) as federation:
            method = fk.FedAvg(step=0.1, local_epochs=1, batch_size=8)
            assert fk.run(federation.problem(), method, rounds=2, **looks).rounds == 2
            children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            coordinator, *others = map(peak, children)
            return {"analyst": peak("self"), "site": max(others), "coordinator": coordinator}


def main(megabytes, *arguments):
    def measured(width):
        command = [sys.executable, __file__, "--width", str(width), *arguments]
        return json.loads(subprocess.check_output(command))

    own, large = measured(8), measured(round((float(megabytes) * 1e6 / 4 / LAYERS) ** 0.5))
    for who, most in large.items():
        copies = (most - own[who]) / float(megabytes)
        print(f"{who}: {most:.0f} MB, which is {copies:.1f} copies above its own {own[who]:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1] == "--width":
        print(json.dumps(peaks(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
