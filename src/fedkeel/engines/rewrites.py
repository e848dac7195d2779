"""A network's operations, in the forms that XLA's CPU compiler runs quickly inside a loop.

Each rewrite keeps the value of the operation that it replaces, up to the order of a sum.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedkeel.problems.objective import Objective
from fedkeel.vector import Array, Scalar, Vector

CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
LARGEST_TILE = 16
FLIPPED_LAYER, NARROWEST_FLIPPED = 2**16, 64
FEWEST_FLIPPED_STEPS = 8  # which repay two transposes


def for_device(function: Callable[..., Any], objective: Objective) -> Callable[..., Any]:
    """A function of this objective, rewritten if that makes it quicker."""
    return rewritten(function) if objective.convolves and jax.default_backend() == "cpu" else function


def first_layer_flip(model: Vector, rows: Any, steps: Scalar) -> Callable[[Any], Any]:
    """A function that transposes, in every vector of a tree, a first dense layer stored as (out, in).

    It is its own inverse. XLA's product is quicker with (in, out) weights, by 3% of an MLP's round. A later
    layer is multiplied both ways in each step, so it has nothing to gain.
    """
    widths = {math.prod(column.shape[1:]) for column in jax.tree.leaves(rows)}
    repays = jax.default_backend() == "cpu" and isinstance(steps, int) and steps >= FEWEST_FLIPPED_STEPS

    def is_first_layer(leaf: Array) -> bool:
        wide = leaf.ndim == 2 and leaf.size >= FLIPPED_LAYER and min(leaf.shape) >= NARROWEST_FLIPPED
        return wide and leaf.shape[1] in widths and leaf.shape[0] not in widths

    chosen = [repays and is_first_layer(leaf) for leaf in model.leaves]

    def flipped(node: Any) -> Any:
        if not isinstance(node, Vector):
            return node
        pairs = zip(node.leaves, chosen, strict=True)
        return Vector((jnp.transpose(leaf) if flips else leaf for leaf, flips in pairs), node.structure)

    return lambda tree: jax.tree.map(flipped, tree, is_leaf=lambda node: isinstance(node, Vector))


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the operations that it traces rewritten."""

    def traced(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(program, jax.tree.leaves(arguments)))

    return traced


def _evaluate(program: Any, inputs: list[Any]) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *inputs], strict=True)
    )

    def read(variables: Any) -> list[Any]:  # a literal holds its own value
        return [v.val if hasattr(v, "val") else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, operands, settings = equation.primitive, read(equation.invars), equation.params
        called = settings.get("jaxpr", settings.get("call_jaxpr")) if primitive.name in CALLS else None
        if called is not None and "conv_general_dilated" in str(called):
            results = _evaluate(called, operands)
        elif primitive is lax.conv_general_dilated_p:
            results = [_channels_last(*operands, **settings)]
        elif primitive is lax.select_and_scatter_add_p and _is_tiled_max_pool(**settings):
            results = [_to_first_largest(*operands, window=settings["window_dimensions"])]
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(settings))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _channels_last(rows: Any, kernel: Array, *, dimension_numbers: Any, **settings: Any) -> Any:
    """A convolution of (N, H, W, C) rows and (H, W, I, O) kernels. Other layouts are 25 times slower."""
    # Each layout lists its two named axes and then its spatial ones.
    (batch, channel, *space), (out, in_, *window), (out_batch, out_channel, *out_space) = dimension_numbers
    last = rows.ndim - 1
    plain = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(plain, (last, last - 1, *range(last - 1)), plain)
    # The barriers keep the compiler from folding the transposes back into the convolution.
    rows = lax.optimization_barrier(lax.transpose(rows, (batch, *space, channel)))
    kernel = lax.optimization_barrier(lax.transpose(kernel, (*window, in_, out)))
    result = lax.conv_general_dilated_p.bind(rows, kernel, dimension_numbers=layout, **settings)
    return lax.optimization_barrier(result).transpose(np.argsort((out_batch, *out_space, out_channel)))


def _is_tiled_max_pool(select_prim: Any, window_dimensions: Any, window_strides: Any, padding: Any) -> bool:
    tiles = window_dimensions == window_strides and not np.any(padding)
    return select_prim is lax.ge_p and tiles and np.prod(window_dimensions) <= LARGEST_TILE


def _to_first_largest(slopes: Array, image: Array, *, window: tuple[int, ...]) -> Any:
    """The gradient of max pooling: each tile's slope goes to the first of its largest values."""
    covered = tuple(np.multiply(slopes.shape, window))
    tiles = image[tuple(map(slice, covered))].reshape(np.column_stack([slopes.shape, window]).ravel())
    largest, chosen = None, jnp.zeros(slopes.shape, slopes.dtype)
    for number, place in enumerate(np.ndindex(window)):
        value = tiles[tuple(part for at in place for part in (slice(None), at))]
        if largest is not None:
            chosen, value = jnp.where(value > largest, number, chosen), jnp.maximum(value, largest)
        largest = value
    within, across = range(1, tiles.ndim, 2), range(0, tiles.ndim, 2)
    numbers = jnp.expand_dims(jnp.arange(np.prod(window), dtype=slopes.dtype).reshape(window), tuple(across))
    chosen, slopes = lax.optimization_barrier((chosen, slopes))
    spread = jnp.where(
        jnp.expand_dims(chosen, tuple(within)) == numbers, jnp.expand_dims(slopes, tuple(within)), 0
    )
    return jnp.pad(spread.reshape(covered), [(0, rest) for rest in np.subtract(image.shape, covered)])
