"""Users' arrays and pytrees, checked before any work."""

import hashlib
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.errors import InputError
from fedkeel.vector import Vector

MOST_COPIED_BYTES = 2**25


def numeric(value: Any, what: str) -> np.ndarray:
    """`value` as an array of finite numbers. Fractions are kept."""
    if hasattr(value, "toarray"):
        raise InputError(f"{what} is sparse, which only fk.glm takes; give its .toarray()")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{what} is not a rectangular array: {error}") from None
    if array.dtype == object and all(isinstance(v, Real | np.bool_) for v in array.flat):
        exact = all(isinstance(v, Fraction | Integral) for v in array.flat)
        array = fractions(array) if exact else array.astype(float)
    elif not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise InputError(f"{what} must hold real numbers, not values of type {array.dtype}")
    if array.dtype.kind in "fV" and not (finite := np.isfinite(array)).all():
        index = tuple(int(i) for i in np.unravel_index(finite.argmin(), array.shape))
        place = f" in row {index[0]}" + (f", column {index[1]}" if len(index) == 2 else "") if index else ""
        kind = "NaN" if np.isnan(array[index]) else "infinity"
        raise InputError(f"{what} has {kind}{place}; every value must be finite")
    return array


def fractions(value: Any) -> np.ndarray:
    array = np.asarray(value)
    # A fraction of NumPy's whole numbers would overflow.
    values = [Fraction(int(v) if isinstance(v, Integral) else v) for v in array.ravel().tolist()]
    return np.array(values, dtype=object).reshape(array.shape)


def private(clients: Any) -> Any:
    """A copy that the user's later changes do not reach, unless the rows are too many to hold twice."""
    arrays = (leaf.data if hasattr(leaf, "indptr") else leaf for leaf in jax.tree.leaves(clients))
    if sum(getattr(array, "nbytes", 0) for array in arrays) > MOST_COPIED_BYTES:
        return clients
    return jax.tree.map(lambda leaf: leaf.copy() if hasattr(leaf, "shape") else leaf, clients)


def has_fractions(tree: Any) -> bool:
    return any(np.asarray(leaf).dtype == object for leaf in jax.tree.leaves(tree))


def has_floats(tree: Any) -> bool:
    return any(np.asarray(leaf).dtype.kind == "f" for leaf in jax.tree.leaves(tree))


def nudged(start: Vector) -> Vector:
    """A fixed model near the start, where zero weights no longer hide what a loss does."""
    leaves, first = [], 1
    for leaf in start.leaves:  # one at a time, since a model may fill much of the memory
        wave = np.sin(np.arange(first, first := first + leaf.size, dtype=np.float32))
        leaves.append(leaf + wave.reshape(leaf.shape).astype(leaf.dtype) * 0.05)
    return Vector(leaves, start.structure)


def digest(tree: Any) -> str:
    """SHA-256 over a pytree of arrays, sparse matrices and text. Other objects count by their type alone."""
    sha = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        parts = (leaf.data, leaf.indices, leaf.indptr) if hasattr(leaf, "indptr") else (leaf,)
        for part in parts:
            known = isinstance(part, str | Real) or hasattr(part, "__array__")
            array = np.asarray(part if known else type(part).__name__, order="C")
            sha.update(f"{array.dtype}{array.shape}".encode())
            sha.update(
                str(array.tolist()).encode() if array.dtype == object else array.ravel().view(np.uint8).data
            )
    return sha.hexdigest()


def model(params: Any, what: str) -> Vector:
    """A private floating-point copy of a pytree."""
    vector = Vector.of(params).map(lambda leaf: numeric(leaf, what))
    if not vector.size:
        raise InputError(f"{what} holds no parameters")
    return vector.map(lambda leaf: leaf.astype(float if leaf.dtype.kind in "biuO" else leaf.dtype))


def model_like(params: Any, template: Vector, what: str) -> Vector:
    try:
        leaves = template.structure.flatten_up_to(params.tree if isinstance(params, Vector) else params)
    except (ValueError, TypeError):
        raise InputError(f"{what} must have the structure of the model, {template.structure}") from None

    def converted(leaf: Any, like: np.ndarray) -> np.ndarray:
        array = numeric(leaf, what)
        if array.shape != like.shape and not array.size == like.size == 1:
            raise InputError(f"{what} has shape {array.shape} where the model has {like.shape}")
        return (fractions(array) if like.dtype == object else array.astype(like.dtype)).reshape(like.shape)

    return Vector(map(converted, leaves, template.leaves), template.structure)


def checked_clients(names: list[str], clients: list[Any]) -> list[Any]:
    """Each client as a pytree of finite arrays, which agree on their rows and with the first client's."""
    checked = [_client(name, client) for name, client in zip(names, clients, strict=True)]
    first = form(checked[0])
    for name, client in zip(names, checked, strict=True):
        if (own := form(client)) != first:
            raise InputError(
                f"client {name} has rows of shapes {own[1]}, but client {names[0]} has {first[1]}; "
                "all clients need the same arrays with the same columns"
            )
    return checked


def form(client: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(client)
    return structure, [leaf.shape[1:] for leaf in leaves]


def _client(name: str, client: Any) -> Any:
    client = tuple(client) if isinstance(client, list) else client
    leaves, structure = jax.tree.flatten(client, is_leaf=lambda node: isinstance(node, list))
    leaves = [numeric(leaf, f"array {i} of client {name}") for i, leaf in enumerate(leaves)]
    if not leaves or not all(leaf.ndim for leaf in leaves):
        raise InputError(f"client {name} must be a tuple of arrays with rows on the first axis")
    if len(counts := {len(leaf) for leaf in leaves}) > 1:
        raise InputError(f"the arrays of client {name} differ in their number of rows: {sorted(counts)}")
    if counts == {0}:
        raise InputError(f"client {name} has no rows; leave it out")
    return jax.tree.unflatten(structure, leaves)
