"""What a mixed model adds to a design's sums: products of each group's own sums, ZᵀWX."""

import numpy as np

from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.design import Design
from fedkeel.tables.mixed.layout import Layout
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.groups import group_codes

ROUNDING = 1e-9


def _by_group(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros((codes.max(initial=-1) + 1, *values.shape[1:]))
    np.add.at(sums, codes, values)
    return sums


def within_groups(
    design: Design, rows: Rows, predictors: np.ndarray, weights: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """What is left of some columns once each group has fitted its own effects to them.

    With the columns themselves, these span the groups' own sums as far as the products can tell those apart.
    """
    assert design.random is not None
    codes, layout = group_codes(design.random, rows), Layout.of(design)
    z = np.column_stack([predictors, np.ones(len(rows))])[:, layout.columns]
    squares = _by_group(codes, z[:, :, None] * z[:, None] * weights[:, None, None])
    lengths = np.sqrt(np.maximum(np.einsum("gii->gi", squares), 1e-300))
    outer = lengths[:, :, None] * lengths[:, None]
    inverses = np.linalg.pinv(squares / outer, 1e-13, hermitian=True) / outer
    duals = np.einsum("nij,nj->ni", inverses[codes], z) * weights[:, None]
    left = values.copy()
    for column, dual in zip(z.T, duals.T, strict=True):
        left -= column[:, None] * _by_group(codes, dual[:, None] * values)[codes]
    return np.where(np.abs(left) > ROUNDING * np.abs(values).max(axis=0, initial=0), left, 0)


def check_groups(pool: Pool, design: Design, rows: Rows, counted: np.ndarray) -> Pooling[None]:
    """Where all other groups are single rows, a pair's sum and its difference would give both its rows."""
    if design.random is None or pool.limits.min_cell <= 1:
        return
    sizes = np.bincount(group_codes(design.random, rows)[counted])
    if 0 < (yield from pool.total(int(sizes[sizes > 1].sum()))) < pool.limits.min_cell:
        raise Refusal(
            f"{design.random.name} joins so few rows into groups that they would show; "
            "leave out its random effects"
        )
