"""Auto's probes: the directions whose products with the Hessian it asks for, and what it learns from them."""

from collections.abc import Sequence

import numpy as np

from fedkeel.methods.guard import flatten
from fedkeel.methods.quasi_newton import InverseHessian, Pair
from fedkeel.vector import Vector

PROBES = 3
MOST_PAIRS, FEWEST_PAIRS, MOST_NUMBERS = 80, 12, 2**23
LEAST_ERROR = 1e-3
RECENT = slice(-16, None)  # the pairs to which a new probe is made conjugate


def learn(
    curvature: InverseHessian,
    secant: Pair,
    probes: np.ndarray,
    products: Sequence[Vector],
    solution: Vector | None,
) -> tuple[InverseHessian, list[np.ndarray]]:
    """The memory with the new pairs, and the directions that it most needs to know next.

    Those are the clients' mean `solution`, if any, and the errors that the memory made on the probes.
    """
    block = curvature.block(zip(probes, map(flatten, products), strict=False))
    capacity = min(max(MOST_NUMBERS // probes.shape[1], FEWEST_PAIRS), MOST_PAIRS)
    curvature = curvature.learn([secant, *block], capacity)
    before = curvature.part(slice(len(curvature.steps) - len(block)))
    errors = [before.solve(y) - s for s, y in block]
    if solution is not None:
        errors.insert(0, _unit(flatten(solution)))
    wanted = map(curvature.part(RECENT).conjugate, errors)
    # Blowing a small error up to unit length, round after round, would grow rounding into a flat direction.
    return curvature, [direction for direction in wanted if np.linalg.norm(direction) > LEAST_ERROR]


def as_probes(wanted: list[np.ndarray], gradient: np.ndarray) -> np.ndarray:
    """Unit rows, always as many, so that a client compiles once. The gradient fills the places left."""
    count = min(PROBES, gradient.size)
    directions = [*filter(np.linalg.norm, wanted), *[gradient] * count]
    return np.array([_unit(direction) for direction in directions[:count]])


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
