"""Logistic models with random intercepts, beside R's glmer with the same quadrature; and time by rows.

    python -m benchmarks.mixed glmer DATA [--points 10]
    python -m benchmarks.mixed large [--rows 10000 100000 1000000]

Each side is timed on a table that it has already read, and imports are not timed. R needs lme4.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.tables.fit import fit

MODELS = [
    ("gusto.csv.gz", "grps", "day30 ~ I(age/10) + sex + Killip + hyp + hrt + miloc + tx"),
    ("ist.csv.gz", "HOSPNUM", "ID14 ~ RXASP + I(AGE/10) + SEX + I(RSBP/10) + RCONSC"),
]
GLMER = """
given <- commandArgs(TRUE)
suppressMessages(library(lme4))
rows <- read.csv(given[1])
spent <- system.time(fit <- glmer(as.formula(given[2]), rows, binomial, nAGQ = as.integer(given[3])))
cat(spent[["elapsed"]], spent[["user.self"]] + spent[["sys.self"]], logLik(fit))
"""


def timed(*arguments, **options):
    """The fit, and its seconds by the clock and of the processor."""
    began = np.array([time.perf_counter(), time.process_time()])
    result = fit(*arguments, **options)
    if not result.reached:
        raise fk.NoFit(result.message)
    return result, np.array([time.perf_counter(), time.process_time()]) - began


def beside_glmer(data, points):
    for file, site, terms in MODELS:
        formula, rows = f"{terms} + (1 | {site})", pd.read_csv(data / file, low_memory=False)
        ours, spent = timed(formula, rows, site=site, quadrature=points)
        command = ["Rscript", "-e", GLMER.strip().replace("\n", ";"), str(data / file), formula, str(points)]
        *theirs, likelihood = map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split())
        print(f"{file}: {ours.rows:,} rows, {len(ours.sites)} sites, {ours.exchanges} exchanges")
        print(f"  fedkeel {spent[0]:6.2f} s (processor {spent[1]:6.2f} s), log-likelihood {ours.llf:.3f}")
        print(f"  glmer   {theirs[0]:6.2f} s (processor {theirs[1]:6.2f} s), log-likelihood {likelihood:.3f}")
        print(f"  {theirs[0] / spent[0]:.1f} times as fast ({theirs[1] / spent[1]:.1f} by the processor)")


def table(rows):
    """Ten columns, in wards of 20 rows on average, at 20 sites."""
    random = np.random.default_rng(0)
    ward, frame = random.integers(rows // 20, size=rows), pd.DataFrame(random.normal(size=(rows, 10)))
    effect = frame @ random.normal(0, 0.3, 10) + random.normal(0, 0.5, rows // 20)[ward] - 1
    outcomes = {"binary": effect > random.logistic(size=rows), "number": effect + random.normal(size=rows)}
    return frame.add_prefix("x").assign(ward=ward, site=ward % 20, **outcomes)


def large(sizes):
    terms = " + ".join(f"x{j}" for j in range(10))
    for rows in sizes:
        frame = table(rows)
        for outcome, effects in (
            ("number", "1"),
            ("number", "1 + x0"),
            ("binary", "1"),
            ("binary", "1 + x0"),
        ):
            result, spent = timed(f"{outcome} ~ {terms} + ({effects} | ward)", frame, site="site")
            print(
                f"{rows:>9,} rows, {outcome}, ({effects} | ward): {spent[0]:.2f} s "
                f"(processor {spent[1]:.2f} s), {result.exchanges} exchanges",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["glmer", "large"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--points", type=int, default=10)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    options = parser.parse_args()
    if options.part == "large":
        large(options.rows)
    elif options.data is None:
        parser.error("glmer needs the folder of data")
    else:
        beside_glmer(options.data, options.points)


if __name__ == "__main__":
    main()
