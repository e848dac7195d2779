"""Generalised linear models on dense or sparse rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fedkeel.errors import InputError
from fedkeel.problems.arrays import numeric
from fedkeel.problems.families import FAMILIES
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem, named
from fedkeel.values import check_choice, check_number
from fedkeel.vector import Vector, namespace


class Rows(NamedTuple):
    """One client's rows."""

    design: Any
    outcome: Any
    offset: Any = None
    weight: Any = None
    """Each row's weight, scaled so that the client's mean is 1."""


@dataclass(frozen=True)
class Linear(Objective):
    """The mean loss of a family plus ½ Σ l2_j w_j², where `l2` is a number or one per coefficient."""

    family: str
    l2: float | np.ndarray = 0
    is_sparse: bool = False

    @property
    def rational(self) -> bool:  # type: ignore[override]
        return self.family == "gaussian" and not self.is_sparse

    def engine(self, problem: Any) -> str:
        return "eager" if self.is_sparse else "compiled"  # SciPy's products beat XLA's scatters

    def _predictor(self, x: Vector, rows: Rows) -> Any:
        predictor = rows.design @ x.tree
        return predictor if rows.offset is None else predictor + rows.offset

    def _weighted(self, values: Any, rows: Rows, weights: Any) -> Any:
        values = values / len(values) if weights is None else values * weights
        return values if rows.weight is None else values * rows.weight

    def _ridge(self, weights: Any) -> Any:
        return self.l2 if weights is None else self.l2 * weights.sum()

    def loss(self, x: Vector, batch: Rows, weights: Any) -> Any:
        losses = FAMILIES[self.family].loss(self._predictor(x, batch), batch.outcome)
        return self._weighted(losses, batch, weights).sum() + (self._ridge(weights) * x.tree**2).sum() / 2

    def gradient(self, x: Vector, batch: Rows, weights: Any) -> Vector:
        residuals = FAMILIES[self.family].mean(self._predictor(x, batch)) - batch.outcome
        return Vector.of(
            self._weighted(residuals, batch, weights) @ batch.design + self._ridge(weights) * x.tree
        )

    def _curvatures(self, x: Vector, batch: Rows, weights: Any) -> Any:
        return self._weighted(FAMILIES[self.family].variance(self._predictor(x, batch)), batch, weights)

    def hessian_product(self, x: Vector, direction: Vector, batch: Rows, weights: Any) -> Vector:
        along = self._curvatures(x, batch, weights) * (batch.design @ direction.tree)
        return Vector.of(along @ batch.design + self._ridge(weights) * direction.tree)

    def hessian(self, x: Vector, batch: Rows, weights: Any) -> Any:
        return self._gram(batch.design, self._curvatures(x, batch, weights), self._ridge(weights))

    def _gram(self, design: Any, curvatures: Any, ridge: Any) -> Any:
        gram = design.T @ (design * curvatures[:, None])
        gram = gram.toarray() if self.is_sparse else gram
        return gram + ridge * namespace(gram).eye(len(gram), dtype=gram.dtype)

    def curvature_bounds(self, data: Rows) -> tuple[Any, Any] | None:
        if (limits := FAMILIES[self.family].variance_range) is None:
            return None
        shares = self._weighted(np.ones(len(data.outcome)), data, None)
        low, high = (self._gram(data.design, limit * shares, self.l2).astype(float) for limit in limits)
        return low, high


def glm(
    clients: Sequence[Any] | Mapping[Any, Any],
    family: str = "binomial",
    l2: float = 0.0,
    weights: Sequence[Any] | Mapping[Any, Any] | None = None,
) -> Problem:
    """The mean loss of a linear model over all rows, plus (l2/2)‖w‖². No intercept is added.

    Args:
        clients: a list, or a name → value dict, of `(X, y)`; X is dense or SciPy sparse.
        family: "binomial", "gaussian" or "poisson".
        weights: one number per client; by default, its rows.
    """
    check_choice("family", family, FAMILIES)
    check_number("l2", l2, zero=True)
    names, pairs = named(clients)
    rows = [_rows(name, pair, family) for name, pair in zip(names, pairs, strict=True)]
    columns = rows[0].design.shape[1]
    for name, client in zip(names, rows, strict=True):
        if client.design.shape[1] != columns:
            raise InputError(
                f"client {name} has {client.design.shape[1]} columns, but {names[0]} has {columns}"
            )
    if is_sparse := any(sparse.issparse(client.design) for client in rows):
        rows = [client._replace(design=sparse.csr_array(client.design, dtype=float)) for client in rows]
    objective = Linear(family, l2 or 0, is_sparse)
    return Problem(objective, dict(zip(names, rows, strict=True)), np.zeros(columns), weights)


def _rows(name: str, pair: Any, family: str) -> Rows:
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
    if not (allowed := FAMILIES[family].allows(outcome)).all():
        row = allowed.argmin()
        raise InputError(
            f"y of client {name} is {outcome[row]} in row {row}; a {family} outcome is {FAMILIES[family].outcomes}"
        )
    return Rows(design, outcome.astype(int) if outcome.dtype == bool else outcome)
