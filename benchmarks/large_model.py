"""Peak memory of FedAvg across real sites on loopback, in copies of the model. For Linux.

    python benchmarks/large_model.py MEGABYTES SITES

The program's own memory is what the same run takes with a model of next to no size.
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
    return fk.from_torch(module, nn.functional.mse_loss, {files[0].stem: (rows, rows)})


def peak(process):
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def peaks(width, sites):
    import fedkeel as fk

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"site{number}.npy") for number in range(sites)]
        for seed, file in enumerate(files):
            np.save(file, np.random.default_rng(seed).normal(size=(12, width)).astype(np.float32))
        os.chdir(Path(__file__).parent)
        with fk.rehearse(files, train="large_model:build", timeout=3600) as federation:
            fk.run(federation.problem(), fk.FedAvg(step=0.1, local_steps=2), rounds=2, eval_every=0)
            children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            coordinator, *others = map(peak, children)
            return {"analyst": peak("self"), "site": max(others), "coordinator": coordinator}


def main(megabytes, sites):
    def measured(width):
        return json.loads(subprocess.check_output([sys.executable, __file__, "--width", str(width), sites]))

    own, large = measured(8), measured(round((float(megabytes) * 1e6 / 4 / LAYERS) ** 0.5))
    for who, most in large.items():
        copies = (most - own[who]) / float(megabytes)
        print(f"{who}: {most:.0f} MB, which is {copies:.1f} copies above its own {own[who]:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1] == "--width":
        print(json.dumps(peaks(*map(int, sys.argv[2:]))))
    else:
        main(*sys.argv[1:])
