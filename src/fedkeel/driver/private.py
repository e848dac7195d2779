"""`fk.run` with `privacy`: the rows reach the result through the noisy sums alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedkeel.driver.history import Row
from fedkeel.driver.loop import Loop, Stepper
from fedkeel.driver.result import Result
from fedkeel.driver.settings import Settings
from fedkeel.engines.choice import connect
from fedkeel.engines.private import PrivateEngine, PrivateRows
from fedkeel.engines.rounds import Rounds
from fedkeel.errors import InputError, Unanswered
from fedkeel.methods.auto import Auto
from fedkeel.methods.base import Method
from fedkeel.methods.fedavg import FedAvg
from fedkeel.methods.private import PrivateRounds, PrivateSGD
from fedkeel.privacy.accounting import Privacy, epsilon_of
from fedkeel.privacy.budget import SPENT, Balance
from fedkeel.privacy.sampled import calibrated
from fedkeel.privacy.statement import ALWAYS_PUBLIC, Statement
from fedkeel.problems.clipping import NotPrivate
from fedkeel.problems.problem import Problem
from fedkeel.problems.row_gradients import check_all_shared
from fedkeel.values import check_count

NOT_COVERED = {
    "tol": "it reads the exact gradient",
    "secants": "they read exact gradients",
    "dropout": "the noise is set for rounds in which every site replies",
    "compression": "the sites' shares of the noise must add up unchanged",
    "fine_tune": "each site's own model would have no noise",
    "engine": "private rounds have an engine of their own",
    "metrics": "without validation or test they would score the training rows, with no noise",
}


def refuse(**keywords: object) -> None:
    """Name the first of these keywords of `fk.run` that was given."""
    for name, given in keywords.items():
        if given is not None:
            raise NotPrivate(f"a private run cannot take {name}, since {NOT_COVERED[name]}; leave it out")


def private_method(
    problem: Problem, method: Any, privacy: Privacy, rounds: int, per_round: int | None
) -> PrivateRounds:
    check_count("rounds", rounds)
    check_count("clients_per_round", per_round, optional=True)
    if not isinstance(privacy, Privacy):
        raise InputError(f"privacy must be fk.Privacy(epsilon=..., delta=...), not {privacy!r:.60}")
    check_all_shared(problem)
    by_client = privacy.unit == "client"
    if by_client and not problem.simulated:
        raise NotPrivate('unit="client" is for simulations: a real site cannot hide that it takes part')
    if per_round is not None and not by_client:
        raise NotPrivate("every site samples its own rows in each private round; leave out clients_per_round")
    if method is None or method == Auto():
        method = PrivateSGD()
    local = isinstance(method, FedAvg) and type(method).round is FedAvg.round
    if not (type(method) is PrivateSGD or (local and by_client and type(method).client is FedAvg.client)):
        raise _other_method(method, by_client)
    rate = None if local else method.sampling_rate
    if per_round is not None:
        if rate is not None or per_round > len(problem):
            raise InputError(f"give either sampling_rate, or clients_per_round of at most {len(problem)}")
        rate = per_round / len(problem)
    mechanism = calibrated(privacy, rounds, rate)
    return PrivateRounds(method=method, mechanism=mechanism, delta=float(privacy.delta), unit=privacy.unit)


def _other_method(method: Any, by_client: bool) -> NotPrivate:
    name = method.label if isinstance(method, Method) else repr(method)
    cause = (
        "the accounting covers one vector from each client that is drawn, as FedAvg or FedAdam send"
        if by_client
        else "the sites share the noise, which holds for one gradient in each exchange, on their own sample"
    )
    return NotPrivate(
        f"{name} cannot run privately: {cause}. Leave out the method, or give "
        "fk.PrivateSGD(step=, clip=, sampling_rate=), which on the command line is --method private"
    )


def private_run(problem: Problem, rounds: Any, settings: Settings, start: Any) -> Result:
    every = settings.eval_every if settings.scores else 0
    settings = replace(settings, stop_early=False, clients_per_round=None, eval_every=every)
    with jax.enable_x64(problem.double), np.errstate(all="ignore"):
        if problem.simulated:
            engine = connect(problem, rounds, PrivateEngine, settings.seed)
        else:
            engine = connect(
                problem.replaced(recipe=PrivateRows(), site_scores=()), rounds, seed=settings.seed
            )
        return PrivateLoop(engine, Rounds, engine.problem.model(start), settings).finish()


class PrivateLoop(Loop):
    def _so_far(self, last: np.ndarray, total: np.ndarray) -> Result:
        method: Any = self.engine.method
        public = [*ALWAYS_PUBLIC, *["the number of clients"] * (method.unit == "client")]
        public += ["the held-out rows"] * (self.settings.scores is not None)
        epsilon, (noise, steps, rate) = epsilon_of([method.mechanism], method.delta), method.mechanism
        seeded = self.engine.problem.simulated
        statement = Statement(epsilon, method.delta, method.unit, noise, rate, steps, seeded, tuple(public))
        return replace(super()._so_far(last, total), privacy=statement, method=method.method)

    def _evaluate(self, rows: list[Row], models: np.ndarray, averages: np.ndarray | None) -> None:
        """The loss on the training rows has no noise, so the history goes without it."""

    def _begin(self, stepper: Stepper) -> None:
        """A site pays for the whole run in its first round, so all are asked first, and the plan is saved."""
        problem: Any = self.engine.problem
        method: Any = self.engine.method
        needed = Balance(epsilon_of([method.mechanism], method.delta), method.delta)
        budgets = {} if problem.simulated else problem.sites.budgets()
        for site in budgets.keys() & {site for site, _ in getattr(problem, "homes", ())}:
            if not budgets[site].covers(*needed):
                raise Unanswered(
                    f"site {site} has {budgets[site]} left, and the run needs {needed}. Nothing was spent."
                )
        super()._begin(stepper)
        if self.checkpoints:
            self._save(self.checkpoints)

    def advance(self) -> None:
        """Privacy that is spent does not come back, so a run that cannot be continued keeps what it has."""
        try:
            super().advance()
        except Unanswered as error:
            spent = SPENT in str(error)
            if not self.done or (self.checkpoints and not spent):
                raise
            cause = (
                "the sites have answered every round of its plan, counting those that were lost or repeated."
                if spent
                else str(error).splitlines()[0]
            )
            self.ending = "budget", f"Stopped after round {self.done} of {self.settings.rounds}: {cause}"
