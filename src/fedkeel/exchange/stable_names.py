"""The names under which named tuples are saved, which stay the same when a class is moved or renamed."""

from collections.abc import Callable
from typing import TypeVar

Kind = TypeVar("Kind", bound=type)

_KINDS: dict[str, type] = {}
_NAMES: dict[type, str] = {}

# Format 1 held module paths. A stable name is such a path's end, but for two classes that had moved.
_OLD_PACKAGE = "fedkeel.methods."
_MOVED = {"auto_stochastic.Average": "averaging.Average", "auto_stochastic.Scale": "curvature_step.Scale"}


def saved_as(name: str) -> Callable[[Kind], Kind]:
    """Declare the name of a method's state or memory. Files hold it and the fields' names: change neither."""

    def register(kind: Kind) -> Kind:
        _KINDS[name], _NAMES[kind] = kind, name
        return kind

    return register


def stable_name(kind: type) -> str | None:
    return _NAMES.get(kind)


def kind_named(name: str) -> type | None:
    """The class that is saved under this name, or was in format 1, if its method has been imported."""
    name = name.removeprefix(_OLD_PACKAGE).replace(":", ".") if name.startswith(_OLD_PACKAGE) else name
    return _KINDS.get(_MOVED.get(name, name))
