"""The one kind of request that a server sends to sites."""

import enum
from typing import Any, NamedTuple

from fedkeel.exchange.task import ClientFunction, task_and_name


class Purpose(enum.StrEnum):
    ROUND = enum.auto()
    """An exchange of a method: `client(site, memory, *message)`, which may change the site's memory."""
    EVALUATION = enum.auto()
    """The same call with no memory, as for the history's loss. It is free only in a simulation."""
    TABLE = enum.auto()
    """`client(source, *message)` on a site's table, from which no problem need have been built."""


class Request(NamedTuple):
    client: ClientFunction
    message: tuple[Any, ...]
    key: Any = None
    purpose: Purpose = Purpose.ROUND

    @property
    def remember(self) -> bool:
        """Whether it reads and changes the clients' memory."""
        return self.purpose is Purpose.ROUND

    @property
    def recall(self) -> bool:
        """Whether it reads their memory."""
        return self.remember or task_and_name(self.client)[0].recalls
