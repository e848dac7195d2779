"""(ε, δ) of Gaussian mechanisms, for data that differ by one added or removed unit, from dp-accounting."""

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

from fedkeel.errors import InputError
from fedkeel.values import check_choice, check_number

LARGEST_DELTA = 0.01


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for one fit, description or run.

    Args:
        epsilon: adding or removing one unit changes the chance of any result by a factor of at most e^ε,
        delta: except with this probability. Choose it well under one over the number of units.
        unit: "row", or in a simulation of training "client".
    """

    epsilon: float
    delta: float = 1e-6
    unit: Literal["row", "client"] = "row"

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)
        check_number("delta", self.delta)
        if self.delta > LARGEST_DELTA:
            raise InputError(f"delta must be at most {LARGEST_DELTA}, such as 1e-6; not {self.delta}")
        check_choice("unit", self.unit, ("row", "client"))


class Mechanism(NamedTuple):
    """Sums to which a unit adds a vector of length 1 at most, each released with Gaussian noise."""

    noise: float
    """Its standard deviation."""
    steps: float = 1
    """How many such sums. Without sampling, a sum with noise / √s counts as s of them."""
    rate: float = 1
    """The chance of each unit to be in each sum."""


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise InputError("differential privacy needs an extra: pip install 'fedkeel[privacy]'") from None


def epsilon_of(mechanisms: Sequence[Mechanism], delta: float) -> float:
    return _epsilon_of(tuple(each for each in mechanisms if each.steps), delta)


@functools.lru_cache(256)
def _epsilon_of(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    dp = library("dp_accounting")
    # Gaussian mechanisms on all the units compose to a single one (Dong, Roth and Su, 2022).
    precision = sum(each.steps / each.noise**2 for each in mechanisms if each.rate == 1)
    sampled = [each for each in mechanisms if each.rate < 1]
    if not sampled:
        return float(dp.get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)  # which errs upwards
    if precision:
        accountant.compose(dp.GaussianDpEvent(precision**-0.5))
    for noise, steps, rate in sampled:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), math.ceil(steps))
    return float(accountant.get_epsilon(delta))


def single_sum(privacy: Privacy) -> Mechanism:
    """The one sum that uses all of `privacy`. It may be spent in parts."""
    noise = library("dp_accounting").get_sigma_gaussian(privacy.epsilon, privacy.delta)
    return Mechanism(float(noise) * (1 + 1e-9))  # the root is found to a tolerance
