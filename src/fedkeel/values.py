"""Frozen settings that JAX can trace, and the checks on their fields."""

import dataclasses
import functools
import math
import typing
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from fedkeel.errors import InputError


class Value:
    """A base for frozen dataclasses whose real numbers and arrays are traced leaves.

    So a second run with another step or penalty compiles nothing, and a grid can be vectorised.
    Every other field is static, and must be hashable.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def traced_counts(self) -> tuple[str, ...]:
        """The whole-number fields that set no array's shape, and so are traced too."""
        return ()

    def _flatten(self) -> tuple[list[Any], Any]:
        kind: type = type(self)
        values = {name: getattr(self, name) for name in _real_fields(kind)}
        traced = vars(self).get("_traced")  # JAX rebuilds a value around placeholders, then flattens it again
        if traced is None:
            for name, declared_real in _real_fields(kind).items():
                value = values[name]
                if (
                    value is not None
                    and is_number(value)
                    and (declared_real or not isinstance(value, Integral))
                ):
                    values[name] = float(value)
            counts = self.traced_counts()
            traced = tuple(name for name, v in values.items() if name in counts or isinstance(v, _TRACED))
        return [values.pop(name) for name in traced], (traced, tuple(values.items()))

    @classmethod
    def _unflatten(cls, static: Any, leaves: Iterable[Any]) -> Any:
        traced, rest = static
        value = object.__new__(cls)  # its fields were checked before the trace
        vars(value).update(rest, _traced=traced, **dict(zip(traced, leaves, strict=True)))
        return value


_TRACED = (float, np.ndarray, jax.Array, Value)


@functools.cache
def _real_fields(kind: type) -> dict[str, bool]:
    """For each field, whether it is declared to take a float."""
    try:
        hints = typing.get_type_hints(kind)
    except NameError:  # a postponed annotation names a local class; a whole number then only compiles anew
        hints = {}
    declared = {field.name: hints.get(field.name) for field in fields(kind)}
    return {name: float in (hint, *typing.get_args(hint)) for name, hint in declared.items()}


def fields(value: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()


def given_fields(value: Any) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    pairs = ((field, getattr(value, field.name)) for field in fields(value))
    return {f.name: v for f, v in pairs if getattr(v, "ndim", 0) or v != f.default}


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> None:
    """Require a finite number above zero (or, with `zero`, at least zero) and under `below`."""
    if not (is_number(value) and (value >= 0 if zero else value > 0) and value < below):
        lower = "of at least 0" if zero else "above 0"
        upper = f" and below {below}" if below < math.inf else ""
        raise InputError(f"{name} must be a finite number {lower}{upper}, not {value!r}")


def check_count(name: str, value: Any, *, least: int = 1, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not (is_number(value) and isinstance(value, Integral) and int(value) >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
