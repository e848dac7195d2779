"""The clients' curvature at one model: as matrices where they are small, and otherwise by their products."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from fedkeel.driver.products import client_products, pooled_product
from fedkeel.engines.choice import connect
from fedkeel.engines.eager_site import EagerSite
from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.exchange.reduce import EACH, MEAN
from fedkeel.exchange.task import Task
from fedkeel.krylov import Operator, extremes
from fedkeel.methods.base import Method
from fedkeel.methods.site import Site
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector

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
    flat: np.ndarray
    """The directions without pooled curvature, as columns. Without matrices, at most one."""
    hessians: np.ndarray | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    """Each client's (low, high), between which its Hessian lies at every model."""
    sampled_rows: int | None = None
    constant: bool = False
    """Whether the loss is known to be quadratic."""
    pooled_only: bool = False
    """Whether only totals were seen. Each client then stands in with the pooled Hessian."""

    @property
    def flat_directions(self) -> int:
        return self.flat.shape[1]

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

    def pooled(self, direction: np.ndarray) -> np.ndarray:
        return pooled_product(self.problem, self.products, direction)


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


def measure(problem: Problem, at: Vector, rows: int | None = None, by_site: bool = False) -> Curvature:
    """The curvature at `at`, from at most `rows` rows of each client if products are used."""
    try:
        if fits_in_matrices(problem):
            engine = connect(problem, Method(), "eager")
            if by_site or problem.simulated:
                own = engine.exchange(Hessians().client, at)
                if not problem.sizes_known:
                    sizes = own.weight * problem.sizes.sum()
                    problem = problem.replaced(rows=own.rows, sizes=sizes, sizes_known=True)
                return _from_matrices(problem, at, own.hessian, own.bounds)
            return _from_totals(problem, at, engine.exchange(HessianTotals().client, at))
        if not problem.simulated:
            raise InputError(
                f"across real sites a verdict needs Hessians, and {len(problem)} of "
                f"{at.size} × {at.size} are too large to send; take it in a simulation"
            )
        return _from_products(problem, at, rows)
    except NonFiniteReply as error:
        raise InputError(f"the curvature of site {error.site} is not finite at this model") from None


class Matrices(NamedTuple):
    hessian: Annotated[Any, EACH]
    bounds: Annotated[Any, EACH]
    rows: Annotated[Any, EACH]
    weight: Annotated[Any, EACH]


@dataclass(frozen=True)
class Hessians(Task):
    def client(self, site: Site, memory: Any, x: Vector) -> tuple[Matrices, Any]:
        assert isinstance(site, EagerSite)
        bounds = site.objective.curvature_bounds(site.data)
        return Matrices(site.hessian(x), bounds, site.rows, site.weight), memory


class Moments(NamedTuple):
    hessian: Annotated[Any, MEAN]
    square: Annotated[Any, MEAN]
    varies: Annotated[Any, MEAN]
    """0 where the loss is quadratic."""


@dataclass(frozen=True)
class HessianTotals(Task):
    def client(self, site: Site, memory: Any, x: Vector) -> tuple[Moments, Any]:
        assert isinstance(site, EagerSite)
        hessian, bounds = site.hessian(x), site.objective.curvature_bounds(site.data)
        return Moments(
            hessian, hessian @ hessian, float(bounds is None or not np.array_equal(*bounds))
        ), memory


def _from_totals(problem: Problem, at: Vector, totals: Moments) -> Curvature:
    """δ² is the largest eigenvalue of Σ p_i H_i² − H², and the root of that of Σ p_i H_i² is at most L."""
    hessian, square = np.asarray(totals.hessian, float), np.asarray(totals.square, float)
    variance, largest = (np.linalg.eigvalsh(matrix)[-1] for matrix in (square - hessian @ hessian, square))
    return dataclasses.replace(
        _from_matrices(problem, at, np.broadcast_to(hessian, (len(problem), *hessian.shape)), None),
        highest=np.full(len(problem), np.sqrt(max(largest, 0))),
        dissimilarity=float(np.sqrt(max(variance, 0))),
        constant=bool(totals.varies < 0.5),
        pooled_only=True,
    )


def _from_matrices(problem: Problem, at: Vector, hessians: Any, bounds: Any) -> Curvature:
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
        flat,
        hessians,
        None if bounds is None else (np.asarray(bounds[0], float), np.asarray(bounds[1], float)),
        constant=bounds is not None and np.array_equal(*bounds),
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
    pooled = functools.partial(pooled_product, problem, products)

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
        whole.softest[:, None][:, : int(abs(whole.lowest) <= rounding(at) * highest.max())],
        sampled_rows=rows if rows is not None and rows < problem.rows.max() else None,
    )
