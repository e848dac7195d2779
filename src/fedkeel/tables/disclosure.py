"""What a task declares that its reply reveals of a table. The site's guard judges it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from fedkeel.engines.federation import Recipe
from fedkeel.tables.design import Design
from fedkeel.tables.site.source import Source, TableStore
from fedkeel.tables.study import Study

WITHIN = " within "
"""Joins two names, for one column's sums over the other's levels. Each pair is judged by itself."""


class Summaries(Protocol):
    """Figures of single columns within groups of rows, as in a baseline table or a survival curve."""

    def summed_over(self, store: TableStore, released: Any) -> Mapping[str, np.ndarray]:
        """For each column, the sets of rows of which `released` has a figure: table's rows × sets.

        A row's entry is true, or its weight.

        Every site gives the same names and the same number of sets, also one that has no such rows.
        """

    def without(self, released: Any, columns: Collection[str]) -> Any:
        """`released` with no figure of these columns, each of which would expose someone."""


@dataclass(frozen=True)
class Disclosure:
    study: Study
    """With nothing else, the reply holds only counts, which the task's `released` has made safe."""
    design: Design | None = None
    """The reply holds sums over the rows used, of the design's columns, the outcome and their products."""
    recipe: Recipe | None = None
    models: tuple[np.ndarray, ...] = ()
    """The parameters of `recipe` at which those sums are taken."""
    summaries: Summaries | None = None
    apart: Literal["some", "all"] | None = None
    """Its hospitals' own figures: of all, or of those for which `source.stands_alone` holds."""
    clustered: bool = False
    """It sums the squares of each hospital's own sums."""
    batch: int = 0
    """The rows of the batches that a run will draw, for a dry run to judge."""
    others: tuple["Disclosure", ...] = ()
    """Further designs on which it sums."""
    seen_as: Callable[[Source], Source] | None = None
    """The site as the sums see it, where one imputation has filled it in."""
    drawn: tuple[str, Callable[[TableStore], Mapping[str, np.ndarray]]] | None = None
    """A name for some imputations, and the sets of incomplete rows by which their sums differ."""
    predictions: tuple[str, Callable[[TableStore], np.ndarray]] | None = None
    """A name for a saved model, and the columns over which its scores sum the outcome."""
    shows_rows: str = ""
    """Why the reply amounts to single rows, if it does."""
