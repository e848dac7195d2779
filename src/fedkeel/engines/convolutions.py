"""Convolutions in the one layout that XLA's CPU compiler runs quickly inside a loop.

Outside loops the compiler brings every convolution into that layout itself. Inside, it does not, and the
gradient of a small network then runs about 25 times slower.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


def channels_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with each convolution that it traces taking (N, H, W, C) rows and (H, W, I, O) kernels."""

    def rewritten(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(program, jax.tree.leaves(arguments)))

    return rewritten


def _evaluate(program: Any, inputs: list[Any]) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *inputs], strict=True)
    )

    def read(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, operands, settings = equation.primitive, read(equation.invars), equation.params
        called = settings.get("jaxpr", settings.get("call_jaxpr")) if primitive.name in _CALLS else None
        if primitive is lax.conv_general_dilated_p:
            results = [_convolve(operands[0], operands[1], settings)]
        elif called is not None and "conv_general_dilated" in str(called):
            results = _evaluate(called, operands)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(settings))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _convolve(rows: Any, kernel: Any, settings: dict[str, Any]) -> Any:
    # Each layout lists its two named axes and then its spatial ones.
    (batch, channel, *space), (out, in_, *window), (out_batch, out_channel, *out_space) = settings[
        "dimension_numbers"
    ]
    last = rows.ndim - 1
    plain = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(plain, (last, last - 1, *range(last - 1)), plain)
    # The barriers keep the compiler from folding the transposes back into the convolution.
    rows = lax.optimization_barrier(lax.transpose(rows, (batch, *space, channel)))
    kernel = lax.optimization_barrier(lax.transpose(kernel, (*window, in_, out)))
    result = lax.conv_general_dilated_p.bind(rows, kernel, **settings | {"dimension_numbers": layout})
    return lax.optimization_barrier(result).transpose(np.argsort((out_batch, *out_space, out_channel)))
