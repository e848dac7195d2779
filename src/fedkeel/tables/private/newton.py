"""Newton's method on noisy sums, in eight exchanges and with nothing to tune.

One exchange counts the rows, and finds where each column lies in its range.
 Four rough steps find the model and a metric in which its Hessian is near the
identity, so that the noise is even. Three exact ones, which take most of the privacy, are averaged.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from fedkeel.tables.families.base import Family
from fedkeel.tables.private.sums import (
    LEAST_VARIANCE,
    RESIDUAL_SHARE,
    ModelRows,
    Step,
    Survey,
    bin_edges,
    surveyed,
    unpacked,
)

COUNT_SHARE, ROUGH_SHARES, FINAL_SHARES = 0.03, (0.03, 0.03, 0.04, 0.06), (0.17, 0.32, 0.32)
METRIC_STEPS = 3
"""Later the metric stays. Each change lowers the weights of rare rows, which would call for another."""
HESSIAN_LENGTH = 4.0
"""A row's Hessian has the mean length d in the metric. This many times that counts in full."""
HESSIAN_NOISE = 0.25
"""The noise on its eigenvalues that is aimed at. The rest of a row's length goes to the gradient."""
LONGEST_MEAN_STEP, LONGEST_STEP = 1.2, 2.0
"""Of the predictor, over the rows and for one column. From afar, Newton overshoots in rare groups."""
LONGEST_STRAY = 0.18
"""Of a typical row's predictor at the last steps from the estimate. Its weight changes by that share."""
CUT_ROWS, LEAST_TAIL = 5, 3.0
"""The rows whose residual may be cut, and how far past the visible residuals the cut lies at least."""
LEAST_COUNT_RESIDUAL, HEAVIEST_TAIL = 7.0, 4.0

AskStep = Callable[[Step, float], tuple[np.ndarray, float]]


class Size(NamedTuple):
    rows: float
    outcome: float
    """Its mean, for each unit of exposure."""
    centres: np.ndarray
    scales: np.ndarray
    """Of the columns, roughly. Public ranges are often far wider than the values."""
    noise: float
    """That of a single sum with all the privacy."""


class Estimate(NamedTuple):
    params: np.ndarray
    covariance: np.ndarray | None
    """None where the noise hides how little is known in some direction."""
    settled: bool
    dispersion: float


def is_measure(X: np.ndarray) -> np.ndarray:
    return np.array([len(np.unique(column)) > 2 for column in X.T])


def survey_of(public: ModelRows) -> Survey:
    measures = np.flatnonzero(is_measure(public.X))
    ends = public.X[:, measures].min(axis=0), public.X[:, measures].max(axis=0)
    return Survey(public.y.min(), public.y.max(), public.offset.max(), measures, *ends)


def size_of(sums: np.ndarray, noise: float, survey: Survey, columns: int) -> Size:
    (rows, outcome, exposure), counts = surveyed(sums, survey)
    rows, error = max(rows, 1), np.sqrt(6) * noise
    margin = min(error / rows, 0.5)
    mean = survey.low + (survey.high - survey.low) * np.clip((outcome / rows + 1) / 2, margin, 1 - margin)
    per_exposure = rows / max(exposure, error) / np.exp(survey.offset) if survey.offset else 1
    centres, scales = np.zeros(columns), np.ones(columns)
    for column, low, high, own in zip(survey.measures, survey.lows, survey.highs, counts, strict=True):
        below = np.cumsum([0, *(own + (rows - own.sum()) / len(own))]) / rows
        edges = np.linspace(low, high, len(below))
        lower, centres[column], upper = np.interp(
            [0.16, 0.5, 0.84], optimize.isotonic_regression(below).x, edges
        )
        scales[column] = max((upper - lower) / 2, (high - low) / len(own) / 2)
    return Size(rows, float(mean * per_exposure), centres, scales, noise * np.sqrt(COUNT_SHARE))


def rows_needed(columns: int, noise: float) -> float:
    """With fewer, the noise on the Hessian is as large as the Hessian."""
    return HESSIAN_LENGTH * columns * np.sqrt(4 * columns / sum(FINAL_SHARES)) * noise


def estimate(ask: AskStep, family: Family, public: ModelRows, size: Size, intercept: bool) -> Estimate:
    """`public` are made-up rows that span the public bounds."""
    loss, rows, columns = family.row_loss, size.rows, public.X.shape[1]
    low, high = float(public.y.min()), float(public.y.max())
    centre = optimize.brentq(lambda at: loss.mean(at) - size.outcome, *_predictors(family, low, high))
    params = np.eye(columns)[0] * centre * intercept
    exposed = centre + np.median(public.offset)
    mean, variance = loss.mean(exposed), float(loss.curvature(exposed, 0.0))
    reach, unit = max(mean - low, high - mean), np.sqrt(variance + LEAST_VARIANCE)
    residual = None if loss.curvature_range == (0.0, 0.25) else reach / unit
    metric, dispersion = np.diag(1 / size.scales), 1.0
    metric[0] -= size.centres / size.scales * intercept
    metric /= np.sqrt(variance)
    spans = np.where(is_measure(public.X), size.scales, np.ptp(public.X, axis=0))

    def step_for(shares: float, aim: float) -> Step:
        """With more rows or privacy, fewer rows are weighted down, so the pooled fit is the limit."""
        typical = np.sqrt(columns / variance) * (reach if residual is None else min(reach, residual * unit))
        slack = max(0.7 * (typical * size.noise / np.sqrt(rows * dispersion)) ** -0.4, 0.8)
        hessian = slack * HESSIAN_LENGTH * columns
        share = np.clip((hessian * size.noise / rows / aim) ** 2 * 2 * columns / shares, 0.08, 0.5)
        lengths = slack * typical / np.sqrt(1 - share), hessian / np.sqrt(share)
        return Step(params, metric, low, high, *lengths, residual)

    for number, share in enumerate(ROUGH_SHARES):
        step = step_for(share, HESSIAN_NOISE / 4)
        sums, noise = ask(step, share)
        found = unpacked(sums, step)
        values, vectors = _denoised(found.hessian / rows, _radius(step, noise / rows), shrink=number > 0)
        unwhiten = np.linalg.inv(metric).T
        hessian, gradient = unwhiten @ (vectors * values) @ vectors.T @ unwhiten.T, unwhiten @ found.gradient
        if family.least_squares:
            params = params + np.linalg.solve(hessian, gradient / rows)
        else:
            params = params + _damped(hessian, gradient / rows, spans, variance)
        if number < METRIC_STEPS:
            metric = metric @ (vectors / np.sqrt(np.maximum(values, 0.5 * bool(number))))
        if residual is not None:
            residual, typical = _residual_sizes(found.sizes, residual, noise, rows)
            if not family.least_squares:  # the few events of a rare count may all be in the hidden tail
                residual, typical = max(residual, LEAST_COUNT_RESIDUAL), max(typical, 1)
            residual, dispersion = min(residual, reach / np.sqrt(LEAST_VARIANCE)), typical**2

    step, taken = step_for(sum(FINAL_SHARES), HESSIAN_NOISE), []
    for share in FINAL_SHARES:
        sums, noise = ask(step._replace(params=params), share)
        taken.append((noise**-2, params, unpacked(sums, step)))
        precisions, starts, found_in = zip(*taken, strict=True)
        noise = sum(precisions) ** -0.5
        found = type(found)(*(np.average(each, 0, precisions) for each in zip(*found_in, strict=True)))
        radius = _radius(step, noise / rows)
        used, vectors = _denoised(found.hessian / rows, radius, shrink=True)
        move = metric @ (vectors / used) @ vectors.T @ found.gradient / rows
        params, before = np.average(starts, 0, precisions) + move, params

    if residual is not None:
        dispersion = _dispersion(found.squares, residual, noise)
        dispersion = dispersion if family.least_squares else max(dispersion, 1)
    gradient_noise = noise * step.gradient / np.sqrt(1 - RESIDUAL_SHARE * (residual is not None))
    values, vectors = np.linalg.eigh(found.hessian)
    known = values.min() > radius * rows / 2
    values = np.maximum(values, radius * rows / 2)
    # No weight is over 1, so the Hessian bounds the variance of the weighted score.
    variances = dispersion / values + (gradient_noise / values) ** 2
    axes = metric @ vectors
    # The last step is off by the Hessian's error, from its noise and its shrinkage, times the step.
    way = np.linalg.solve(axes, move)
    variances += (way * (1 - used * rows / values)) ** 2 + (radius * rows / 2 / values) ** 2 * np.mean(way**2)
    last = np.linalg.solve(axes, params - before)
    settled = (last**2 / variances).sum() < special.chdtri(columns, 1e-3)
    if not family.least_squares:  # the errors take the Hessian to be the same wherever the steps were taken
        strays = np.linalg.solve(axes, (params - np.array(starts)).T) ** 2
        known &= np.average(values @ strays, 0, precisions) / (rows * variance) < LONGEST_STRAY**2
    return Estimate(params, (axes * variances) @ axes.T if known else None, settled, dispersion)


def _predictors(family: Family, low: float, high: float) -> tuple[float, float]:
    return (low - 1, high + 1) if family.least_squares else (-200, 200)


def _radius(step: Step, noise: float) -> float:
    """How far the noise can move an eigenvalue of the Hessian, by Wigner's law."""
    return noise * step.hessian * np.sqrt(2 * len(step.params))


def _denoised(hessian: np.ndarray, radius: float, shrink: bool) -> tuple[np.ndarray, np.ndarray]:
    """Its eigenvalues less the spread that the noise has given them, and its eigenvectors."""
    values, vectors = np.linalg.eigh(hessian)
    if shrink and values.var() > 0:
        values = values.mean() + (values - values.mean()) * max(1 - radius**2 / 4 / values.var(), 0)
    return np.maximum(values, radius / 2), vectors


def _damped(hessian: np.ndarray, gradient: np.ndarray, spans: np.ndarray, variance: float) -> np.ndarray:
    """Newton's step, with a ridge on each column that would move too far."""
    ridge, information = np.zeros(len(gradient)), 1 / np.linalg.inv(hessian).diagonal()
    for _ in range(100):
        move = np.linalg.solve(hessian + np.diag(ridge), gradient)
        if not (far := abs(move) * spans > LONGEST_STEP).any():
            break
        ridge[far] = np.maximum(1.3 * ridge[far], 0.1 * information[far])
    return move / max(np.sqrt(move @ hessian @ move / variance) / LONGEST_MEAN_STEP, 1)


def _dispersion(squares: np.ndarray, residual: float, noise: float) -> float:
    """It errs upwards, by the noise's standard deviation."""
    error = 2 * noise / np.sqrt(RESIDUAL_SHARE)
    return float((max(squares[0], 0) + error * residual**2) / max(squares[1], error))


def _residual_sizes(sizes: np.ndarray, residual: float, noise: float, rows: float) -> tuple[float, float]:
    """A bound at which cutting the residuals biases little, and their rough standard deviation.

    The noise hides the tail. From where that begins, it is taken to fall off exponentially, or as slowly as
    the part that shows.
    """
    hidden = 3 * noise * np.sqrt(2 / RESIDUAL_SHARE * np.arange(1, len(sizes) + 1))
    seen = (np.cumsum(sizes) > hidden) & (hidden < 0.8 * rows)
    if not seen.any():
        return residual, residual / LEAST_TAIL
    edge, share = bin_edges(residual)[seen.argmax()], hidden[seen.argmax()] / rows
    shape = _tail_shape(np.cumsum(sizes)[seen.argmax() :] / rows)
    factor = max(max(np.log(CUT_ROWS / rows) / np.log(share), 1) ** shape, LEAST_TAIL)
    return float(edge * factor), float(-edge / special.ndtri(share / 2))


def _tail_shape(shares: np.ndarray) -> float:
    """The k for which a residual grows as (−log share)ᵏ, from the shares beyond edges that shrink by √2.

    It is 1 for an exponential tail, and 2 or 3 for costs and lengths of stay.
    """
    # The nearest edge is noisy, but a farther one would count the short side of a skewed outcome too.
    wider = np.flatnonzero((shares > 1.2 * shares[0]) & (shares < 0.5))
    if not len(wider):
        return 1.0
    shape = wider[0] * np.log(2) / 2 / np.log(np.log(shares[0]) / np.log(shares[wider[0]]))
    return float(np.clip(shape, 1, HEAVIEST_TAIL))
