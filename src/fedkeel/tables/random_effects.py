"""Which columns have random effects, and how the parameters give their covariance.

The effects are Λu for a standard normal u and a symmetric Λ. Its entries are free, signs included, so a
variance of zero is an ordinary minimum and needs no constraint. A triangular Λ would have a flat, curved
valley wherever the first variance is small.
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
    units: np.ndarray
    """The derivative of Λ in each parameter."""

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
        units = np.eye(len(names) ** 2)[np.tril(blocks[:, None] == blocks).ravel()].reshape(-1, *mixing.shape)
        return cls(names, columns, centres, scales, mixing, np.maximum(units, units.swapaxes(1, 2)))

    @property
    def size(self) -> int:
        return len(self.units)

    @property
    def start(self) -> np.ndarray:
        return self.root(FIRST_SD**2 * np.eye(len(self.names)))

    def plain(self, standardised: np.ndarray) -> np.ndarray:
        """The columns with random effects, on the user's scale, from all the design's."""
        plain, slopes = np.ones((len(standardised), len(self.columns))), self.columns >= 0
        plain[:, slopes] = standardised[:, self.columns[slopes]] * self.scales[slopes] + self.centres[slopes]
        return plain

    def factor(self, params: np.ndarray) -> np.ndarray:
        """Λ, from parameters that end with its entries."""
        return np.tensordot(params[-self.size :], self.units, 1)

    def root(self, covariance: np.ndarray) -> np.ndarray:
        """The parameters of the Λ that has this square and no negative eigenvalue."""
        values, vectors = np.linalg.eigh(covariance)
        root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
        return np.tensordot(self.units, root) / self.units.sum(axis=(1, 2))

    def derivatives(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of Λ², in each parameter and in each pair."""
        units = self.units
        first, second = units @ self.factor(params).T, np.einsum("aij,bkj->abik", units, units)
        return first + first.swapaxes(-1, -2), second + second.swapaxes(-1, -2)
