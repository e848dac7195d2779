"""Any method with its exchanges compressed: the server's side."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import EACH, MEAN, Reduction, reductions
from fedkeel.exchange.stable_names import saved_as
from fedkeel.exchange.task import ClientFunction, task_and_name
from fedkeel.methods.base import Clients, Method, Observed, OwnModel
from fedkeel.methods.compression import grid
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.methods.compression.release import (
    WHOLE,
    Coded,
    Memory,
    Move,
    Release,
    Released,
    Terms,
    as_sent,
    decoded,
    encoded,
    first_terms,
    first_vector,
    moved,
)
from fedkeel.methods.wrapper import RelayedClients, Wrapped, Wrapper
from fedkeel.vector import Tree, Vector

FROM_EXACT_MEANS = {"disagreement", "movement", "smoothness", "dissimilarity", "eta_L", "K_eta_delta"}
"""Columns of the history that would be wrong if they were worked out from compressed replies."""


@saved_as("compression.Link")
class Link(NamedTuple):
    """What the server knows that every client knows too."""

    terms: dict[str, Terms]
    copies: list[Vector | None]


@dataclass(frozen=True)
class Compressed(Wrapper):
    compressor: Compressor
    sampled: bool = False

    rational: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.compressor, Compressor):
            raise InputError(
                f"compression must be one such as fk.LowRank() or fk.Quantize(), not {self.compressor!r}"
            )
        if self.unwrapped.updates == ():
            raise InputError(
                f"{type(self.unwrapped).__name__} needs exact replies, so it cannot be compressed; "
                "use Auto or a method with local steps"
            )

    @property
    def built_in(self) -> bool:
        return self.method.built_in and self.compressor.built_in

    @property
    def copies(self) -> int:
        """A client that has missed a round would have missed a move."""
        return self.unwrapped.vectors_down if self.compressor.down and not self.sampled else 0

    def resolve(self, *, size: int, sampled: bool) -> Method:
        return replace(self, method=self.method.resolve(size=size, sampled=sampled), sampled=sampled)

    def memory(self, model: Vector) -> Memory:
        zero, inner = self.shared(model).zeros(), self.method.memory(model)
        names = [
            name for name in self.unwrapped.updates or () if self.holding_back(inner, name, zero) is None
        ]
        return Memory(inner, dict.fromkeys(names, zero), [zero] * self.copies)

    def own_model(self, memory: Memory, common: OwnModel) -> OwnModel:
        return self.method.own_model(memory.inner, common)

    def start(self, clients: Clients, model: Vector) -> Wrapped:
        coding = Coding(clients, self, self.shared(model), Link({}, [None] * self.copies))
        state = self.method.start(coding, model)
        return Wrapped(state.model, state, coding.link)

    def round(self, clients: Clients, state: Wrapped) -> tuple[Wrapped, Observed]:
        coding = Coding(clients, self, self.shared(state.model), state.own)
        inner, observed = self.method.round(coding, state.inner)
        observed = {name: value for name, value in observed.items() if name not in FROM_EXACT_MEANS}
        return Wrapped(inner.model, inner, coding.link), observed


class Coding(RelayedClients):
    def __init__(self, clients: Clients, method: Compressed, like: Vector, link: Link) -> None:
        super().__init__(clients)
        self.method, self.compressor, self.like = method, method.compressor, like
        self.link = self._before = link
        self.generator = np.random.default_rng(int(clients.key))

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        release = Release(*task_and_name(client), self.method.method, self.compressor)
        self._before = self.link
        if not isinstance(release.innermost.task, Method):  # a measurement, and no step of the method's
            return self.clients.exchange(release.client_plain, *message)
        while True:
            self._before = self.link
            sent, copies = self._shortened(message)
            reply: Released = self.clients.exchange(release.client, self.link.terms, *sent)
            terms = {
                name: self.link.terms.get(name) or first_terms(self.compressor, self.like, self.method, name)
                for name in (*reply.added, *reply.apart)
            }
            # The first reply holds only the sizes of an update, since no grid has been agreed for it yet.
            sized = {
                name: terms[name]._replace(reach=self._reach(terms[name], coded))
                for name, coded in reply.added.items()
                if coded.code is None
            }
            self.link = Link(self.link.terms | sized, copies)
            if not sized:
                return self._reply(reply, terms, first_vector(message))

    def discard(self) -> None:
        self.link = self._before
        super().discard()

    def _shortened(self, message: tuple[Any, ...]) -> tuple[list[Any], list[Vector | None]]:
        """The message with moves in place of the vectors that clients have copies of, and those after it."""
        sent, copies = list(message), list(self.link.copies)
        places = [place for place, part in enumerate(message) if isinstance(part, Vector)]
        for slot, place in enumerate(places[: len(copies)]):
            vector, copy = message[place], copies[slot]
            if copy is None and vector.square() != 0:
                copies[slot] = vector
                continue
            copy = vector.zeros() if copy is None else copy
            codes = [self.compressor.broadcast(np.asarray(v), self.generator) for v in (vector - copy).leaves]
            sent[place] = Move(as_sent(self.compressor, codes))
            copies[slot] = moved(self.compressor, copy, sent[place])
        return sent, copies

    def _reach(self, terms: Terms, coded: Coded) -> np.ndarray | None:
        bits = self.compressor.bits
        return grid.next_reach(coded.sizes, terms.reach, bits) if coded.sizes and bits else None

    def _reply(self, reply: Released, terms: dict[str, Terms], model: Vector | None) -> Any:
        """The reply as the method's client function made it."""
        kind: Any = type(reply.blank)
        how = dict(zip(kind._fields, reductions(kind), strict=True))
        values: dict[str, Tree] = functools.reduce(operator.or_, reply[1 : 1 + len(WHOLE)])
        for name, coded in (reply.added | reply.apart).items():
            read = self._added if name in reply.added else self._apart
            vector, total = read(coded, terms[name], model, how[name])
            values[name] = vector / reply.share if how[name] is MEAN else vector
            shared = terms[name].shared
            if self.compressor.linear:
                pairs = zip(grid.from_apart(shared), total, strict=True)
                shared = as_sent(
                    self.compressor, [self.compressor.advance(*p, self.generator) for p in pairs]
                )
            self.link = self.link._replace(
                terms=self.link.terms | {name: Terms(shared, self._reach(terms[name], coded))}
            )
        return kind(**values)

    def _decoded(self, code: Tree, coded: Coded, terms: Terms, model: Vector | None) -> Vector:
        vector = decoded(self.compressor, code, grid.from_apart(terms.shared), self.like)
        return vector if model is None or coded.models is None else vector + coded.models * model

    def _added(self, coded: Coded, terms: Terms, model: Vector | None, how: Reduction) -> tuple[Vector, Tree]:
        code = coded.code
        if terms.reach is not None:
            like = encoded(self.compressor, self.like, grid.from_apart(terms.shared))
            code = grid.restored(code, terms.reach, like)
        return self._decoded(code, coded, terms, model), code

    def _apart(self, coded: Coded, terms: Terms, model: Vector | None, how: Reduction) -> tuple[Vector, Tree]:
        """The clients' vectors, stacked or added, and a typical code, which no few clients can decide."""
        count = len(jax.tree.leaves(coded)[0])
        each = [jax.tree.map(operator.itemgetter(place), coded) for place in range(count)]
        codes = [grid.from_apart(own.code) for own in each]
        vectors = (self._decoded(code, own, terms, model) for code, own in zip(codes, each, strict=True))
        if how is not EACH:
            return functools.reduce(operator.add, vectors), None
        typical = jax.tree.map(lambda *arrays: np.median(np.nan_to_num(arrays), axis=0), *codes)
        return jax.tree.map(lambda *arrays: np.stack(arrays), *vectors), typical
