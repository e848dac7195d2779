"""Sites that hold data from which no problem has been built yet, such as one table each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.reduce import finish, gather
from fedkeel.exchange.request import Purpose, Request
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.privacy.budget import Balance
from fedkeel.problems.problem import Problem
from fedkeel.values import fields


class SourceTask(Task):
    """A task whose client functions take a site's source: `client(source, *message) -> reply`."""

    names_only: ClassVar[bool] = False
    """True if its reply says what the site's model is like, and holds no figure about its rows."""

    def disclosure(self, *message: Any) -> Any:
        """What its reply reveals of a table, for the guard to judge. A table answers no task without one."""
        return None

    def released(self, total: Any, min_cell: int) -> Any:
        """What may leave of the total of the replies. If a task defines this, the sites read the total first.

        The result must add to that of other sites. A `min_cell` of 1, as on files, hides nothing.
        """
        return total

    def further(self, source: Any, total: Any) -> Any:
        """Having read the total, the site's part of another that only the sites read; or None at the end."""


class Recipe(SourceTask):
    """How a site turns its source into its part of a problem."""

    def build(self, source: Any) -> Problem | None:
        """The site's one-client problem, or None if it has no rows to give."""
        raise NotImplementedError

    def stand_in(self) -> Problem | None:
        """A problem of the same form on made-up rows, where the recipe alone decides that form."""
        return None

    def about(self, problem: Problem) -> Any:
        """What else a real site tells the analyst of that problem, as plain values."""
        return None

    def scores(self, problem: Problem) -> list[str]:
        """The held-out scores that the site can add to."""
        return []


class Federation(ABC):
    """The only way from the analyst to the sites' data."""

    engine: str | None = None
    """The name of the engine that carries every exchange, or None in a simulation."""

    excluded: Sequence[str] = ()
    """Real sites that were invited and are left out."""

    silent: Sequence[str] = ()
    """Those of `names` that are left out but still take part in secure sums. A study must exclude them."""

    secure_sums = False
    """Whether every site adds its replies to the others' before they are read."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.ledger = Ledger()
        """The cost of `ask`, to which a fit adds that of its runs."""
        self.shown_apart = 0
        """The requests whose replies showed the sites' own figures."""

    @property
    def held_back(self) -> int:
        """The replies so far that real sites have held back, since one patient would have carried them."""
        return 0

    def ask(self, client: ClientFunction, *message: Any) -> Any:
        """Run `client(source, *message) -> reply` at every site, and reduce with equal weights.

        EACH fields become lists in the order of `names`.
        """
        total, cost = self.carry(Request(client, message, purpose=Purpose.TABLE))
        self.ledger = self.ledger.plus(cost)
        return finish(total, len(self.names))

    def foresee(self, client: ClientFunction, *message: Any) -> None:  # noqa: B027
        """Raise what `ask` would for a refusal. Nothing is released, and the sites remember nothing."""

    def budgets(self) -> dict[str, Balance]:
        """What each real site has left for private requests."""
        return {}

    @abstractmethod
    def carry(self, request: Request) -> tuple[Any, Ledger]:
        """The merged replies, and what they cost."""

    @abstractmethod
    def problem(self, recipe: Recipe) -> Problem:
        """The problem whose clients are the sites that have rows for `recipe`, each with its own weight."""


class LocalFederation(Federation):
    """All sites in this process. Their replies are released as real sites' are, with no limits."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        super().__init__(list(sources))
        self.sources = dict(sources)

    def carry(self, request: Request) -> tuple[Any, Ledger]:
        task, _ = task_and_name(request.client)
        sent = payload_bytes((request.message, [getattr(task, field.name) for field in fields(task)]))
        cost = Ledger(exchanges=1, bytes_down=sent * len(self.names))

        def charged(replies: Iterable[Any]) -> Iterator[tuple[Any, int]]:
            nonlocal cost
            for reply in replies:
                cost = cost.plus(Ledger(bytes_up=payload_bytes(reply)))
                yield reply, 1

        total = gather(charged(request.client(source, *request.message) for source in self.sources.values()))
        if not isinstance(task, SourceTask):
            return total, cost
        while (parts := [task.further(source, total) for source in self.sources.values()])[0] is not None:
            cost = cost.plus(Ledger(exchanges=1, bytes_down=payload_bytes(total) * len(self.names)))
            total = gather(charged(parts))
        return task.released(total, 1), cost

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
