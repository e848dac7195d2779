"""Propensity weights. A row weighs h(e) / P(its own treatment), where e is its chance of being treated.

The function h names the population that the effect is for (Li, Morgan and Zaslavsky, 2018).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit


class Estimand(NamedTuple):
    population: str
    tilt: Callable[[np.ndarray], np.ndarray]
    """h, from the log odds of treatment."""
    slope: Callable[[np.ndarray], np.ndarray]
    """The derivative of log h in those log odds."""


ESTIMANDS = {
    "ate": Estimand("all patients", np.ones_like, np.zeros_like),
    "att": Estimand("the treated", expit, lambda odds: expit(-odds)),
    "overlap": Estimand(
        "patients who could have had either treatment",
        lambda odds: expit(odds) * expit(-odds),
        lambda odds: 1 - 2 * expit(odds),
    ),
}


class Propensities(NamedTuple):
    """Of some rows."""

    estimand: str
    X: np.ndarray
    """The standardised columns of the model of treatment."""
    treated: np.ndarray
    log_odds: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        own = expit(np.where(self.treated, self.log_odds, -self.log_odds))
        return ESTIMANDS[self.estimand].tilt(self.log_odds) / own

    @property
    def population(self) -> np.ndarray:
        """Each row's weight in the population. The treated are known, so no model need find them."""
        return self.treated if self.estimand == "att" else ESTIMANDS[self.estimand].tilt(self.log_odds)

    @property
    def residuals(self) -> np.ndarray:
        return self.treated - expit(self.log_odds)

    @property
    def slopes(self) -> np.ndarray:
        """The derivative of the logarithm of each weight in its row's log odds."""
        return ESTIMANDS[self.estimand].slope(self.log_odds) - self.residuals
