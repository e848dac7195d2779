"""Which rows a site's minibatches hold: the same on every engine."""

from typing import Any

import numpy as np

from fedkeel.methods.site import Batches, Site
from fedkeel.randomness import fold, shuffled
from fedkeel.vector import Key, Scalar, namespace


def draw(site: Site, key: Key, batches: Batches, steps: Scalar, width: int) -> tuple[Any, Any]:
    """Row indices of shape (len(steps), width) for the given steps, and how many of each line count."""
    xp = namespace(key, site.rows, steps)
    starts, lengths = batches.span(site.rows, steps)
    slots = np.arange(width, dtype=np.int32)
    rows = shuffled(fold(key, site.usage.drawn), site.rows, starts[:, None] + slots)
    return rows, xp.broadcast_to(lengths, steps.shape)
