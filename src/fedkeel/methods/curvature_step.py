"""How stochastic Auto's clients choose their step and its clip from the curvature that they measure."""

from __future__ import annotations

from typing import NamedTuple

from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.local_solver import hessian_times
from fedkeel.methods.site import Site
from fedkeel.vector import Scalar, Vector, maximum, minimum, quotient, where

STEP = 1.3  # over the curvature; 2 is the edge of stability
REACH = 0.1  # the longest local step as a share of the model's length, where curvature says too little
SHORTEST_CLIP = 1e-15
DECAY_ROUNDS = 100
LOOSENING_ROUNDS = 40
FALL_PROBES = 6


@saved_as("curvature_step.Scale")
class Scale(NamedTuple):
    """What sets a local step's size and its greatest length. Zero is unknown."""

    curvature: Scalar = 0.0
    gradient_square: Scalar = 0.0

    def following(self, measured: Scale, probes: int) -> Scale:
        """The server's running mean, after that many `probes`."""
        new = Scale(*map(float, measured))
        if self == Scale():
            return new
        curvature, square = (a + (b - a) / 2 for a, b in zip(self, new, strict=True))
        # With normalisation layers a larger step lowers the curvature, so it may fall only as 1/probes.
        least = self.curvature * (1 - 1 / (probes + FALL_PROBES))
        return Scale(max(curvature, least), square)


class Pace(NamedTuple):
    """The server's factors on the step and on the clip."""

    gain: Scalar
    slack: Scalar
    share: Scalar = 1.0
    """The weight of the clients that replied in the last round."""
    gained: Scalar = 1.0
    """1 once the run has clearly gained on its start, and 0 before."""

    @classmethod
    def after(cls, rounds: int, guard_gain: float, settling_gain: float, minibatches: bool) -> Pace:
        """Half steps at first, as a new network's curvature soon rises; later, a decay against noise."""
        decay = (1 + rounds / DECAY_ROUNDS) ** -0.5 if minibatches else 1.0
        gain = guard_gain * settling_gain * (decay if rounds else 0.5)
        # Clipping minibatch gradients moves the fixed point, so it is loosened as the run settles.
        return cls(gain, (1 + rounds / LOOSENING_ROUNDS) / settling_gain**0.5)


def measure(site: Site, x: Vector, batch_size: int | None) -> tuple[Scalar, Scale]:
    """A batch's loss, and the scale by 2 steps of power iteration from its gradient. It takes 3 batches."""
    loss, gradient = site.loss_and_gradient(x, batch_size)
    image = gradient
    for _ in range(2):
        image = hessian_times(site, x, image * quotient(1, image.norm()), batch_size)
    return loss, Scale(image.norm(), gradient.square())


def step_and_clip(x: Vector, own: Scale, pooled: Scale, pace: Pace) -> tuple[Scalar, Scalar]:
    curvature, square = map(maximum, own, pooled)  # a stiff client slows only itself
    length, reach = square**0.5, pace.gain * REACH * maximum(x.norm(), 1)
    step = where(curvature > 0, quotient(pace.gain * STEP, curvature), quotient(reach, length))
    return step, pace.slack * minimum(length, quotient(reach, step)) + SHORTEST_CLIP
