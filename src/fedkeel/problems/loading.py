"""A user's problem, from the `module:function` that builds it."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fedkeel.errors import InputError
from fedkeel.problems.problem import Problem

HELD_OUT = ("validation", "test", "metrics")


def load_problem(target: str, files: Sequence[str | PathLike[str]] = ()) -> tuple[Problem, dict[str, Any]]:
    """The problem that `function()` or `function(files)` returns, and any held-out keywords of `fk.run`."""
    function, arguments = _function(target), [[Path(file) for file in files]] if files else []
    if missing := [file for file in files if not Path(file).exists()]:
        raise InputError(f"there is no file {missing[0]}")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        cure = "give it one argument, the list of files" if files else "give the files that it takes"
        raise InputError(f"{target} cannot be called with{'' if files else 'out'} files; {cure}") from None
    returned = function(*arguments)
    keywords = dict(returned) if isinstance(returned, Mapping) else {"problem": returned}
    problem = keywords.pop("problem", None)
    if not isinstance(problem, Problem) or keywords.keys() - set(HELD_OUT):
        got = (
            f"a dict of {', '.join(map(str, returned))}"
            if isinstance(returned, Mapping)
            else type(returned).__name__
        )
        raise InputError(
            f"{target} must return a problem from fk.from_torch or fk.Problem, or a dict of it as `problem` "
            f"and any of {', '.join(HELD_OUT)}; it returned {got}"
        )
    return problem, keywords


def site_problem(target: str, path: str | PathLike[str]) -> Problem:
    """The one-client problem of a real site's file."""
    problem, held_out = load_problem(target, [path])
    if len(problem) != 1:
        raise InputError(f"{target} must make one client of each file, but made {len(problem)} of {path}")
    problem.held_out = held_out
    return problem


def _function(target: str) -> Callable[..., Any]:
    """Modules are looked for in the working folder, or beside the named file, as `python` itself would."""
    place, _, name = target.rpartition(":")
    file = Path(place) if place.endswith(".py") else None
    module = file.stem if file else place
    if not name.isidentifier() or not module or module.startswith(".") or (file and "." in module):
        raise InputError(f"{target!r} must be module:function, such as my_model:build or my_model.py:build")
    if file and not file.is_file():
        raise InputError(f"there is no file {file}")
    sys.path.insert(0, str((file.parent if file else Path()).resolve()))
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{target} cannot be imported: there is no module {error.name}") from None
    if file and Path(getattr(loaded, "__file__", "")).resolve() != file.resolve():
        raise InputError(f"{file} has the name of a module that is already imported; rename it")
    if not callable(function := getattr(loaded, name, None)):
        raise InputError(f"{place} has no function {name}")
    return function
