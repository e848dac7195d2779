"""The local work of Auto's clients, which needs no step size. It runs traced or on NumPy alike."""

import math
from typing import NamedTuple

from fedkeel.methods.site import Site
from fedkeel.vector import Scalar, Vector, quotient, where

RESIDUAL = 0.03
"""A local solution only has to point the way, since the server corrects it."""

NEWTON_STEPS = 4


def hessian_times(site: Site, x: Vector, direction: Vector, batch_size: int | None = None) -> Vector:
    """The site's Hessian times `direction`, or zero where the loss has no finite second derivative."""
    product = site.hessian_product(x, direction, batch_size)
    return where(product.square() < math.inf, product, product.zeros())


class Iterate(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    steps: Scalar
    convex: Scalar


def solve(site: Site, x: Vector, target: Vector, prox: Scalar, most_steps: Scalar) -> tuple[Vector, Scalar]:
    """(H_i + prox·I)⁻¹·target by conjugate gradients, and the steps taken. Negative curvature ends it."""
    enough = RESIDUAL**2 * target.square()

    def go_on(at: Iterate) -> Scalar:
        return at.convex & (at.steps < most_steps) & (at.residual.square() > enough)

    def advance(at: Iterate) -> Iterate:
        image = hessian_times(site, x, at.direction) + prox * at.direction
        curvature, square = at.direction.dot(image), at.residual.square()
        length = quotient(square, curvature)
        residual = at.residual - length * image
        direction = residual + (residual.square() / square) * at.direction
        return Iterate(at.solution + length * at.direction, residual, direction, at.steps + 1, curvature > 0)

    end = site.loop(go_on, advance, Iterate(target.zeros(), target, target, 0, True))
    return end.solution, end.steps


class Descent(NamedTuple):
    model: Vector
    value: Scalar
    gradient: Vector
    share: Scalar
    """Of the full Newton step; cut after each step that raised the value."""
    steps: Scalar
    tries: Scalar


def minimise(
    site: Site, x: Vector, loss: Scalar, gradient: Vector, prox: Scalar, most_steps: int
) -> tuple[Vector, Scalar]:
    """Roughly argmin f_i(y) + (prox/2)‖y − x‖², by a few damped Newton steps, and the products they took."""
    tries = min(NEWTON_STEPS, most_steps)
    enough = RESIDUAL**4 * gradient.square()

    def go_on(at: Descent) -> Scalar:
        return (at.tries < tries) & (at.gradient.square() > enough)

    def advance(at: Descent) -> Descent:
        direction, steps = solve(site, at.model, at.gradient, prox, most_steps // tries)
        y = at.model - at.share * direction
        loss, gradient = site.loss_and_gradient(y)
        value = loss + prox * (y - x).square() / 2
        moved = Descent(y, value, gradient + prox * (y - x), at.share, at.steps + steps, at.tries + 1)
        stayed = at._replace(share=at.share / 4, steps=moved.steps, tries=moved.tries)
        return where(value < at.value, moved, stayed)

    end = site.loop(go_on, advance, Descent(x, loss, gradient, 1.0, 0, 0))
    return end.model, end.steps
