"""The products of the clients' Hessians with vectors, and the one search for the ends of a spectrum."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fedkeel.engines.eager_site import EagerSite
from fedkeel.errors import NonFiniteReply
from fedkeel.krylov import Operator, extremes
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, on_host

SEARCH_STEPS = 12


def curvature_range(problem: Problem, at: Vector, rows: int | None = None) -> tuple[float, float]:
    """Quick inner estimates of the pooled loss's lowest and highest curvature; zeros if it is not finite."""
    pooled = functools.partial(pooled_product, problem, client_products(problem, at, rows))
    try:
        ends = extremes(pooled, at.size, 0, SEARCH_STEPS)
    except NonFiniteReply:
        return 0.0, 0.0
    return ends.lowest, ends.highest


def pooled_product(problem: Problem, products: Sequence[Operator], direction: np.ndarray) -> Any:
    return sum(weight * product(direction) for weight, product in zip(problem.weights, products, strict=True))


def client_products(problem: Problem, at: Vector, rows: int | None) -> list[Operator]:
    """v ↦ H_i v for each client. Its rows and random numbers, such as dropout's, stay the same."""
    key = np.uint32(0)
    objective = problem.objective.given(problem.buffers, key)
    held = jax.device_put(at) if objective.jittable else at

    def of(index: int) -> Operator:
        compute = functools.partial(_on_all_rows, index)
        if rows is not None and rows < problem.rows[index]:
            chosen = np.sort(np.random.default_rng(index).choice(problem.rows[index], rows, replace=False))
            batch = objective.take(problem.clients[index], chosen)
            compute = functools.partial(_on_batch, jax.device_put(batch) if objective.jittable else batch)

        def product(direction: np.ndarray) -> np.ndarray:
            scale = np.abs(direction).max() or 1.0  # float32 would lose a tiny vector
            image = on_host(compute(at.like(direction / scale))).flat().astype(float, copy=False)
            if np.isfinite(scale) and not np.isfinite(image).all():
                raise NonFiniteReply(problem.names[index])
            return image * scale

        return product

    def _on_all_rows(index: int, direction: Vector) -> Vector:
        return EagerSite(problem, index, key, problem.buffers).hessian_product(held, direction)

    def _on_batch(batch: Any, direction: Vector) -> Vector:
        return objective.hessian_product(held, direction, batch, None)

    return [of(index) for index in range(len(problem))]
