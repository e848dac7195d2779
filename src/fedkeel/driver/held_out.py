"""Scores on held-out rows: over all of them, for each client and for the worst."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from fedkeel.driver.metrics import Metric, accuracy, correct, named_metrics
from fedkeel.engines.eager_site import EagerSite
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.local_work import LocalWork
from fedkeel.problems.keywords import call
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem, named
from fedkeel.problems.trial import split
from fedkeel.vector import Tree, Vector

KEY = np.uint32(0)


class HeldOut:
    """The held-out sets of a run. With only `metrics`, the training clients are scored, as `train`."""

    def __init__(
        self,
        problem: Problem,
        validation: Any = None,
        test: Any = None,
        metrics: Any = None,
        method: Method | None = None,
    ) -> None:
        if not problem.simulated:
            raise InputError("held-out scores are for simulations; across real sites, leave them out")
        problem.count_every_row()
        self.metrics = named_metrics(metrics)
        work = (method and method.local_work) or LocalWork()
        objective = problem.objective.for_scoring().after_batches_of(work.batch_size)
        given = {
            name: rows for name, rows in [("validation", validation), ("test", test)] if rows is not None
        }
        self.sets = {name: _like(problem, objective, name, rows) for name, rows in given.items()} or {
            "train": problem.replaced(objective=objective, cache={})
        }
        with jax.enable_x64(problem.double):
            tried = [_try(name, held) for name, held in self.sets.items()]
        for name in given:
            with _naming(name):
                self.sets[name].count_rows_by(problem.row_counts)
        if metrics is None and tried[0] is not None and correct(*tried[0], objective.threshold) is not None:
            self.metrics = named_metrics("accuracy")
        if not objective.has_outputs and any(metric.function is accuracy for metric in self.metrics.values()):
            raise InputError(
                "fk.Problem knows only its loss, so a metric is a function of the same arguments, "
                'as in metrics={"accuracy": lambda params, batch: ...}'
            )

    def scores(self, model: Vector, buffers: Tree) -> dict[str, float]:
        columns: dict[str, float] = {}
        for name, held in self.sets.items():
            losses = [float(EagerSite(held, slot, KEY, buffers).loss(model)) for slot in range(len(held))]
            columns |= _columns(f"{name}_loss", held, float(held.weights @ losses), losses, True)
            if not self.metrics:
                continue
            parts, whole, score = _scorer(held, model, buffers)
            for label, metric in self.metrics.items():
                overall = _number(label, score(metric, whole))
                each = [_or_nan(label, score, metric, part) for part in parts] if len(held) > 1 else []
                columns |= _columns(f"{name}_{label}", held, overall, each, metric.lower_is_better)
        return columns


@contextlib.contextmanager
def _naming(held_out_set: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{held_out_set}: {error}") from None


def _like(problem: Problem, objective: Objective, name: str, given: Any) -> Problem:
    with _naming(name):
        names, clients = (["0"], [given]) if _is_one_client(given) else named(given)
        data = {client: objective.client(client, rows) for client, rows in zip(names, clients, strict=True)}
        held = Problem(objective, data, problem.start.tree)
    held.buffers = problem.buffers
    return held


def _is_one_client(given: Any) -> bool:
    """A client holds arrays or is a data set; several clients are a container of such."""
    if not isinstance(given, list | tuple | Mapping):
        return True
    return any(hasattr(part, "shape") for part in (given.values() if isinstance(given, Mapping) else given))


def _try(name: str, held: Problem) -> tuple[Any, Any] | None:
    """Name rows that do not fit the model before any training, and return a few rows' outputs if known."""
    objective = held.objective.given(held.buffers, KEY)
    for client, data, rows in zip(held.names, held.clients, held.rows, strict=True):
        batch = objective.take(data, np.arange(2) % rows)
        try:
            objective.loss(held.start, batch, None)
        except (TypeError, ValueError, IndexError, KeyError, RuntimeError) as error:
            raise InputError(f"{name}: the rows of client {client} do not fit the model: {error}") from error
    return objective.outputs(held.start, batch) if objective.has_outputs else None


def _scorer(
    held: Problem, model: Vector, buffers: Tree
) -> tuple[list[Any], Any, Callable[[Metric, Any], Any]]:
    """What a metric sees of each client, the same for all rows, and the function that applies a metric."""
    objective = held.objective.given(buffers, KEY)
    if not objective.has_outputs:
        if "all rows" not in held.cache:
            held.cache["all rows"] = objective.join(held.clients) if len(held) > 1 else held.clients[0]
        return (
            held.clients,
            held.cache["all rows"],
            lambda metric, batch: call(metric.function, model.tree, batch, buffers, KEY, training=False),
        )

    def outputs(data: Any, rows: int) -> Any:
        chunks = split(rows, objective.piece(data))
        return objective.join([objective.outputs(model, objective.take(data, chunk)) for chunk in chunks])

    def score(metric: Metric, pair: tuple[Any, Any]) -> Any:
        own = functools.partial(accuracy, threshold=objective.threshold)
        return (own if metric.function is accuracy else metric.function)(*pair)

    parts = list(map(outputs, held.clients, held.rows))
    return parts, objective.join(parts), score


def _number(label: str, value: Any) -> float:
    if math.prod(shape := np.shape(value)) != 1:
        raise InputError(f"the metric {label} must return one number, not an array of shape {tuple(shape)}")
    return float(value.item() if hasattr(value, "item") else value)


def _or_nan(label: str, score: Callable[[Metric, Any], Any], metric: Metric, part: Any) -> float:
    """A metric that works on all rows may be undefined at one client, as an AUC is with one class."""
    try:
        return _number(label, score(metric, part))
    except ValueError:
        return math.nan


def _columns(name: str, held: Problem, overall: float, each: list[float], lower: bool) -> dict[str, float]:
    if len(held) == 1:
        return {name: overall}
    defined = [value for value in each if not math.isnan(value)]
    worst = math.nan if math.isnan(overall) else (max if lower else min)(defined, default=math.nan)
    by_client = {f"{name}[{client}]": value for client, value in zip(held.names, each, strict=True)}
    return {name: overall, f"{name}_worst": worst, **by_client}
