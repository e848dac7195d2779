"""Judging rounds by a loss that is known only from minibatches or from a sample of the clients."""

from __future__ import annotations

import math
from typing import NamedTuple

from fedkeel.exchange.stable_names import saved_as

TOLERATED_JUMPS = 4
RECOVERY = 1.05
LEAST_GAIN = 2.0**-12


@saved_as("noisy_guard.NoisyGuard")
class NoisyGuard(NamedTuple):
    """Rejects a loss that lies several usual jumps above the lowest level so far, and halves the steps."""

    gain: float = 1.0
    """The factor on the steps."""
    level: float | None = None
    """A running mean of the loss."""
    jump: float = 0.0
    """A running mean of the loss's distance from `level`."""
    ceiling: float = math.inf
    judged: int = 0

    @property
    def exhausted(self) -> bool:
        """Whether smaller steps have stopped being a cure."""
        return self.gain < LEAST_GAIN

    def rejected(self) -> NoisyGuard:
        """The next loss is that of a model already vouched for, so it passes and sets a new ceiling."""
        return self._replace(gain=self.gain / 2, ceiling=math.inf)

    def judge(self, loss: float) -> tuple[NoisyGuard, bool]:
        if loss > self.ceiling:
            return self.rejected(), False
        if self.level is None:
            level, jump = loss, abs(loss) / 4  # a guess, until jumps have been seen
        else:
            level, jump = (self.level + loss) / 2, 0.9 * self.jump + 0.1 * abs(loss - self.level)
        # The ceiling sinks at once but rises slowly, so that a gradual climb meets it too.
        ceiling = min(level + TOLERATED_JUMPS * jump, self.ceiling + 0.05 * jump)
        return NoisyGuard(min(self.gain * RECOVERY, 1.0), level, jump, ceiling, self.judged + 1), True
