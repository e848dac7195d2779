"""A site's sums for a private fit. One row adds a vector of length 1 at most, whatever the message."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.privacy.budget import Charge
from fedkeel.privacy.noise import Bounded, Private
from fedkeel.problems.row_losses import RowLoss
from fedkeel.tables.design import Design
from fedkeel.tables.files import RequestError
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.private.bounds import Bounds
from fedkeel.tables.private.rows import BoundedRows, covered
from fedkeel.tables.site.matrix import standardised
from fedkeel.tables.site.source import Source

FAMILIES = ("gaussian", "binomial", "poisson")
RESIDUAL_SHARE = 0.1
"""Of a row's squared length, for the sums that tell how large the residuals are."""
RANGE_BINS = 24
BINS = 24
"""Each holds the residuals that are √2 smaller than those of the one before."""
LEAST_VARIANCE = 0.1
"""Added to a row's variance in the unit of its residual, since a count is 1 however rare it is."""


class ModelRows(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    offset: np.ndarray


class Survey(NamedTuple):
    """The public ranges that the first exchange needs."""

    low: float
    high: float
    """Of the outcome."""
    offset: float
    """The largest."""
    measures: np.ndarray
    """The columns with more than two values."""
    lows: np.ndarray
    highs: np.ndarray


class Step(NamedTuple):
    """What the analyst sends for one Newton step."""

    params: np.ndarray
    metric: np.ndarray
    """The columns are multiplied by it, so that their Hessian is near the identity."""
    low: float
    high: float
    """Of the outcome."""
    gradient: float
    hessian: float
    """The lengths of a row's gradient and Hessian that count as 1."""
    residual: float | None
    """The most that a standardised residual counts for. None where the outcome's range is enough."""


class StepSums(NamedTuple):
    gradient: np.ndarray
    hessian: np.ndarray
    squares: np.ndarray
    """Of the standardised residuals, and what they would be with a dispersion of 1."""
    sizes: np.ndarray
    """The rows in each bin of those residuals."""


def row_wise(design: Design) -> Design:
    """The design with nothing that looks at other rows. A site does not take that on trust."""
    if design.family.name not in FAMILIES:
        raise RequestError(
            f"the privacy accounting covers {', '.join(FAMILIES)} models, and not {design.family.name}"
        )
    for factor in design.factors:
        if syntax.scaled_in(factor.code) or (factor.basis and Basis(factor.basis).order):
            raise RequestError(
                f"{factor.name} takes its scale from the rows, which a private fit cannot; write the numbers "
                "out, as in I((age - 60) / 10), or use poly(…, raw=True)"
            )
    extras = {f.name: f.default for f in dataclasses.fields(design) if f.default is not dataclasses.MISSING}
    extras |= {"centres": design.centres, "scales": design.scales, "time_code": None, "strata_factors": ()}
    return dataclasses.replace(design, study=covered(design.study), pooled=(), sparse=False, **extras)


@np.errstate(all="ignore")
def model_rows(design: Design, rows: BoundedRows) -> ModelRows:
    X, arrays = standardised(design, rows), design.responses(rows)
    offset = np.zeros(len(rows)) if arrays.offset is None else arrays.offset
    used = rows.usable() & np.isfinite(X).all(axis=1) & np.isfinite(offset)
    return ModelRows(np.ascontiguousarray(X[used]), arrays.y[used], offset[used])


@dataclass(frozen=True)
class PrivateFit(SourceTask):
    design: str
    bounds: str
    charge: Charge

    def disclosure(self, *message: object) -> Private:
        return Private(self.charge)

    def _rows(self, source: Source) -> tuple[RowLoss, ModelRows]:
        design, node = row_wise(Design.from_json(self.design)), source.node

        def read() -> ModelRows:
            return model_rows(design, BoundedRows.of_node(node, design.study, Bounds.from_json(self.bounds)))

        rows = node.cached("private", (self.design, self.bounds), read, most=1)
        return design.family.row_loss, ModelRows(
            *(each[: None if source.answers_for_node else 0] for each in rows)
        )

    def client_size(self, source: Source, survey: Survey) -> Bounded:
        return Bounded(survey_sums(self._rows(source)[1], survey))

    def client_step(self, source: Source, step: Step) -> Bounded:
        return Bounded(step_sums(*self._rows(source), step))


@np.errstate(all="ignore")
def survey_sums(rows: ModelRows, survey: Survey) -> np.ndarray:
    """Half of a row's length goes to its count, outcome and exposure, and half to the histograms."""
    place = (rows.y - survey.low) / (survey.high - survey.low)
    values = np.ones(len(rows.y)), 2 * place - 1, np.exp(rows.offset - survey.offset)
    places = (rows.X[:, survey.measures] - survey.lows) / (survey.highs - survey.lows)
    bins = np.clip(np.nan_to_num(places * RANGE_BINS), 0, RANGE_BINS - 1).astype(int)
    counts = [np.bincount(each, minlength=RANGE_BINS) / np.sqrt(2 * bins.shape[1]) for each in bins.T]
    return np.concatenate([np.clip(np.nan_to_num(values), -1, 1).sum(axis=1) / np.sqrt(6), *counts])


def surveyed(sums: np.ndarray, survey: Survey) -> tuple[np.ndarray, np.ndarray]:
    """The three totals, and a histogram for each measure."""
    return sums[:3] * np.sqrt(6), sums[3:].reshape(-1, RANGE_BINS) * np.sqrt(2 * len(survey.measures))


@np.errstate(all="ignore")
def step_sums(loss: RowLoss, rows: ModelRows, step: Step) -> np.ndarray:
    """Each row has one weight for its gradient and its Hessian, from its columns and never its outcome.

    So the weighted score still has mean zero at the true model, and the Hessian is its derivative.
    """
    # Unlike BLAS, einsum rounds a row's products alike wherever the row stands.
    predictor = np.einsum("ij,j->i", rows.X, step.params) + rows.offset
    white = np.einsum("ij,kj->ik", rows.X, np.ascontiguousarray(step.metric.T))
    mean, variance = loss.mean(predictor), loss.curvature(predictor, rows.y)
    residual = np.clip(rows.y, step.low, step.high) - mean
    unit = np.sqrt(variance + LEAST_VARIANCE)
    reach = np.maximum(abs(mean - step.low), abs(step.high - mean))
    reach = reach if step.residual is None else np.minimum(reach, step.residual * unit)
    part = np.clip(np.nan_to_num(residual / reach), -1, 1)

    first, second = (
        white * (reach / step.gradient)[:, None],
        white * np.sqrt(variance / step.hessian)[:, None],
    )
    length = np.sqrt(np.einsum("ij,ij->i", first, first) + np.einsum("ij,ij->i", second, second) ** 2)
    first[~np.isfinite(length)] = second[~np.isfinite(length)] = 0
    weight = np.nan_to_num(1 / np.maximum(length, 1))
    sums = np.concatenate([(weight * part) @ first, _packed((second.T * weight) @ second)])
    if step.residual is None:
        return sums
    size = np.nan_to_num(abs(residual) / unit / step.residual)
    squares = np.clip(np.nan_to_num([size**2, variance / unit**2]), 0, 1).sum(axis=1) / 2
    bins = np.clip(np.nan_to_num(-2 * np.log2(size / 4)), 0, BINS - 1).astype(int)
    spread = np.concatenate([squares, np.bincount(bins, minlength=BINS) / np.sqrt(2)])
    return np.concatenate([sums * np.sqrt(1 - RESIDUAL_SHARE), spread * np.sqrt(RESIDUAL_SHARE)])


def unpacked(sums: np.ndarray, step: Step) -> StepSums:
    """The result of `step_sums` in the units of the model."""
    size = len(step.params)
    gradient, packed, squares, sizes = np.split(sums, np.cumsum([size, size * (size + 1) // 2, 2]))
    scale = 1 if step.residual is None else (1 - RESIDUAL_SHARE) ** -0.5
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = packed
    hessian = (upper + upper.T) / np.where(np.eye(size), 2, np.sqrt(2))
    spread = RESIDUAL_SHARE**-0.5
    if step.residual is not None:
        squares = squares * [step.residual**2, 1] * 2 * spread
    return StepSums(
        gradient * step.gradient * scale, hessian * step.hessian * scale, squares, sizes * np.sqrt(2) * spread
    )


def bin_edges(residual: float) -> np.ndarray:
    """The upper end of each bin. The first also holds all that are larger."""
    return 4 * residual * 2 ** (-np.arange(BINS) / 2)


def _packed(matrix: np.ndarray) -> np.ndarray:
    """The upper triangle, with the length of the whole symmetric matrix."""
    return (matrix * np.where(np.eye(len(matrix)), 1, np.sqrt(2)))[np.triu_indices(len(matrix))]
