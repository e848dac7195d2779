"""Each client's own model: gathered in a simulation, and scored and saved at a real site."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np

from fedkeel.driver.held_out import HeldOut, as_fine_tuned
from fedkeel.driver.result import Result
from fedkeel.driver.settings import Settings
from fedkeel.engines.choice import IN_TORCH, connect
from fedkeel.engines.eager import EagerEngine
from fedkeel.engines.engine import Engine
from fedkeel.engines.evaluation import OnOwnModel
from fedkeel.engines.snapshots import listed
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.exchange.reduce import TOTAL
from fedkeel.methods.base import OwnModel
from fedkeel.methods.fine_tuning import FineTuning
from fedkeel.problems.problem import Problem
from fedkeel.randomness import fold
from fedkeel.vector import Array, Tree, Vector, is_finite

TUNING = -1  # in place of a round's number, for the key of its batches


def own_models(engine: Engine, common: OwnModel) -> list[OwnModel]:
    method = engine.method
    memory, first = dict(listed(engine.snapshot())), method.memory(engine.problem.start)
    return [method.own_model(memory.get(index, first), common) for index in range(engine.count)]


def finished(result: Result, engine: Engine, settings: Settings) -> Result:
    """The result once the clients have fine-tuned their models, and real sites have saved theirs."""
    tuning = settings.tuning
    if tuning is None and (engine.problem.simulated or not engine.method.personal):
        return result
    model, own = engine.problem.model(result.params), None
    if not engine.problem.simulated:
        scores = scores_at_sites(engine, model, tuning, keeps=True)
    else:
        assert tuning is not None
        own = _fine_tuned(
            engine, tuning, result.own_models or [OwnModel(model, result.buffers)] * engine.count
        )
        scores = as_fine_tuned(settings.scores(model, result.buffers, own)) if settings.scores else {}
    rows = [*result.rows[:-1], result.rows[-1] | scores]
    return replace(result, own_models=own, rows=rows, ledger=engine.ledger)


def _fine_tuned(engine: Engine, tuning: FineTuning, models: Sequence[OwnModel]) -> list[OwnModel]:
    """Simulated clients' models after their last steps, which go on the ledger."""
    problem = engine.problem
    in_torch = problem.objective.engine(problem) in IN_TORCH
    sites = connect(problem, engine.method.unwrapped, "torch" if in_torch else "eager")
    assert isinstance(sites, EagerEngine)
    tuned = []
    for index, model in enumerate(models):
        site = sites.site(index, fold(engine.seed_key, TUNING))
        tuned.append(_finite(tuning.tuned(site, model), problem.names[index]))
        engine.ledger = engine.ledger.plus(Ledger(gradient_evaluations=int(site.usage.gradients)))
    return tuned


def _finite(model: OwnModel, client: str) -> OwnModel:
    if not is_finite(model):
        error = InputError(f"fine-tuning diverged at client {client}; give fine_tune a smaller step")
        error.public = "fine-tuning diverged"  # type: ignore[attr-defined]
        raise error
    return model


def site_held_out(problem: Problem) -> HeldOut | None:
    """The held-out rows that a real site's own function gave it."""
    if "held out" not in problem.cache:
        problem.cache["held out"] = HeldOut(problem, **problem.held_out) if problem.held_out else None
    return problem.cache["held out"]


class Totals(NamedTuple):
    """For each score, its sum over the rows for which it is defined, and what those count for."""

    sums: Annotated[Array, TOTAL]
    weights: Annotated[Array, TOTAL]


@dataclass(frozen=True)
class Scoring(OnOwnModel):
    """A real site's held-out scores. With `keeps`, it also saves the model in its own folder."""

    columns: tuple[str, ...]
    tuning: FineTuning | None = None
    keeps: bool = False

    def client(self, site: Any, memory: Tree, x: Vector) -> tuple[Totals, Tree]:
        model = self.model(site, memory, x)
        if self.tuning is not None:
            model = _finite(self.tuning.tuned(site, model), site.problem.names[0])
        if self.keeps:
            site.kept = model
        held_out = site_held_out(site.problem) if self.columns else None
        scores = held_out.scores(*model) if held_out else {}
        totals = np.zeros((2, len(self.columns)))
        for place, column in enumerate(self.columns if held_out else ()):
            assert held_out is not None
            name, _, score = column.partition("_")
            held = held_out.sets[name]
            if held.rows.sum() >= site.guard.pool.limits.min_cell and math.isfinite(scores[column]):
                weight = float((held.sizes if score == "loss" else held.rows).sum())
                totals[:, place] = weight * scores[column], weight
        return Totals(*totals), memory


def scores_at_sites(
    engine: Engine, model: Vector, tuning: FineTuning | None = None, keeps: bool = False
) -> dict[str, float]:
    columns = engine.problem.site_scores
    if not (columns or keeps):
        return {}
    task = Scoring(engine.method, columns, tuning, keeps)
    totals = engine.evaluate(task.client, model, key=fold(engine.seed_key, TUNING) if tuning else None)
    means = np.divide(
        totals.sums, totals.weights, out=np.full(len(columns), np.nan), where=totals.weights > 0
    )
    scores = dict(zip(columns, means.tolist(), strict=True))
    return as_fine_tuned(scores) if tuning else scores
