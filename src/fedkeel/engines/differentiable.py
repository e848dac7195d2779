"""Forward derivatives through a loss that JAX cannot trace, from its own Hessian-vector products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.errors import InputError
from fedkeel.problems.objective import Objective
from fedkeel.vector import Array, Batch, Vector, on_host


def differentiable(
    objective: Objective, quantity: str, batch: Batch, weights: Array | None
) -> Callable[[Vector], Any]:
    """The loss, gradient or both as a function that an uncompiled `jax.jvp` can pass through."""
    if quantity not in ("loss", "gradient", "loss_and_gradient"):
        raise InputError(f"a round that uses {quantity} cannot be differentiated on this problem")

    @jax.custom_jvp
    def function(x: Vector) -> Any:
        return jax.tree.map(jnp.asarray, getattr(objective, quantity)(on_host(x), batch, weights))

    @function.defjvp
    def derivative(primals: tuple[Vector], tangents: tuple[Vector]) -> tuple[Any, Any]:
        x, direction = on_host((*primals, *tangents))
        value = function(x)
        slopes: list[Any] = []
        if quantity != "gradient":
            loss = jax.tree.leaves(value)[0]
            slopes.append(np.asarray(objective.gradient(x, batch, weights).dot(direction), loss.dtype))
        if quantity != "loss":
            slopes.append(objective.hessian_product(x, direction, batch, weights))
        return value, jax.tree.map(jnp.asarray, tuple(slopes) if len(slopes) > 1 else slopes[0])

    return function
