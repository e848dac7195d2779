"""The modes of a round's derivative, and what they mean."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, Protocol

import numpy as np

from fedkeel.analysis.conserved import conserving
from fedkeel.analysis.curvature import Curvature
from fedkeel.analysis.layout import Layout
from fedkeel.errors import NonFiniteReply
from fedkeel.krylov import Projection, probe, projections
from fedkeel.methods.base import Method
from fedkeel.methods.local_work import LocalWork

MOST_DENSE = 150  # numbers in a state whose Jacobian is written out
SLOW_TURN = 0.1  # radians a round, below which a growing mode leaves in one direction
Cause = Literal["method", "negative curvature"]


class Jacobian(Protocol):
    """A `Derivative` or a `RealDerivative`."""

    size: int
    model_size: int
    layout: Layout
    method: Method

    def __call__(self, vector: np.ndarray) -> np.ndarray: ...


class Spectrum(NamedTuple):
    modes: np.ndarray
    """The eigenvalues found, the largest first, without those of 1."""
    marginal: bool
    """Whether a round leaves some move of the model as it is."""
    cause: Cause | None
    """Why the round is not stable."""
    leading: complex
    """The mode that decides: the largest, unless a smaller one grows by a fault of the method."""
    tolerance: float

    @classmethod
    def overflow(cls) -> Spectrum:
        return cls(np.array([complex(math.inf)]), False, "method", complex(math.inf), 0.0)

    @property
    def rate(self) -> float:
        return float(abs(self.modes[0])) if len(self.modes) else 0.0

    @property
    def radius(self) -> float:
        return max(self.rate, float(self.marginal))

    @property
    def rounds_per_tenfold(self) -> float:
        return rounds_per_tenfold(self.rate) if self.cause is None and len(self.modes) else math.inf

    @property
    def period(self) -> float | None:
        """The rounds in one swing of the leading mode, if it swings."""
        turn = abs(np.angle(self.leading))
        # Rounding splits a double real eigenvalue into a pair with a slight turn.
        swings = turn > 1e-6 and 1e-6 < abs(self.leading) < math.inf
        return 2 * math.pi / float(turn) if swings else None


def rounds_per_tenfold(rate: float) -> float:
    return math.inf if rate >= 1 else -1 / math.log10(rate) if rate else 0.0


def spectrum(derivative: Jacobian, curvature: Curvature, tolerance: float, noise: float = 0) -> Spectrum:
    """`tolerance` is for a state too large to write its Jacobian out. `noise` is the error of a product."""
    negligible = 10 * max(noise, curvature.noise)
    try:
        return _spectrum(derivative, curvature, tolerance, negligible)
    except (NonFiniteReply, np.linalg.LinAlgError) as error:  # the local steps overflow
        if isinstance(error, NonFiniteReply) and error.site is None:
            raise  # real sites have withheld a total, which shows nothing
        return Spectrum.overflow()


def _spectrum(derivative: Jacobian, curvature: Curvature, tolerance: float, negligible: float) -> Spectrum:
    """Here and below, `negligible` is the size under which a number cannot be told from rounding."""
    size, count = derivative.size, derivative.model_size
    softest = np.pad(curvature.softest, (0, size - count))
    slowest = float(np.linalg.norm((derivative(softest) - softest)[:count]))
    if size <= MOST_DENSE and curvature.hessians is not None and (size <= 40 or tolerance < 1e-5):
        identity = np.eye(size)
        matrix = np.array([derivative(column) for column in identity]).T
        modes = Modes(Projection(identity, matrix, np.zeros(size), size), negligible)
        suspect = _stiffest_unmoved(matrix[:count, :count], curvature, negligible)
    else:
        modes = _search(derivative, curvature, softest, slowest, tolerance, negligible)
        suspect = curvature.stiffest
    cause, leading = modes.judge(curvature, count)
    asked = tolerance * np.abs(modes.values).max(initial=1)
    reached = 0.0 if modes.projection.complete else float(modes.residuals[:1].max(initial=asked))
    marginal = slowest <= negligible or _rests_along_flat(derivative, curvature)
    if cause is None and _stalls(derivative, curvature, suspect, negligible):
        return Spectrum(np.r_[1, modes.values], marginal, "method", 1, reached)
    return Spectrum(modes.values, marginal, cause, leading, reached)


def _rests_along_flat(derivative: Jacobian, curvature: Curvature) -> bool:
    """Controls let a round rest at every minimiser, even if only the clients' mean is flat between them."""
    decays = (derivative.method.local_work or LocalWork()).weight_decay
    return curvature.flat_directions > 0 and derivative.layout.remembers and not decays


def _stiffest_unmoved(block: np.ndarray, curvature: Curvature, negligible: float) -> np.ndarray:
    """The most curved direction that `block` leaves as it is; zero if there is none."""
    _, singular, directions = np.linalg.svd(block - np.eye(len(block)))
    if not len(unmoved := directions[singular <= negligible]):
        return np.zeros(len(block))
    return np.linalg.eigh(unmoved @ curvature.pooled(unmoved.T))[1][:, -1] @ unmoved


def _stalls(derivative: Jacobian, curvature: Curvature, direction: np.ndarray, negligible: float) -> bool:
    """Whether an error in a curved direction stays as it is, as with ηL = 2 and an even number of steps."""
    step = float((derivative.method.local_work or LocalWork()).fixed_step or 1 / (curvature.smoothness or 1))
    if step * (direction @ curvature.pooled(direction)) <= 1000 * negligible:
        return False  # a step does move it, by too little to see
    count = derivative.model_size
    state = np.pad(direction, (0, derivative.size - count))
    for _ in range(2):
        state = derivative(state)
        if np.linalg.norm(state[:count] - direction) > negligible:
            return False
    return True


def _search(
    derivative: Jacobian,
    curvature: Curvature,
    softest: np.ndarray,
    slowest: float,
    tolerance: float,
    negligible: float,
) -> Modes:
    """Start where a run can be: with every conserved quantity at the value that it has at rest."""
    anywhere = probe(derivative.size)
    start = derivative(anywhere) - anywhere
    start = start / max(np.linalg.norm(start), 1) + softest
    start[: derivative.model_size] += probe(derivative.model_size, 1)
    cheap = curvature.hessians is not None and derivative.size < 50_000
    width, budget = (100, 1500) if cheap else (30, 120 if tolerance >= 1e-3 else 600)
    project = conserving(derivative, derivative.layout, curvature.problem.weights)
    for projection in projections(lambda v: project(derivative(v)), project(start), width, budget):
        modes = Modes(projection, negligible)
        if projection.products < 20 or not len(modes.values):
            continue
        value, residual = modes.values[0], modes.residuals[0]
        # Rounding lets any other conserved quantity back in. It looks like a slow mode until it is resolved.
        doubtful = slowest > 10 * tolerance and abs(value - 1) < 10 * residual
        swings = np.abs(np.angle(modes.values)) > SLOW_TURN
        undecided = swings & (np.abs(np.abs(modes.values) - 1) < modes.residuals - tolerance)
        if residual <= tolerance * max(abs(value), 1) and not doubtful and not undecided.any():
            break
    return modes


class Modes:
    """The eigenpairs of a projection, without those of conserved quantities and flat directions."""

    def __init__(self, projection: Projection, negligible: float) -> None:
        inside = _away_from_one(projection.matrix, negligible)
        values, vectors = np.linalg.eig(inside.T @ projection.matrix @ inside)
        order = np.lexsort((-values.imag, -np.abs(values)))
        self.projection, self.negligible = projection, negligible
        self.values, self.vectors = values[order].astype(complex), inside @ vectors[:, order]
        self.residuals = np.abs(projection.leak @ self.vectors)

    def judge(self, curvature: Curvature, model_size: int) -> tuple[Cause | None, complex]:
        """Why the round is unstable, if it is, and the mode that decides."""
        cause: Cause | None = None
        for value, vector, residual in zip(self.values, self.vectors.T, self.residuals, strict=True):
            swings, excess = abs(np.angle(value)) > SLOW_TURN, abs(value) - 1
            persists = abs(value.imag) > 1e-6 or value.real < 0
            if excess <= residual + (-100 if persists else 1) * self.negligible:
                continue
            if swings or curvature.convex:
                return "method", value
            models = self.projection.basis[:, :model_size]
            parts = [part @ models for part in (vector.real, vector.imag) if part.any()]
            if sum(part @ curvature.pooled(part) for part in parts) >= 0:
                return "method", value
            cause = "negative curvature"
        return cause, self.values[0] if len(self.values) else 0j


def _away_from_one(matrix: np.ndarray, negligible: float) -> np.ndarray:
    """An orthonormal basis of the invariant subspace on which no eigenvalue is 1.

    A quantity that a round conserves, such as c − Σ p_i c_i, is zero on the range of J − I. Taking that range
    until it stops shrinking also removes Jordan blocks, whose computed eigenvalues would miss 1 by far more
    than rounding.
    """
    basis, shifted = np.eye(len(matrix)), matrix - np.eye(len(matrix))
    while len(shifted):
        left, singular, _ = np.linalg.svd(shifted)
        kept = left[:, singular > negligible * max(singular[0], 1)]
        if kept.shape[1] == len(shifted):
            break
        basis, shifted = basis @ kept, kept.T @ shifted @ kept
    return basis
