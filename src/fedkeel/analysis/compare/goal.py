"""Which column of the history a comparison is tuned on, and which one it reports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fedkeel.analysis.compare.sweep import Sweep
from fedkeel.errors import InputError

SETS = ("train_", "validation_", "test_")


class Goal(NamedTuple):
    tuned_on: str
    reported: str
    """The same score on the test rows, if there are any."""
    sign: int
    """1 if lower is better, and otherwise −1."""


def score_columns(columns: Iterable[str]) -> list[str]:
    """The loss and the held-out scores, without those of single clients."""
    return ["loss", *(name for name in columns if name.startswith(SETS) and not name.endswith("]"))]


def choose_goal(sweep: Sweep, tune_by: str | None) -> Goal:
    problem = sweep.problem
    columns = score_columns(sweep.scores(problem.model(sweep.keywords["start"]), problem.buffers))
    allowed = ["loss", "average_loss", *(name for name in columns[1:] if not name.startswith("test_"))]
    name = tune_by or "loss"
    candidates = [f"validation_{name}", name, f"train_{name}"]
    tuned_on = next((candidate for candidate in candidates if candidate in allowed), None)
    if tuned_on is None:
        why = (
            "test rows are never tuned on, so give validation=" if {name, f"test_{name}"} & {*columns} else ""
        )
        raise InputError(f"cannot tune by {tune_by!r}: {why or 'choose from ' + ', '.join(allowed)}")
    score = tuned_on.partition("_")[2] if tuned_on.startswith(SETS) else tuned_on
    metric = held.metrics.get(score.removesuffix("_worst")) if (held := sweep.held_out()) else None
    reported = f"test_{score}" if f"test_{score}" in columns else tuned_on
    return Goal(tuned_on, reported, -1 if metric and not metric.lower_is_better else 1)
