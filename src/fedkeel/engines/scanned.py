"""Many rounds in one compiled call, for problems so small that Python's overhead would dominate."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.engines.compiled import CompiledEngine
from fedkeel.engines.compiler import compiled
from fedkeel.engines.engine import Engine
from fedkeel.engines.evaluation import Evaluation, summary
from fedkeel.engines.group import NOBODY
from fedkeel.engines.rounds import SERVER_NOT_FINITE, RoundBlock, Rounds
from fedkeel.engines.store import Store
from fedkeel.engines.traced import Federated, Record, Whole, whole_evaluation, whole_round
from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.ledger import Ledger
from fedkeel.methods.base import Method
from fedkeel.problems.draws import check_traceable
from fedkeel.vector import Array, Key, Scalar, Vector, on_host

MOST_ROUNDS = 256
MOST_VALUES = 2**20  # of the models that one call returns
WORK_PER_CALL = 2e8  # multiply-adds: short enough for the progress bar and Ctrl-C


def can_scan(engine: Engine, any_size: bool = False) -> bool:
    if not isinstance(engine, CompiledEngine) or engine.sampled or engine.method.adaptive:
        return False
    if not engine.method.scannable:
        return False
    # A schedule is the user's Python: a trace would call it once, and keep what it read for later runs.
    if (work := engine.method.local_work) and work.scheduled:
        return False
    small = not engine.schedule.threaded and engine.schedule.work < WORK_PER_CALL
    return (small or any_size) and not engine.call_each


class ScannedRounds(Rounds):
    engine: CompiledEngine

    def __init__(self, engine: CompiledEngine, state: Any) -> None:
        super().__init__(engine, state)
        engine.commit()
        self.federated = Federated(Store.of(engine.problem), jax.device_put(engine.all_groups))
        self.whole = Whole(
            jax.tree.map(np.asarray, state), [engine.memory.get(g.indices) for g in engine.all_groups]
        )
        self.capacity = min(MOST_ROUNDS, max(MOST_VALUES // state.model.size, 1))

    def advance(self, done: int, most: int) -> RoundBlock:
        engine = self.engine
        self._from = self.whole, done, engine.ledger
        # Stretches grow, so that a run that stops early wastes at most as much as it used.
        most = min(most, self.capacity, max(done, 32), max(int(WORK_PER_CALL / engine.schedule.work), 1))
        taken, models, records = self._run(most)
        costs = np.tile(records.traffic, (taken, 1))
        costs[:, 1], costs[:, 2] = records.gradients[:taken], records.hessians[:taken]
        ledgers = [Ledger(*totals) for totals in (engine.ledger + costs.cumsum(axis=0)).tolist()]
        failing_site, failure = records.failing_site[taken - 1], None
        if failing_site != NOBODY or not np.isfinite(models[taken - 1]).all():
            failure = (
                SERVER_NOT_FINITE
                if failing_site == NOBODY
                else str(NonFiniteReply(engine.problem.names[failing_site]))
            )
            taken -= 1
            self._run(taken)
        self._ledgers, engine.ledger = ledgers, ledgers[-1]
        columns = [records.observed[name].tolist() for name in records.columns]
        observed = [
            {name: column[i] for name, column in zip(records.columns, columns, strict=True)}
            for i in range(taken)
        ]
        return RoundBlock(models[:taken], observed, ledgers[:taken], failure)

    def _run(self, count: int) -> tuple[int, np.ndarray, Record]:
        (whole, done, _), engine = self._from, self.engine
        call = compiled(scan, engine.schedule.tuning, "capacity")
        outputs = call(self.federated, engine.method, whole, engine.seed_key, done, count, self.capacity)
        taken, self.whole, models, records = on_host(outputs)
        self.state = self.whole.state
        return int(taken), models, records

    def rewind(self, kept: int) -> None:
        self._run(kept)
        self.engine.ledger = self._ledgers[kept - 1] if kept else self._from[2]

    def evaluate(self, evaluation: Evaluation, models: np.ndarray) -> list[tuple[float, float]]:
        engine, padded = self.engine, np.zeros((self.capacity, models.shape[1]), models.dtype)
        padded[: len(models)] = models
        federated = self.federated._replace(groups=engine.look_groups)
        call = compiled(_evaluate, engine.schedule.tuning)
        seen = call(federated, evaluation, engine.seed_key, self.state.model, padded, len(models))
        return np.asarray(seen)[: len(models)].tolist()

    def snapshot(self) -> Any:
        for group, memory in zip(self.engine.all_groups, self.whole.memory, strict=True):
            self.engine.memory.put(group.indices[group.present], memory)
        return super().snapshot()


def scan(
    federated: Federated, method: Method, whole: Whole, seed_key: Key, done: Scalar, count: Any, capacity: int
) -> tuple[Any, Whole, Any, Record]:
    """Up to `count` rounds, ending after one that is not finite."""

    @jax.jit  # so that asking for its shapes does not trace it twice
    def one(whole: Whole, taken: Scalar) -> tuple[Whole, tuple[Any, Record]]:
        whole, record = whole_round(federated, method, whole, seed_key, done + taken + 1)
        return whole, (whole.state.model.flat(), record)

    def body(carry: Any) -> Any:
        taken, _, whole, lines = carry
        whole, line = one(whole, taken)
        sound = (line[1].failing_site == NOBODY) & jnp.isfinite(line[0]).all()
        return taken + 1, sound, whole, jax.tree.map(lambda all_, new: all_.at[taken].set(new), lines, line)

    zero = jnp.int32(0)
    if not method.built_in:
        check_traceable(
            lambda: whole_round(federated, method, whole, seed_key, done + 1), type(method.unwrapped).__name__
        )
    lines = jax.tree.map(lambda v: jnp.zeros((capacity, *v.shape), v.dtype), one.eval_shape(whole, zero)[1])
    taken, _, whole, lines = jax.lax.while_loop(
        lambda c: (c[0] < count) & c[1], body, (zero, True, whole, lines)
    )
    models, records = lines
    return taken, whole, models, records


def _evaluate(
    federated: Federated, evaluation: Evaluation, seed_key: Key, template: Vector, models: Array, count: Any
) -> Any:
    def at(number: Scalar, seen: Any) -> Any:
        pooled = whole_evaluation(federated, evaluation.client, seed_key, template.like(models[number]))
        return seen.at[number].set(jnp.asarray(summary(pooled), seen.dtype))

    return jax.lax.fori_loop(0, count, at, jnp.zeros((len(models), 2), jnp.promote_types(models.dtype, "f4")))
