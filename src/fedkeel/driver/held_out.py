"""Scores on held-out rows: over all of them, for each client and for the worst."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedkeel.driver.metrics import Metric, accuracy, correct, named_metrics
from fedkeel.engines.eager_site import EagerSite
from fedkeel.errors import InputError
from fedkeel.methods.base import Method, OwnModel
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
            raise InputError(
                "real sites hold their own held-out rows: leave out validation, test and metrics here, and "
                "have the function that each site joins with return them"
            )
        problem.count_every_row()
        self.clients, self.metrics = problem.names, named_metrics(metrics)
        work = (method and method.local_work) or LocalWork()
        objective = problem.objective.for_scoring().after_batches_of(work.batch_size)
        given = {
            name: rows for name, rows in [("validation", validation), ("test", test)] if rows is not None
        }
        self._lone = {name for name, rows in given.items() if _is_one_client(rows, objective)}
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

    @property
    def columns(self) -> list[str]:
        """The scores of whole sets."""
        return [f"{name}_{label}" for name in self.sets for label in ("loss", *self.metrics)]

    def match_clients(self) -> dict[str, tuple[Problem, list[int]]]:
        """Each set, with the client whose own model each part scores. A lone set scores every client's."""
        count, matched = len(self.clients), {}
        places = {client: place for place, client in enumerate(self.clients)}
        for name, held in self.sets.items():
            if name in self._lone:
                matched[name] = held.subset([0] * count).replaced(names=self.clients), list(range(count))
            elif places.keys() >= set(held.names):
                matched[name] = held, [places[client] for client in held.names]
            elif held.names == list(map(str, range(count))):
                matched[name] = held.replaced(names=self.clients), list(range(count))
            else:
                raise InputError(
                    f"{name}: each client's own model is scored on its own rows, but no training client is "
                    f"called {min(set(held.names) - places.keys())}; use their names, or give one set for all"
                )
        return matched

    def scores(self, model: Vector, buffers: Tree, own: Sequence[OwnModel] = ()) -> dict[str, float]:
        columns: dict[str, float] = {}
        for name, (held, owners) in (self.match_clients() if own else self._unmatched()).items():
            models = [own[owner] for owner in owners] if own else [OwnModel(model, buffers)] * len(held)
            losses = [float(EagerSite(held, i, KEY, m.buffers).loss(m.params)) for i, m in enumerate(models)]
            columns |= _columns(f"{name}_loss", held, float(held.weights @ losses), losses, True)
            if not self.metrics:
                continue
            score = _scorer(held, models)
            for label, metric in self.metrics.items():
                each = [_or_nan(label, score, metric, slot) for slot in range(len(held)) if len(held) > 1]
                if len(held) > 1 and own and not held.objective.has_outputs:  # no one model gives them all
                    defined = held.rows * np.isfinite(each)
                    overall = float(np.nan_to_num(each) @ defined / defined.sum())
                else:
                    overall = _number(label, score(metric, None))
                columns |= _columns(f"{name}_{label}", held, overall, each, metric.lower_is_better)
        return columns

    def _unmatched(self) -> dict[str, tuple[Problem, list[int]]]:
        return {name: (held, []) for name, held in self.sets.items()}


def as_fine_tuned(scores: dict[str, float]) -> dict[str, float]:
    """`test_loss` becomes `test_fine_tuned_loss`."""
    return {name.replace("_", "_fine_tuned_", 1): value for name, value in scores.items()}


@contextlib.contextmanager
def _naming(held_out_set: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{held_out_set}: {error}") from None


def _like(problem: Problem, objective: Objective, name: str, given: Any) -> Problem:
    with _naming(name):
        names, clients = (["0"], [given]) if _is_one_client(given, objective) else named(given)
        data = {client: objective.client(client, rows) for client, rows in zip(names, clients, strict=True)}
        held = Problem(objective, data, problem.start.tree)
    held.buffers = problem.buffers
    return held


def _is_one_client(given: Any, objective: Objective) -> bool:
    """A client holds arrays or is a data set; several clients are a container of such."""
    if not isinstance(given, list | tuple | Mapping) or objective.holds_rows(given):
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


def _scorer(held: Problem, models: list[OwnModel]) -> Callable[[Metric, int | None], Any]:
    """A function that applies a metric to one client's rows, or for None to all rows."""
    objective = held.objective

    def of_model(metric: Metric, slot: int | None) -> Any:
        if slot is None and "all rows" not in held.cache:
            held.cache["all rows"] = objective.join(held.clients) if len(held) > 1 else held.clients[0]
        rows, model = held.cache["all rows"] if slot is None else held.clients[slot], models[slot or 0]
        return call(metric.function, model.params.tree, rows, model.buffers, KEY, training=False)

    if not objective.has_outputs:
        return of_model

    def outputs(data: Any, rows: int, model: OwnModel) -> Any:
        own, chunks = objective.given(model.buffers, KEY), split(rows, objective.piece(data))
        return own.join([own.outputs(model.params, own.take(data, chunk)) for chunk in chunks])

    parts = list(map(outputs, held.clients, held.rows, models))
    whole = objective.join(parts)

    def of_outputs(metric: Metric, slot: int | None) -> Any:
        own = functools.partial(accuracy, threshold=objective.threshold)
        return (own if metric.function is accuracy else metric.function)(
            *(whole if slot is None else parts[slot])
        )

    return of_outputs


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
