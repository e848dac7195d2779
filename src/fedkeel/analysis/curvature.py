"""The clients' curvature at one model: as matrices where they are small, and otherwise by their products."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from fedkeel.analysis.krylov import Operator, extremes
from fedkeel.engines.choice import connect
from fedkeel.engines.eager_site import EagerSite
from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.exchange.reduce import EACH
from fedkeel.exchange.task import Task
from fedkeel.methods.base import Method
from fedkeel.methods.site import Site
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, on_host

MOST_ENTRIES = 2**24  # of all the clients' Hessians together
MOST_PARAMETERS = 200
MOST_PARAMETERS_BY_FORMULA = 1000
LANCZOS_TOLERANCE = 1e-3
LANCZOS_STEPS = 48
DOUBLE, SINGLE = 1e-13, 1e-6


@dataclass(frozen=True, eq=False)
class Curvature:
    """All values are local: they hold at `at`. Vectors are flat and in float64."""

    problem: Problem
    at: Vector
    products: Sequence[Operator]
    """v ↦ H_i v, for each client."""
    lowest: np.ndarray
    highest: np.ndarray
    """Each client's end eigenvalues."""
    dissimilarity: float
    shares: np.ndarray
    """Each client's part of δ², along the direction in which the clients differ most."""
    pooled_lowest: float
    softest: np.ndarray
    """The direction of `pooled_lowest`."""
    stiffest: np.ndarray
    """That of the highest pooled curvature."""
    flat_directions: int
    hessians: np.ndarray | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    """Each client's (low, high), between which its Hessian lies at every model."""
    sampled_rows: int | None = None

    @property
    def smoothness(self) -> float:
        return float(max(self.highest.max(), -self.lowest.min(), 0))

    @property
    def convex(self) -> bool:
        """Whether the pooled loss curves down in no direction."""
        return self.pooled_lowest >= -rounding(self.at) * self.smoothness

    @property
    def noise(self) -> float:
        """The relative error of one of `products`."""
        return DOUBLE if self.hessians is not None else rounding(self.at)

    @property
    def constant(self) -> bool:
        """Whether the loss is known to be quadratic."""
        return self.bounds is not None and np.array_equal(*self.bounds)

    def pooled(self, direction: np.ndarray) -> np.ndarray:
        return _mean(self.problem, self.products, direction)


@contextlib.contextmanager
def numerics(double: bool = True) -> Iterator[None]:
    """Overflow is an answer here and not an error. BLAS's threads would only spin on such small matrices."""
    with jax.enable_x64(double), np.errstate(all="ignore"), _blas().limit(limits=1):
        yield


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def rounding(model: Vector) -> float:
    """The share of the largest curvature below which another cannot be told from zero."""
    return DOUBLE if all(leaf.dtype == np.float64 for leaf in model.leaves) else SINGLE


def fits_in_matrices(problem: Problem) -> bool:
    size = problem.start.size
    most = MOST_PARAMETERS_BY_FORMULA if problem.has_closed_form_hessian else MOST_PARAMETERS
    return size <= most and len(problem) * size**2 <= MOST_ENTRIES


def measure(problem: Problem, at: Vector, rows: int | None = None) -> Curvature:
    """The curvature at `at`, from at most `rows` rows of each client if products are used."""
    try:
        if fits_in_matrices(problem):
            return _from_matrices(problem, at)
        if problem.connect is not None:
            raise InputError(
                f"across real sites a verdict needs each site's Hessian, and {len(problem)} of "
                f"{at.size} × {at.size} are too large to send; take it in a simulation"
            )
        return _from_products(problem, at, rows)
    except NonFiniteReply as error:
        raise InputError(f"the curvature of site {error.site} is not finite at this model") from None


class Matrices(NamedTuple):
    hessian: Annotated[Any, EACH]
    bounds: Annotated[Any, EACH]


@dataclass(frozen=True)
class Hessians(Task):
    def client(self, site: Site, memory: Any, x: Vector) -> tuple[Matrices, Any]:
        assert isinstance(site, EagerSite)
        return Matrices(site.hessian(x), site.objective.curvature_bounds(site.data)), memory


def _from_matrices(problem: Problem, at: Vector) -> Curvature:
    hessians, bounds = connect(problem, Method(), "eager").exchange(Hessians().client, at)
    hessians, weights = np.asarray(hessians, float), problem.weights
    hessians = (hessians + hessians.swapaxes(1, 2)) / 2
    own = np.linalg.eigvalsh(hessians)
    noise = rounding(at) * np.abs(own).max()
    values, vectors = np.linalg.eigh(np.tensordot(weights, hessians, 1))
    flat = vectors[:, np.abs(values) <= noise]
    if flat.size and np.abs(hessians @ flat).max() <= 10 * noise:
        # Rounding leaves a trace of curvature there, of either sign, which many local steps would magnify.
        across = np.eye(at.size) - flat @ flat.T
        hessians = across @ hessians @ across
    dissimilarity, shares = dissimilarity_of(hessians, weights)
    return Curvature(
        problem,
        at,
        [functools.partial(np.matmul, hessian) for hessian in hessians],
        own[:, 0],
        own[:, -1],
        dissimilarity,
        shares,
        float(values[0]),
        vectors[:, np.abs(values).argmin() if flat.size else 0],
        vectors[:, -1],
        flat.shape[1],
        hessians,
        None if bounds is None else (np.asarray(bounds[0], float), np.asarray(bounds[1], float)),
    )


def dissimilarity_of(matrices: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """δ = √λmax(Σ p_i (H_i − H)²), and each client's share of δ²."""
    gaps = matrices - np.tensordot(weights, matrices, 1)
    values, vectors = np.linalg.eigh(np.tensordot(weights, gaps @ gaps, 1))
    return float(np.sqrt(max(values[-1], 0))), _shares(weights * ((gaps @ vectors[:, -1]) ** 2).sum(axis=1))


def _shares(parts: np.ndarray) -> np.ndarray:
    return parts / (parts.sum() or 1)


def _from_products(problem: Problem, at: Vector, rows: int | None) -> Curvature:
    products = client_products(problem, at, rows)
    pooled = functools.partial(_mean, problem, products)

    def variance(direction: np.ndarray) -> np.ndarray:
        mean, of_squares = np.zeros(at.size), np.zeros(at.size)
        for weight, product in zip(problem.weights, products, strict=True):
            image = product(direction)
            mean += weight * image
            of_squares += weight * product(image)
        return of_squares - pooled(mean)

    search = functools.partial(extremes, size=at.size, tolerance=LANCZOS_TOLERANCE, steps=LANCZOS_STEPS)
    lowest, highest = np.array([search(product)[:2] for product in products]).T
    whole, differences = search(pooled, both=True), search(variance)
    mean = pooled(differences.stiffest)
    parts = [np.square(product(differences.stiffest) - mean).sum() for product in products]
    return Curvature(
        problem,
        at,
        products,
        lowest,
        highest,
        float(np.sqrt(max(differences.highest, 0))),
        _shares(problem.weights * parts),
        whole.lowest,
        whole.softest,
        whole.stiffest,
        int(abs(whole.lowest) <= rounding(at) * highest.max()),
        sampled_rows=rows if rows is not None and rows < problem.rows.max() else None,
    )


def curves_down(problem: Problem, at: Vector, rows: int | None) -> bool:
    """Whether a short search finds a direction of clearly negative pooled curvature."""
    ends = extremes(pooled_product(problem, at, rows), at.size, 0, 12)
    return ends.lowest < -1e-4 * abs(ends.highest)


def pooled_product(problem: Problem, at: Vector, rows: int | None) -> Operator:
    """v ↦ H v for the pooled Hessian."""
    return functools.partial(_mean, problem, client_products(problem, at, rows))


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


def _mean(problem: Problem, products: Sequence[Operator], direction: np.ndarray) -> Any:
    return sum(weight * product(direction) for weight, product in zip(problem.weights, products, strict=True))
