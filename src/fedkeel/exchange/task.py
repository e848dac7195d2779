"""Tasks: the named work that a server can ask of a site."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from fedkeel.errors import InputError
from fedkeel.values import Value

ClientFunction = Callable[..., Any]
"""A task's bound method whose name starts with `client`. It runs at each site."""


class Task(Value):
    """A frozen dataclass that a site can rebuild from its name and fields, if it has the class installed."""

    registry: ClassVar[dict[str, type[Task]]] = {}

    recalls: ClassVar[bool] = False
    """True if it reads the clients' memory even in an evaluation, which never changes it."""

    @property
    def built_in(self) -> bool:
        return type(self).__module__.startswith("fedkeel.")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Task.registry[f"{cls.__module__}:{cls.__qualname__}"] = cls


def task_and_name(client: ClientFunction) -> tuple[Task, str]:
    """The task and the name that stand for `client` in a message."""
    task, name = getattr(client, "__self__", None), getattr(client, "__name__", "")
    if not isinstance(task, Task) or not name.startswith("client"):
        raise InputError(f"an exchange runs a method whose name starts with 'client', not {client!r}")
    return task, name
