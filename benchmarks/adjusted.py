"""Processor time of an effect, a weighted fit and twenty imputations, as the rows grow.

python benchmarks/adjusted.py [--rows 10000 100000 1000000]
"""

import argparse
import resource
import time

import numpy as np
import pandas as pd

import fedkeel as fk

SITES, TERMS = 20, "x0 + x1 + x2 + x3 + x4 + x5 + flag"
ANALYSES = {
    "effect": (f"y ~ arm + {TERMS}", {"effect": "arm"}),
    "propensity": ("y ~ arm", {"propensity": f"arm ~ {TERMS}"}),
    "impute": (f"y ~ arm + {TERMS}", {"impute": 20}),
}


def table(rows):
    """A number and a flag are each missing in 15% of the rows."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 6))).add_prefix("x")
    frame["flag"], frame["arm"] = ((frame[x] / 2 > random.logistic(size=rows)) * 1.0 for x in ("x0", "x1"))
    frame["y"] = (frame.sum(axis=1) / 3 > random.logistic(size=rows)) * 1
    gaps = {name: frame[name].mask(random.random(rows) < 0.15) for name in ("x0", "flag")}
    return frame.assign(site=random.integers(SITES, size=rows), **gaps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    fk.fit("y ~ arm", table(100))  # so that no import is timed
    for rows in parser.parse_args().rows:
        frame = table(rows)
        for name, (formula, options) in ANALYSES.items():
            start = time.process_time()
            fit = fk.fit(formula, frame, site="site", **options)
            seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(
                f"{rows:>9,} {name:<10} {seconds:6.1f} s {fit.exchanges:3} exchanges {peak >> 10:5} MB",
                flush=True,
            )
