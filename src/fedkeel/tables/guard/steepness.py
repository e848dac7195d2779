"""Whether a model is so steep that one row carries its gradient or its Hessian."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fedkeel.privacy.leverage import EXPOSED, whitening
from fedkeel.privacy.pool import Flawed, Pool, Pooling
from fedkeel.privacy.shares import Flaw

LONGEST_MOVE = 30.0
"""Of a linear predictor within one exchange. Local steps that go farther have blown up, along a row."""


@np.errstate(all="ignore")
def _weighted(recipe: Any, source: Any, models: Sequence[np.ndarray]) -> tuple[list[np.ndarray], bool]:
    """A hospital's rows under the Hessian's weights at its first and last models, and if it strayed."""
    rows, width = recipe.rows(source), len(recipe.own_columns)
    families = [recipe.design.family.given(models[end][recipe.of_family]) for end in (0, -1)]
    models = [recipe.completed(model, rows) for model in models]
    predictors = [
        rows.design @ model[: recipe.blocks * width].reshape(recipe.blocks, width).T for model in models
    ]
    strayed = not all((np.abs(each - predictors[0]) < LONGEST_MOVE).all() for each in predictors[1:])
    design: Any = np.zeros((rows.design.shape[0], 0)) if recipe.wide else rows.design
    design = np.column_stack(
        [np.ones(design.shape[0]), design.toarray() if sparse.issparse(design) else design]
    )
    offset = 0 if getattr(rows, "offset", None) is None else rows.offset[:, None]
    weights = (families[end].row_weights(predictors[end] + offset, rows) for end in (0, -1))
    return [design * np.sqrt(each)[:, None] for each in weights], strayed


def steepness(
    pool: Pool,
    recipe: Any,
    sources: Mapping[str, Any],
    models: Mapping[str, Sequence[np.ndarray]],
    apart: Collection[str],
) -> Pooling[Flaw | None]:
    """The test is leverage again, under those weights. The hospitals `apart` must also pass it alone."""
    parts = {name: _weighted(recipe, sources[name], each) for name, each in models.items() if len(each)}
    steep = any(strayed for _, strayed in parts.values())
    if recipe.design.family.least_squares:  # whose weights no model changes
        return Flaw.STEEP if steep else None
    steep |= any(_dwells(matrix) for name in parts.keys() & apart for matrix in parts[name][0])
    nothing = np.zeros((0, 1 if recipe.wide else 1 + len(recipe.own_columns)))
    matrices = [np.vstack([nothing, *(pair[end] for pair, _ in parts.values())]) for end in (0, 1)]
    if pool.secure and not pool.jointly:
        # More rows only lower a leverage, so a site that passes alone spares everyone a trip.
        return Flaw.STEEP if steep else Flaw.UNSURE if any(map(_dwells, matrices)) else None
    try:
        grams = yield from pool.total(list(map(_gram, matrices)))
    except Flawed:
        return Flaw.STEEP
    return Flaw.STEEP if steep or any(map(_dwells, matrices, grams)) else None


@np.errstate(all="ignore")
def _gram(matrix: np.ndarray) -> np.ndarray:
    return matrix.T @ matrix


def _dwells(matrix: np.ndarray, gram: np.ndarray | None = None) -> bool:
    """Whether one of these rows carries the sums whose cross-products are `gram`, by default their own."""
    if not len(matrix):
        return False
    gram = _gram(matrix) if gram is None else gram
    if not (np.isfinite(gram).all() and gram[0, 0] > 0):
        return True
    white = matrix @ whitening(gram, gram.diagonal())
    return bool((np.einsum("ij,ij->i", white, white) > EXPOSED).any())
