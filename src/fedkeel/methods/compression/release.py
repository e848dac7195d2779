"""A client's side of a compressed exchange, with error feedback (Seide et al., 2014).

It sends the code of u + e, where u is its update, and keeps e ← u + e − what the code stands for.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import EACH, MAX, MEAN, MIN, SUM, TOTAL, Reduction, by_field, reductions
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.base import Method
from fedkeel.methods.compression import grid
from fedkeel.methods.compression.compressors import Compressor
from fedkeel.methods.site import Site
from fedkeel.methods.wrapper import Relay
from fedkeel.vector import Array, Scalar, Tree, Vector, is_traced, namespace, where


@saved_as("compression.Memory")
class Memory(NamedTuple):
    inner: Tree
    errors: dict[str, Vector]
    copies: list[Vector]
    """Of the vectors that the server sends in each round, to which it then sends only the moves."""


@saved_as("compression.Terms")
class Terms(NamedTuple):
    """What the server and the clients agree on for one update."""

    shared: list[Tree]
    """The compressor's own, for each array of the model, as it is sent."""
    reach: Array | None = None


class Move(NamedTuple):
    """Stands in a message for the vector that is this far from the client's copy."""

    codes: list[Tree]


class Coded(NamedTuple):
    code: Tree = None
    sizes: list[Array] | None = None
    models: Scalar = None
    """How many times the model that the client was sent has been taken off."""


class Released(NamedTuple):
    """A method's reply: the fields that travel as they are, by their reduction, and the codes of the rest."""

    blank: Annotated[Any, TOTAL]
    mean: Annotated[dict[str, Tree], MEAN]
    sum: Annotated[dict[str, Tree], SUM]
    total: Annotated[dict[str, Tree], TOTAL]
    max: Annotated[dict[str, Tree], MAX]
    min: Annotated[dict[str, Tree], MIN]
    each: Annotated[dict[str, Tree], EACH]
    added: Annotated[dict[str, Coded], TOTAL]
    apart: Annotated[dict[str, Coded], EACH]
    share: Annotated[Scalar, SUM]


WHOLE = (MEAN, SUM, TOTAL, MAX, MIN, EACH)  # in the order of those fields


def first_terms(compressor: Compressor, model: Vector, method: Method, update: str) -> Terms:
    if rough := method.unwrapped.rough_update:
        compressor = compressor.divided()[update == rough]
    return Terms(as_sent(compressor, [compressor.start(leaf.shape) for leaf in model.leaves]))


def as_sent(compressor: Compressor, code: Tree) -> Tree:
    """What the server sends in place of a code."""
    return grid.apart(code, compressor.bits and grid.DOWN_BITS)


def encoded(compressor: Compressor, vector: Vector, shared: list[Tree]) -> list[Tree]:
    pairs = zip(vector.leaves, shared, strict=True)
    return [compressor.encode(leaf, own) if leaf.size else None for leaf, own in pairs]


def decoded(compressor: Compressor, codes: list[Tree], shared: list[Tree], like: Vector) -> Vector:
    def one(leaf: Array, code: Tree, own: Tree) -> Array:
        array = compressor.decode(code, own, leaf.shape) if leaf.size else leaf
        if array.shape != leaf.shape:
            raise InputError(f"{compressor.label} decoded an array of shape {leaf.shape} as {array.shape}")
        return array.astype(leaf.dtype)

    return Vector(map(one, like.leaves, codes, shared), like.structure)


def moved(compressor: Compressor, copy: Vector, move: Move) -> Vector:
    def one(leaf: Array, code: Tree) -> Array:
        return (leaf + compressor.received(code, leaf.shape)).astype(leaf.dtype)

    return Vector(map(one, copy.leaves, grid.from_apart(move.codes)), copy.structure)


def first_vector(message: tuple[Any, ...]) -> Vector | None:
    return next((part for part in message if isinstance(part, Vector)), None)


@dataclass(frozen=True)
class Release(Relay):
    method: Method
    compressor: Compressor

    @property
    def built_in(self) -> bool:
        return self.task.built_in and self.compressor.built_in

    def client_plain(self, site: Site, memory: Memory, *message: Any) -> tuple[Any, Memory]:
        reply, inner = self.inner(site, memory.inner, *message)
        return reply, memory._replace(inner=inner)

    def client(
        self, site: Site, memory: Memory, terms: dict[str, Terms], *sent: Any
    ) -> tuple[Released, Memory]:
        message, copies = self._received(sent, memory.copies)
        reply, inner = self.inner(site, memory.inner, *message)
        kind: Any = type(reply)
        declared, errors = self.method.unwrapped.updates, dict(memory.errors)
        whole: dict[Reduction, Any] = {how: {} for how in WHOLE}
        added: dict[str, Coded] = {}
        apart: dict[str, Coded] = {}
        for name, how, value in zip(reply._fields, reductions(kind), reply, strict=True):
            listed = declared is None or name in declared
            if not (listed and isinstance(value, Vector) and value.size) or how in (MAX, MIN):
                whole[how][name] = value
                continue
            weight, models = site.weight if how in (MEAN, SUM) else 1.0, None
            if declared is None:
                value, models = self._as_change(name, value, first_vector(message))
            value = value + errors[name] if name in errors else value
            adds = self.compressor.linear and how is not EACH
            agreed = terms.get(name) or first_terms(self.compressor, value, self.method, name)
            coded, understood = self._coded(value * weight, agreed, adds)
            (added if adds else apart)[name] = coded._replace(
                models=None if models is None else models * weight
            )
            unsent = value - understood / where(weight > 0, weight, 1.0)
            if (kept := self.method.holding_back(inner, name, unsent)) is None:
                errors[name] = unsent
            else:
                inner = kept
        released = Released._make([by_field(lambda *_: None, reply), *whole.values(), added, apart, 1.0])
        if any(coded.code is None for coded in added.values()):  # only sizes went, and the server asks again
            site.new_buffers = None
            return released, memory._replace(copies=copies)
        return released, Memory(inner, errors, copies)

    def _as_change(self, name: str, value: Vector, model: Vector | None) -> tuple[Vector, Scalar]:
        """A vector that nobody has listed may be a whole model, of which only the change can be coded."""
        if is_traced(value):
            raise InputError(
                f"to be compressed on the compiled engine, {type(self.method.unwrapped).__name__} must list "
                f'the changes in its replies, as in updates = ("{name}",)'
            )
        if model is None or not (value - model).square() < value.square():
            return value, 0.0
        return value - model, 1.0

    def _received(self, sent: tuple[Any, ...], copies: list[Vector]) -> tuple[tuple[Any, ...], list[Vector]]:
        message, copies = list(sent), list(copies)
        places = [place for place, part in enumerate(sent) if isinstance(part, Vector | Move)]
        for slot, place in enumerate(places[: len(copies)]):
            part = sent[place]
            copies[slot] = moved(self.compressor, copies[slot], part) if isinstance(part, Move) else part
            message[place] = copies[slot]
        return tuple(message), copies

    def _coded(self, vector: Vector, terms: Terms, adds: bool) -> tuple[Coded, Vector]:
        """What is sent, and what the server will make of it."""
        compressor, bits = self.compressor, self.compressor.bits
        shared = grid.from_apart(terms.shared)
        code = encoded(compressor, vector, shared)
        if not adds or bits is None:
            sent = grid.apart(code, bits)
            return Coded(sent), decoded(compressor, grid.from_apart(sent), shared, vector)
        if terms.reach is None:
            ones = namespace(*vector.leaves).ones(len(jax.tree.leaves(code)), "float32")
            return Coded(None, grid.reported(code, ones, bits)), vector.zeros()
        sent = grid.rounded(code, terms.reach, bits)
        understood = decoded(compressor, grid.restored(sent, terms.reach, code), shared, vector)
        return Coded(sent, grid.reported(code, terms.reach, bits)), understood
