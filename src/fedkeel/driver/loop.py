"""One run from its start, or its checkpoint, to its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fedkeel.driver.checkpoint import Checkpoints
from fedkeel.driver.history import BlockRows, Row, RunningSums, first_row, from_callback, mean, wants_result
from fedkeel.driver.identity import identity
from fedkeel.driver.minimum import check_minimum
from fedkeel.driver.own_models import finished, own_models, scores_at_sites
from fedkeel.driver.progress import progress_bar
from fedkeel.driver.result import Result, Status
from fedkeel.driver.settings import Settings
from fedkeel.driver.stopping import DivergenceMonitor
from fedkeel.engines.engine import Engine
from fedkeel.engines.evaluation import Evaluation
from fedkeel.engines.rounds import RoundBlock, Rounds
from fedkeel.errors import InputError, NonFiniteReply
from fedkeel.exchange.ledger import Ledger
from fedkeel.exchange.spill import make_room
from fedkeel.methods.base import OwnModel
from fedkeel.methods.wrapper import innermost_state
from fedkeel.vector import Vector, as_float, on_host

Ending = tuple[Status, str]
Stepper = Callable[[Any, Any], Rounds]


def _turnout(engine: Engine) -> float:
    """The share of the clients that reply in a round. Under a quorum it is unknown, but not all."""
    share = engine.per_round / engine.count * (1 - engine.dropout)
    return min(share, 1 - 1 / engine.count) if engine.sampled and share == 1 else share


class Loop:
    sums: RunningSums

    def __init__(
        self,
        engine: Engine,
        stepper: Stepper,
        start: Vector,
        settings: Settings,
        begins_alike: Callable[[dict[str, Any]], bool] = lambda saved: False,
    ) -> None:
        self.engine, self.start, self.settings = engine, start, settings
        self.monitor = DivergenceMonitor(
            engine.problem, engine.method, start, _turnout(engine), self._blind_loss
        )
        self.evaluation = Evaluation(with_gradient=settings.tol is not None)
        self.ending: Ending | None = None
        self.checkpoints, saved = None, None
        if settings.checkpoint is not None:
            run = identity(engine, start, settings)
            self.checkpoints = Checkpoints(settings.checkpoint, settings.checkpoint_every, run, start)
            saved = self.checkpoints.load(begins_alike)
        if saved is None:
            self._begin(stepper)
        else:
            self._resume(stepper, saved)
        if not engine.problem.simulated:  # beside a network's time, a disk's is nothing
            self.sums = self.sums.spilled()
        self.resumed_from = self.done

    @property
    def done(self) -> int:
        return len(self.rows) - 1

    def _blind_loss(self) -> float:
        return as_float(self.engine.evaluate(Evaluation().client, self.engine.problem.start).loss)

    def _begin(self, stepper: Stepper) -> None:
        flat = self.start.flat()
        self.rows, self.sums = [first_row()], RunningSums.at(flat)
        self.iterates = [flat] if self.settings.keep_iterates else []
        try:
            self.rounds = stepper(self.engine, on_host(self.engine.method.start(self.engine, self.start)))
        except NonFiniteReply as error:
            raise InputError(f"{error} at the start; check the loss, the rows and the start") from None
        if self.settings.eval_every:
            # Row 0 is the user's model, whatever the method's start has done to the running statistics.
            buffers, self.engine.buffers = self.engine.buffers, self.engine.problem.buffers
            self._evaluate(self.rows, flat[None], None)
            self._score(self.rows[0], flat)
            self.engine.buffers = buffers
        self.monitor.alarm(self.rows[0])

    def _resume(self, stepper: Stepper, saved: dict[str, Any]) -> None:
        if saved["round"] > self.settings.rounds:
            raise InputError(
                f"the checkpoint in {self.settings.checkpoint} is at round {saved['round']}, "
                f"past rounds={self.settings.rounds}; ask for at least that many, or give another folder"
            )
        engine = self.engine
        engine.restore(saved["clients"])
        engine.ledger = Ledger(**saved["ledger"])
        engine.buffers = jax.tree.unflatten(jax.tree.structure(engine.buffers), saved["buffers"])
        self.rounds = stepper(engine, saved["state"])
        self.rows, self.sums, self.iterates = saved["rows"], RunningSums(**saved["trail"]), saved["iterates"]
        self.monitor.alarm(self.rows[0])
        for row in self.rows[1:]:
            self.ending = self._verdict(row)

    def _save(self, checkpoints: Checkpoints) -> None:
        content = {
            "round": self.done,
            "state": self.rounds.state,
            "clients": self.rounds.snapshot(),
            "buffers": jax.tree.leaves(self.engine.buffers),
            "ledger": self.engine.ledger._asdict(),
            "rows": self.rows,
            "trail": self.sums._asdict(),
            "iterates": self.iterates,
        }
        if checkpoints.save(content):
            self.engine.saved()

    @property
    def running(self) -> bool:
        return self.ending is None and self.done < self.settings.rounds

    def advance(self) -> None:
        """Take one block of rounds."""
        settings, checkpoints = self.settings, self.checkpoints
        most = 1 if settings.callback else settings.rounds - self.done
        most = checkpoints.rounds_to_next(self.done, most) if checkpoints else most
        self._record(self.rounds.advance(self.done, most))
        sound = self.ending is None or self.ending[0] != "diverged"
        if checkpoints and sound and (not self.running or checkpoints.due(self.done)):
            self._save(checkpoints)

    def finish(self) -> Result:
        settings = self.settings
        with progress_bar(
            type(self.engine.method.unwrapped).__name__, settings.rounds, settings.progress
        ) as show:
            while self.running:
                self.advance()
                show(self.rows[-1])
        return self._result()

    def _record(self, block: RoundBlock) -> None:
        """Add a block's rounds to the history, up to the one that ends the run."""
        settings, before = self.settings, self.done
        if not self.engine.problem.simulated:
            make_room(block.models.nbytes)
        if block.observed:
            entries = BlockRows(self.sums, before, block)
            due = [i for i, row in enumerate(entries.rows) if settings.evaluates(row["round"])]
            if due:
                models = entries.models if len(due) == len(entries.rows) else entries.models[due]
                self._evaluate([entries.rows[i] for i in due], models, entries.averages(due))
            if settings.tol is not None and (rest := sorted(set(range(len(entries.rows))) - set(due))):
                self._evaluate([entries.rows[i] for i in rest], entries.models[rest], None)
            for row, model in zip(entries.rows, entries.models, strict=True):
                self._add(row, model)
                if self.ending is not None:
                    break
            if kept := self.done - before:
                self.sums = entries.sums(kept - 1)
            if kept < len(entries.rows):
                self.rounds.rewind(kept)
            self.rounds.settle()
        if self.ending is None and block.failure is not None:
            self._blow_up(block.failure)

    def _add(self, row: Row, model: np.ndarray) -> None:
        if not (math.isfinite(row.get("loss", 0)) or self.engine.method.robust):
            self._blow_up(f"the loss is not finite{self._at_which_site(model)}")
            return
        self.rows.append(row)
        if self.settings.keep_iterates:
            self.iterates.append(model.copy())
        if self.settings.evaluates(row["round"]):
            self._score(row, model)
        if self.settings.callback is not None:
            callback = self.settings.callback
            more = {"result": self._so_far(model, self.sums.total + model)} if wants_result(callback) else {}
            extra = callback(dict(row), self.start.like(model.copy()).tree, **more)
            row.update(from_callback(extra, row))
        self.ending = self._verdict(row)

    def _at_which_site(self, model: np.ndarray) -> str:
        site = self.engine.failing_site(Evaluation().client, self.start.like(model))
        return "" if site is None else f" at site {site}"

    def _blow_up(self, cause: str) -> None:
        self.ending = (
            "diverged",
            f"Diverged in round {self.done + 1}: {cause}. The model of round {self.done} is kept.",
        )

    def _verdict(self, row: Row) -> Ending | None:
        tol, number = self.settings.tol, row["round"]
        if tol is not None and row.get("gradient_norm", math.inf) <= tol:
            return "converged", f"The pooled gradient's length fell to {tol:g} in round {number}."
        if row.get("converged") and self.engine.problem.objective.noisy:
            noise = "the loss is random, and its noise hides any further gain"
            return "budget", f"Stopped after round {number}: {noise}. fk.Auto() can go on through noise."
        if row.get("converged"):
            return "converged", f"The method could improve no further after round {number}."
        if self.settings.rest and row.get("replied", number) and self._rests(row["move"], self.settings.rest):
            return "budget", f"The model came to rest in round {number}."
        if self.settings.stop_early and (cause := self.monitor.alarm(row)):
            return "diverged", f"Diverged in round {number}: {cause}."
        return None

    def _rests(self, move: float, share: float) -> bool:
        """A method that holds back a model which it does not trust has not come to rest."""
        first = next((row["move"] for row in self.rows[1:] if row["move"]), 0)
        return move < share * first and not (move == 0 and self.engine.method.adaptive)

    def _evaluate(self, rows: list[Row], models: np.ndarray, averages: np.ndarray | None) -> None:
        for row, (loss, length) in zip(rows, self.rounds.evaluate(self.evaluation, models), strict=True):
            row.update(
                {"loss": loss, "gradient_norm": length} if self.evaluation.with_gradient else {"loss": loss}
            )
        if averages is not None:
            for row, (loss, _) in zip(rows, self.rounds.evaluate(Evaluation(), averages), strict=True):
                row["average_loss"] = loss

    def _score(self, row: Row, model: np.ndarray) -> None:
        engine, scores = self.engine, self.settings.scores
        if scores is not None:
            common = self._common(model)
            row.update(scores(*common, *([own_models(engine, common)] if engine.method.personal else [])))
        row.update(scores_at_sites(engine, self.start.like(model)))

    def _common(self, model: np.ndarray) -> OwnModel:
        """The server's model. It holds no buffer that stays with the clients, so those are the start's."""
        pair = self.engine.buffers, self.engine.problem.buffers
        buffers = jax.tree.map(lambda now, first: now if np.size(now) else first, *pair)
        return OwnModel(self.start.like(model.copy()), buffers)

    def _verified(self, model: Vector, message: str) -> Ending:
        """How a run ends whose method can improve no further."""
        engine, before = self.engine, self.engine.evaluations
        cause = check_minimum(engine, self.start, model)
        message = f"Stopped after round {self.done}: {cause}." if cause else message
        if not engine.problem.simulated and (looks := engine.evaluations - before):
            message += f" Checking the end took {looks} of the exchanges."
        return "budget" if cause else "converged", message

    def _result(self) -> Result:
        last, start = self.sums.last, self.start
        if not self.settings.evaluates(self.done):  # the last round always has its scores
            if self.settings.eval_every:
                self._evaluate(self.rows[-1:], last[None], mean(self.sums.total, self.done, last)[None])
            self._score(self.rows[-1], last)
        status, message = self.ending or ("budget", f"Used all {self.done} rounds.")
        if status == "converged" and self.rows[-1].get("converged") and self.settings.verify:
            status, message = self._verified(start.like(last), message)
        result = replace(self._so_far(last, self.sums.total), status=status, message=message)
        return result if status == "diverged" else finished(result, self.engine, self.settings)

    def _so_far(self, last: np.ndarray, total: np.ndarray) -> Result:
        engine, start, common = self.engine, self.start, self._common(last)
        average = mean(total, self.done, last)
        own: Sequence[OwnModel] | None = ()
        if engine.method.personal:
            own = own_models(engine, common) if engine.problem.simulated else None
        return Result(
            params=common.params.tree,
            average=start.like(average).tree,
            iterates=[start.like(model).tree for model in self.iterates]
            if self.settings.keep_iterates
            else None,
            status="budget",
            message=f"Used {self.done} rounds so far.",
            ledger=self.engine.ledger,
            rows=[{name: value for name, value in row.items() if name != "converged"} for row in self.rows],
            buffers=common.buffers,
            state=innermost_state(self.rounds.state),
            problem=self.engine.problem,
            method=self.engine.method.unwrapped,
            engine=self.engine.name,
            resumed_from=self.resumed_from,
            compression=self.settings.compression,
            own_models=own,
        )
