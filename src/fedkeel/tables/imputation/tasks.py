"""What the analyst can ask of the sites: to impute, and then for sums over the completed tables."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np

from fedkeel.engines.federation import SourceTask
from fedkeel.exchange.reduce import TOTAL, gather, reductions
from fedkeel.exchange.task import task_and_name
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files import RequestError
from fedkeel.tables.imputation.chain import Chain
from fedkeel.tables.imputation.drawn import drawn_sets
from fedkeel.tables.site.altered import Altered
from fedkeel.tables.site.columns import Column
from fedkeel.tables.site.source import Source, TableStore
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import Study

MOST_IMPUTATIONS = 100
"""The mean of more would come too close to a function of the incomplete rows alone."""
MOST_CELLS = 20_000_000
"""Of all the completed designs together, up to which a site keeps them between exchanges."""


class Parts(NamedTuple):
    sums: Annotated[Any, TOTAL]


def _once(source: Source, compute: Any) -> Parts:
    """A table's first site answers for all of them, and the others add zeros."""
    blank: list[Parts] = source.node.cached("blank reply", None, list)
    if not source.answers_for_node:
        return blank[0]
    reply = Parts(compute())
    blank[:] = [jax.tree.map(lambda leaf: leaf * 0, reply)]
    return reply


@dataclass(frozen=True)
class Impute(SourceTask):
    """Its sums are read by the sites alone, so the analyst learns nothing from it, not even its models."""

    designs: tuple[str, ...]
    imputations: int
    seed: int
    """On files. A real site draws from its own secret."""

    def disclosure(self) -> Disclosure:
        first, *rest = (Disclosure(design.study, design) for design in map(Design.from_json, self.designs))
        return replace(first, others=tuple(rest))

    def _held(self, node: TableStore) -> list[Chain]:
        return node.cached("chain", (tuple(self.designs), self.imputations, self.seed), list)

    def chain(self, node: TableStore) -> Chain:
        if not (held := self._held(node)) or not held[0].finished:
            raise RequestError("it has lost its imputed values, as by a restart; run the analysis again")
        return held[0]

    def _begun(self, node: TableStore) -> Chain:
        designs = list(map(Design.from_json, self.designs))
        if not 0 < self.imputations <= MOST_IMPUTATIONS or len({d.study.imputed for d in designs}) > 1:
            raise RequestError(f"it makes at most {MOST_IMPUTATIONS} imputations, of one study's columns")
        if node.guarded and node.secret is None:
            raise RequestError("it has no secret from which to draw imputed values")
        secret = node.secret or repr((self.seed, node.name)).encode()
        chain = Chain(node, designs, self.imputations, secret, "".join(self.designs).encode())
        self._held(node)[:] = [chain]
        return chain

    def client(self, source: Source) -> Parts:
        return _once(source, lambda: self._begun(source.node).sums())

    def further(self, source: Source, total: Parts) -> Parts | None:
        [chain] = self._held(source.node)
        if source.answers_for_node:
            chain.advance(total.sums)
        return None if chain.finished else _once(source, chain.sums)

    def released(self, total: Parts, min_cell: int) -> Parts:
        return Parts(0)

    def completed(self, source: Source, imputation: int) -> Source:
        """The site as one imputation has filled it in."""
        node, chain = source.node, self.chain(source.node)
        # They lie with the arrays, which go when the guard withholds other rows.
        nodes: dict[int, TableStore] = node.cached("arrays", chain, dict)
        if imputation not in nodes:
            if chain.X.size * self.imputations > MOST_CELLS:
                nodes.clear()
            nodes[imputation] = CompletedStore(node, chain.completed(imputation))
        return replace(source, node=nodes[imputation])

    def drawn(self, node: TableStore) -> dict[str, np.ndarray]:
        return drawn_sets(self.chain(node), list(map(Design.from_json, self.designs)))


class CompletedStore(TableStore):
    """Whatever is not its own, such as the guard's decisions, is that of the node behind it."""

    def __init__(self, node: TableStore, columns: Mapping[str, Column]) -> None:
        self._node, self._columns, self._cache = node, columns, {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def table(self, study: Study) -> Table:
        return self.cached("table", study.json, lambda: Altered(self._node.table(study), self._columns))


class Call(NamedTuple):
    imputation: int
    task: SourceTask
    client: str
    message: tuple[Any, ...]


@dataclass(frozen=True)
class OnCompleted(SourceTask):
    """Ordinary requests for sums, each on one imputation."""

    impute: Impute

    def disclosure(self, calls: list[Call]) -> Disclosure:
        gaps, declared = Design.from_json(self.impute.designs[0]).study.imputed, []
        for call in calls:
            task, _ = task_and_name(getattr(call.task, call.client))
            own = task.disclosure(*call.message) if isinstance(task, SourceTask) else None
            if not (
                isinstance(own, Disclosure) and own.design and own.study.imputed == gaps and not own.drawn
            ):
                raise RequestError("imputed values serve only the model for which they were drawn")
            if type(call.task).released is not SourceTask.released or own.design.weighting:
                raise RequestError("a real site cannot judge this request on imputed values")
            seen_as = functools.partial(self.impute.completed, imputation=call.imputation)
            declared += [replace(each, seen_as=seen_as, others=()) for each in (own, *own.others)]
        whole = self.impute.disclosure()
        return replace(whole, others=(*whole.others, *declared), drawn=(repr(self.impute), self.impute.drawn))

    def client(self, source: Source, calls: list[Call]) -> Parts:
        def total(call: Call) -> Any:
            node = self.impute.completed(source, call.imputation).node
            sites, client = (
                node.sources(Design.from_json(self.impute.designs[0]).study),
                getattr(call.task, call.client),
            )
            reply = gather((client(site, *call.message), 1) for site in sites.values())
            if set(reductions(reply.__class__)) != {TOTAL} or any(
                isinstance(v, Counter) for v in jax.tree.leaves(reply)
            ):
                raise RequestError("only plain sums are taken over imputed values")
            return reply

        return _once(source, lambda: list(map(total, calls)))
