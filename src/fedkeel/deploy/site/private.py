"""A site's answer in private training. It takes nothing on trust from the request but a model and a clip."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fedkeel.engines.engine import PartialSum
from fedkeel.engines.private import bounded_sum
from fedkeel.exchange.ledger import Ledger
from fedkeel.methods.private import LEAST_CLIP, MOST_CLIP, Noisy, Query
from fedkeel.privacy.budget import Charge, Plan
from fedkeel.privacy.limits import Declined
from fedkeel.privacy.noise import Private
from fedkeel.privacy.sampled import SecretDraws, sensitivity
from fedkeel.problems.problem import Problem
from fedkeel.problems.row_gradients import row_gradients


def private_round(
    sources: Mapping[str, Any], message: tuple[Any, ...], sites: int, spend: Callable[[Private], None]
) -> PartialSum:
    """With this site's share of the noise, in a sum over `sites` that is read only as a whole."""
    problems = list(sources.values())
    if not all(isinstance(problem, Problem) for problem in problems):
        raise Declined("it holds a table; to train, it must join with --train MODULE:FUNCTION")
    match message:
        case [Query(np.ndarray() as model, float(clip), Charge(Plan()) as charge)] if (
            LEAST_CLIP <= clip <= MOST_CLIP and model.shape == (problems[0].start.size,)
        ):
            query = Query(model, clip, charge)
        case _:
            raise Declined("the request is no round of private training of its model")
    with jax.enable_x64(problems[0].double), np.errstate(all="ignore"):
        for problem in problems:
            row_gradients(problem)  # so that a model which is refused costs nothing
        spend(Private(charge, charge.mechanism.rate))
        draws = SecretDraws()
        sums = bounded_sum(problems, query, draws)
    noisy = draws.noised(sums, charge.noise * sensitivity(len(sums)) / math.sqrt(sites))
    return PartialSum(Noisy(noisy), 1.0, Ledger(bytes_up=noisy.nbytes))
