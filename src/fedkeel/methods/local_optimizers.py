"""The local optimisers that users name, as chains of stages. Their steps are those of `torch.optim`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedkeel.methods.descent import Clip, HeavyBall, Offset, Proximal, Stage, WeightDecay
from fedkeel.values import check_choice
from fedkeel.vector import Scalar, Vector

LOCAL_OPTIMIZERS = ("sgd", "adam", "adamw")
BETA1, BETA2, EPSILON, ADAMW_DECAY = 0.9, 0.999, 1e-8, 0.01  # PyTorch's defaults
ROUNDING, LEAST_SQUARE = 1e-11, 1e-30

Moment = tuple[Vector, Vector]
"""A running mean that began at zero, and for each leaf the weight 1 − βᵗ that it has gathered."""


class Moments(Stage):
    """A `quotient` of the running means of the direction and of its square."""

    beta1: Scalar
    skips_unused = True

    def init(self, x: Vector) -> tuple[Moment, Moment]:
        first, second = ((x.zeros(), x.map(lambda leaf: np.zeros((), leaf.dtype))) for _ in range(2))
        return first, second

    def update(
        self, direction: Vector, state: tuple[Moment, Moment], y: Vector
    ) -> tuple[Vector, tuple[Moment, Moment]]:
        m, v = _including(state[0], direction, self.beta1), _including(state[1], direction * direction, BETA2)
        return self.quotient(m[0] / m[1], v[0] / v[1]), (m, v)

    def quotient(self, mean: Vector, square: Vector) -> Vector:
        raise NotImplementedError


@dataclass(frozen=True)
class Adam(Moments):
    """m̂/(√v̂ + ε) of Kingma and Ba (2015, Algorithm 1)."""

    beta1: Scalar

    def quotient(self, mean: Vector, square: Vector) -> Vector:
        return mean / (square.sqrt() + EPSILON)


@dataclass(frozen=True)
class DampedAdam(Moments):
    beta1: Scalar
    damping: Scalar

    def quotient(self, mean: Vector, square: Vector) -> Vector:
        return damped(mean, square, self.damping)


def damped(mean: Vector, square: Vector, damping: Scalar = 1.0) -> Vector:
    """Adam's quotient, with `damping` times each array's mean square in place of ε².

    Plain Adam moves a weight at full speed on a faint but steady gradient, such as a drift correction
    for a unit that this client never uses. An array whose gradient is only rounding error, as that of a
    bias before BatchNorm is, is held still by the other arrays' squares.
    """
    usual = square.map(lambda leaf: leaf.sum() / max(math.prod(leaf.shape), 1))
    least = ROUNDING * sum(usual.leaves) + LEAST_SQUARE
    return mean.map(lambda m, v, own: m / (v + (damping * own + least)) ** 0.5, square, usual)


def _including(moment: Moment, value: Vector, beta: Scalar) -> Moment:
    return beta * moment[0] + (1 - beta) * value, beta * moment[1] + (1 - beta)


def stages(
    anchor: Vector,
    *,
    local_optimizer: str = "sgd",
    offset: Vector | None = None,
    clip: Scalar | None = None,
    weight_decay: Scalar | None = None,
    prox: Scalar | None = None,
    momentum: Scalar | None = None,
    damping: Scalar = 1.0,
) -> tuple[Stage, ...]:
    """The chain for the keywords of `Site.descend`."""
    check_choice("local_optimizer", local_optimizer, (*LOCAL_OPTIMIZERS, "damped-adam"))

    def given(kind: Callable[..., Stage], setting: Scalar | Vector | None, *more: Vector) -> list[Stage]:
        return [] if setting is None else [kind(setting, *more)]

    # Clipping follows the correction, so that the pooled minimiser stays a fixed point.
    corrected, pull = given(Offset, offset) + given(Clip, clip), given(Proximal, prox, anchor)
    if local_optimizer == "sgd":
        return (*corrected, *given(WeightDecay, weight_decay), *pull, *given(HeavyBall, momentum))
    beta1 = BETA1 if momentum is None else momentum
    adam = DampedAdam(beta1, damping) if local_optimizer == "damped-adam" else Adam(beta1)
    if local_optimizer != "adamw":
        return (*corrected, *given(WeightDecay, weight_decay), *pull, adam)
    return (*corrected, *pull, adam, WeightDecay(ADAMW_DECAY if weight_decay is None else weight_decay))
