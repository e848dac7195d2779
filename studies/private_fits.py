"""How far a private fit is from the pooled one, and whether its intervals hold, over bootstrap samples.

    python -m studies.private_fits DATA [SAMPLES] [TABLE ...]

The error is the slopes' rms distance from the sample's pooled fit, in its standard errors. An interval
holds if it covers the whole table's fit. Private gradient descent is tuned at no cost to its privacy.
"""

import functools
import logging
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import fedkeel as fk
from fedkeel.privacy.accounting import single_sum
from fedkeel.tables.private.bounds import Bounds
from fedkeel.tables.private.fit import public_design
from fedkeel.tables.private.rows import BoundedRows
from fedkeel.tables.private.sums import model_rows
from fedkeel.tables.site.source import open_node
from fedkeel.tables.study import Study

# Each table's file, family, outcome and ranges. The levels of its other columns are read from it.
TABLES = {
    "gusto": ("gusto.csv.gz", "binomial", "day30",
              "tx age Killip sysbp pulse miloc pmi sex height weight smk dia hyp",
              {"age": (18, 111), "sysbp": (0, 280), "pulse": (0, 250), "height": (140, 215),
               "weight": (35, 215)}),
    "ist": ("ist.csv.gz", "binomial", "ID14", "RXASP AGE SEX RSBP RCONSC",
            {"AGE": (16, 100), "RSBP": (70, 300)}),
    "tbi": ("tbi.csv", "binomial", "mort", "age motor_score pupil ct hypox hypots tsah edh",
            {"age": (14, 95)}),
    "heart": ("heart", "binomial", "disease", "age sex C(cp) trestbps thalach exang oldpeak",
              {"age": (18, 100), "trestbps": (0, 220), "thalach": (50, 220), "oldpeak": (-3.0, 7.0)}),
    "math": ("math_achieve.csv", "gaussian", "MathAch", "Minority Sex SES MEANSES",
             {"MathAch": (-5.0, 30.0), "SES": (-4.0, 4.0), "MEANSES": (-2.0, 2.0)}),
    "medpar": ("medpar.csv", "poisson", "los", "hmo white age80", {"los": (1, 120)}),
}  # fmt: skip


def load(data, name):
    """The complete rows, and the arguments of a private fit."""
    file, family, outcome, terms, ranges = TABLES[name]
    files = sorted((data / file).glob("*.csv")) or [data / file]
    columns = [outcome, *(term.removeprefix("C(").removesuffix(")") for term in terms.split())]
    read = (pd.read_csv(each, usecols=columns, keep_default_na=False, na_values=[""]) for each in files)
    table = pd.concat(read, ignore_index=True).dropna()
    bounds = {column: ranges.get(column) or sorted(table[column].unique()) for column in columns}
    return table, {"formula": f"{outcome} ~ {' + '.join(terms.split())}", "family": family, "bounds": bounds}


def pooled_fit(table, call):
    return fk.fit(call["formula"], table, call["family"], accept=list(table))


def distance(params, pooled):
    return np.sqrt((((params - pooled.params) / pooled.bse)[1:] ** 2).mean())


def outcomes(table, call, epsilon, samples):
    """For each sample: the error, the share of intervals that hold, and their width over the pooled ones'."""
    truth = pooled_fit(table, call).params
    for seed in range(samples):
        sample = table.sample(frac=1, replace=True, random_state=seed)
        pooled = pooled_fit(sample, call)
        fit = fk.fit(data=sample, **call, privacy=fk.Privacy(epsilon=epsilon), seed=seed)
        if not fit.reached or fit.covariance is None:
            yield distance(fit.last_params, pooled), np.nan, np.nan
        else:
            ends = fit.conf_int()
            held = (ends.lower < truth) & (truth < ends.upper)
            yield distance(fit.params, pooled), held.mean(), (fit.bse / pooled.bse).median()


def gradient_descent(table, call, epsilon, trials=4):
    """The error with momentum at a step, clip and rounds that beat their neighbours on a lattice."""
    study = Study.of(call["formula"], family=call["family"])
    design, bounds, _ = public_design(study, Bounds.of(call["bounds"]))
    (source,) = open_node(table).values()
    X, y, _ = map(np.float32, model_rows(design, BoundedRows.of_node(source.node, design.study, bounds)))
    pooled = pooled_fit(table, call)
    noise, lengths = single_sum(fk.Privacy(epsilon=epsilon)).noise, np.linalg.norm(X, axis=1)

    def setting(point):
        return 2.0 ** point[0], 1.4 ** point[1] * X.shape[1] ** 0.5, round(200 * 2.0 ** point[2])

    @functools.cache
    def error(point):
        (step, clip, rounds), rng = setting(point), np.random.default_rng(0)
        params = velocity = mean = np.zeros((trials, X.shape[1]), np.float32)
        for round_ in range(rounds):
            total = (special.expit(params @ X.T) - y).clip(-clip / lengths, clip / lengths) @ X
            total += rng.normal(0, clip * noise * np.sqrt(rounds), total.shape)
            velocity = 0.9 * velocity + total / len(y)
            params = params - step * velocity
            mean = mean + (params - mean) / max(round_ + 1 - rounds // 3, 1)
        return np.median([distance(slopes, pooled) for slopes in mean / design.scales])

    point, moves = (0, 0, 0), np.vstack([np.zeros(3, int), np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    while (best := min(map(tuple, (point + moves).tolist()), key=error)) != point:
        point = best
    return error(point), *setting(point)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    samples = int(sys.argv[2]) if len(sys.argv) > 2 else 200
    for name in sys.argv[3:] or TABLES:
        table, call = load(Path(sys.argv[1]), name)
        for epsilon in (1, 3):
            found = pd.DataFrame(outcomes(table, call, epsilon, samples), columns=["error", "held", "width"])
            print(
                f"{name}, ε = {epsilon}: error {found.error.median():.2f}, intervals in "
                f"{found.held.count()} of {samples}, coverage {found.held.mean():.3f}, "
                f"width {found.width.mean():.2f}",
                flush=True,
            )
            if call["family"] == "binomial":
                tuned = "  tuned gradient descent: error {:.2f} at step {:g}, clip {:.1f} and {} rounds"
                print(tuned.format(*gradient_descent(table, call, epsilon)), flush=True)
