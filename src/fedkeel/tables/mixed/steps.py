"""Newton's step for a model with one variance, in whose standard deviation the loss is far from quadratic.

For groups of one size the loss is a (log T + b/T), where T is the variance plus that of a group's own noise.
Its minimum lies f'/(f'' + 2f'/T) below T, from anywhere. Near the answer that is Newton's step.
"""

import numpy as np

from fedkeel.methods.newton import solve

NEAR = 0.05
"""The relative change in T from which the observed curvature is checked against the expected."""
LEAST_CURVATURE = 0.3
"""As a share of the expected."""
FAINT = 1e-6
"""The share of T below which the variance is too small to divide by."""
LEAST_KEPT = 0.1
"""The share of a large standard deviation that a step towards zero leaves."""


def variance_step(
    sd: float, gradient: np.ndarray, hessian: np.ndarray, expected: float, total: float
) -> np.ndarray:
    """The last parameter is `sd`. `expected` is the information on its square, and `total` a typical T."""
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
