"""Which columns have random effects, and how the parameters give their covariance.

The effects are Λu for a standard normal u and a lower triangular Λ. Its entries are free, signs included, so
a variance of zero is an ordinary minimum and needs no constraint.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedkeel.errors import InputError
from fedkeel.tables.design import Design
from fedkeel.tables.formula.random import INTERCEPT

MOST_EFFECTS = 8
FIRST_SD = 0.5
"""On standardised columns."""


class Layout(NamedTuple):
    names: list[str]
    columns: np.ndarray
    """Of the design, or −1 for the intercept."""
    centres: np.ndarray
    scales: np.ndarray
    mixing: np.ndarray
    """Takes the user's columns to those of Λ, which are scaled, and centred where that changes no model."""
    places: tuple[np.ndarray, ...]
    """The row and the column in Λ of each parameter."""

    @classmethod
    def of(cls, design: Design) -> Layout:
        assert design.random is not None
        terms = np.array(design.terms_of_columns)
        found = [
            (number, column)
            for number, block in enumerate(design.random.blocks)
            for term in block
            for column in ([-1] if term == INTERCEPT else np.flatnonzero(terms == term))
        ]
        if not 0 < len(found) <= MOST_EFFECTS:
            raise InputError(
                f"a group may have 1 to {MOST_EFFECTS} random effects, and here it has {len(found)}"
            )
        blocks, columns = np.array(found).T
        unknown = np.ones(len(terms))  # in a draft
        centres = np.append(design.centres or 0 * unknown, 1)[columns]
        scales = np.append(design.scales or unknown, 0)[columns]
        mixing = np.diag(1 / np.hypot(centres, scales))
        for intercept in np.flatnonzero(columns < 0):
            for slope in np.flatnonzero((blocks == blocks[intercept]) & (columns >= 0)):
                mixing[[slope, intercept], slope] = np.array([1, -centres[slope]]) / scales[slope]
        names = [(*design.columns, INTERCEPT)[column] for column in columns]
        return cls(names, columns, centres, scales, mixing, np.nonzero(np.tril(blocks[:, None] == blocks)))

    @property
    def size(self) -> int:
        return len(self.places[0])

    @property
    def start(self) -> np.ndarray:
        return FIRST_SD * np.equal(*self.places)

    def plain(self, standardised: np.ndarray) -> np.ndarray:
        """The columns with random effects, on the user's scale, from all the design's."""
        return standardised[:, self.columns] * self.scales + self.centres

    def factor(self, params: np.ndarray) -> np.ndarray:
        """Λ, from parameters that end with its entries."""
        factor = np.zeros((len(self.names),) * 2)
        factor[self.places] = params[-self.size :]
        return factor

    def derivatives(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of ΛΛᵀ, in each parameter and in each pair."""
        units = np.array(list(map(self.factor, np.eye(self.size))))
        first, second = units @ self.factor(params).T, np.einsum("aij,bkj->abik", units, units)
        return first + first.swapaxes(-1, -2), second + second.swapaxes(-1, -2)
