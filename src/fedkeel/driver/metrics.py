"""The metrics that held-out rows are scored by, and which way each improves."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.errors import InputError

COSTS = {"loss", "error", "mse", "rmse", "mae", "brier", "nll", "entropy", "perplexity", "deviance"}


@dataclass(frozen=True)
class Metric:
    """A score and its direction, which decides the worst client and the best of a comparison.

    `function` is `function(output, target)` for `fk.from_torch` and `fk.glm`, and takes the arguments of
    the loss for `fk.Problem`. It sees all the rows at once, so it need not be a mean over them.
    """

    function: Callable[..., Any]
    lower_is_better: bool


def lower_is_better(name: str) -> bool:
    """The direction of a metric that declares none: down if a word of its name is one such as "error"."""
    return not COSTS.isdisjoint(re.findall("[a-z]+", name.lower()))


def accuracy(output: Any, target: Any, threshold: float | None = None) -> float:
    """The share of labels that are predicted, from scores with the classes on axis 1."""
    if (hits := correct(output, target, threshold)) is None:
        raise InputError(
            "accuracy needs a score for each class and whole-number labels, or a binary loss; "
            'for this model give a function, as in metrics={"accuracy": function}'
        )
    return float(hits.mean())


def correct(output: Any, target: Any, threshold: float | None) -> np.ndarray | None:
    """Whether each label is predicted, or None if these are not a classifier's outputs and labels."""
    output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not (hasattr(output, "shape") and hasattr(target, "shape")):
        return None
    output, target = np.asarray(output), np.asarray(target)
    if threshold is not None and output.size == target.size:
        return (output.ravel() > threshold) == (target.ravel() > 0.5)
    per_class = (
        output.ndim > 1 and output.shape[1] > 1 and output.shape[:1] + output.shape[2:] == target.shape
    )
    if not per_class or target.dtype.kind not in "biu":
        return None
    return (output.argmax(axis=1) == target)[target >= 0]  # PyTorch marks a missing label as negative


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """`fk.run`'s metrics by name: "accuracy", a function, a list of those, or a name → function dict."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        listed = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        metrics = {_name(metric): metric for metric in listed}
        if len(metrics) < len(listed):
            raise InputError("two metrics have the same name; give them as a name → function dict")
    return {name: _metric(name, metric) for name, metric in metrics.items()}


def _name(metric: Any) -> str:
    metric = metric.function if isinstance(metric, Metric) else metric
    return (
        metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__).strip("<>")
    )


def _metric(name: Any, metric: Any) -> Metric:
    if not isinstance(name, str) or name == "loss" or name.endswith(("_worst", "]")):
        raise InputError(
            f"a metric cannot be called {name!r}, which would clash with other columns; rename it"
        )
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, str) and metric == "accuracy":
        return Metric(accuracy, lower_is_better=False)
    if not callable(metric):
        raise InputError(f'the metric {metric!r} is not known; give "accuracy" or a function')
    return Metric(metric, lower_is_better(name))
