"""What a method declares about its work in a round. Verdicts, advice and engines read nothing else of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

Step = float | Fraction | Callable[[Any], Any]
"""A learning rate, or a schedule: a function of the round, counted from 0."""


@dataclass(frozen=True, kw_only=True)
class LocalWork:
    """A method's settings under their standard names. One that it lacks keeps the default here."""

    step: Step | None = None
    """None if the method chooses its own."""
    local_steps: int | None = None
    """K, or an adaptive method's cap on it."""
    local_epochs: int | None = None
    batch_size: int | None = None
    local_optimizer: str = "sgd"
    momentum: float | None = None
    weight_decay: float | None = None
    clip: float | None = None
    mu: float | None = None
    """The weight of a proximal term."""
    controls: str | None = None
    """The kind of SCAFFOLD's controls."""
    control_batch_size: int | None = None
    selects_client: bool = False
    """Whether one client, drawn from `among` or else from all, makes the round's move."""
    among: tuple[int, ...] | None = None
    server_step: float = 1
    server_optimizer: Any = None
    """An optimiser with optax's interface, given or built in."""

    @property
    def scheduled(self) -> bool:
        return callable(self.step)

    @property
    def fixed_step(self) -> float | Fraction | None:
        """The step, if it is one number for every round."""
        return None if callable(self.step) else self.step

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """Of every kind of minibatch that the method draws; empty if its gradients are exact."""
        return tuple(size for size in (self.batch_size, self.control_batch_size) if size is not None)

    @property
    def added_curvature(self) -> float:
        """That of a proximal term and of weight decay, which a local step meets on top of the loss's own."""
        return float((self.mu or 0) + (self.weight_decay or 0))

    def steps_for(self, rows: int) -> int:
        """K at a client with so many rows."""
        if not self.local_epochs:
            return self.local_steps or 1
        return self.local_epochs * (math.ceil(rows / self.batch_size) if self.batch_size else 1)
