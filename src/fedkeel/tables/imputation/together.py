"""One ordinary analysis for each imputation, all of whose requests travel in the same exchanges.

Each analysis has a thread, so that it can wait for a reply in the middle of its code. One runs at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from fedkeel.engines.federation import Federation
from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.ledger import Ledger
from fedkeel.exchange.request import Request
from fedkeel.exchange.task import task_and_name
from fedkeel.problems.problem import Problem
from fedkeel.tables.fitting.coordinated import CoordinatedLoss
from fedkeel.tables.fitting.likelihood import Likelihood
from fedkeel.tables.imputation.tasks import Call, Impute, OnCompleted

Found = TypeVar("Found")


class Abandoned(BaseException):
    """Ends an analysis whose fellows cannot go on."""


class Completed(Federation, Generic[Found]):
    """The sites as one imputation has filled them in, and the analysis that runs on them."""

    def __init__(self, sites: Federation, imputation: int, analyse: Callable[[Federation], Found]) -> None:
        super().__init__(sites.names)
        self.engine, self.secure_sums = sites.engine, sites.secure_sums
        self.excluded, self.silent, self.imputation = sites.excluded, sites.silent, imputation
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._news: SimpleQueue[Call | BaseException | None] = SimpleQueue()
        self._latest: tuple[Request, Any] | None = None
        threading.Thread(target=self._run, args=(analyse,), daemon=True).start()

    def _run(self, analyse: Callable[[Federation], Found]) -> None:
        try:
            self._wait()
            self.found = analyse(self)
            self._news.put(None)
        except BaseException as error:
            self._news.put(error)

    def _wait(self) -> Any:
        if isinstance(reply := self._replies.get(), BaseException):
            raise reply
        return reply

    def resume(self, reply: Any) -> Call | None:
        """Let the analysis run until it asks again, or ends."""
        self._replies.put(reply)
        if isinstance(news := self._news.get(), BaseException):
            raise news
        return news

    def abandon(self) -> None:
        self._replies.put(Abandoned())

    def carry(self, request: Request) -> tuple[Any, Ledger]:
        """Newton asks for the loss, the gradient and the Hessian at one point, which are all in one reply."""
        if self._latest is None or not _same(self._latest[0], request):
            task, name = task_and_name(request.client)
            self._news.put(Call(self.imputation, task, name, request.message))  # type: ignore[arg-type]
            self._latest = request, self._wait()
        return self._latest[1], Ledger()

    def problem(self, recipe: Any) -> Problem:
        loss = CoordinatedLoss(Likelihood(self, recipe), recipe.design.rows)
        return Problem(loss, {"all sites": ()}, np.zeros(recipe.size))


def _same(a: Request, b: Request) -> bool:
    if a.client.__name__ != b.client.__name__ or task_and_name(a.client)[0] != task_and_name(b.client)[0]:
        return False
    return all(
        isinstance(u, np.ndarray | str) and np.array_equal(u, v)
        for u, v in zip(a.message, b.message, strict=True)
    )


def together(
    sites: Federation, impute: Impute, analyse: Callable[[Federation], Found], count: int
) -> list[Found]:
    """What `analyse` finds in each of the first `count` imputations."""
    each = [Completed(sites, imputation, analyse) for imputation in range(count)]
    replies: dict[int, Any] = dict.fromkeys(range(count))
    try:
        while calls := [call for index, reply in replies.items() if (call := each[index].resume(reply))]:
            try:
                sums = sites.ask(OnCompleted(impute).client, calls).sums
            except NonFiniteReply as error:  # one flaw spoils the whole sum, so each takes a shorter step
                sums = [error] * len(calls)
            replies = {call.imputation: reply for call, reply in zip(calls, sums, strict=True)}
    finally:
        for one in each:
            one.abandon()
    return [one.found for one in each]
