import numpy as np
import pytest

import fedkeel as fk


@pytest.fixture
def example():
    """f₁ = x²/2 + 10x and f₂ = 9x²/2 − 10x."""
    return fk.quadratic([[[1]], [[9]]], [[10], [-10]])


@pytest.fixture(scope="session")
def logistic_clients():
    """Three sites whose rows differ in place, spread and number."""
    rng, clients = np.random.default_rng(0), []
    for rows, shift, spread in [(40, -1, 0.5), (70, 0, 1), (25, 1, 2)]:
        design = np.c_[np.ones(rows), rng.normal(shift, spread, (rows, 2))]
        chance = 1 / (1 + np.exp(-design @ [shift, 1, -0.5]))
        clients.append((design, (rng.random(rows) < chance) * 1.0))
    return clients
