"""What makes two calls the same run, so that one may continue the other's checkpoint."""

import contextlib
from typing import Any

import jax
import numpy as np

from fedkeel.driver.settings import Settings
from fedkeel.engines.engine import Engine
from fedkeel.problems.arrays import digest, nudged
from fedkeel.problems.problem import Problem
from fedkeel.values import Value, given_fields, is_number
from fedkeel.vector import Vector

TRIED_ROUNDS = (*range(200), *range(200, 2000, 25), 5000, 10_000)
TRIED_UPDATES = 2000


def identity(engine: Engine, start: Vector, settings: Settings) -> dict[str, str]:
    return {
        "method": describe(engine.method),
        "problem": engine.problem.fingerprint(),
        "start": digest(start),
        "seed": str(settings.seed),
        "clients_per_round": str(engine.per_round),
        **({"dropout": repr(engine.dropout)} if engine.dropout else {}),
        "eval_every": str(settings.eval_every),
        "keep_iterates": str(bool(settings.keep_iterates)),
        "stop_early": str(bool(settings.stop_early)),
        "tol": describe(settings.tol),
        "validation, test or metrics": held_out(engine.problem, start, settings),
    }


def held_out(problem: Problem, start: Vector, settings: Settings) -> str:
    """Rows and metrics of any kind are known by the scores that they give."""
    with jax.enable_x64(problem.double), np.errstate(all="ignore"):
        scores = settings.scores(nudged(start), problem.buffers) if settings.scores else {}
    return digest([f"{name}={problem.rounded(value)}" for name, value in scores.items()])


def describe(value: Any) -> str:
    """Schedules and optimisers are functions, so they are told apart by what they compute."""
    if isinstance(value, Value):
        # Settings at their defaults are left out, so that a new setting does not disown older saves.
        listed = ", ".join(f"{name}={describe(field)}" for name, field in given_fields(value).items())
        return f"{type(value).__name__}({listed})"
    if isinstance(value, np.ndarray | jax.Array):
        return digest(value)
    if hasattr(value, "init") and hasattr(value, "update"):
        return _try_optimizer(value)
    if callable(value):
        steps = []
        with contextlib.suppress(TypeError, ValueError, LookupError, ArithmeticError):  # it may end early
            for round_ in TRIED_ROUNDS:
                steps.append(f"{float(value(round_)):.6g}")
        return digest(steps) if steps else getattr(value, "__qualname__", type(value).__name__)
    return repr(float(value) if is_number(value) else value)


def _try_optimizer(optimizer: Any) -> str:
    params = np.array([[1.0, -2.0]], np.float32)
    gradients = np.resize(np.array([0.3, -0.02, 5.0], np.float32), TRIED_UPDATES)

    def step(state: Any, gradient: Any) -> tuple[Any, Any]:
        update, state = optimizer.update(gradient * params, state, params)
        return state, abs(update)

    try:
        with jax.enable_x64(False):
            updates = np.asarray(jax.lax.scan(step, optimizer.init(params), gradients)[1], float)
    except (TypeError, ValueError, KeyError):  # it is tied to the model's own tree
        return type(optimizer).__name__
    # The sum shows a schedule that changes late.
    return str([f"{value:.5g}" for value in (*updates[:3].flat, updates.sum())])
