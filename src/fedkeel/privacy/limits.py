"""What a site's operator allows, and the ways in which a site says no."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fedkeel.errors import InputError


class Declined(Exception):
    """A site cannot answer, for a cause that it is safe to send."""


class Refusal(Exception):
    """A request breaks the sites' limits. A reason names terms and limits, never a value or a count."""

    def __init__(self, *reasons: str) -> None:
        super().__init__("; ".join(reasons))
        self.reasons = reasons


MIN_CELL, MIN_ROWS_PER_PARAMETER = 3, 3.0


class Limits(NamedTuple):
    min_cell: int = MIN_CELL
    """The fewest people in a cell that is not empty, and in a batch. At 1, single people may be shown."""
    min_rows_per_parameter: float = MIN_ROWS_PER_PARAMETER
    own_figures: bool = False
    """Whether its figures may be shown apart from other sites', where the analyst asks for them by name."""

    def checked(self) -> "Limits":
        for name in ("min_cell", "min_rows_per_parameter"):
            if not 0 <= (limit := getattr(self, name)) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be a number of at least 0, not {limit}")
        return self

    @classmethod
    def strictest(cls, limits: Iterable["Limits"]) -> "Limits":
        cells, rows, allowed = zip(*limits, strict=True)
        return cls(max(cells), max(rows), all(allowed))

    def check_rows(self, rows: int, parameters: int, subject: str) -> None:
        if 0 < rows < self.min_cell:
            raise Refusal(f"{subject} has fewer than {self.min_cell} rows")
        if 0 < rows < self.min_rows_per_parameter * parameters:
            raise Refusal(
                f"{subject} has fewer than {self.min_rows_per_parameter:g} rows per parameter; "
                "use more rows or fewer terms"
            )
