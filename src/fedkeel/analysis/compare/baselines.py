"""What federation is measured against: descent on the pooled rows, and each site on its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from fedkeel.analysis.compare.sweep import Sweep
from fedkeel.analysis.curvature import numerics
from fedkeel.driver.products import curvature_range
from fedkeel.engines.choice import connect
from fedkeel.engines.evaluation import Evaluation
from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.reduce import EACH
from fedkeel.methods.base import Method
from fedkeel.methods.gradient_descent import GradientDescent
from fedkeel.methods.site import Site
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, as_float, where

STEP_FACTORS = (0.1, 0.3, 1, 1.75, 3.5)  # times 1/L at the start: a loss is often flatter near its minimum
MOST_SITES = 500  # each is scored on all rows, so the cost is the square of their number
MOST_EAGER_CALLS = 8000  # losses and gradients that take as long as a compilation
MOST_VALUES = 2**24  # of the sites' models that are held at once


def likely_steps(problem: Problem, start: Any) -> list[float]:
    """Steps around the inverse of the pooled loss's largest curvature at the start."""
    problem = connect(problem, Method(), "eager").problem  # with floats for fractions
    with numerics(problem.double):
        highest = curvature_range(problem, problem.model(start))[1]
    return [float(f"{factor / (highest if highest > 0 else 1):.3g}") for factor in STEP_FACTORS]


def centralised(problem: Problem, start: Any) -> list[Method]:
    return [GradientDescent(step=step) for step in likely_steps(problem, start)]


class Trained(NamedTuple):
    model: Annotated[Vector, EACH]
    finite: Annotated[Any, EACH]


@dataclass(frozen=True)
class Alone(Method):
    """A site's local steps, with no server between them."""

    step: float
    local_steps: int | None
    local_epochs: int | None
    batch_size: int | None

    @classmethod
    def like(cls, method: Any, rounds: int) -> Alone:
        """The steps that a site takes in `rounds` rounds of `method`, which has a fixed step."""
        work = method.local_work
        epochs = work.local_epochs
        steps = None if epochs else (work.local_steps or 1) * rounds
        return cls(float(work.step), steps, epochs and epochs * rounds, work.batch_size)

    def client(self, site: Site, memory: Any, x: Vector) -> tuple[Trained, Any]:
        path = site.descend(
            x, self.step, self.local_steps, epochs=self.local_epochs, batch_size=self.batch_size
        )
        finite = path.end.square() < math.inf
        return Trained(where(finite, path.end, x), finite), memory


def each_site_alone(sweep: Sweep, alone: Alone, seed: int) -> pd.DataFrame:
    """The pooled loss and held-out scores of each site's own model; NaN where its steps diverged."""
    problem, start = sweep.problem, sweep.keywords["start"]
    by_size = np.argsort(problem.rows, kind="stable")
    sites = np.sort(
        by_size[np.linspace(0, len(problem) - 1, min(len(problem), MOST_SITES)).round().astype(int)]
    )
    # An engine averages its clients' buffers, so a model that has any is trained one site at a time.
    together = 1 if jax.tree.leaves(problem.buffers) else max(MOST_VALUES // problem.start.size, 1)
    rows = {
        site: {"site": problem.names[site], "rows": problem.rows[site], "loss": math.nan} for site in sites
    }
    calls = len(sites) * (len(problem) + (alone.local_steps or math.inf))
    kind = "eager" if problem.has_closed_form_hessian and calls <= MOST_EAGER_CALLS else None
    with jax.enable_x64(problem.double), np.errstate(all="ignore"):
        pooled = connect(problem, Method(), kind)
        for part in np.array_split(sites, math.ceil(len(sites) / together)):
            engine = connect(
                problem if len(part) == len(problem) else problem.subset(part), alone, kind, seed
            )
            try:
                trained = engine.exchange(alone.client, engine.problem.model(start))
            except NonFiniteReply:  # in the buffers
                continue
            pooled.buffers = engine.buffers
            for place in np.flatnonzero(trained.finite):
                model = trained.model.map(lambda leaf, place=place: np.asarray(leaf[place]))
                rows[part[place]]["loss"] = as_float(pooled.evaluate(Evaluation().client, model).loss)
                rows[part[place]] |= sweep.scores(model, engine.buffers, alone)
    table = pd.DataFrame(rows.values())
    return table[[name for name in table if not name.endswith("]")]]
