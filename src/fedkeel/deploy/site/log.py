"""A site's log: every request, and all that was sent in reply, in plain text."""

import contextlib
import json
import os
import textwrap
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedkeel.deploy.protocol import Envelope, printable
from fedkeel.engines.federation import Recipe
from fedkeel.exchange.integers import Integers
from fedkeel.exchange.task import Task
from fedkeel.values import fields
from fedkeel.vector import Vector

LARGEST_ARRAY_SHOWN = 2500  # the Hessian of 50 coefficients
OWNER_ONLY = 0o600  # it holds the site's own sums, which no other party sees


class SiteLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._model = ""
        with contextlib.suppress(FileNotFoundError, PermissionError):
            path.chmod(OWNER_ONLY)

    def write(self, request: Envelope | None, **entries: str) -> None:
        """Add one request's entry. It raises if the log cannot be written, and then nothing must be sent."""
        when = datetime.now().astimezone().isoformat(sep=" ", timespec="seconds")
        title = (
            ""
            if request is None
            else f"  request {request.number} of session {request.session}: {request.kind}"
        )
        model = entries.get("model")
        if model == self._model:
            entries["model"] = "as before"
        lines = [f"{label}: {text}" for label, text in entries.items() if text]
        with open(self.path, "a", encoding="utf-8", opener=_private) as file:
            file.write(f"{when}{title}\n" + textwrap.indent("\n".join(lines), "    ") + "\n")
        self._model = model or self._model


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY)


def asked(task: Task, client: str, message: tuple[Any, ...], recipe: Recipe | None = None) -> dict[str, str]:
    """The lines for a request. Its model is long and seldom changes, so it has one of its own."""
    own = getattr(task, "recipe", None)
    settings = [(field.name, getattr(task, field.name)) for field in fields(task)]
    call = _call(task, [(name, value) for name, value in settings if name != "recipe"])
    models = " and ".join(shown(model) for model in (recipe, own) if model is not None)
    return ({"model": models} if models else {}) | {
        "asked": f"{call}.{client}({', '.join(map(shown, message))})"
    }


def shown(value: Any) -> str:
    """A request or an answer on one line, with every value but those of large arrays."""
    if type(value) is int or type(value) is float:  # first, as a wide table has millions
        return f"{value:.6g}" if type(value) is float else str(value)
    if type(value) is tuple or type(value) is list:
        return "[" + ", ".join(map(shown, value)) + "]"
    if isinstance(value, Task):
        return _call(value, [(field.name, getattr(value, field.name)) for field in fields(value)])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _call(value, list(zip(value._fields, value, strict=True)))
    if isinstance(value, Integers):
        return shown(value.values)
    if isinstance(value, Vector):
        return ", ".join(map(shown, value.leaves))
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.size > LARGEST_ARRAY_SHOWN:
            return f"<{' x '.join(map(str, value.shape))} numbers>"
        return shown(value.tolist())
    if isinstance(value, str) and value.startswith("{"):  # the tables' records travel as JSON
        with contextlib.suppress(ValueError):
            return shown(json.loads(value, object_hook=_without_blanks))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{shown(key)}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | set | frozenset):
        return "[" + ", ".join(map(shown, value)) + "]"
    return f"{value:.6g}" if isinstance(value, float) else printable(repr(value))


def _without_blanks(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value not in (None, "", [], {})}


def _call(value: Any, named: list[tuple[str, Any]]) -> str:
    given = (f"{name}={shown(item)}" for name, item in named if item is not None)
    return f"{type(value).__name__}({', '.join(given)})"
