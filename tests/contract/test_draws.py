"""Random numbers in a user's method are drawn anew at each site and in each round."""

import random
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import numpy as np
import pytest

import fedkeel as fk

SIZE = 400
PROBLEM = fk.glm([(np.ones((2, SIZE)), np.arange(2))] * 16)
PRIVATE = np.random.default_rng(0)


def from_torch(private):
    torch = pytest.importorskip("torch")
    generator = from_torch.__dict__.setdefault("generator", torch.Generator()) if private else None
    return torch.randn(SIZE, generator=generator).numpy()


SOURCES = {
    "numpy": lambda key: np.random.normal(size=SIZE),
    "python": lambda key: np.array([random.gauss() for _ in range(SIZE)]),
    "private": lambda key: PRIVATE.normal(size=SIZE),
    "new": lambda key: np.random.default_rng().normal(size=SIZE),
    "torch": lambda key: from_torch(private=False),
    "private torch": lambda key: from_torch(private=True),
    "seeding jax": lambda key: jax.random.normal(jax.random.key(random.SystemRandom().getrandbits(31)), SIZE),
    "key": lambda key: jax.random.normal(jax.random.key(key), SIZE),
}


class Reply(NamedTuple):
    end: Annotated[fk.Vector, fk.MEAN]


@dataclass(frozen=True)
class Noise(fk.Method):
    source: str
    at_server: bool = False

    def drawn(self, x, key):
        return x.map(lambda leaf: 0 * leaf + SOURCES[self.source](key))

    def client(self, site, memory, x):
        return Reply(x if self.at_server else self.drawn(x, site.key)), memory

    def round(self, clients, state):
        end = clients.exchange(self.client, state.model).end
        return fk.State(self.drawn(end, clients.key) if self.at_server else end), {}


def iterates(method, **keywords):
    return fk.run(PROBLEM, method, 2, keep_iterates=True, stop_early=False, **keywords).iterates[1:]


@pytest.mark.parametrize("at_server", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_no_draw_is_kept(source, at_server):
    first, second = iterates(Noise(source, at_server))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3  # six standard errors
    assert np.std(first) == pytest.approx(1 if at_server else 1 / 4, rel=0.25)


def test_a_sites_key_follows_the_seed_on_every_engine():
    compiled, eager = (iterates(Noise("key"), engine=engine) for engine in ("compiled", "eager"))
    np.testing.assert_allclose(compiled, eager, atol=1e-12)
    assert not np.allclose(compiled, iterates(Noise("key"), seed=1))


def test_the_compiled_engine_refuses_what_it_would_freeze():
    with pytest.raises(fk.InputError, match=r"Noise\.client draws random numbers outside JAX"):
        iterates(Noise("numpy"), engine="compiled")


def test_a_jax_loss_that_draws_outside_jax_is_refused():
    with pytest.raises(fk.InputError, match="argument called key"):
        fk.Problem(lambda w, b: (b[0] @ w + np.random.normal()).mean(), [(np.ones((3, 2)),)], np.zeros(2))
