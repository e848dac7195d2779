"""The one way by which a figure leaves a site: admit the request, compute, and release the reply."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fedkeel.deploy.protocol import Call, Envelope, Run, Withheld, Work
from fedkeel.deploy.site.log import asked, shown
from fedkeel.deploy.site.private import private_round
from fedkeel.deploy.site.runs import Runs
from fedkeel.engines.federation import Recipe, SourceTask
from fedkeel.engines.private import PrivateRows
from fedkeel.exchange import wire
from fedkeel.exchange.reduce import gather, not_summed
from fedkeel.privacy.budget import Budget
from fedkeel.privacy.guard import Guard
from fedkeel.privacy.limits import Declined, Refusal
from fedkeel.privacy.noise import Private, noised
from fedkeel.privacy.pool import Pooling, SecurePool
from fedkeel.privacy.shares import Flaw


class Computed(NamedTuple):
    reply: Any
    masked: bool = False
    """False where the guard has let it be read apart from other sites' replies."""
    flaw: Flaw | None = None


@dataclass
class Answering:
    """One request at one site. `entry` collects the lines for the site's log."""

    request: Envelope
    call: Call
    sources: Mapping[str, Any]
    runs: Runs
    guard: Guard
    budget: Budget
    entry: dict[str, str]
    model: Any = None
    """What gives the reply's vectors their structure."""
    stepped: bool = False
    """Whether the analyst may choose the steps of its arrays. Those round each site's part alone and sum
    their sizes, which neither a table's guard nor shared noise covers."""

    def messages(self) -> Pooling[None]:
        """Each message for the analyst, of which the last holds the reply."""
        call, pool = self.call, self.guard.pool
        reply, masked, flaw = yield from (self._of_sources() if call.run is None else self._of_run(call.run))
        call = self.call = call._replace(work=None)  # it holds a model, and this may wait for long
        if call.dry or (call.only not in (None, pool.name) and not masked):
            reply, masked, flaw = None, False, None
        if masked and isinstance(pool, SecurePool) and pool.secure:
            self.entry["added to the secure sum"] = f"noise, as {flaw.value}" if flaw else shown(reply)
            yield from pool.release(reply, flaw, call.steps if self.stepped else None)
        else:
            reply = Withheld(flaw.value, _unknown(reply)) if flaw else reply
            self.entry["sent"] = shown(reply)
            yield reply

    def _of_sources(self) -> Pooling[Computed]:
        work: Work = wire.decode(self.call.work)
        self.entry |= asked(work.task, work.client, work.message)
        task, client, guard = work.task, work.function, self.guard
        if not isinstance(task, SourceTask):
            raise Declined("the request does not declare what it reveals")
        disclosure = task.disclosure(*work.message)
        if isinstance(disclosure, Private):
            self._spend(disclosure)
        else:
            self._require_exact_allowed(task.names_only)
            yield from guard.admit(disclosure)
        reply = gather((client(source, *work.message), 1) for source in self.sources.values())
        if isinstance(disclosure, Private):
            return Computed(noised(reply, disclosure.charge, len(guard.pool.hospitals)), True)
        if task.names_only:
            return Computed(reply)
        if apart := bool(not_summed(reply)):
            yield from guard.admit(disclosure, apart=True)
        flaw = yield from guard.flaw(disclosure, None, apart)
        if apart:
            return Computed(reply, flaw=flaw)
        counts = any(isinstance(leaf, Counter) for leaf in jax.tree.leaves(reply))
        if not counts and type(task).released is SourceTask.released:
            return Computed(reply, True, flaw)
        if flaw:
            return Computed(None, flaw=flaw)
        self.entry["added to a sum that only the sites read"] = shown(reply)
        total = yield from guard.pool.total(reply)
        while (parts := [task.further(source, total) for source in self.sources.values()])[0] is not None:
            total = yield from guard.pool.total(gather((part, 1) for part in parts))
        released = yield from guard.screened(disclosure, task.released(total, guard.pool.limits.min_cell))
        return Computed(released if guard.pool.speaks else None)

    def _of_run(self, run: Run) -> Pooling[Computed]:
        self.entry["model"] = shown(run.recipe)
        if isinstance(run.recipe, PrivateRows):
            work: Work = wire.decode(self.call.work)
            self.entry |= asked(work.task, work.client, work.message)
            sites = len(self.guard.pool.hospitals)
            return Computed(private_round(self.sources, work.message, sites, self._spend), True)
        if not isinstance(run.recipe, Recipe):
            raise Declined("the request names no recipe for a problem")
        self._require_exact_allowed()
        disclosure, guard = run.recipe.disclosure(), self.guard
        yield from guard.admit(disclosure)
        self.model, self.stepped = self.runs.start(run.recipe, guard), disclosure is None
        work = wire.decode(self.call.work, self.model)
        self.entry |= asked(work.task, work.client, work.message, run.recipe)
        partial, apart, models = self.runs.serve(self.request, run, work, guard)
        if apart:
            yield from guard.admit(disclosure, apart=True)
        flaw = yield from guard.flaw(disclosure, models, apart)
        if not guard.pool.secure or not_summed(partial.total):
            return Computed(partial, flaw=flaw)
        if partial.failing_site is not None:
            flaw = Flaw.NOT_FINITE
        buffers = partial.buffers and partial.buffers.averaged()
        return Computed(partial._replace(failing_site=None, buffers=buffers, flaw=None), True, flaw)

    def _spend(self, private: Private) -> None:
        if not private.charge.sound or private.charge.mechanism.rate != private.rate:
            raise Refusal("the request's privacy charge is malformed")
        self.budget.spend(private.charge, self.call.dry)
        self.entry["privacy budget left"] = str(self.budget.left)

    def _require_exact_allowed(self, names_only: bool = False) -> None:
        if self.budget.private_only and not names_only:
            raise Refusal(f"it answers private requests only, with {self.budget.left} left; add --epsilon")


def _unknown(reply: Any) -> Any:
    """A reply of the same form that holds nothing."""
    return jax.tree.map(lambda leaf: np.full(np.shape(leaf), np.nan)[()], reply)
