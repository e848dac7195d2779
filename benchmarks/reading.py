"""Processor time to read text tables and fit a small model, and to describe a very wide table.

    python benchmarks/reading.py [--rows 300000] [--columns 10000]

Imports and the first call are not timed, and each figure is the least of three runs.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fedkeel as fk

FORMULA = "died ~ age + sex + C(ward) + chol + dose"
DIALECTS = {
    "commas": {},
    "semicolons and decimal commas": {"sep": ";", "decimal": ","},
    "tabs and decimal commas": {"sep": "\t", "decimal": ","},
    "quoted decimal commas": {"decimal": ","},
}


def patients(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "hospital": random.integers(20, size=rows),
            "age": random.normal(60, 10, rows).round(1),
            "sex": random.choice(["F", "M"], rows),
            "ward": random.integers(1, 6, rows),
            "dose": random.gamma(3, 1, rows).round(5),
            "died": random.integers(2, size=rows),
            "chol": random.normal(5, 1, rows).round(2),
        }
    )
    return table.assign(chol=table["chol"].where(random.random(rows) > 0.05))


def least_time(work, runs=3):
    times = []
    for _ in range(runs):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--columns", type=int, default=10_000)
    options = parser.parse_args()
    fk.fit(FORMULA, patients(1000), site="hospital")
    with tempfile.TemporaryDirectory() as folder:
        path, table = Path(folder, "table.csv"), patients(options.rows)
        for name, dialect in DIALECTS.items() if options.rows else ():
            table.to_csv(path, index=False, **dialect)
            print(f"{least_time(lambda: fk.fit(FORMULA, path, site='hospital')):6.2f} s  fit, with {name}")
    if options.columns:
        values = np.random.default_rng(0).normal(size=(3, 200, options.columns)).round(3)
        sites = [pd.DataFrame(each).add_prefix("x") for each in values]
        print(
            f"{least_time(lambda: str(fk.describe(sites)), 1):6.2f} s  describe {options.columns:,} columns"
        )


if __name__ == "__main__":
    main()
