"""How often early stopping ends a run that converges, and how often it catches one that does not.

    python -m studies.false_alarms DATA [--settings 48] [--seed 0]

Each random setting is run to the end without early stopping, with exact gradients and again with noise.
Its history is then read by the rule that `fk.run` uses, with the loss column and without it.
"""

import argparse
import dataclasses
import re

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.driver.stopping import DivergenceMonitor
from studies.real_tables import load

TABLES = ("heart", "burn", "indo", "medpar", "math")
QUADRATICS = 6
EXACT_ROUNDS, NOISY_ROUNDS = 600, 160
BATCH_SIZES, NOISY_STEPS = (4, 32), (2, 10, 40)  # few, since each pair is compiled


def random_quadratic(rng, clients=6, size=5):
    roots = rng.normal(size=(clients, size, size)) * np.exp(rng.normal(size=(clients, 1, size)) / 2)
    linear = rng.normal(size=(clients, size)) * 10 ** rng.uniform(-2, 2)
    return fk.quadratic(roots @ roots.swapaxes(1, 2), linear, rng.uniform(1, 5, clients))


def random_method(rng, step, **settings):
    kind = rng.choice(["lagged", "lagged", "fresh", "path", "fedavg"])
    if kind == "fedavg":
        return fk.FedAvg(step=step, **settings)
    return fk.Scaffold(step=step, controls=str(kind), **settings)


def settles(result):
    """Whether a run with exact gradients came to rest, or its moves shrank in each quarter up to the end."""
    if result.status == "diverged":
        return False
    moves = result.history["move"].to_numpy()[1:]
    peaks = np.array([quarter.max() for quarter in np.array_split(moves, 4)])
    return bool(moves[-20:].max() < 1e-9 or (peaks[1:] < 0.9 * peaks[:-1]).all())


def noisy_outcome(result, twin, loss_at_zero):
    """A noisy run converges if it ends below the loss at zero, and it or its exact twin comes to rest.

    It is "swamped" if it ends above, or with moves a hundred times its first. That may be noise, or an
    instability that only sampling brings.
    """
    if result.status == "diverged":
        return "fails"
    late, first = result.history.tail(NOISY_ROUNDS // 4).mean(), result.history["move"][:4].max()
    if not (settles(twin) or late["move"] < first / 100):
        return "fails"
    calm = late["move"] < max(100 * first, 1e-9)
    return "converges" if late["loss"] < loss_at_zero and calm else "swamped"


def runs(folder, settings, seed):
    """(kind of run, outcome, result, start, the share of the clients in a round)."""
    rng = np.random.default_rng(seed)
    problems = [load(folder, name) for name in TABLES] + [random_quadratic(rng) for _ in range(QUADRATICS)]
    for problem in problems:
        verdict = fk.stability(problem, fk.Newton())
        loss_at_zero = fk.run(problem, fk.Newton(), 0, progress=False).history["loss"][0]
        for number in range(settings):
            step = 2 ** rng.uniform(-3, 2.3) / verdict.smoothness
            # Most start at zero, and the others at the answer, close to it or far off.
            scale = rng.choice([0, 1e-6, 1e-2, 1]) * rng.normal(size=verdict.at.shape)
            start = np.zeros_like(verdict.at) if rng.random() < 0.6 else verdict.at + scale
            options = {"start": start, "stop_early": False, "progress": False}
            noise = ["", "sampled", "", "minibatch"][number % 4]
            noise = "" if noise == "minibatch" and problem.rows.max() == 1 else noise
            local_steps = int(rng.choice(NOISY_STEPS)) if noise else round(2 ** rng.uniform(0, 6.5))
            method = random_method(rng, step, local_steps=local_steps)
            exact = fk.run(problem, method, EXACT_ROUNDS, **options)
            yield "exact", "converges" if settles(exact) else "fails", exact, start, 1
            if noise == "minibatch":
                method = type(method)(**vars(method) | {"batch_size": int(rng.choice(BATCH_SIZES))})
            if noise:
                cohort = max(2, len(problem) // 4) if noise == "sampled" else None
                result = fk.run(
                    problem, method, NOISY_ROUNDS, clients_per_round=cohort, seed=number, **options
                )
                turnout = (cohort or len(problem)) / len(problem)
                yield noise, noisy_outcome(result, exact, loss_at_zero), result, start, turnout


def first_alarm(result, start, turnout, with_loss):
    def blind_loss():
        return fk.run(result.problem, fk.Newton(), 0, progress=False).rows[0]["loss"]

    watch = DivergenceMonitor(result.problem, result.method, fk.Vector.of(start), turnout, blind_loss)
    for row in result.rows:
        if watch.alarm(row if with_loss else {k: v for k, v in row.items() if not k.endswith("loss")}):
            return row["round"]
    return result.rounds + 1 if result.status == "diverged" else np.nan


def is_cured(result, start):
    """Whether the setting that a stopped run's message names converges from the same start."""
    message = fk.run(result.problem, result.method, EXACT_ROUNDS, start, progress=False).message
    if not (named := re.search(r"Try step=([\d.e+-]+)(?:, local_steps=(\d+))?", message)):
        return False
    method = dataclasses.replace(result.method, step=float(named[1]), local_steps=int(named[2] or 1))
    return settles(fk.run(result.problem, method, EXACT_ROUNDS, start, eval_every=0, progress=False))


def tally(finished):
    rows = []
    for kind, outcome, result, start, turnout in finished:
        loss, none = (first_alarm(result, start, turnout, with_loss) for with_loss in (True, False))
        cured = (kind, outcome) == ("exact", "fails") and is_cured(result, start)
        rows.append({"run": kind, "outcome": outcome, "loss": loss, "none": none, "cured": cured})
    groups = pd.DataFrame(rows).groupby(["outcome", "run"])
    return pd.DataFrame(
        {
            "runs": groups.size(),
            "stopped": groups["loss"].count(),
            "median round": groups["loss"].median(),
            "stopped without the loss": groups["none"].count(),
            "cured (exact runs)": groups["cured"].sum(),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder of public tables")
    parser.add_argument("--settings", type=int, default=48, help="for each problem")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    table = tally(runs(options.data, options.settings, options.seed))
    good = table.loc["converges"].sum()
    print(table.to_string(), f"\nfalse alarms: {good['stopped']:.0f} of {good['runs']:.0f} converging runs")
    return int(good["stopped"] >= good["runs"] / 100)


if __name__ == "__main__":
    raise SystemExit(main())
