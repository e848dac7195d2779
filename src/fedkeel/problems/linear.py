"""The objective of a generalised linear model, written once for NumPy, SciPy sparse, fractions and JAX."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from fedkeel.errors import InputError
from fedkeel.problems.arrays import numeric
from fedkeel.problems.gram import gram
from fedkeel.problems.objective import Objective
from fedkeel.problems.row_losses import SQUARED, RowLoss
from fedkeel.vector import Vector, namespace


class LinearRows(NamedTuple):
    """One client's rows."""

    design: Any
    outcome: Any
    offset: Any = None
    weight: Any = None
    """Each row's weight, scaled so that the mean over all clients' rows is 1."""


@dataclass(frozen=True)
class Linear(Objective):
    """The mean loss of a family plus ½ Σ l2_j w_j², where `l2` is a number or one per coefficient."""

    row_loss: RowLoss
    l2: float | np.ndarray = 0
    is_sparse: bool = False

    has_outputs: ClassVar[bool] = True

    @property
    def family(self) -> str:
        return self.row_loss.name

    @property
    def threshold(self) -> float | None:
        return self.row_loss.threshold

    @property
    def rational(self) -> bool:  # type: ignore[override]
        return self.row_loss == SQUARED and not self.is_sparse

    def engine(self, problem: Any) -> str:
        return "eager" if self.is_sparse else "compiled"  # SciPy's products beat XLA's scatters

    def client(self, name: str, given: Any) -> LinearRows:
        rows = checked_rows(name, given, self.row_loss)
        if self.is_sparse:
            return rows._replace(design=sparse.csr_array(rows.design, dtype=float))
        return rows._replace(design=rows.design.toarray()) if sparse.issparse(rows.design) else rows

    def for_scoring(self) -> "Linear":
        return replace(self, l2=0)

    def outputs(self, x: Vector, batch: LinearRows) -> tuple[Any, Any]:
        return self.row_loss.mean(self._predictor(x, batch)), batch.outcome

    def _predictor(self, x: Vector, rows: LinearRows) -> Any:
        predictor = rows.design @ x.tree
        return predictor if rows.offset is None else predictor + rows.offset

    def _losses(self, predictor: Any, rows: LinearRows) -> Any:
        return self.row_loss.loss(predictor, rows.outcome)

    def _slopes(self, predictor: Any, rows: LinearRows) -> Any:
        return self.row_loss.slope(predictor, rows.outcome)

    def _weighted(self, values: Any, rows: LinearRows, weights: Any) -> Any:
        """Per-row values, along the last axis, each times its row's share of the mean."""
        values = values / values.shape[-1] if weights is None else values * weights
        return values if rows.weight is None else values * rows.weight

    def _ridge(self, weights: Any) -> Any:
        return self.l2 if weights is None else self.l2 * weights.sum()

    def _mean_loss(self, predictor: Any, x: Vector, rows: LinearRows, weights: Any) -> Any:
        penalty = (self._ridge(weights) * x.tree**2).sum() / 2
        return self._weighted(self._losses(predictor, rows), rows, weights).sum() + penalty

    def _collect(self, values: Any, along: Vector, rows: LinearRows, weights: Any) -> Vector:
        """The mean of per-row values times their rows, plus the penalty's curvature times `along`."""
        mean = self._weighted(values, rows, weights) @ rows.design
        return Vector.of(mean.reshape(-1) + self._ridge(weights) * along.tree)

    def _ridged(self, matrix: Any, weights: Any) -> Any:
        if isinstance(self.l2, int | float) and self.l2 == 0:
            return matrix
        return matrix + self._ridge(weights) * namespace(matrix).eye(len(matrix), dtype=matrix.dtype)

    def loss(self, x: Vector, batch: LinearRows, weights: Any) -> Any:
        return self._mean_loss(self._predictor(x, batch), x, batch, weights)

    def gradient(self, x: Vector, batch: LinearRows, weights: Any) -> Vector:
        return self._collect(self._slopes(self._predictor(x, batch), batch), x, batch, weights)

    def loss_and_gradient(self, x: Vector, batch: LinearRows, weights: Any) -> tuple[Any, Vector]:
        predictor = self._predictor(x, batch)
        gradient = self._collect(self._slopes(predictor, batch), x, batch, weights)
        return self._mean_loss(predictor, x, batch, weights), gradient

    def _curvatures(self, x: Vector, rows: LinearRows) -> Any:
        return self.row_loss.curvature(self._predictor(x, rows), rows.outcome)

    def hessian_product(self, x: Vector, direction: Vector, batch: LinearRows, weights: Any) -> Vector:
        change = self._curvatures(x, batch) * (batch.design @ direction.tree)
        return self._collect(change, direction, batch, weights)

    def hessian(self, x: Vector, batch: LinearRows, weights: Any) -> Any:
        curvatures = self._weighted(self._curvatures(x, batch), batch, weights)
        return self._ridged(gram(batch.design, curvatures), weights)

    def information(self, x: Vector, batch: LinearRows) -> np.ndarray:
        """The Hessian's mean over outcomes, where a family's standard errors are taken from that."""
        return self.hessian(x, batch, None)

    def score_products(self, x: Vector, batch: LinearRows) -> np.ndarray:
        """Σ s sᵀ over the rows' scores: the middle of a sandwich estimate."""
        return gram(batch.design, self._row_scores(x, batch) ** 2)

    def _row_scores(self, x: Vector, rows: LinearRows) -> Any:
        return self._weighted(self._slopes(self._predictor(x, rows), rows), rows, 1)

    def curvature_bounds(self, data: LinearRows) -> tuple[Any, Any] | None:
        if (limits := self.row_loss.curvature_range) is None:
            return None
        shares = gram(data.design, self._weighted(np.ones(len(data.outcome)), data, None))
        low, high = (self._ridged(limit * shares, None).astype(float) for limit in limits)
        return low, high


def checked_rows(name: str, pair: Any, loss: RowLoss) -> LinearRows:
    """A user's `(X, y)`."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"client {name} must be a pair (X, y)")
    design, outcome = pair[0], numeric(pair[1], f"y of client {name}")
    if not sparse.issparse(design):
        design = numeric(design, f"X of client {name}")
        design = design if design.dtype == object else design.astype(float, copy=False)
    elif not np.isfinite((design := sparse.csr_array(design)).data).all():
        raise InputError(f"X of client {name} has NaN or infinity; every value must be finite")
    if outcome.size == 0:
        raise InputError(f"client {name} has no rows; leave it out")
    if design.ndim != 2 or outcome.shape not in ((design.shape[0],), (design.shape[0], 1)):
        raise InputError(
            f"client {name} has X of shape {design.shape} and y of shape {outcome.shape}; "
            "they must be (rows, columns) and (rows,)"
        )
    outcome = outcome.ravel()
    if not (allowed := loss.allows(outcome)).all():
        row = allowed.argmin()
        raise InputError(
            f"y of client {name} is {outcome[row]} in row {row}; a {loss.name} outcome is {loss.outcomes}"
        )
    return LinearRows(design, outcome.astype(int) if outcome.dtype == bool else outcome)
