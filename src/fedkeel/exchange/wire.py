"""Messages and saved state as bytes: a JSON outline and its arrays, in one safetensors buffer.

Decoding runs no code from the message: it builds only plain containers, registered tasks and named
tuples. It imports nothing but fedkeel's own modules.
"""

import contextlib
import gc
import importlib
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange import tensors
from fedkeel.exchange.integers import Integers, pack, unpack
from fedkeel.exchange.pieces import Buffer, Pieces
from fedkeel.exchange.stable_names import kind_named, stable_name
from fedkeel.exchange.task import Task
from fedkeel.values import fields
from fedkeel.vector import Vector

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_PLAIN = {type(None), bool, int, float, str}
_MAPPINGS = {"dict": dict, "Counter": Counter}
_LEAF = jax.tree.structure(0)


class WireError(InputError):
    """The bytes are not a message that this installation can read."""


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """An outline is many short-lived lists, which would start the collector again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def encode(value: Any, model: Vector | None = None) -> bytes:
    """`model` is needed only where `value` holds pytrees of the user's own classes outside a `Vector`."""
    return bytes(in_pieces(value, model))


@_uncollected()
def in_pieces(value: Any, model: Vector | None = None) -> Pieces:
    """What `encode` gives, without a copy of the arrays. `Pieces` in `value` arrive as an array of bytes."""
    arrays: dict[str, np.ndarray | Pieces] = {}

    def outline(node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        if type(node) is tuple:  # first, as the keys of counts are
            return ["tuple", [outline(v) for v in node]]
        if isinstance(node, Pieces):
            arrays[name := str(len(arrays))] = node
            return ["array", name]
        if isinstance(node, np.ndarray | np.generic | jax.Array) and not isinstance(node, str):
            array = np.asarray(node)
            if array.dtype.kind in "OU":
                return ["objects", array.shape, [outline(v) for v in array.ravel().tolist()]]
            arrays[name := str(len(arrays))] = array
            return ["scalar" if isinstance(node, np.generic) else "array", name]
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Fraction):
            return ["fraction", hex(node.numerator), hex(node.denominator)]
        if isinstance(node, Integers):
            whole = np.asarray(node.values)
            # The sum of a site's hospitals may need more bits than each of them.
            width = max(node.bits, int(np.maximum(whole, ~whole).max(initial=0)).bit_length() + 1)
            return ["integers", node.bits, width, whole.shape, outline(pack(whole, width))]
        if isinstance(node, Vector):
            return ["vector", node.structure == _LEAF, [outline(leaf) for leaf in node.leaves]]
        if isinstance(node, Task):
            values = {
                f.name: None if f.metadata.get("server_only") else getattr(node, f.name) for f in fields(node)
            }
            return ["task", _name(node), {k: None if callable(v) else outline(v) for k, v in values.items()}]
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            name = stable_name(type(node)) or _name(node)
            return ["record", name, {k: outline(v) for k, v in zip(node._fields, node, strict=True)}]
        if type(node) in _MAPPINGS.values():
            return [type(node).__name__, [[outline(k), outline(v)] for k, v in node.items()]]
        if type(node) in _CONTAINERS.values():
            items = sorted(node, key=repr) if isinstance(node, set | frozenset) else node
            return [type(node).__name__, [outline(v) for v in items]]
        if model is not None and jax.tree.structure(node) == model.structure != _LEAF:
            return ["tree", [outline(leaf) for leaf in jax.tree.leaves(node)]]
        raise TypeError(f"a {type(node).__name__} cannot be sent or saved")

    try:
        text = json.dumps(outline(value), separators=(",", ":")).encode()
        return tensors.write({**arrays, "outline": np.frombuffer(text, np.uint8)})
    finally:
        arrays.clear()  # `outline` refers to itself, and would keep them until the collector ran


@_uncollected()
def decode(data: Buffer, model: Vector | None = None) -> Any:
    """The inverse of `encode`. Vectors other than a single array take the structure of `model`.

    Large arrays are views of `data` if that is writable.
    """
    arrays: dict[str, np.ndarray] = {}

    def structure(count: int) -> Any:
        if model is not None and count == len(model.leaves):
            return model.structure
        return jax.tree.structure([0] * count)

    def build(node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        match node:
            case ["tuple", items]:
                return tuple(map(build, items))
            case ["array", name]:
                return arrays[name]
            case ["scalar", name]:
                return arrays[name][()]
            case ["objects", shape, values]:
                return np.array([build(v) for v in values], dtype=object).reshape(shape)
            case ["fraction", numerator, denominator]:
                return Fraction(int(numerator, 16), int(denominator, 16))
            case ["integers", int(bits), int(width), shape, packed]:
                return Integers(unpack(build(packed), width, math.prod(shape)).reshape(shape), bits)
            case ["vector", bare, leaves]:
                return Vector(map(build, leaves), _LEAF if bare else structure(len(leaves)))
            case ["tree", leaves]:
                return Vector(map(build, leaves), structure(len(leaves))).tree
            case ["task", name, values]:
                return _task(name, {k: build(v) for k, v in values.items()})
            case ["record", name, values]:
                return (kind_named(name) or _record_type(name))(**{k: build(v) for k, v in values.items()})
            case [kind, items] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({build(k): build(v) for k, v in items})
            case [kind, items] if kind in _CONTAINERS:
                return _CONTAINERS[kind](map(build, items))
        raise ValueError("an unknown kind of value")

    try:
        arrays |= tensors.read(data)
        return build(json.loads(arrays["outline"].tobytes()))
    except WireError:
        raise
    except Exception as error:  # damaged bytes can fail in any of the libraries above
        raise WireError(f"a message is malformed ({type(error).__name__})") from error
    finally:
        arrays.clear()  # as in `in_pieces`


def _name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _import_if_ours(module: str) -> None:
    if module not in sys.modules and re.fullmatch(r"fedkeel(\.[a-z]\w*)+", module):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _task(name: str, values: dict[str, Any]) -> Task:
    _import_if_ours(name.partition(":")[0])
    if name not in Task.registry:
        raise WireError(f"the task {name} is not installed here")
    task = object.__new__(Task.registry[name])  # its constructor may need what only the server has
    vars(task).update({field.name: values[field.name] for field in fields(task)})
    return task


def _record_type(name: str) -> Any:
    module, _, qualified = name.partition(":")
    _import_if_ours(module)
    kind = vars(sys.modules[module]).get(qualified) if module in sys.modules else None
    if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        raise WireError(f"{name} is not a named tuple at the top of a loaded module")
    return kind
