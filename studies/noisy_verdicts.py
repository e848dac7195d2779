"""Do verdicts, noise floors and early stopping agree with long noisy runs from the usual start?

    python -m studies.noisy_verdicts DATA [--settings 312] [--seed 0] [--cache FOLDER]

A run fails if it blows up, or if its median loss over the second half is above its first. SCAFFOLD with
exact gradients is meant to reach the minimum, so it also fails if it stalls over 1% of the way above it.
The runs have another seed than the verdicts' own trials.
"""

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.driver.stopping import DivergenceMonitor
from studies.noisy_runs import ROUNDS, arguments, table_settings, true_run

VISITS, LONGER = 100, 5  # a run that is undecided before each site has had these visits is made longer


def outcome(setting, least, cache, seed):
    """A long run, its loss above the minimum, and whether it failed."""
    exact = isinstance(setting.method, fk.Scaffold) and setting.method.batch_size is None
    for rounds in (ROUNDS, LONGER * ROUNDS):
        run = true_run(setting, rounds, cache, seed)
        excess = np.array([row["loss"] for row in run["rows"]]) - least
        if run["blew_up"] or np.median(excess[rounds // 2 :]) > excess[0]:
            return run, excess, True
        _, second, _, last = map(np.median, np.array_split(excess, 4))
        if not exact or last <= excess[0] / 100:
            return run, excess, False
        if setting.turnout * rounds >= VISITS:
            break
    return run, excess, bool(last > second / 2)


def stopped_in(setting, run):
    """The round in which `fk.run` would have ended as diverged."""
    monitor = DivergenceMonitor(setting.problem, setting.method, setting.problem.start, setting.turnout)
    end = len(run["rows"]) if run["blew_up"] else np.nan
    return next((row["round"] for row in run["rows"] if monitor.alarm(row)), end)


def study(folder, settings, seed, cache=None):
    least, rows = {}, []
    for setting in table_settings(folder, settings, seed):
        if setting.name not in least:
            least[setting.name] = fk.run(setting.problem, fk.Newton()).rows[-1]["loss"]
        run, excess, fails = outcome(setting, least[setting.name], cache, seed + 1)
        verdict = fk.stability(setting.problem, setting.method, **setting.options)
        row = {"setting": setting.label, "fails": fails, "stable": verdict.stable}
        row |= {"radius": verdict.radius, "cause": verdict.cause, "stopped": stopped_in(setting, run)}
        row |= {"left": np.median(excess[len(excess) // 2 :]) / excess[0], "predicted": verdict.noise_floor}
        rows.append(row | {"floor": excess[len(excess) // 2 :].mean()})
    return pd.DataFrame(rows).astype({"predicted": float})


def report(frame):
    agrees = frame.stable == ~frame.fails
    print(frame[~agrees][["setting", "left", "stable", "radius", "cause"]].to_string(index=False))
    print(f"{len(frame)} settings, {frame.fails.sum()} failing; the verdict agrees on {agrees.sum()}")
    stable = frame[agrees & ~frame.fails]
    hovering, exact = stable[stable.predicted > 0], stable[stable.predicted == 0]
    close = np.abs(np.log(hovering.predicted / hovering.floor)) <= np.log(1.5)
    print(f"noise floors within a factor of 1.5: {close.sum()} of {len(hovering)}")
    print(f"floors of 0: {len(exact)}, whose runs kept at most {exact.left.max():.1g} of their first excess")
    caught, alarms = frame.stopped[frame.fails], frame.stopped[~frame.fails]
    print(f"stopped: {caught.count()} of {len(caught)} failing runs, {(caught <= 200).sum()} by round 200")
    print(f"false alarms: {alarms.count()} of {len(alarms)}")
    stops = caught.notna().mean() >= 0.9 and alarms.notna().mean() < 0.01
    return agrees.mean() >= 0.98 and close.mean() >= 0.9 and stops


if __name__ == "__main__":
    options = arguments(__doc__, 312)
    raise SystemExit(not report(study(options.data, options.settings, options.seed, options.cache)))
