"""The running average of models that stochastic Auto reports."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedkeel.exchange.stable_names import saved_as
from fedkeel.vector import Array, Vector

POWER = 8  # round t weighs about t⁸


@saved_as("averaging.Average")
class Average(NamedTuple):
    model: Vector
    buffers: list[Any]
    """Running statistics belong to the model that they were gathered with, so they are averaged alike."""
    rounds: int

    def including(self, model: Vector, buffers: list[Any]) -> Average:
        keep = self.rounds / (self.rounds + POWER + 1)

        def blend(old: Array, new: Array) -> Any:
            return new if new.dtype.kind in "biu" else np.asarray(keep * old + (1 - keep) * new, new.dtype)

        return Average(self.model.map(blend, model), list(map(blend, self.buffers, buffers)), self.rounds + 1)
