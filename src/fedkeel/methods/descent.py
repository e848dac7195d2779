"""The rule of a local step, which every engine's local loop runs."""

from typing import Any, NamedTuple

from fedkeel.vector import Vector, maximum, sqrt


class Rule(NamedTuple):
    """y ← y − step · v, where v ← momentum · v + clip(g + offset) + weight_decay · y + prox · (y − anchor).

    A term that is None is left out of the compiled loop.
    """

    step: Any
    offset: Vector | None = None
    prox: Any = None
    anchor: Vector | None = None
    momentum: Any = None
    weight_decay: Any = None
    clip: Any = None

    @property
    def plain(self) -> bool:
        """Whether the path's ends alone give its mean gradient."""
        return all(term is None for term in (self.prox, self.momentum, self.weight_decay, self.clip))


class Walker(NamedTuple):
    """What the local loop carries from step to step."""

    model: Vector
    velocity: Vector | None = None
    gradient_sum: Vector | None = None


def advance(rule: Rule, walker: Walker, gradient: Vector) -> Walker:
    y, velocity, total = walker
    direction = gradient if rule.offset is None else gradient + rule.offset
    if rule.clip is not None:  # after the correction, so that the pooled minimiser stays a fixed point
        direction = direction * (rule.clip / sqrt(maximum(direction.square(), rule.clip**2)))
    if rule.weight_decay is not None:
        direction = direction + rule.weight_decay * y
    if rule.prox is not None:
        direction = direction + rule.prox * (y - rule.anchor)
    if velocity is not None:
        direction = velocity = rule.momentum * velocity + direction
    return Walker(y - rule.step * direction, velocity, None if total is None else total + gradient)


class Path(NamedTuple):
    """Where a client's local steps ended."""

    end: Vector
    steps: Any
    mean_gradient: Vector | None
    """The mean of the loss's gradients along the path, if it was asked for."""
