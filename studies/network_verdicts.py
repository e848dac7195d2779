"""Does a verdict say whether a setting will train a network, and at what cost?

    python -m studies.network_verdicts DATA [--settings 160] [--seed 0] [--cache FOLDER]

A run has collapsed if it blows up, or if its median loss over the last ten rounds is above 90% of its first.
One whose loss has fallen in every tenth of the run is only slow.
"""

import time

import numpy as np
import pandas as pd

import fedkeel as fk
from studies.noisy_runs import arguments, true_run
from studies.small_networks import ROUNDS, network_settings


def study(folder, settings, seed, cache=None):
    rows = []
    for setting in network_settings(folder, settings, seed):
        run = true_run(setting, ROUNDS, cache, seed)
        losses = [row["loss"] for row in run["rows"]]
        left = np.inf if run["blew_up"] else np.median(losses[-10:]) / losses[0]
        slow = (
            not run["blew_up"]
            and (np.diff([np.median(part) for part in np.array_split(losses, 10)]) < 0).all()
        )
        collapsed = bool(left > 0.9 and not slow)
        began = time.process_time()  # the true run has compiled the rounds for both
        result = fk.run(setting.problem, setting.method, ROUNDS, seed=seed, progress=False, **setting.options)
        between = time.process_time()
        verdict = fk.stability(setting.problem, setting.method, seed=seed, **setting.options)
        took = (time.process_time() - between) / (between - began)
        row = {"network": setting.name, "setting": setting.label, "left": left, "collapsed": collapsed}
        row |= {"stable": verdict.stable, "cost": verdict.training.rounds / ROUNDS, "time": took}
        rows.append(row | {"diverged": result.status == "diverged", "advised": "Try " in result.message})
    return pd.DataFrame(rows)


def report(frame):
    judged, collapsed = frame.stable.notna(), frame.collapsed
    right, missed = frame.stable == ~collapsed, collapsed & frame.stable.eq(True)
    print(frame[judged & ~right][["setting", "left", "stable"]].to_string(index=False))
    counts = {"settings": 1, "collapsed": collapsed, "judged": judged, "right": right, "missed": missed}
    counts |= {"caught": frame.diverged & collapsed, "false alarms": frame.diverged & ~collapsed}
    table = pd.DataFrame(counts | {"advised": frame.advised}).groupby(frame.network).sum()
    table.loc["all"] = table.sum()
    print(table.to_string(), f"\nthe pilots took at most {frame.cost.max():.0%} of the run's rounds")
    whole = frame.time[~frame.diverged]
    print(f"a verdict took {whole.median():.0%} of a run's time at the median, and {whole.max():.0%} at most")
    return judged.mean() >= 2 / 3 and right.sum() >= 0.9 * judged.sum() and not missed.any()


if __name__ == "__main__":
    options = arguments(__doc__, 160)
    raise SystemExit(not report(study(options.data, options.settings, options.seed, options.cache)))
