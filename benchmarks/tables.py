"""Time and memory of table fits, beside statsmodels' formula fit of the pooled frame.

    python benchmarks/tables.py large [--rows 100000 1000000] [--family binomial] [--packages fedkeel]
    python benchmarks/tables.py heart DATA

Each measurement runs in a process of its own. Memory is the peak above what the table itself holds,
and imports are not timed; `heart` times whole commands.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

COLUMNS, SITES = 50, 20
HEART = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"


def table(rows, family):
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    columns = random.standard_normal((COLUMNS, rows))
    effect = random.normal(size=COLUMNS) / COLUMNS**0.5 @ columns - 1
    frame = pd.DataFrame(columns.T, columns=[f"x{j}" for j in range(COLUMNS)], copy=False)
    outcomes = {
        "binomial": lambda: (effect > random.logistic(size=rows)).astype(int),
        "gaussian": lambda: effect + random.normal(size=rows),
        "poisson": lambda: random.poisson(np.exp(effect)),
    }
    frame["y"], frame["site"] = outcomes[family](), random.integers(SITES, size=rows)
    return frame


def fitter(package, family):
    if package == "fedkeel":
        from fedkeel import fit

        return lambda formula, frame: fit(formula, frame, family, site="site")
    import statsmodels.formula.api as smf

    # For each family its own estimator, which is faster than `glm`.
    model = {"binomial": smf.logit, "gaussian": smf.ols, "poisson": smf.poisson}[family]
    return lambda formula, frame: model(formula, frame).fit(disp=False)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(package, family, rows):
    fit, frame = fitter(package, family), table(rows, family)
    formula = "y ~ " + " + ".join(f"x{j}" for j in range(COLUMNS))
    held, began = peak_megabytes(), time.perf_counter()
    result = fit(formula, frame)
    answer = [*result.params, *result.bse]
    print(json.dumps([time.perf_counter() - began, peak_megabytes() - held, answer]))


def large(options):
    print(f"{'rows':>9} {'package':12} {'seconds':>8} {'MB':>6}  largest difference")
    for rows in options.rows:
        first = None
        for package in options.packages:
            command = [sys.executable, __file__, "one", package, options.family, str(rows)]
            seconds, memory, answer = json.loads(subprocess.check_output(command))
            first = first or answer
            difference = max(abs(a - b) for a, b in zip(first, answer, strict=True))
            print(f"{rows:9} {package:12} {seconds:8.2f} {memory:6.0f}  {difference:.1e}", flush=True)


def heart(options):
    program = Path(sys.executable).with_name("fedkeel")
    files = sorted((options.data / "heart").glob("*.csv"))
    for name, arguments in {"--help": ["--help"], "fit": ["fit", *files, "--formula", HEART]}.items():
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run([program, *arguments], check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(f"fedkeel {name}: median {statistics.median(seconds):.2f} s of 5, slowest {max(seconds):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("large")).set_defaults(run=large)
    command.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    command.add_argument("--family", choices=["binomial", "gaussian", "poisson"], default="binomial")
    command.add_argument("--packages", nargs="+", default=["fedkeel", "statsmodels"])
    (command := commands.add_parser("heart")).set_defaults(run=heart)
    command.add_argument("data", type=Path)
    (command := commands.add_parser("one")).set_defaults(run=lambda o: measure(o.package, o.family, o.rows))
    for name, kind in (("package", str), ("family", str), ("rows", int)):
        command.add_argument(name, type=kind)
    options = parser.parse_args()
    options.run(options)
