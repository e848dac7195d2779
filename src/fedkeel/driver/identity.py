"""What makes two calls the same run, so that one may continue the other's checkpoint."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fedkeel.driver.settings import Settings
from fedkeel.engines.engine import Engine
from fedkeel.problems.arrays import digest
from fedkeel.values import Value, fields, is_number
from fedkeel.vector import Vector


def identity(engine: Engine, start: Vector, settings: Settings) -> dict[str, str]:
    return {
        "method": describe(engine.method),
        "problem": engine.problem.fingerprint(),
        "start": digest(start),
        "engine": engine.name,
        "seed": str(settings.seed),
        "clients_per_round": str(engine.per_round),
        "eval_every": str(settings.eval_every),
        "keep_iterates": str(bool(settings.keep_iterates)),
    }


def describe(value: Any) -> str:
    """Schedules and optimisers are functions, so they are told apart by what they compute."""
    if isinstance(value, Value):
        # Settings at their defaults are left out, so that a new setting does not disown older saves.
        given = [
            f
            for f in fields(value)
            if f.default is dataclasses.MISSING or getattr(value, f.name) != f.default
        ]
        return f"{type(value).__name__}({', '.join(f'{f.name}={describe(getattr(value, f.name))}' for f in given)})"
    if hasattr(value, "init") and hasattr(value, "update"):
        return _try_optimizer(value)
    if callable(value):
        try:
            return str([f"{float(value(round_)):.6g}" for round_ in (0, 1, 2, 5, 10, 30, 100, 1000, 10_000)])
        except (TypeError, ValueError, IndexError):
            return getattr(value, "__qualname__", type(value).__name__)
    return repr(float(value) if is_number(value) else value)


def _try_optimizer(optimizer: Any) -> str:
    params = np.array([[1.0, -2.0]], np.float32)
    try:
        state, updates = optimizer.init(params), []
        for gradient in (0.3, -0.02, 5.0):
            update, state = optimizer.update(gradient * params, state, params)
            updates += [f"{v:.5g}" for v in np.ravel(jax.device_get(update))]
    except (TypeError, ValueError, KeyError):  # it is tied to the model's own tree
        return type(optimizer).__name__
    return str(updates)
