"""Does a run started very near the minimiser move closer or away, as the verdict says?

    python -m studies.verdicts DATA [--settings 210] [--seed 0]

The exit status is 1 if any run whose radius is outside 0.98 to 1.02 disagrees.
"""

import argparse
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

import fedkeel as fk
from studies.real_tables import TABLES, load

NUDGE = 1e-8


@dataclass(frozen=True, kw_only=True)
class WarmScaffold(fk.Scaffold):
    """Path controls start at zero, which is far from rest however near the model is. These start at rest."""

    def start(self, clients, model):
        control = clients.exchange(self.client_control, model).control_change
        return super().start(clients, model)._replace(control=control)


def moves_closer(problem, method, verdict, rng):
    """Whether a real run ends nearer than it began, after long enough for a thousandfold change."""
    direction = rng.normal(size=verdict.at.shape)
    start = verdict.at + NUDGE * direction / np.linalg.norm(direction)
    rounds = 10 + math.ceil(math.log(1000) / max(abs(math.log(verdict.radius)), 0.0198))
    if method.controls == "path":
        method = WarmScaffold(step=method.step, local_steps=method.local_steps)
    result = fk.run(problem, method, rounds, start, eval_every=0, stop_early=False, progress=False)
    return result.status != "diverged" and bool(np.linalg.norm(result.params - verdict.at) < NUDGE)


def study(folder, settings, seed, tables=tuple(TABLES)):
    """Draws settings until this many have a radius outside 0.98 to 1.02."""
    rng, rows = np.random.default_rng(seed), []
    problems = {name: load(folder, name) for name in tables}
    smoothness = {name: fk.stability(problem, fk.Newton()).smoothness for name, problem in problems.items()}
    while sum(row["clear"] for row in rows) < settings:
        name, controls = str(rng.choice(tables)), str(rng.choice(["lagged", "fresh", "path"]))
        step, local_steps = 2 ** rng.uniform(-2, 1.3) / smoothness[name], round(2 ** rng.uniform(0, 6.5))
        method = fk.Scaffold(step=step, local_steps=local_steps, controls=controls)
        verdict = fk.stability(problems[name], method)
        clear = not 0.98 <= verdict.radius <= 1.02
        agrees = clear and moves_closer(problems[name], method, verdict, rng) == verdict.stable
        if clear and not agrees:
            print(f"disagrees: {name}, {method.label}, radius {verdict.radius:.4f}")
        rows.append(
            {"table": name, "clear": clear, "unstable": clear and not verdict.stable, "agrees": agrees}
        )
    return pd.DataFrame(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder of public tables")
    parser.add_argument("--settings", type=int, default=210)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    frame = study(options.data, options.settings, options.seed).assign(drawn=1)
    table = frame.groupby("table")[["drawn", "clear", "unstable", "agrees"]].sum()
    table.loc["all"] = table.sum()
    print(table.rename(columns={"clear": "outside 0.98 to 1.02"}))
    return int((frame.clear != frame.agrees).any())


if __name__ == "__main__":
    raise SystemExit(main())
