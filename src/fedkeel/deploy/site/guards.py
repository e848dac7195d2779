"""What a site declines to answer. A reason names terms and limits, never a value or a count."""

import math
from dataclasses import dataclass
from typing import Any

from fedkeel.errors import InputError


class Declined(Exception):
    """A site cannot answer, for a cause that it is safe to send."""


class Refusal(Exception):
    """A request breaks the site's limits."""

    def __init__(self, *reasons: str) -> None:
        super().__init__("; ".join(reasons))
        self.reasons = reasons


@dataclass(frozen=True)
class Limits:
    min_cell: int = 3
    """The fewest people in a non-empty cell, on the smaller side of a filter, and in a batch."""
    min_rows_per_parameter: float = 3

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if not 0 <= limit < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be a number of at least 0, not {limit}")

    def __call__(self, disclosure: Any) -> None:
        """The guard of a site's table, which sees each request's `Disclosure` before anything is sent."""
        few = f"fewer than {self.min_cell} people"
        small = [
            term for term, cells in disclosure.cells.items() if any(0 < n < self.min_cell for n in cells)
        ]
        reasons = [f"{term} has a cell of {few}" for term in small]
        reasons += [
            f"{expression} singles out {few}"
            for expression, count in disclosure.singled_out.items()
            if 0 < count < self.min_cell and expression not in small
        ]
        reasons += self._too_few_rows(disclosure.rows, disclosure.parameters, "it")
        if reasons:
            raise Refusal(*reasons)

    def check_task(self, task: Any) -> None:
        """A task whose reply amounts to single rows says so in `shows_rows`."""
        if self.min_cell > 1 and (what := getattr(task, "shows_rows", None)):
            raise Refusal(f"{what}, which shows single people; it would have to join with --min-cell 1")

    def check_apart(self, rows: int, parameters: int) -> None:
        """For an answer that shows some of a site's hospitals apart from the others."""
        if reasons := self._too_few_rows(
            rows, parameters, "the request shows its hospitals apart, and a part"
        ):
            raise Refusal(*reasons)

    def check_batch(self, rows: int, parameters: int = 0) -> None:
        """The gradient of one row is that row, scaled. A table's batch is judged as a table of its size."""
        if reasons := self._too_few_rows(rows, parameters, "a batch"):
            raise Refusal(*reasons)

    def _too_few_rows(self, rows: int, parameters: int, subject: str) -> list[str]:
        if 0 < rows < self.min_cell:
            return [f"{subject} has fewer than {self.min_cell} rows"]
        if 0 < rows < self.min_rows_per_parameter * parameters:
            return [f"{subject} has fewer than {self.min_rows_per_parameter:g} rows per parameter"]
        return []
