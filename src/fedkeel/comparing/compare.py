"""`fk.compare`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

from fedkeel.analysis.compare.baselines import Alone, centralised, each_site_alone
from fedkeel.analysis.compare.goal import choose_goal
from fedkeel.analysis.compare.saved import Saved
from fedkeel.analysis.compare.spread import spread
from fedkeel.analysis.compare.standings import SETTING
from fedkeel.analysis.compare.sweep import Sweep
from fedkeel.analysis.compare.trials import (
    CENTRALISED,
    MOST_RUNS,
    checked_seeds,
    fixed_step,
    named_methods,
    trials_of,
)
from fedkeel.comparing.comparison import Comparison
from fedkeel.driver.progress import progress_bar
from fedkeel.driver.run import checked_method
from fedkeel.errors import InputError
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.problems.problem import Problem
from fedkeel.values import check_count


def compare(
    problem: Problem,
    methods: Any,
    rounds: int = 100,
    seeds: int | Iterable[int] = 1,
    *,
    start: Any = None,
    clients_per_round: int | None = None,
    dropout: float = 0,
    compression: Compressor | None = None,
    eval_every: int = 1,
    stop_early: bool = True,
    tol: float | None = None,
    validation: Any = None,
    test: Any = None,
    metrics: Any = None,
    callback: Callable[[dict[str, Any], Any], Any] | None = None,
    tune_by: str | None = None,
    baselines: bool = True,
    checkpoint: str | PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> Comparison:
    """Run every setting of every method with every seed, and tune each method at equal budgets.

    Args:
        methods: methods and `fk.grid`s in a list, or by name in a dict. In a list, those of one class
            and one kind of `controls` are settings of one method.
        seeds: a count, or the seeds themselves. Every setting gets the same ones.
        tune_by: "loss", the default, or a metric's name; on the validation rows if there are any.
        baselines: add centralised gradient descent, and each site trained alone.
        checkpoint: a folder that keeps each finished run. No later call repeats a run that is there.
        jobs: the number of processes, as joblib counts them; by default, what `joblib.parallel_config` says.
        scheduler: the address of a Dask scheduler, or a `distributed.Client`, whose workers take the runs.

    The other arguments are those of `fk.run`.
    """
    named, seeds = named_methods(methods), checked_seeds(seeds)
    if (runs := sum(map(len, named.values())) * len(seeds)) > MOST_RUNS:
        raise InputError(f"{runs:,} runs or more are asked for; one comparison holds {MOST_RUNS:,}")
    check_count("rounds", rounds)
    check_count("eval_every", eval_every)
    if jobs != -1:
        check_count("jobs", jobs, optional=True)
    trials = [trial for pair in named.items() for trial in trials_of(*pair, seeds, clients_per_round)]
    for trial in trials:
        checked_method(problem, trial.method, clients_per_round, dropout, compression)
    if not problem.simulated:
        raise InputError("a comparison takes thousands of exchanges, so it simulates; give it local rows")
    keywords = {
        "rounds": rounds,
        "start": start,
        "dropout": dropout,
        "compression": compression,
        "eval_every": eval_every,
        "stop_early": stop_early,
        "tol": tol,
        "validation": validation,
        "test": test,
        "metrics": metrics,
        "callback": callback,
    }
    sweep = Sweep(problem, trials, keywords)
    if compression is not None:  # a method that cannot be compressed is named before any run
        for trial in trials[:: len(seeds)]:
            _ = sweep.plan(trial).staged
    goal = choose_goal(sweep, tune_by)
    if baselines and CENTRALISED not in named:
        sweep.trials += trials_of(CENTRALISED, centralised(problem, start), seeds[:1], None)

    saved = None if checkpoint is None else Saved(checkpoint, sweep)
    finished = saved.load() if saved else {}
    reused, everyone = len(finished), range(len(sweep.trials))
    batches = sweep.batches(index for index in everyone if index not in finished)
    with (
        progress_bar("Runs", len(everyone), progress) as show,
        contextlib.closing(spread(sweep, batches, jobs, scheduler)) as results,
    ):
        for batch, ended in results:
            for index, run in zip(batch, ended, strict=True):
                finished[index] = run
                if saved:
                    saved.save(index, run)
            show({"round": len(finished)})

    precision = 1e-13 if problem.double else 1e-6
    comparison = Comparison(sweep.trials, [finished[index] for index in everyone], goal, precision, reused)
    if baselines and (method := _best_with_a_step(comparison)) is not None:
        comparison.alone = each_site_alone(sweep, Alone.like(method, rounds), seeds[0])
    return comparison


def _best_with_a_step(comparison: Comparison) -> Any:
    ranked = comparison.at(exchanges=comparison.budgets["exchanges"], tuned=False)
    methods = (comparison.methods[name, setting] for name, setting in ranked[SETTING].to_numpy())
    return next((method for method in methods if fixed_step(method) is not None), None)
