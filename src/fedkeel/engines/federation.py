"""Sites that hold data from which no problem has been built yet, such as one table each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.reduce import finish, gather
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.problems.problem import Problem
from fedkeel.values import fields


class Recipe(Task):
    """How a site turns its source into its part of a problem."""

    def build(self, source: Any) -> Problem | None:
        """The site's one-client problem, or None if it has no rows to give."""
        raise NotImplementedError

    def about(self, problem: Problem) -> Any:
        """What else a real site tells the coordinator of that problem, as plain values."""
        return None


class Federation(ABC):
    """The only way from the coordinator to the sites' data."""

    engine: str | None = None
    """The name of the engine that carries every exchange, or None in a simulation."""

    excluded: Sequence[str] = ()
    """Real sites that were invited but are not asked, and so are not among `names`."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.ledger = Ledger()
        """The cost of `ask`. Each run keeps a ledger of its own."""

    def ask(self, client: ClientFunction, *message: Any) -> Any:
        """Run `client(source, *message) -> reply` at every site, and reduce with equal weights.

        EACH fields become lists in the order of `names`.
        """
        task, _ = task_and_name(client)
        sent = payload_bytes((message, [getattr(task, field.name) for field in fields(task)]))
        received = 0

        def counted(reply: Any) -> tuple[Any, int]:
            nonlocal received
            received += payload_bytes(reply)
            return reply, 1

        total = gather(map(counted, self.replies(client, message)))
        self.ledger = self.ledger.plus(
            Ledger(exchanges=1, bytes_up=received, bytes_down=sent * len(self.names))
        )
        return finish(total, len(self.names))

    @abstractmethod
    def replies(self, client: ClientFunction, message: tuple[Any, ...]) -> Any:
        """An iterable of every site's reply, in the order of `names`."""

    @abstractmethod
    def problem(self, recipe: Recipe) -> Problem:
        """The problem whose clients are the sites that have rows for `recipe`, each with its own weight."""


class LocalFederation(Federation):
    """All sites in this process."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        super().__init__(list(sources))
        self.sources = dict(sources)

    def replies(self, client: ClientFunction, message: tuple[Any, ...]) -> Any:
        return (client(source, *message) for source in self.sources.values())

    def problem(self, recipe: Recipe) -> Problem:
        parts = {
            name: part for name, source in self.sources.items() if (part := recipe.build(source)) is not None
        }
        if not parts:
            raise InputError("no site has any rows to use")
        return next(iter(parts.values())).replaced(
            names=list(parts),
            clients=[part.clients[0] for part in parts.values()],
            rows=np.array([part.rows[0] for part in parts.values()]),
            sizes=np.array([part.sizes[0] for part in parts.values()]),
            cache={},
        )
