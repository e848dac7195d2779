import numpy as np
import pytest

import fedkeel as fk


def hospitals(seed, rows=(40, 25, 60)):
    generator = np.random.default_rng(seed)
    clients = {}
    for site, count in enumerate(rows):
        design = generator.normal(size=(count, 3)) * (1 + site / 2) + site / 3
        chance = 1 / (1 + np.exp(-design @ [1.0, -0.5, 0.25] - (site - 1)))
        clients[f"site {site}"] = design, (generator.random(count) < chance).astype(float)
    return clients


@pytest.fixture(scope="session")
def sets():
    """Training, validation and test rows of three hospitals."""
    return hospitals(0), hospitals(1), hospitals(2)


@pytest.fixture(scope="session")
def logistic(sets):
    return fk.glm(sets[0])


@pytest.fixture(scope="session")
def two_clients():
    return fk.quadratic([[[1.0]], [[9.0]]], [[10.0], [-10.0]])
