"""Built-in methods need nothing of the sites but sums."""

import importlib
import pkgutil

import numpy as np
import pytest

import fedkeel as fk
import fedkeel.methods
from fedkeel.exchange.reduce import reductions


def test_every_reply_of_a_built_in_method_is_made_of_sums():
    found = set()
    for module in pkgutil.iter_modules(fedkeel.methods.__path__, "fedkeel.methods."):
        members = vars(importlib.import_module(module.name))
        found |= {how for name in {"Reply", "Opening"} & members.keys() for how in reductions(members[name])}
    assert found == {fk.MEAN, fk.SUM, fk.TOTAL}


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("seed", range(3))
def test_the_secant_of_smoothness_is_a_power_mean_just_under_the_stiffest_site(seed, scale):
    curvatures = scale * np.random.default_rng(seed).uniform(0.1, 1, 8)
    problem = fk.quadratic(curvatures[:, None, None], np.ones((8, 1)))
    method = fk.Scaffold(step=0.5 / scale, controls="lagged")
    seen = fk.run(problem, method, 2, engine="eager").history.smoothness[2]
    assert seen == pytest.approx(np.sqrt((curvatures**10).sum() / (curvatures**8).sum()))
    assert 0.85 * curvatures.max() < seen <= curvatures.max()
