"""What a run returns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from fedkeel.exchange.ledger import Ledger
from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["converged", "budget", "diverged"]


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """A finished run. Models are pytrees of NumPy arrays, shaped like the problem's parameters."""

    params: Any
    """The last server model; after a divergence, the last finite one."""
    average: Any
    """The mean of the server models after each round."""
    iterates: list[Any] | None
    """With `keep_iterates`, one server model per row of `history`."""
    status: Status
    message: str
    ledger: Ledger
    """The whole bill, with a round that failed."""
    rows: list[dict[str, Any]]
    buffers: Any
    state: Any
    """The method's last server state."""
    problem: Problem
    method: Method
    engine: str
    resumed_from: int = 0

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row per round, after row 0 for the start. The ledger's columns are running totals."""
        import pandas as pd

        frame = pd.DataFrame(self.rows)
        first = ["round", "loss", "average_loss"]
        middle = [name for name in frame if name not in first and name not in Ledger._fields]
        return frame.reindex(columns=[*first, *middle, *Ledger._fields])

    @property
    def rounds(self) -> int:
        return len(self.rows) - 1

    @cached_property
    def module(self) -> Any:
        """A trained copy of the user's PyTorch module."""
        return self.problem.trained(self.params, self.buffers)

    def __repr__(self) -> str:
        return f"<Result of {self.method.label}: {self.status}. {self.message}>"
