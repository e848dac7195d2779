"""`fk.glm`: generalised linear models on dense or sparse rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fedkeel.errors import InputError
from fedkeel.problems.arrays import private
from fedkeel.problems.linear import Linear, checked_rows
from fedkeel.problems.multinomial import CROSS_ENTROPY, Softmax
from fedkeel.problems.problem import Problem, named
from fedkeel.problems.row_losses import LOG_LINEAR, LOGISTIC, SQUARED
from fedkeel.values import check_choice, check_number

LOSSES = {loss.name: loss for loss in (SQUARED, LOGISTIC, LOG_LINEAR, CROSS_ENTROPY)}


def glm(
    clients: Sequence[Any] | Mapping[Any, Any],
    family: str = "binomial",
    l2: float = 0.0,
    weights: Sequence[Any] | Mapping[Any, Any] | None = None,
) -> Problem:
    """The mean loss of a linear model over all rows, plus (l2/2)‖w‖². No intercept is added.

    Args:
        clients: a list, or a name → value dict, of `(X, y)`; X is dense or SciPy sparse.
        family: "binomial", "gaussian", "poisson" or "multinomial". A multinomial y holds class numbers
            from 0, the reference; the model is class 1's coefficients, then class 2's, and so on.
        weights: one number per client; by default, its rows.
    """
    check_choice("family", family, LOSSES)
    check_number("l2", l2, zero=True)
    loss, (names, pairs) = LOSSES[family], named(clients)
    rows = private([checked_rows(name, pair, loss) for name, pair in zip(names, pairs, strict=True)])
    columns = rows[0].design.shape[1]
    for name, client in zip(names, rows, strict=True):
        if client.design.shape[1] != columns:
            raise InputError(
                f"client {name} has {client.design.shape[1]} columns, but {names[0]} has {columns}"
            )
    if is_sparse := any(sparse.issparse(client.design) for client in rows):
        rows = [client._replace(design=sparse.csr_array(client.design, dtype=float)) for client in rows]
    kind, blocks = Linear, 1
    if loss is CROSS_ENTROPY:
        kind, blocks = Softmax, max(int(max(client.outcome.max() for client in rows)), 1)
    objective = kind(loss, l2 or 0, is_sparse)
    return Problem(objective, dict(zip(names, rows, strict=True)), np.zeros(blocks * columns), weights)
