"""Every method, family and command, timed on a tiny input and on inputs ten times apart.

python -m benchmarks.tour [methods] [families] [commands]

Python calls are timed on their first use, compilation included. Commands are whole processes.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fedkeel as fk
from benchmarks.scale import random_logistic
from fedkeel.cli.method_options import METHODS

ROWS = (400, 50_000, 500_000)
SITES, COLUMNS = 8, 12
TERMS = " + ".join(f"x{j}" for j in range(COLUMNS)) + " + ward"
# getrusage would report the peak of this process too, from which the command is forked.
WITH_PEAK_MEMORY = """
from fedkeel.cli import main
status = main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
raise SystemExit(status)
"""
FAMILIES = {
    "gaussian": "weight",
    "binomial": "ill",
    "poisson": "visits",
    "multinomial": "grade",
    "cox": "Surv(days, ill)",
}


def table(rows):
    rng = np.random.default_rng(rows)
    site = rng.integers(SITES, size=rows)
    x = rng.normal(site[:, None] / 8, 1, (rows, COLUMNS)).round(3)
    risk = x[:, 0] / 2 - x[:, 1] / 3
    return pd.DataFrame(x, columns=[f"x{j}" for j in range(COLUMNS)]).assign(
        hospital=site,
        ward=rng.choice(list("abcde"), rows),
        weight=(risk + rng.normal(size=rows)).round(3),
        ill=(rng.logistic(size=rows) < risk).astype(int),
        visits=rng.poisson(np.exp(risk)),
        grade=np.array(["low", "middle", "high"])[np.digitize(risk + rng.logistic(size=rows), [-1, 1])],
        days=rng.exponential(300 * np.exp(-risk)).round() + 1,
    )


def once(call, *arguments, **settings):
    began = time.perf_counter()
    call(*arguments, **settings)
    return time.perf_counter() - began


def methods(rows):
    """Seconds for 20 rounds, with the loss."""
    problem = random_logistic(np.random.default_rng(0).multinomial(rows - SITES, np.arange(1, 9) / 36) + 1)
    for name, kind in METHODS.items():
        fields = getattr(fk, kind).__dataclass_fields__
        usual = {"step": 0.1, "local_steps": 10, "mu": 0.1} if "step" in fields else {}
        method = getattr(fk, kind)(**{key: value for key, value in usual.items() if key in fields})
        yield name, once(fk.run, problem, method, 20)
    scaffold = fk.Scaffold(step=0.1, local_steps=10, controls="lagged")
    yield "fk.stability", once(fk.stability, problem, scaffold)
    yield "fk.stability_map", once(fk.stability_map, problem, scaffold)


def families(rows):
    """Seconds for fk.fit."""
    frame = table(rows)
    for family, outcome in FAMILIES.items():
        yield family, once(fk.fit, f"{outcome} ~ {TERMS}", frame, family, site="hospital")


def commands(rows):
    """Seconds, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        table(rows).to_csv(file := Path(folder) / "table.csv", index=False)
        model = [file, "--site", "hospital", "--formula", f"ill ~ {TERMS}"]
        scaffold = ["--method", "scaffold", "--step", "0.5", "--local-steps", "5"]
        for name, arguments in {
            "describe": ["describe", file, "--site", "hospital"],
            "fit": ["fit", *model],
            "fit --out": ["fit", *model, "--out", "model"],
            "fit --validate": ["fit", *model, "--validate"],
            "fit, SCAFFOLD, --checkpoint": ["fit", *model, *scaffold, "--checkpoint", "saves"],
            "predict": ["predict", "model", file, "--out", "predictions.csv"],
            "stability": ["stability", *model, *scaffold],
            "stability --out": ["stability", *model, *scaffold, "--out", "verdict"],
            "compare": ["compare", *model, "--rounds", "20", "--out", "comparison"],
        }.items():
            began, command = time.perf_counter(), [sys.executable, "-c", WITH_PEAK_MEMORY, *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            yield name, f"{time.perf_counter() - began:.1f} s, {int(done.stdout.split()[-1]) / 1024:.0f} MB"


def main(*names):
    for part in (methods, families, commands):
        if not names or part.__name__ in names:
            columns = {f"{rows:,} rows": dict(part(rows)) for rows in ROWS}
            print(part.__doc__, pd.DataFrame(columns).round(2), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
