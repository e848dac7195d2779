"""`fk.run`."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from typing import Any

from fedkeel.driver.advice import reviewed
from fedkeel.driver.plan import Plan
from fedkeel.driver.result import Result
from fedkeel.driver.settings import Settings
from fedkeel.engines.engine import Engine
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.methods.fine_tuning import FineTuning
from fedkeel.methods.local_work import LocalWork
from fedkeel.methods.secants import WithSecants
from fedkeel.privacy.accounting import Privacy
from fedkeel.problems.problem import Problem
from fedkeel.values import check_count, check_number


def run(
    problem: Problem,
    method: Method | None = None,
    rounds: int = 100,
    start: Any = None,
    clients_per_round: int | None = None,
    seed: int = 0,
    eval_every: int = 1,
    keep_iterates: bool = False,
    stop_early: bool = True,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    *,
    dropout: float = 0,
    compression: Compressor | None = None,
    fine_tune: int | LocalWork | None = None,
    tol: float | None = None,
    rest: float | None = None,
    verify: bool = True,
    validation: Any = None,
    test: Any = None,
    metrics: Any = None,
    callback: Callable[..., Any] | None = None,
    secants: bool = False,
    engine: str | type[Engine] | None = None,
    progress: bool = True,
    privacy: Privacy | None = None,
) -> Result:
    """Run a federated method on a problem.

    Args:
        method: `fk.Auto()` by default.
        start: the first server model; by default the problem's own.
        clients_per_round: how many are sampled, uniformly, in each round; all by default.
        dropout: the chance that a client who is drawn does not reply in that round.
        compression: `fk.LowRank` or `fk.Quantize`, to send fewer bytes.
        fine_tune: at the end each client takes this many local steps alone, or those of an `fk.LocalWork`.
            `result.module_for(client)` is then its model.
        seed: fixes the cohorts, the dropouts and the batches.
        eval_every: the rounds between looks at the pooled loss, which only real sites charge; 0 for none.
        keep_iterates: keep the server model of every round.
        stop_early: end a run that is seen to be unstable. A value that is not finite always ends it.
        checkpoint: a folder to save in as the run goes. The same call continues from it.
        checkpoint_every: the rounds between saves; by default they are spaced by time.
        tol: stop once the pooled gradient is no longer than this.
        rest: stop once the server's move is under this share of its first. That is no sign of a right answer.
        verify: look at where the run ends: whether that is a minimum, or a network that learnt nothing.
        validation, test: held-out clients, whose loss and `metrics` join the history.
        callback: `callback(row, params)` after each round. A dict that it returns joins the row. With a
            further argument called `result`, it also gets the run so far, to save or score the whole model.
        secants: estimate L and δ in each round even where that costs an exchange.
        engine: "compiled", "eager" or "exact"; by default the one that suits the problem.
        progress: show a progress bar on a terminal.
        privacy: train with differential privacy, by `fk.PrivateSGD()` unless a method is given.
    """
    if privacy is None:
        method = checked_method(problem, method, clients_per_round, dropout, compression)
    else:
        from fedkeel.driver import private

        private.refuse(tol=tol, secants=secants or None, dropout=dropout or None, engine=engine)
        private.refuse(compression=compression, fine_tune=fine_tune)
        private.refuse(metrics=metrics if validation is None and test is None else None)
        method = private.private_method(checked_problem(problem), method, privacy, rounds, clients_per_round)
    tuning = None if fine_tune is None else FineTuning.of(fine_tune, method)
    personal = bool(problem.personal) or method.personal
    if tol is not None and personal:
        raise InputError("tol is for one pooled model, and here each client has its own; give rounds")
    if secants and (problem.personal or compression is not None):
        raise InputError("secants are not measured with compression or personal arrays; leave them out")
    scores = None
    if any(given is not None for given in (validation, test, metrics)):
        from fedkeel.driver.held_out import HeldOut

        held_out = HeldOut(problem, validation, test, metrics, method)
        if personal or tuning:
            held_out.match_clients()
        scores = held_out.scores
    settings = Settings(
        rounds=rounds,
        seed=seed,
        clients_per_round=clients_per_round,
        dropout=dropout,
        compression=compression,
        tuning=tuning,
        eval_every=eval_every,
        keep_iterates=keep_iterates,
        stop_early=stop_early,
        tol=tol,
        rest=rest,
        verify=verify,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        scores=scores,
        callback=callback,
        progress=progress,
    )
    problem.model(start)
    if privacy is not None:
        return private.private_run(problem, method, settings, start)
    plan = Plan(problem, WithSecants(method) if secants else method, settings, start, engine)
    return reviewed(plan, plan.run())


def planned(
    problem: Problem,
    method: Method | None,
    clients_per_round: int | None = None,
    dropout: float = 0,
    start: Any = None,
    rounds: int = 100,
    seed: int = 0,
    compression: Compressor | None = None,
) -> Plan:
    """The run that these arguments of `run` ask for, checked."""
    method = checked_method(problem, method, clients_per_round, dropout, compression)
    problem.model(start)
    settings = Settings(
        rounds=rounds,
        seed=seed,
        clients_per_round=clients_per_round,
        dropout=dropout,
        compression=compression,
    )
    return Plan(problem, method, settings, start)


def checked_problem(problem: Problem) -> Problem:
    if not isinstance(problem, Problem):
        raise InputError(
            "problem must come from fk.Problem, fk.glm, fk.quadratic, fk.from_torch or, across real sites, "
            f"sites.problem(); not {problem!r:.60}"
        )
    return problem


def checked_method(
    problem: Problem,
    method: Method | None,
    clients_per_round: int | None = None,
    dropout: float = 0,
    compression: Compressor | None = None,
) -> Method:
    """The method that will really run on this problem."""
    checked_problem(problem)
    if method is None:
        from fedkeel.methods.auto import Auto

        method = Auto()
    if not isinstance(method, Method):
        raise InputError(f"method must be one such as fk.FedAvg(step=0.1, local_steps=5), not {method!r}")
    check_count("clients_per_round", clients_per_round, optional=True)
    if clients_per_round is not None and clients_per_round > len(problem):
        raise InputError(
            f"clients_per_round is {clients_per_round}, but there are only {len(problem)} clients"
        )
    check_number("dropout", dropout, zero=True, below=1)
    if dropout and method.needs_every_client:
        raise InputError(
            f"{type(method).__name__} needs every client in each round; leave out dropout, or use Auto"
        )
    if (
        problem.objective.noisy or problem.personal or compression is not None
    ):  # no two losses compare exactly
        method = method.for_random_loss()
        if method.adaptive and (work := method.local_work) and not work.batch_size and problem.batch_size:
            method = method.with_local_work(batch_size=problem.batch_size)
    sampled = (clients_per_round or len(problem)) < len(problem) or dropout > 0
    return method.resolve(size=problem.start.size, sampled=sampled)
