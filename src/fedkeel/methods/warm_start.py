"""Reporting no model that is worse than the start.

The first rounds drift, and a start that is already good has more to lose than to gain from them. So until a
run has gained clearly, clients compare each new model with the start, and only one that is better is shown.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.averaging import Average
from fedkeel.methods.site import Site
from fedkeel.vector import Array, Scalar, Tree, Vector

CLEAR_GAIN = 0.1  # of the start's loss
FEWEST_ROWS = 256


class Losses(NamedTuple):
    """On the same rows, so that their difference has little noise."""

    start: Scalar
    candidate: Scalar


@saved_as("warm_start.Probation")
class Probation(NamedTuple):
    start: Average
    candidate: Average
    """The model that the run would report, which the next exchange checks."""
    gain: float | None = None
    """Over the start, at the last check. Where clients are sampled it is a running mean."""

    def message(self, point: Vector) -> tuple[Vector, Vector, list[Array], list[Array]]:
        """Both models as moves from the clients' point, and their buffers."""
        start, candidate = self.start, self.candidate
        return start.model - point, candidate.model - point, start.buffers, candidate.buffers

    def judge(self, losses: Losses, sampled: bool) -> tuple[Probation | None, bool]:
        """The probation, or None if it is over, and whether the candidate may be reported."""
        start, new = float(losses.start), float(losses.start - losses.candidate)
        gain = (new + (self.gain or 0)) / 2 if sampled else new
        passed = new > 0 and gain > 0
        return None if passed and gain > CLEAR_GAIN * abs(start) else self._replace(gain=gain), passed


def compare(site: Site, models: list[tuple[Vector, Tree]], rows: int | None) -> Losses:
    """The losses of the start and of the candidate, each with its own buffers, on one draw of rows.

    `rows` are those that the local steps use, and the two losses together take as many.
    """
    kept, losses, batch = site.buffers, [], site.batch(rows and max(rows // 2, FEWEST_ROWS))
    for model, buffers in models:
        site.buffers = buffers
        losses.append(site.loss(model, batch=batch))
    site.buffers = kept
    return Losses(*losses)


def received(site: Site, point: Vector, *message: Any) -> list[tuple[Vector, Tree]]:
    """The two models of `Probation.message`, with their buffers. One that stays at its client comes empty."""
    own, structure = jax.tree.flatten(site.buffers)

    def whole(sent: list[Array]) -> Tree:
        return jax.tree.unflatten(structure, [b if np.size(b) else a for a, b in zip(own, sent, strict=True)])

    return [(point + move, whole(sent)) for move, sent in zip(message[:2], message[2:], strict=True)]
