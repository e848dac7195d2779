"""Frozen dataclasses that travel between sites, and into saved models, as JSON."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, Self


class Record:
    """Base of a dataclass whose fields are JSON's own types, tuples, dicts and other such dataclasses."""

    @functools.cached_property
    def json(self) -> str:
        return json.dumps(self, default=_fields, separators=(",", ":"))

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.json)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return _rebuild(cls, fields)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Equal texts give the same object, so a request is parsed once however many sites it reaches."""
        return _parse(cls, text)  # type: ignore[arg-type]


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


@functools.lru_cache(maxsize=16)
def _parse(kind: type, text: str) -> Any:
    return _rebuild(kind, json.loads(text))


_hints: Any = functools.cache(typing.get_type_hints)


def _rebuild(kind: Any, value: Any) -> Any:
    if not isinstance(value, list | tuple | dict):
        return value
    parts = typing.get_args(kind)
    if isinstance(kind, types.UnionType):
        return _rebuild(parts[0], value)
    if isinstance(value, dict):
        if dataclasses.is_dataclass(kind):
            hints = _hints(kind)
            return kind(**{name: _rebuild(hints[name], item) for name, item in value.items()})  # type: ignore[operator]
        return {name: _rebuild(parts[1], item) for name, item in value.items()}
    if parts[-1] is ...:
        return tuple(_rebuild(parts[0], item) for item in value)
    return tuple(map(_rebuild, parts, value))
