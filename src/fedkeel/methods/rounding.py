"""What floating-point rounding hides from a server that compares losses and models."""

import jax.numpy as jnp
import numpy as np

from fedkeel.vector import Scalar, Vector


def rounding_of(model: Vector) -> float:
    """The machine epsilon of the model's coarsest leaf; 0 for fractions."""
    types = {np.asarray(leaf).dtype for leaf in model.leaves}
    return max(0 if dtype.hasobject else float(jnp.finfo(dtype).eps) for dtype in types)


def loss_change(before: Scalar, after: Scalar, mean_slope: Scalar, rounding: float) -> Scalar:
    """`after − before`, or where that may be mere rounding, the trapezoid rule's value of it.

    `mean_slope` is the move times the mean of the gradients at its ends. It is exact for a quadratic,
    and keeps its digits long after the two losses have become equal.
    """
    lost = abs(after - before) < min(rounding**0.5, 1e-5) * abs(before) if rounding else False
    return mean_slope if lost else after - before
