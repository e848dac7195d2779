"""Better steps than Newton's, for a loss that is far from quadratic in the standard deviations."""

import numpy as np

from fedkeel.methods.newton import solve
from fedkeel.tables.random_effects import Layout

NEAR = 0.05
"""The relative change in T from which the observed curvature is checked against the expected."""
LEAST_CURVATURE = 0.3
"""As a share of the expected."""
FAINT = 1e-6
"""The share of T below which the variance is too small to divide by."""
LEAST_KEPT = 0.1
"""The share of a large standard deviation that a step towards zero leaves."""
MOST_GROWTH = 1e4


def variance_step(
    layout: Layout,
    params: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    information: np.ndarray,
    groups: int,
) -> np.ndarray | None:
    """For one variance, given the expected `information` on it.

    For groups of one size the loss is a (log T + b/T), where T is the variance plus that of a group's noise.
    Its minimum lies f'/(f'' + 2f'/T) below T, from anywhere. Near the answer that is Newton's step.
    """
    if not (expected := information.item()) > 0:
        return None
    sd, total = params[-1], np.sqrt(groups / (2 * expected))
    others, share = hessian[:-1, :-1], sd**2 / total
    move, follow = -solve(others, gradient[:-1]), np.zeros(len(others))
    slope, curvature = hessian[-1, -1] / 2, expected
    if share > FAINT:
        cross = hessian[:-1, -1] / (2 * sd)
        follow = -solve(others, cross)
        slope = gradient[-1] / (2 * sd) + cross @ move
        curvature = (hessian[-1, -1] - gradient[-1] / sd) / (4 * sd**2) + cross @ follow + 2 * slope / total
        if curvature <= 0 or abs(slope) > NEAR * expected * total:
            curvature = max(curvature, LEAST_CURVATURE * expected)
    variance = max(sd**2 - slope / curvature, (sd * min(LEAST_KEPT, share)) ** 2)
    return np.append(move + follow * (variance - sd**2), np.copysign(np.sqrt(variance), sd) - sd)


def growth_step(
    layout: Layout,
    params: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    information: np.ndarray,
    groups: int,
) -> np.ndarray | None:
    """Fisher's step in the covariance, while that is far too small. Newton's would add a third each time."""
    factor, changes, width = layout.factor(params), layout.derivatives(params)[0], len(params) - layout.size
    move = -solve(hessian[:width, :width], gradient[:width])
    step = -solve(np.einsum("aij,ijkl,bkl->ab", changes, information, changes), gradient[width:])
    if -step @ gradient[width:] < groups * len(factor) or np.linalg.matrix_rank(factor) < len(factor):
        return None
    inverse = np.linalg.inv(factor)
    growth, directions = np.linalg.eigh(inverse @ np.tensordot(step, changes, 1) @ inverse.T)
    grown = directions * np.clip(1 + growth, LEAST_KEPT, MOST_GROWTH) @ directions.T
    return np.append(move, layout.root(factor @ grown @ factor) - params[width:])
