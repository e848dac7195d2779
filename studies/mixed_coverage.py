"""How often a mixed model's 95% intervals hold the truth, and how often a plain fit says that sites differ.

    python -m studies.mixed_coverage [--repeats 1000] [--seed 0]

Each table has sites of very unequal size, a patient's column x, and an arm that whole sites share.
"""

import argparse

import numpy as np
import pandas as pd

import fedkeel as fk

TRUTH = pd.Series({"Intercept": -0.5, "x": 0.5, "arm": 0.4})
CASES = [  # the family, the sites, and the standard deviations of their intercepts and slopes
    ("gaussian", 10, 0.5, 0),
    ("gaussian", 20, 0.5, 0.3),
    ("binomial", 30, 0.6, 0),
    ("poisson", 30, 0.4, 0),
]


def table(random, family, sites, sd, slope):
    site = np.repeat(np.arange(sites), np.ceil(random.lognormal(3, 0.8, sites)).astype(int))
    x, arm = random.normal(size=len(site)), site % 2
    intercepts, slopes = (random.normal(0, spread, sites)[site] for spread in (sd, slope))
    predictor = TRUTH["Intercept"] + intercepts + (TRUTH["x"] + slopes) * x + TRUTH["arm"] * arm
    if family == "gaussian":
        y = predictor + random.normal(size=len(site))
    else:
        y = (
            random.poisson(np.exp(predictor))
            if family == "poisson"
            else predictor > random.logistic(size=len(x))
        )
    return pd.DataFrame({"centre": site, "x": x, "arm": arm, "y": y * 1})


def coverage(random, repeats, family, sites, sd, slope):
    """A fit that reaches no answer counts as a miss."""
    formula, held, failed = f"y ~ x + arm + ({'1 + x' if slope else '1'} | centre)", 0 * TRUTH, 0
    for _ in range(repeats):
        fit = fk.fit(formula, table(random, family, sites, sd, slope), family)
        if fit.reached:
            ends = fit.conf_int()
            held += (ends["lower"] < TRUTH) & (ends["upper"] > TRUTH)
        failed += not fit.reached
    shares = ", ".join(f"{term} {share:.1%}" for term, share in (held / repeats).items())
    return f"{family}, {sites} sites, {formula}: {shares}; {failed} without a fit"


def cautions(random, repeats, family, sd):
    fits = (fk.fit("y ~ x + arm", table(random, family, 30, sd, 0), family, "centre") for _ in range(repeats))
    said = sum(any("sites differ" in caution for caution in fit.cautions) for fit in fits)
    return f"{family}, 30 sites with a standard deviation of {sd}: the caution in {said} of {repeats}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cautions", action="store_true", help="count the plain fits' cautions instead")
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    if options.cautions:
        for family in ("gaussian", "binomial", "poisson"):
            for sd in (0, 0.6):
                print(cautions(random, options.repeats, family, sd), flush=True)
    else:
        for case in CASES:
            print(coverage(random, options.repeats, *case), flush=True)


if __name__ == "__main__":
    main()
