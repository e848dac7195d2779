"""The bodies of the coordinator's requests and of a site's answers, as `wire` carries them."""

from typing import Any, NamedTuple

from fedkeel.engines.federation import Recipe
from fedkeel.exchange import Half, Task, split_half
from fedkeel.methods.base import Method
from fedkeel.vector import Vector


class Ask(NamedTuple):
    """Run `task.half(source, *message)` on each hospital's source, and merge the replies."""

    task: Task
    half: str
    message: tuple[Any, ...]


class Build(NamedTuple):
    """Build each hospital's part of a problem, and say what it is like."""

    recipe: Recipe


class Built(NamedTuple):
    hospitals: list[str]
    """Those that have rows."""
    rows: list[int]
    sizes: list[Any]
    start: Vector | None
    buffers: list[Any]
    about: Any


class Memory(NamedTuple):
    """Which of a site's memories an exchange starts from.

    Each exchange leaves a new version, named after its request. The coordinator commits that version
    by naming it next time, so a reply that was lost, late or discarded changes nothing.
    """

    run: str
    versions: dict[str, str]
    """By hospital; none for one that has not taken part."""
    keep: list[str]
    """Every version that may still be named, also by a checkpoint."""


class Exchange(NamedTuple):
    """One exchange of a run. `work` is encoded apart, since only the problem knows the model's structure."""

    recipe: Recipe
    indices: dict[str, int]
    """The hospitals that take part, each with its place in the whole problem."""
    total_size: float
    """Of all clients. A site works out its hospitals' weights itself."""
    memory: Memory | None
    work: Any


class Work(NamedTuple):
    task: Task
    half: str
    message: tuple[Any, ...]
    key: Any
    buffers: list[Any]
    method: Method | None
    """For the first memory; None where there is none."""


class Release(NamedTuple):
    """The session is over: of these runs' memories, keep only the versions listed."""

    keep: dict[str, list[str]]


def bound(task: Task, name: str) -> Half:
    """The half that a request names. No other attribute of a task can be called from outside."""
    half = getattr(task, name)
    split_half(half)
    return half
