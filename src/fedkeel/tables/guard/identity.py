"""Telling which rows of an edited file are which patients of the earlier one."""

from typing import NamedTuple

import numpy as np
import pandas as pd

MOST_COLUMNS = 64
"""As many tell any two patients apart."""


class Patients(NamedTuple):
    """Every row that the file has held. A patient's number is the place here, and is never given again."""

    columns: list[str]
    cells: np.ndarray
    """A hash of each cell, as it last stood."""

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Patients":
        first = frame.iloc[:, :MOST_COLUMNS]
        return cls(list(map(str, first.columns)), np.column_stack([hashed(c) for _, c in first.items()]))

    def updated(self, now: "Patients") -> tuple["Patients", np.ndarray]:
        """The patients with those of the present file, and the number of each of its rows.

        Rows are matched on the columns that have mostly stayed as they were, and then with one cell changed.
        """
        earlier = np.zeros((len(self.cells), len(now.columns)), np.uint64)
        for place, name in enumerate(now.columns):
            before = self.columns.index(name) if name in self.columns else place
            if before < len(self.columns):
                earlier[:, place] = self.cells[:, before]
        stayed = [j for j, cells in enumerate(now.cells.T) if np.isin(cells, earlier[:, j]).mean() >= 0.5]
        numbers, free = np.full(len(now.cells), -1), np.ones(len(earlier), bool)
        for ignored in [None, *stayed]:
            used, new, old = (
                [j for j in stayed if j != ignored],
                np.flatnonzero(numbers < 0),
                np.flatnonzero(free),
            )
            if used and len(new) and len(old):
                found = _keys(earlier[old][:, used]).get_indexer(_keys(now.cells[new][:, used]))
                numbers[new[found >= 0]] = old[found[found >= 0]]
                free[old[found[found >= 0]]] = False
        added = numbers < 0
        numbers[added] = len(earlier) + np.arange(added.sum())
        cells = np.concatenate([earlier, now.cells[added]])
        cells[numbers] = now.cells
        return Patients(now.columns, cells), numbers


def hashed(cells: pd.Series) -> np.ndarray:
    """A number has one hash whether its column is held as whole numbers, decimals or text."""
    codes, values = pd.factorize(
        cells if cells.dtype.kind in "biuf" else cells.astype(str).where(cells.notna())
    )
    numbers = np.asarray(pd.to_numeric(values, errors="coerce"), float)
    hashes = pd.util.hash_array(numbers)
    if (text := np.isnan(numbers)).any():
        hashes[text] = pd.util.hash_array(np.asarray(values[text], object))
    return np.append(hashes, np.uint64(1))[codes]


def _keys(cells: np.ndarray) -> pd.MultiIndex:
    """Rows that are alike are told apart by their order."""
    rows = pd.util.hash_pandas_object(pd.DataFrame(cells), index=False)
    return pd.MultiIndex.from_arrays([rows, rows.groupby(rows).cumcount()])
