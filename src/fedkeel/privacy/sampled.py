"""Sums over a Poisson sample: their plan, and the randomness of a real site and of a simulation."""

import functools
import math
import secrets
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import optimize, special

from fedkeel.errors import InputError
from fedkeel.privacy.accounting import Mechanism, Privacy, epsilon_of, single_sum
from fedkeel.privacy.budget import MOST_STEPS

AIMED_NOISE = 2.0
"""Sampling costs a factor of σ √(exp(1/σ²) − 1) in noise over using every row: 1.07 here, and 1.31 at σ = 1.
Larger batches than those that give this noise therefore cost time and gain little."""
LEAST_NOISE = 0.3  # below this the accountant is slow, and ε is in the tens
GRID = 2.0**-24
"""A real site sends whole numbers of these, since a float's last bits would show what its noise hides."""
MARGIN = 1e-3
"""Added to a unit's length of 1, for the rounding of sums in float32."""


@functools.lru_cache(64)
def calibrated(privacy: Privacy, rounds: int, rate: float | None = None) -> Mechanism:
    """The least noise with which so many sums keep to `privacy`."""
    if not 0 < rounds <= MOST_STEPS:
        raise InputError(f"a private run takes from 1 to {MOST_STEPS:,.0f} rounds, not {rounds}")
    whole = single_sum(privacy).noise
    # Many sampled sums compose to about one with 1/σ² = rate² · rounds · (exp(1/noise²) − 1).
    rate = rate or min(float(f"{(rounds * math.expm1(AIMED_NOISE**-2)) ** -0.5 / whole:.3g}"), 1)
    if rate == 1:
        return Mechanism(whole * math.sqrt(rounds), rounds)

    def excess(noise: float) -> float:
        return epsilon_of([Mechanism(noise, rounds, rate)], privacy.delta) - privacy.epsilon

    low = high = max(math.log1p((rate * whole) ** -2 / rounds) ** -0.5, LEAST_NOISE)
    while excess(high) > 0:
        low, high = high, high * 1.2
    while excess(low) <= 0:
        if low <= LEAST_NOISE:
            return Mechanism(low, rounds, rate)
        low, high = max(low / 1.2, LEAST_NOISE), low
    noise = float(f"{optimize.brentq(excess, low, high, rtol=1e-4):.4g}")
    while excess(noise) > 0:
        noise *= 1.0005
    return Mechanism(noise, rounds, rate)


class Draws(Protocol):
    def sample(self, units: int, rate: float) -> np.ndarray:
        """The indices of those taken, each by its own coin."""

    def key(self) -> int:
        """32 bits for the model's own draws, such as dropout's."""


class SeededDraws:
    """A simulation's. Whoever knows the seed can take its noise off again."""

    def __init__(self, *seed: int) -> None:
        self.generator = np.random.Generator(np.random.SFC64(seed))

    def sample(self, units: int, rate: float) -> np.ndarray:
        count = self.generator.binomial(units, rate)
        return np.sort(self.generator.choice(units, count, replace=False, shuffle=False))

    def key(self) -> int:
        return int(self.generator.integers(2**32))

    def noised(self, sums: np.ndarray, deviation: float) -> np.ndarray:
        """By Box and Muller's transform, which takes a third of the time of NumPy's own sampler."""
        pairs = -(-len(sums) // 2)
        bits = self.generator.bit_generator.random_raw(pairs).view(np.int32).reshape(2, pairs)
        noise = np.multiply(bits, np.array([[1], [np.pi]]) * 2**-31, dtype=np.float32)
        radius = np.sqrt(np.log(abs(noise[0]) + np.float32(2**-32)) * np.float32(-2 * deviation**2))
        np.cos(noise[1], out=noise[0])
        np.sin(noise[1], out=noise[1])
        noise *= radius
        flat = noise.ravel()[: len(sums)]
        return np.add(sums, flat, out=flat if sums.dtype == flat.dtype else None)


class SecretDraws:
    """A real site's: AES-CTR under a new key from the system's entropy. It takes no seed."""

    def __init__(self) -> None:
        self.stream = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16))).encryptor()

    def _words(self, count: int) -> np.ndarray:
        return np.frombuffer(self.stream.update(bytes(8 * count)), np.uint64)

    def sample(self, units: int, rate: float) -> np.ndarray:
        return np.flatnonzero(self._words(units) <= np.uint64(max(int(rate * 2**64), 1) - 1))

    def key(self) -> int:
        return int(self._words(1)[0]) >> 32

    def normal(self, count: int) -> np.ndarray:
        """Each tail's chance has 127 random bits, so that far out no whole number of the grid is skipped."""
        high, low = self._words(2 * count).reshape(2, -1)
        tail = ((high >> np.uint64(1)) + (low + 0.5) * 2.0**-64) * 2.0**-64
        return np.where(high & np.uint64(1), 1.0, -1.0) * special.ndtri(tail)

    def noised(self, sums: np.ndarray, deviation: float) -> np.ndarray:
        """In whole numbers of `GRID`, which add modulo 2⁶⁴. Noise is rounded apart from what it hides."""
        noise = np.rint(self.normal(len(sums)) * (deviation / GRID)).astype(np.int64)
        return (np.rint(sums.astype(float) / GRID).astype(np.int64) + noise).view(np.uint64)


def sensitivity(values: int) -> float:
    """The most by which one unit moves so many sums, once they are rounded to the grid."""
    return 1 + MARGIN + math.sqrt(values) * GRID


def from_grid(total: np.ndarray) -> np.ndarray:
    return total.view(np.int64) * GRID if total.dtype == np.uint64 else total
