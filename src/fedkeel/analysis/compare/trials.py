"""The runs that a comparison is asked for: each method, with each of its settings and each seed."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.problems.arrays import digest
from fedkeel.values import check_count, fields

CENTRALISED = "Centralised descent"
MOST_RUNS = 100_000


class Trial(NamedTuple):
    """One run."""

    name: str
    """The method that it competes for."""
    setting: str
    """A label that no other setting of that method has."""
    method: Method
    seed: int
    clients_per_round: int | None


def named_methods(methods: Any) -> dict[str, list[Method]]:
    """Each method's settings. Without names, a method is a class with one choice of its text fields."""
    if isinstance(methods, Mapping):
        named = {str(name): list(_flattened(settings)) for name, settings in methods.items()}
    else:
        named = {}
        for method in _flattened(methods):
            named.setdefault(_name(method), []).append(method)
    if not named or not all(named.values()):
        raise InputError("methods is or holds an empty list; give some, as in [fk.Auto(), fk.Newton()]")
    return named


def _flattened(methods: Any) -> Iterator[Method]:
    if isinstance(methods, Method):
        yield methods
    elif isinstance(methods, Iterable) and not isinstance(methods, str | Mapping):
        for part in methods:
            yield from _flattened(part)
    else:
        raise InputError(
            f"methods must hold values such as fk.FedAvg(step=0.1) or fk.grid(...), not {methods!r:.60}"
        )


def _name(method: Method) -> str:
    variants = [value for field in fields(method) if isinstance(value := getattr(method, field.name), str)]
    return type(method).__name__ + (f" ({', '.join(variants)})" if variants else "")


def fixed_step(method: Method) -> Any:
    """The method's step, if it is one number."""
    return method.local_work and method.local_work.fixed_step


def checked_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds)
        return list(range(min(seeds, MOST_RUNS + 1)))
    listed = list(seeds)
    for seed in listed:
        check_count("each of seeds", seed, least=0)
    if not listed or len(set(listed)) < len(listed):
        raise InputError(f"seeds must be a count, or a list of different seeds, not {listed!r:.60}")
    return list(map(int, listed))


def trials_of(
    name: str, methods: list[Method], seeds: list[int], clients_per_round: int | None
) -> list[Trial]:
    """Every setting with every seed. A setting that is listed twice runs once."""
    settings: dict[str, Method] = {}
    seen = set()
    for method in methods:
        if (key := (repr(method), digest(method))) not in seen:  # the text leaves out most of a long array
            seen.add(key)
            label = method.label
            settings[f"{label} #{len(settings) + 1}" if label in settings else label] = method
    return [Trial(name, *setting, seed, clients_per_round) for setting in settings.items() for seed in seeds]
