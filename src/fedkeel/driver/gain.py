"""What a run on a network has achieved. It has no known minimum, so the measure is the first loss."""

import math
from typing import NamedTuple

import numpy as np

from fedkeel.driver.result import Result

NOTHING = 0.02  # a share of the loss that a dead model gains by learning how common each class is
FAR = 0.1  # of the model's length; rounds that move it this far and gain nothing are no slow start
RUINED = -0.5


class Gain(NamedTuple):
    share: float
    """How far the loss has fallen, as a share of the first; minus infinity after a blow-up."""
    stride: float
    """How far a typical round took the clients, as a share of the starting model's length."""

    @classmethod
    def of(cls, result: Result, length: float, first_loss: float | None = None) -> "Gain":
        if result.status == "diverged":
            return cls(-math.inf, math.inf)
        first = result.rows[0]["loss"] if first_loss is None else first_loss
        strides = [row.get("drift") or row["move"] for row in result.rows[1:] if row.get("replied") != 0]
        stride = float(np.median(strides or [0])) / (length or 1)
        return cls((first - late_loss(result)) / (abs(first) or 1), stride)

    @property
    def collapsed(self) -> bool:
        return self.share < RUINED or (self.share < NOTHING and self.stride > FAR)


def late_loss(result: Result) -> float:
    """The median loss over the last tenth of a run. A short one is too noisy for that, and gets its best."""
    losses = [row["loss"] for row in result.rows if "loss" in row]
    if result.rounds < 30:
        return min(*losses[1:][-2:], result.rows[-1].get("average_loss", math.inf))
    return float(np.median(losses[-max(len(losses) // 10, 1) :]))
