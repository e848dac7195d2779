"""How often the 95% intervals of imputed and propensity-weighted fits hold the truth.

python -m studies.adjusted_coverage [--imputed 400] [--weighted 1000]
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit

import fedkeel as fk

ROWS, SITES, IMPUTATIONS = 600, 3, 20
SLOPES = pd.Series({"age": 0.5, "marker": 0.7, "smoker": 0.6})


def incomplete(random, family):
    """One site has no marker. Elsewhere values are lost more often where the outcome is high."""
    site, age = np.arange(ROWS) % SITES, random.normal(size=ROWS)
    smoker = (0.5 * age > random.logistic(size=ROWS)) * 1.0
    marker = 0.5 * age + 0.4 * smoker + random.normal(size=ROWS)
    table = pd.DataFrame({"site": site, "age": age, "marker": marker, "smoker": smoker})
    predictor = table[SLOPES.index] @ SLOPES - 0.5
    y = (
        predictor + random.normal(size=ROWS)
        if family == "gaussian"
        else predictor > random.logistic(size=ROWS)
    )
    lost = random.random((2, ROWS)) < np.where(y > y.mean(), 0.35, 0.1)
    return table.assign(
        y=y * 1.0, marker=table["marker"].mask(lost[0] | (site == 0)), smoker=table["smoker"].mask(lost[1])
    )


def imputed(replicates):
    for family in ("gaussian", "binomial"):
        held = []
        for seed in range(replicates):
            table = incomplete(np.random.default_rng(seed), family)
            ends = fk.fit(
                "y ~ age + marker + smoker", table, site="site", impute=IMPUTATIONS, seed=seed
            ).conf_int()
            held.append((ends["lower"][SLOPES.index] < SLOPES) & (ends["upper"][SLOPES.index] > SLOPES))
        shares = ", ".join(f"{name} {share:.1%}" for name, share in pd.DataFrame(held).mean().items())
        print(f"imputed, {family}: {np.mean(held):.1%} ({shares})", flush=True)


def confounded(random, rows):
    """The table, each row's chance of treatment, and its own risk difference."""
    age, male = random.normal(size=rows), random.random(rows) < 0.5
    chance = expit(0.7 * age + 0.5 * male - 0.6)
    arm = random.random(rows) < chance
    untreated, treated = expit(1.5 * age + 0.5 * male - 0.5), expit(1.8 * age + 0.5 * male - 1)
    y = random.random(rows) < np.where(arm, treated, untreated)
    return (
        pd.DataFrame({"age": age, "male": male * 1, "arm": arm * 1, "y": y * 1}),
        chance,
        treated - untreated,
    )


def weighted(replicates):
    _, chance, own = confounded(np.random.default_rng(10**6), 4_000_000)
    for estimand, tilt in {"ate": None, "att": chance, "overlap": chance * (1 - chance)}.items():
        truth, held = np.average(own, weights=tilt), []
        for seed in range(replicates):
            table = confounded(np.random.default_rng(seed), ROWS)[0]
            fit = fk.fit("y ~ arm", table, "gaussian", propensity="arm ~ age + male", estimand=estimand)
            errors = np.array([fit.bse["arm"], fit.propensity.errors_if_fixed["arm"]])
            held.append(abs(fit.params["arm"] - truth) < 1.964 * errors)
        ours, fixed = np.mean(held, axis=0)
        print(f"weighted, {estimand}: {ours:.1%}; with the weights taken as known, {fixed:.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imputed", type=int, default=400, help="replicates of each imputed analysis")
    parser.add_argument("--weighted", type=int, default=1000, help="replicates of each weighted analysis")
    options = parser.parse_args()
    if options.imputed:
        imputed(options.imputed)
    if options.weighted:
        weighted(options.weighted)
