"""What a private run says of its own privacy, in its result, its saved weights and its report."""

from typing import NamedTuple

ALWAYS_PUBLIC = ("the model's code and starting weights", "how each row was prepared", "the sites' names")


class Statement(NamedTuple):
    epsilon: float
    delta: float
    unit: str
    noise_multiplier: float
    sampling_rate: float
    rounds: int
    """Those paid for."""
    seeded: bool
    public: tuple[str, ...]
    """What the guarantee takes as known."""

    def __str__(self) -> str:
        seeded = (
            " This is a simulation: its noise comes from the seed, so it protects nothing against anyone who "
            "knows or guesses that."
        )
        return (
            f"Differentially private at ε = {self.epsilon:.3g}, δ = {self.delta:.3g} for adding or "
            f"removing one {self.unit}."
            f" Taken as public: {'; '.join(self.public)}.{seeded * self.seeded}"
        )
