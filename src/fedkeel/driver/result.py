"""What a run returns."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from fedkeel import storage
from fedkeel.display import Displayed
from fedkeel.driver.weights import weights_file
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.methods.base import Method, OwnModel
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.privacy.statement import Statement
from fedkeel.problems.problem import Problem
from fedkeel.vector import Tree

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["converged", "budget", "diverged"]


@dataclass(frozen=True, repr=False, eq=False)
class Result(Displayed):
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
    compression: Compressor | None = None
    own_models: Sequence[OwnModel] | None = ()
    """Each client's, where they differ from the server's. None if they have stayed at real sites."""
    privacy: Statement | None = None
    """Of a private run: ε, δ, the unit that is protected and what was taken as public."""

    @property
    def epsilon(self) -> float | None:
        """What a private run has spent."""
        return None if self.privacy is None else self.privacy.epsilon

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
        """A trained copy of the user's PyTorch module. Any `personal` arrays are those of the start."""
        return self.problem.trained(self.params, self.buffers)

    def module_for(self, client: str | int) -> Any:
        """A copy of the module with that client's whole model. A client is a name or a position."""
        return self.problem.trained(*self._model_for(client))

    def params_for(self, client: str | int) -> Tree:
        return self._model_for(client)[0]

    def buffers_for(self, client: str | int) -> Tree:
        return self._model_for(client)[1]

    def save(self, path: str | PathLike[str], client: str | int | None = None) -> None:
        """Write a safetensors file of one client's whole model, or of all that the clients share."""
        params, buffers = (self.params, self.buffers) if client is None else self._model_for(client)
        about = {"method": self.label, "rounds": str(self.rounds), "status": self.status}
        if self.privacy is not None:
            about |= {"privacy": json.dumps(self.privacy._asdict()), "privacy_in_words": str(self.privacy)}
        storage.write(path, weights_file(self.problem, params, buffers, client is None, **about))

    def _model_for(self, client: str | int) -> tuple[Tree, Tree]:
        names = self.problem.names
        if str(client) in names:
            place = names.index(str(client))
        elif isinstance(client, Integral) and 0 <= int(client) < len(names):
            place = int(client)
        else:
            raise InputError(f"there is no client {client!r}; the clients are {', '.join(names):.200}")
        if self.own_models is None:
            raise InputError(f"the model of {names[place]} has stayed at its site, in the folder `models`")
        if not self.own_models:
            return self.params, self.buffers
        return self.own_models[place].params.tree, self.own_models[place].buffers

    @property
    def label(self) -> str:
        return self.method.label + (f" with {self.compression.label}" if self.compression else "")

    def __repr__(self) -> str:
        return f"<Result of {self.label}: {self.status}. {self.message}>"
