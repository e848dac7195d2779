"""Taking rounds one at a time from Python, on any engine."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedkeel.engines.engine import Engine, NobodyReplied
from fedkeel.engines.evaluation import Evaluation, summary
from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.ledger import Ledger, payload_bytes
from fedkeel.exchange.spill import make_room
from fedkeel.vector import as_float, is_finite, on_host

SERVER_NOT_FINITE = "the server's model is no longer finite"


class RoundBlock(NamedTuple):
    """Some finished rounds: after each, the flat model, what was observed and the ledger's totals."""

    models: np.ndarray
    observed: list[dict[str, Any]]
    ledgers: list[Ledger]
    failure: str | None = None
    """Why the round after these did not finish."""


class Rounds:
    def __init__(self, engine: Engine, state: Any) -> None:
        self.engine, self.state = engine, state
        self._before = state, engine.buffers

    def advance(self, done: int, most: int) -> RoundBlock:
        """Take at least one and at most `most` rounds after the first `done`, unless the next one fails."""
        engine = self.engine
        self._before = self.state, engine.buffers
        engine.begin(done + 1)
        try:
            state, observed = engine.method.round(engine, self.state)
        except NonFiniteReply as error:
            return self._failed(str(error))
        except NobodyReplied:
            state, observed = self.state, {}
        if engine.dropout:
            observed = observed | {"replied": len(engine.cohort)}
        state = on_host(state)
        if not engine.problem.simulated:
            make_room(payload_bytes(state.model))
        model = state.model.flat()
        if "model" in getattr(state, "_fields", ()):  # so that the state and the history hold one copy
            state = state._replace(model=state.model.like(model))
        if not is_finite(model):
            return self._failed(SERVER_NOT_FINITE)
        self.state = state
        return RoundBlock(model[None], [observed | engine.observed()], [engine.ledger])

    def _failed(self, failure: str) -> RoundBlock:
        self.rewind(0)
        return RoundBlock(self.state.model.flat()[None][:0], [], [], failure)

    def settle(self) -> None:
        """The last block stands, so the state before it, which holds a model, need not be kept."""
        self._before = self.state, self.engine.buffers

    def rewind(self, kept: int) -> None:
        """Go back to the server's state after only `kept` rounds of the last block."""
        self.state, self.engine.buffers = self._before

    def evaluate(self, evaluation: Evaluation, models: np.ndarray) -> list[tuple[float, float]]:
        """The pooled loss and the gradient's length at each flat model."""
        pooled = (self.engine.evaluate(evaluation.client, self.state.model.like(model)) for model in models)
        return [(as_float(loss), as_float(length)) for loss, length in map(summary, pooled)]

    def snapshot(self) -> Any:
        return self.engine.snapshot()
