"""Exchanges to a relative gap of 1e-8 in logistic regression, on standardised columns with l2 = 1/rows.

python benchmarks/exchanges.py DATA [--tables NAME ...] [--scaffold] [--time]

docs/api.md names the tables' sources.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.special import expit

import fedkeel as fk

GAP, FAILURE = 1e-8, 400  # a run that never arrives counts as FAILURE exchanges
MAIN = ["heart", "tbi", "burn1000", "gusto", "ist", "a9a", "phishing"]

# file, site, outcome, numbers, categories
TABLES = {
    "heart": (
        "heart/*.csv",
        "file",
        "disease == 1",
        "age sex trestbps chol fbs thalach exang oldpeak",
        "cp restecg",
    ),
    "tbi": ("tbi.csv", "name", "mort == 1", "age hypox hypots tsah edh", "motor_score pupil ct"),
    "burn1000": ("burn1000.csv", "facility", "death == 'Dead'", "age tbsa", "gender race inh_inj flame"),
    "gusto": (
        "gusto.csv.gz",
        "regl",
        "day30 == 1",
        "age sho hig dia hyp hrt ttr ste pulse sysbp height weight htn",
        "sex Killip miloc pmi smk tx",
    ),
    "ist": (
        "ist.csv.gz",
        "COUNTRY",
        "ID14 == 1",
        "AGE RSBP RDELAY",
        "SEX RCONSC RXASP RSLEEP RCT RVISINF STYPE",
    ),
    "indo_rct": (
        "indo_rct.csv",
        "site",
        "outcome == '1_yes'",
        "age risk",
        "gender sod pep recpanc precut difcan pdstent train rx",
    ),
    "medpar": ("medpar.csv", "provnum", "died == 1", "los hmo white age80", "type"),
    "math_achieve": ("math_achieve.csv", "School", "MathAch > 13", "SES MEANSES", "Minority Sex"),
    "lung": ("lung.csv", "inst", "status == 2", "age sex ph.ecog ph.karno pat.karno wt.loss", ""),
}


def load(folder, name):
    """The standardised design with an intercept, the outcome, and each site's rows."""
    if name in TABLES:
        pattern, site, outcome, numbers, categories = TABLES[name]
        options = {"keep_default_na": False, "na_values": [""], "low_memory": False}
        files = [pd.read_csv(path, **options).assign(file=path.name) for path in sorted(folder.glob(pattern))]
        columns = numbers.split() + categories.split()
        frame = pd.concat(files).dropna(subset=[site, *columns]).reset_index(drop=True)
        design = pd.get_dummies(frame[columns], columns=categories.split(), drop_first=True).to_numpy(float)
        y, sites = frame.eval(outcome).to_numpy(float), list(frame.groupby(site).indices.values())
    else:
        from sklearn.datasets import load_svmlight_file

        design, labels = load_svmlight_file(str(folder / "libsvm" / f"{name}.gz"))
        design, y = design.toarray(), (labels > 0).astype(float)
        sites = np.array_split(np.argsort(y, kind="stable"), 10)
    return np.column_stack([np.ones(len(y)), stats.zscore(design[:, design.std(axis=0) > 0])]), y, sites


def pooled(w, design, y):
    z = design @ w
    return np.mean(np.logaddexp(0, z) - y * z) + w @ w / 2 / len(y), ((expit(z) - y) @ design + w) / len(y)


def target_loss(design, y):
    """The loss at the relative gap, with the minimum from SciPy's exact trust-region method."""

    def hessian(w, *_):
        z = design @ w
        return ((design.T * (expit(z) * expit(-z))) @ design + np.eye(len(w))) / len(y)

    start, options = np.zeros(design.shape[1]), {"gtol": 1e-11}
    best = optimize.minimize(pooled, start, (design, y), "trust-exact", True, hessian, options=options).fun
    return best + GAP * (np.log(2) - best)


def scipy_exchanges(design, y, target):
    losses = []

    def counted(w):
        loss, gradient = pooled(w, design, y)
        losses.append(loss)
        return loss, gradient

    options = {"maxcor": 30, "ftol": 0, "gtol": 1e-9}
    optimize.minimize(counted, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B", options=options)
    return next(count for count, loss in enumerate(losses, 1) if loss <= target)


class Reached(Exception):
    """Carries the history's row out of a run that need not go on."""


def first_row_at(problem, method, target, rounds=FAILURE):
    def watch(row, _):
        if row["loss"] <= target:
            raise Reached(row)

    try:
        fk.run(problem, method, rounds=rounds, callback=watch, progress=False)
    except Reached as reached:
        return reached.args[0]
    return None


def best_scaffold(problem, target):
    """The grid's fewest exchanges and their gradients. A run ends once it cannot beat the best so far."""
    best = {"exchanges": FAILURE, "gradient_evaluations": np.nan}
    grid = fk.grid(fk.Scaffold, local_steps=[16, 64, 4], step=[1, 3, 0.3, 0.1], controls=["path", "lagged"])
    for method in grid:
        row = first_row_at(problem, method, target, rounds=int(best["exchanges"]) - 1)
        best = row if row and row["exchanges"] < best["exchanges"] else best
    return best


def seconds(problem, method, rounds):
    """The second of two runs, so that compiling is left out."""
    for _ in range(2):
        began = time.perf_counter()
        fk.run(problem, method, rounds=rounds, eval_every=0, progress=False)
    return time.perf_counter() - began


def measure(folder, name, scaffold=False, timed=False):
    design, y, sites = load(folder, name)
    problem, target = (
        fk.glm([(design[rows], y[rows]) for rows in sites], l2=1 / len(y)),
        target_loss(design, y),
    )
    line = {"sites": len(sites), "columns": design.shape[1], "SciPy": scipy_exchanges(design, y, target)}
    for label, method in {"LBFGS": fk.LBFGS(), "Auto": fk.Auto()}.items():
        row = first_row_at(problem, method, target)
        line |= {label: row["exchanges"], f"{label} passes": row["gradient_evaluations"] / len(y)}
        if timed:
            line[f"{label} ms"] = 1000 * seconds(problem, method, row["round"])
    if scaffold:
        row = best_scaffold(problem, target)
        line |= {"SCAFFOLD": row["exchanges"], "SCAFFOLD passes": row["gradient_evaluations"] / len(y)}
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", default=MAIN, choices=sorted({*MAIN, *TABLES}))
    parser.add_argument("--scaffold", action="store_true", help="also search SCAFFOLD's grid, which is slow")
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    lines = {
        name: measure(arguments.data, name, arguments.scaffold, arguments.time) for name in arguments.tables
    }
    table = pd.DataFrame.from_dict(lines, orient="index")
    print(table.to_string(float_format="%.0f"))
    for rival in table.columns.intersection(["SciPy", "LBFGS", "SCAFFOLD"]):
        print(f"{rival} / Auto, geometric mean: {stats.gmean(table[rival] / table.Auto):.2f}", end="; ")
        print(f"with one more exchange for Auto: {stats.gmean(table[rival] / (table.Auto + 1)):.2f}")


if __name__ == "__main__":
    main()
