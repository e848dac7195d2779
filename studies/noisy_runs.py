"""Random settings with sampling, dropouts and minibatches on the public tables, each run from zero."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fedkeel as fk
from studies.real_tables import load

TABLES = ("heart", "burn", "indo", "medpar") * 6 + ("math", "tbi")  # the last two are large, and slow
ROUNDS = 1200
STEPS_TRIED = 6  # for each draw of the other settings, which share a compilation


class Setting(NamedTuple):
    name: str
    problem: fk.Problem
    method: fk.Method
    options: dict
    """`clients_per_round` and `dropout`."""

    @property
    def turnout(self):
        drawn = self.options["clients_per_round"] or len(self.problem)
        return drawn / len(self.problem) * (1 - self.options["dropout"])

    @property
    def label(self):
        return f"{self.name}, {self.method.label}, " + ", ".join(f"{k}={v}" for k, v in self.options.items())


def method_of(kind, step, **settings):
    if kind in ("lagged", "fresh", "path"):
        return fk.Scaffold(step=step, controls=kind, **settings)
    if kind == "fedprox":
        return fk.FedProx(step=step, mu=0.1, **settings)
    return {"fedavg": fk.FedAvg, "momentum": fk.FedAvgM}[kind](step=step, **settings)


def table_settings(folder, count, seed) -> Iterator[Setting]:
    rng = np.random.default_rng(seed)
    problems = {name: load(folder, name) for name in set(TABLES)}
    smoothness = {name: fk.stability(problem, fk.Newton()).smoothness for name, problem in problems.items()}
    for number in range(count // STEPS_TRIED):
        name = TABLES[number % len(TABLES)]
        kind = str(rng.choice(["lagged", "lagged", "fresh", "path", "path", "fedavg", "fedprox", "momentum"]))
        sites, noise = len(problems[name]), np.zeros(3, bool)
        while not noise.any():
            noise = rng.random(3) < [0.65, 0.35, 0.5]
        cohort = int(rng.integers(1, min(sites, 13))) if noise[0] else None
        options = {
            "clients_per_round": cohort,
            "dropout": float(rng.choice([0.1, 0.3, 0.5])) * bool(noise[1]),
        }
        batch_size = int(rng.choice([4, 8, 16])) if noise[2] else None
        local_steps = int(rng.choice([2, 5, 10, 20]))
        for power in rng.uniform(-2, 3.5, STEPS_TRIED):
            step = float(f"{2**power / smoothness[name]:.3g}")
            method = method_of(kind, step, local_steps=local_steps, batch_size=batch_size)
            yield Setting(name, problems[name], method, options)


def with_pooled_losses(result):
    """A table run's rows up to the first loss that is not finite. One product gives all the losses."""
    design, outcome = (np.concatenate([rows[part] for rows in result.problem.clients]) for part in (0, 1))
    with np.errstate(all="ignore"):
        losses = result.problem.objective.row_loss.loss(np.array(result.iterates) @ design.T, outcome).mean(1)
    finite = losses[np.logical_and.accumulate(np.isfinite(losses))]
    return [row | {"loss": float(loss)} for row, loss in zip(result.rows, finite, strict=False)]


def true_run(setting, rounds, cache, seed):
    """The rows of a run that nothing stops early, and whether it blew up. `cache` is a folder, or None."""
    path = cache and Path(cache) / f"{setting.label}, {rounds}, {seed}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    problem, method = setting.problem, setting.method
    options = {"seed": seed, "stop_early": False, "progress": False, **setting.options}
    if problem.has_closed_form_hessian:
        rows = with_pooled_losses(
            fk.run(problem, method, rounds, eval_every=0, keep_iterates=True, **options)
        )
    else:
        rows = fk.run(problem, method, rounds, **options).rows
    run = {"rows": rows, "blew_up": len(rows) <= rounds}
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run))
    return run


def arguments(description, settings):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder of public tables")
    parser.add_argument("--settings", type=int, default=settings)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", help="a folder that keeps the true runs for the next call")
    return parser.parse_args()
