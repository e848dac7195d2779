"""A table's rows in the order of their groups, in batches that fit the processor's cache."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.random_effects import Layout
from fedkeel.tables.site.groups import group_codes
from fedkeel.tables.site.source import Source

BATCH = 4096
"""Rows. A larger group is a batch of its own."""


@dataclass(frozen=True, eq=False)
class Groups:
    """Some whole groups. Values of rows lie along the last axis, and values of groups along the first."""

    X: np.ndarray
    Z: np.ndarray
    """A line for each random effect."""
    y: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    starts: np.ndarray
    firsts: np.ndarray
    """The place of each group's first row among the table's rows used."""

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.y))

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.add.reduceat(values, self.starts, axis=-1), -1, 0)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each group's values at each of its rows."""
        return np.repeat(np.moveaxis(values, 0, -1), self.sizes, axis=-1)

    def crossed(self, lines: np.ndarray) -> np.ndarray:
        """Groups × lines × columns: the sums of each line of values times X."""
        count, rows = lines.shape
        ends = np.append((rows * np.arange(count)[:, None] + self.starts).ravel(), lines.size)
        matrix = sparse.csr_array(
            (lines.ravel(), np.tile(np.arange(rows), count), ends), (len(ends) - 1, rows)
        )
        return (matrix @ self.X).reshape(count, len(self), self.X.shape[1]).swapaxes(0, 1)

    def squares(self, weight: np.ndarray) -> np.ndarray:
        """Each group's ZᵀWZ."""
        return self.sums(self.Z[:, None] * (self.Z * weight))


def batches(recipe: TableRecipe, source: Source) -> list[Groups]:
    """Those of all the sites in the source's table, less rows of no weight."""
    return source.node.cached("arrays", recipe, lambda: _batches(recipe, source))


def _batches(recipe: TableRecipe, source: Source) -> list[Groups]:
    design, layout = recipe.design, Layout.of(recipe.design)
    assert design.random is not None
    sites = list(source.node.sources(design.study).values())
    arrays, parts = list(map(design.arrays, sites)), list(map(recipe.rows, sites))
    sizes = [len(each.y) for each in arrays]
    places = np.flatnonzero(np.repeat([len(part.outcome) > 0 for part in parts], sizes))  # if not held out

    def joined(field: str, default: float) -> np.ndarray:
        columns = [getattr(part, field) for part in parts]
        return np.full(len(places), default) if columns[0] is None else np.concatenate(columns)

    X, y, offset, weight = map(joined, ("design", "outcome", "offset", "weight"), (0.0, 0.0, 0.0, 1.0))
    Z = np.concatenate([layout.plain(each.X) for each in arrays])[places] @ layout.mixing
    codes = group_codes(design.random, design.used_rows(source.node))[places]
    order = np.flatnonzero(weight > 0)
    order = order[np.argsort(codes[order], kind="stable")]
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    cuts = [*np.flatnonzero(np.diff(starts // BATCH, prepend=-1)), len(starts)]
    bounds, found = np.append(starts, len(order)), []
    for first, last in itertools.pairwise(cuts):
        at, own = order[bounds[first] : bounds[last]], starts[first:last] - starts[first]
        columns = np.ascontiguousarray(X[at]), np.ascontiguousarray(Z[at].T)
        found.append(Groups(*columns, y[at], offset[at], weight[at], own, places[at[own]]))
    return found
