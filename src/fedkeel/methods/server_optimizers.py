"""The optimisers behind `fedopt`. They have optax's interface, so minus the mean change Δ is their gradient.

They are plain arithmetic on vectors, so that a round compiles nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fedkeel.vector import Scalar, Tree, Vector


class Momentum(NamedTuple):
    """m ← β m + Δ, and the update is m."""

    beta: Scalar

    def init(self, params: Tree) -> Vector:
        return Vector.of(params).zeros()

    def update(self, gradient: Tree, velocity: Vector, params: Tree = None) -> tuple[Tree, Vector]:
        velocity = self.beta * velocity - Vector.of(gradient)
        return velocity.tree, velocity


class Adaptive(NamedTuple):
    """m ← β₁ m + (1 − β₁) Δ, and the update is m/(√v + τ), from m = v = 0 and with no bias correction."""

    beta1: Scalar
    tau: Scalar
    second_moment: Callable[[Vector, Vector], Vector]
    """The next v, from v and Δ²."""

    def init(self, params: Tree) -> tuple[Vector, Vector]:
        zero = Vector.of(params).zeros()
        return zero, zero

    def update(self, gradient: Tree, moments: tuple[Vector, Vector], params: Tree = None) -> tuple[Any, Any]:
        change = -Vector.of(gradient)
        first = self.beta1 * moments[0] + (1 - self.beta1) * change
        second = self.second_moment(moments[1], change * change)
        return (first / (second.sqrt() + self.tau)).tree, (first, second)
