"""The network that the tour trains, from Python and by `fedkeel train`."""

from pathlib import Path

import jax
import numpy as np

import fedkeel as fk

SITES = 8


def build(files):
    """A hidden layer of 64 on 100 columns. `files` holds one name, which is the number of rows."""

    def loss(params, batch):
        scores = jax.nn.relu(batch[0] @ params["body"]) @ params["head"]
        return (jax.nn.softplus(scores) - batch[1] * scores).mean()

    rng = np.random.default_rng(0)
    x = rng.standard_normal((SITES, int(Path(str(files[0])).name) // SITES, 100), np.float32)
    start = {"body": rng.standard_normal((100, 64), "f4") / 10, "head": rng.standard_normal(64, "f4") / 8}
    return fk.Problem(loss, [(own, np.float32(own[:, 0] > 0)) for own in x], start)
