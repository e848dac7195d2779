"""Calling a user's JAX function with those of `key`, `buffers` and `training` that it asks for by name."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from fedkeel.vector import Batch, Key, Tree


def wanted(function: Callable[..., Any]) -> frozenset[str]:
    """A `key` or `buffers` that already has a value, as from `functools.partial`, is left to it."""
    after_batch = list(inspect.signature(function).parameters.values())[2:]
    return frozenset(
        parameter.name
        for parameter in after_batch
        if parameter.name == "training"
        or (
            parameter.name in ("key", "buffers")
            and (parameter.default is None or parameter.default is parameter.empty)
        )
    )


def call(
    function: Callable[..., Any], params: Tree, batch: Batch, buffers: Tree, key: Key, training: bool
) -> Any:
    """`key` is 32 random bits, which become a key of `jax.random`."""
    names = wanted(function)
    buffers = jax.tree.map(lambda leaf: leaf, buffers)  # new containers, since Equinox uses up its state
    offered = {
        "key": jax.random.key(key) if "key" in names else None,
        "buffers": buffers,
        "training": training,
    }
    return function(params, batch, **{name: offered[name] for name in names})
