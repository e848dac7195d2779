"""How stochastic Auto's clients choose the step of Adam, which moves each weight by about that much."""

import math

from fedkeel.methods.curvature_step import Pace, Scale
from fedkeel.methods.local_optimizers import BETA1, damped
from fedkeel.methods.local_solver import hessian_times
from fedkeel.methods.site import Site
from fedkeel.methods.whitening import unfolded
from fedkeel.vector import Array, Scalar, Vector, maximum, minimum, quotient, where

CHANGE = 0.5  # of the gradient, in one step
REACH = 0.7  # the longest step, as a share of a weight matrix's typical singular value
NOISY_GROWTH = 5  # weights that have grown by more began too small to be a scale
PLATEAU_DAMPING, PLATEAU_MOMENTUM = 0.02, 0.6
MOST_SHALLOW = 2  # weight matrices
USUAL_STEP = 1e-3  # Adam's own default, where neither curvature nor weights give a scale


def is_deep(model: Vector) -> bool:
    """Whether its matrices' curvatures differ by more than one step size can serve.

    With one hidden layer gradient steps do about as well, and are steadier where clients differ much.
    """
    return len(_matrices(model)) > MOST_SHALLOW


def measure(site: Site, x: Vector, batch_size: int | None) -> tuple[Scalar, Scale]:
    """A batch's loss and gradient, and how a unit step of Adam along it changes the next batch's gradient.

    Lengths are sums of absolute values, the norm that is dual to such steps.
    """
    loss, gradient = site.loss_and_gradient(x, batch_size)
    change = hessian_times(site, x, damped(gradient, gradient * gradient), batch_size)
    return loss, Scale(_length(change), _length(gradient) ** 2)


def step(x: Vector, start: Vector | None, own: Scale, pooled: Scale, pace: Pace) -> Scalar:
    """A new head or adapter starts where the loss is flat, so the weights' own size bounds the step too.

    `start` is given until the run has gained. Weights that have grown by then have mostly grown by noise,
    and a bound that followed them would feed on itself.
    """
    change, square = map(maximum, own, pooled)
    size = _typical(x) if start is None else maximum(_typical(start), _typical(x) / NOISY_GROWTH)
    by_curvature, by_weights = quotient(CHANGE * square**0.5, change), REACH * size
    unbounded = where(by_weights > 0, by_weights, USUAL_STEP)
    # A round of few clients is noisier, and their controls are older.
    step = pace.gain * pace.share ** (1 / 3) * where(by_curvature > 0, by_curvature, unbounded)
    return where(by_weights > 0, minimum(step, by_weights), step)


def terms(pace: Pace) -> dict[str, Scalar | str]:
    """The local optimiser, as keywords of `Site.descend`.

    A pretrained model has a few features with very large gradients, and full damping leaves all other weights
    too slow to get off a new head's plateau. So damping and momentum are low until the run has gained.
    """
    return {
        "local_optimizer": "damped-adam",
        "damping": where(pace.gained > 0, 1.0, PLATEAU_DAMPING),
        "momentum": where(pace.gained > 0, BETA1, PLATEAU_MOMENTUM),
    }


def _typical(x: Vector) -> Scalar:
    """The move of every weight that is as long, in all, as one typical singular value of each matrix."""
    matrices = _matrices(x)
    squares = sum((matrix * matrix).sum() / min(matrix.shape) for matrix in matrices)
    return (squares / sum(math.prod(matrix.shape) for matrix in matrices)) ** 0.5


def _matrices(x: Vector) -> list[Array]:
    return [unfolded(leaf) for leaf in x.leaves if leaf.ndim > 1 and leaf.size]


def _length(vector: Vector) -> Scalar:
    return sum(abs(leaf).sum() for leaf in vector.leaves)
