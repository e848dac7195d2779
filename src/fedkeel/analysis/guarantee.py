"""Proposition 1 of Tovmasyan et al. (2026), checked with bounds that hold at every model."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fedkeel.analysis.curvature import Curvature, dissimilarity_of
from fedkeel.analysis.minimiser import Point
from fedkeel.methods.base import Method
from fedkeel.methods.scaffold import Scaffold

MOST_DRIFT = 1 / (3 * math.sqrt(2))
"""The proposition's limit on Kηδ."""

ROUNDING = 1e-12
_EXTRAS = ("batch_size", "control_batch_size", "server_optimizer", "momentum", "weight_decay", "clip")


class Bounds(NamedTuple):
    """Upper bounds on L and δ over all models."""

    smoothness: float
    dissimilarity: float
    convex: bool

    def largest_step(self, local_steps: int) -> float:
        """η = min(1/L, 1/(3√2 Kδ))."""
        stiffness = max(self.smoothness, local_steps * self.dissimilarity / MOST_DRIFT)
        return 1 / stiffness if stiffness else math.inf

    def allow(self, step: float, local_steps: int) -> bool:
        return self.convex and step <= self.largest_step(local_steps) * (1 + ROUNDING)


def global_bounds(curvature: Curvature) -> Bounds | None:
    if curvature.bounds is None:
        return None
    (low, high), weights = curvature.bounds, curvature.problem.weights
    least, most = np.linalg.eigvalsh(low).min(), np.linalg.eigvalsh(high).max()
    smoothness = float(max(most, -least))
    # Where 0 ⪯ P ⪯ W or −W ⪯ P ⪯ W, P² ⪯ ‖W‖ W. So H_i = low_i + P_i with W = high − low, or else
    # H_i = middle_i + P_i with half that W, and the δ of a sum is at most the sum of the δs.
    widths = high - low
    squares = np.tensordot(weights * np.linalg.eigvalsh(widths)[:, -1], widths, 1)
    varying = math.sqrt(max(np.linalg.eigvalsh(squares)[-1], 0)) if len(weights) > 1 else 0.0
    dissimilarity = min(
        dissimilarity_of(low, weights)[0] + varying,
        dissimilarity_of((low + high) / 2, weights)[0] + varying / 2,
    )
    return Bounds(smoothness, dissimilarity, bool(least >= -ROUNDING * smoothness))


def why_not_covered(method: Method) -> str | None:
    """Why the proposition is not about this method, if it is not."""
    if type(method) is not Scaffold or method.controls != "lagged":
        return "Proposition 1 is about SCAFFOLD with lagged controls"
    extras = [name for name in _EXTRAS if getattr(method.local_work, name)]
    extras += ["local_optimizer"] * (method.local_work.local_optimizer != "sgd")
    extras += ["server_step"] * (method.server_step != 1) + ["a schedule of steps"] * callable(method.step)
    if extras:
        return f"Proposition 1 is checked for plain steps with exact gradients, not with {extras[0]}"
    return None


def guarantee(bounds: Bounds | None, method: Method, sampled: bool, point: Point) -> tuple[bool | None, str]:
    """Whether the average iterate is sure to converge from any start, and the reason in words."""
    if point.curvature.pooled_only:
        return None, "unknown. Bounds on each site's curvature would be needed, and the sites gave totals."
    if bounds is None:
        return None, "unknown. No bounds on this loss's curvature are known that hold at every model."
    if reason := why_not_covered(method):
        return False, f"no. {reason}."
    if sampled:
        return False, "no. Proposition 1 needs every client in every round."
    if not (bounds.convex and point.has_minimiser()):
        return False, f"no. Proposition 1 needs {'a minimiser' if bounds.convex else 'convex clients'}."
    assert isinstance(method, Scaffold)
    step, local_steps = float(method.step), method.local_steps or method.local_epochs or 1  # type: ignore[arg-type]
    values = (
        f"With the global bounds L ≤ {bounds.smoothness:.4g} and δ ≤ {bounds.dissimilarity:.4g}, "
        f"ηL is {step * bounds.smoothness:.3g} (limit 1) and Kηδ is "
        f"{local_steps * step * bounds.dissimilarity:.3g} (limit {MOST_DRIFT:.3g})"
    )
    if bounds.allow(step, local_steps):
        return True, f"yes. {values}, so by Proposition 1 the average iterate converges from any start."
    return False, (
        f"no. {values}. Proposition 1, which is sufficient but not necessary, "
        f"holds for steps up to {bounds.largest_step(local_steps):.4g}."
    )
