"""What a mixed model adds to a design's sums: products of each group's own sums, ZᵀWX."""

import numpy as np

from fedkeel.tables.design import Design
from fedkeel.tables.random_effects import Layout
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


def by_size(design: Design, rows: Rows, counted: np.ndarray) -> np.ndarray:
    """Two lines: the counted rows that are alone in their group, and those that are not.

    A group weighs in the sums by its size, so those at a few variances can be solved for each size's own.
    """
    if design.random is None:
        return np.zeros((2, len(rows)), bool)
    codes = group_codes(design.random, rows)
    alone = np.bincount(codes, counted)[codes] == 1
    return np.array([alone, ~alone]) & counted


def too_few(design: Design, counts: np.ndarray, min_cell: int) -> tuple[int, str] | None:
    """The line of `by_size` whose pooled count would show its rows, and why."""
    name = design.random and design.random.name
    if 0 < counts[0] < min_cell:  # the sums and products of two rows are those rows
        return 0, f"too few groups of {name} have a single patient to hide each other; leave those groups out"
    if 0 < counts[1] < min_cell:  # a pair's sum and its difference would give both its rows
        return 1, f"{name} joins so few rows into groups that they would show; leave out its random effects"
    return None
