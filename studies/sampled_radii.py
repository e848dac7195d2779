"""Is the radius under sampling and dropouts that of a long product of hand-written random matrices?

    python -m studies.sampled_radii [--settings 120] [--seed 0]

The exit status is 1 unless nine in ten are within 2%, with no wrong verdict outside 0.98 to 1.02.
"""

import argparse

import numpy as np
import pandas as pd

import fedkeel as fk
from studies.noisy_runs import method_of

RUNS, ROUNDS = 200, 600


def true_growth(kind, hessians, weights, step, local_steps, cohort, dropout, rng):
    """From the papers' updates on many runs side by side, with c derived from the c_i."""
    count, size = hessians.shape[:2]
    powers = [np.linalg.matrix_power(np.eye(size) - step * hessians, k) for k in range(local_steps + 1)]
    ends, sums = powers[-1], step * sum(powers[:-1])
    x, own, logs = rng.normal(size=(RUNS, 1, size)), np.zeros((RUNS, count, size)), []

    def times(matrices, vectors):
        return (matrices @ vectors[..., None])[..., 0]

    for _ in range(ROUNDS):
        drawn = rng.random((RUNS, count)).argsort().argsort() < cohort
        present = (drawn & (rng.random((RUNS, count)) >= dropout))[..., None]
        if kind == "fresh":
            own = np.where(present, times(hessians, x), own)
        gaps = own - (weights @ own)[:, None]
        y = times(ends, x) + times(sums, gaps)
        if kind in ("lagged", "path"):
            new = times(hessians, x) if kind == "lagged" else gaps + (x - y) / (local_steps * step)
            own = np.where(present, new, own)
        shares = present * weights[:, None]
        x = x + (shares * (y - x)).sum(1, keepdims=True) / np.maximum(shares.sum(1, keepdims=True), 1e-300)
        lengths = np.sqrt((x**2).sum((1, 2)) + (own**2).sum((1, 2)))[:, None, None]
        x, own = x / lengths, own / lengths
        logs.append(np.log(lengths).mean())
    return float(np.exp(np.mean(logs[ROUNDS // 4 :])))


def study(settings, seed):
    rng, rows = np.random.default_rng(seed), []
    for number in range(settings):
        if number % 6 == 0:  # six settings share their shapes, and so a compilation
            count, size = int(rng.integers(3, 16)), int(rng.integers(1, 7))
            kind, cohort = str(rng.choice(["lagged", "fresh", "path", "fedavg"])), int(rng.integers(1, count))
        roots = rng.normal(size=(count, size, size + 1)) * np.exp(rng.normal(size=(count, 1, 1)) / 1.5)
        hessians, weights = roots @ roots.swapaxes(1, 2), rng.dirichlet(np.full(count, 3))
        step = 2 ** rng.uniform(-2.5, 1.4) / np.linalg.eigvalsh(hessians).max()
        local_steps, dropout = round(2 ** rng.uniform(0, 4.5)), float(rng.choice([0, 0, 0.3]))
        problem = fk.quadratic(hessians, rng.normal(size=(count, size)), weights)
        method = method_of(kind, step, local_steps=local_steps)
        verdict = fk.stability(problem, method, clients_per_round=cohort, dropout=dropout)
        truth = true_growth(kind, hessians, weights, step, local_steps, cohort, dropout, rng)
        rows.append({"true": truth, "radius": verdict.radius, "tolerance": verdict.tolerance})
        rows[-1]["wrong"] = not 0.98 <= truth <= 1.02 and verdict.stable is not (truth < 1)
    return pd.DataFrame(rows).assign(error=lambda frame: (frame.radius / frame.true - 1).abs())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--settings", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    frame = study(options.settings, options.seed)
    close, covered = frame.error <= 0.02, (frame.radius - frame.true).abs() <= frame.tolerance
    print(f"{len(frame)} settings, {(frame.true > 1).sum()} growing; wrong verdicts: {frame.wrong.sum()}")
    print(f"within 2%: {close.sum()}; within the stated tolerance: {covered.sum()}")
    print(f"median error {frame.error.median():.2%}, largest {frame.error.max():.2%}")
    return int(close.mean() < 0.9 or frame.wrong.any())


if __name__ == "__main__":
    raise SystemExit(main())
