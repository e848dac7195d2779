"""What a compressor is, and the two that survive a secure sum."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.task import Task
from fedkeel.values import check_count, given_fields
from fedkeel.vector import Array, Tree

Shape = tuple[int, ...]

MOST_BITS = 16
EXPLORATION = 1e-3  # the share of noise in a new basis, so that no direction is left out for ever
POWER_STEPS = 2
ROUGH_SHARE = 1 / 4  # of the ranks of two updates
KEPT_LENGTH = 0.98  # of a move, by its factors; the rest follows in later rounds


class Compressor(Task):
    """How one array of an update becomes a short code. Subclasses are frozen dataclasses.

    What the code loses is kept at the client and added to its next update. The ledger counts the code's
    arrays at their own types.
    """

    linear: ClassVar[bool] = False
    """Whether the sum of codes is the code of the sum. Otherwise the server needs each site's code."""

    bits: int | None = None
    """The width to which each value of a code is then rounded; None leaves it as it is."""

    down: bool = False
    """Whether the server sends only `broadcast` of the model's move, where every client is present."""

    def encode(self, array: Array, shared: Tree) -> Tree:
        """Any pytree of arrays, whose shapes depend on that of `array` alone."""
        return array

    def decode(self, code: Tree, shared: Tree, shape: Shape) -> Array:
        return code

    def start(self, shape: Shape) -> Tree:
        """What the server and all clients share at first for an array of this shape."""
        return None

    def divided(self) -> tuple["Compressor", "Compressor"]:
        """Those whose `start` serves a fine and a rough update, at the bytes of two ordinary ones."""
        return self, self

    def advance(self, shared: Tree, total: Tree, generator: np.random.Generator) -> Tree:
        """What they share next, given the sum of the clients' codes. Only a linear compressor is asked."""
        return shared

    def broadcast(self, move: np.ndarray, generator: np.random.Generator) -> Tree:
        """The server's code, which need not add to any other."""
        return move

    def received(self, code: Tree, shape: Shape) -> Array:
        return code

    @property
    def label(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in given_fields(self).items())
        return f"{type(self).__name__}({settings})"


@dataclass(frozen=True)
class Quantize(Compressor):
    """Each value is rounded to a grid that all clients share, so that their whole numbers can be added.

    Args:
        bits: for each value, from 2 to 16. A secure sum of n sites takes ⌈log₂ n⌉ more.
        down: where every client is present, send the model's move at 8 bits in place of the model.
    """

    bits: int = 8
    down: bool = True

    linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check_bits(self.bits)


@dataclass(frozen=True)
class LowRank(Compressor):
    """Each weight matrix M is sent as MQ and MᵀP, for orthonormal P and Q that all clients share.

    The sums give the mean's projection on both subspaces, and show where the next P and Q should point.
    That is PowerSGD (Vogels et al., 2019) with both of its products in one exchange.

    Args:
        rank: an m × n matrix takes at most rank · (m + n) values. An array that this would not shorten is
            sent whole.
        bits: as in `Quantize`; None sends floats.
        down: where every client is present, send the factors of the model's move in place of the model.
    """

    rank: int = 4
    bits: int | None = 8
    down: bool = True

    linear: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("rank", self.rank)
        if self.bits is not None:
            _check_bits(self.bits)

    def start(self, shape: Shape) -> Tree:
        generator, bases = np.random.default_rng(0), self._bases(shape)
        return bases and tuple(_orthonormal(generator.normal(size=basis)) for basis in bases)

    def divided(self) -> tuple[Compressor, Compressor]:
        rough = math.ceil(2 * self.rank * ROUGH_SHARE)
        return replace(self, rank=2 * self.rank - rough), replace(self, rank=rough)

    def encode(self, array: Array, shared: Tree) -> Tree:
        if shared is None:
            return array
        p, q = shared
        matrix = array.reshape(len(p), len(q))
        return matrix @ q, matrix.T @ p

    def decode(self, code: Tree, shared: Tree, shape: Shape) -> Array:
        if shared is None:
            return code
        (p, q), (left, right) = shared, code
        return (p @ right.T + (left - p @ (p.T @ left)) @ q.T).reshape(shape)

    def advance(self, shared: Tree, total: Tree, generator: np.random.Generator) -> Tree:
        if shared is None:
            return None
        (p, q), (left, right) = shared, total
        return _turned(p, right, left, generator), _turned(q, left, right, generator)

    def broadcast(self, move: np.ndarray, generator: np.random.Generator) -> Tree:
        """A mean of decoded updates has a low rank. A move that has not, as after Adam, is sent whole."""
        if (bases := self._bases(move.shape)) is None:
            return move
        (rows, columns), ranks = zip(*bases, strict=True)
        if sum(ranks) * (rows + columns) >= move.size:
            return move
        matrix = move.reshape(rows, columns)
        right = generator.normal(size=(columns, sum(ranks))).astype(move.dtype)
        for _ in range(POWER_STEPS):
            left = np.linalg.qr(matrix @ right)[0]
            right = matrix.T @ left
        return (left, right) if np.linalg.norm(right) >= KEPT_LENGTH * np.linalg.norm(matrix) else move

    def received(self, code: Tree, shape: Shape) -> Array:
        return (code[0] @ code[1].T).reshape(shape) if isinstance(code, tuple) else code

    def _bases(self, shape: Shape) -> tuple[Shape, Shape] | None:
        """The shapes of P and Q for the squarest matrix that an array unfolds to, if they shorten it.

        Each product gets half the values, so the one that has the shorter columns gets more of them.
        """
        splits = [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))]
        rows, columns = min(splits, key=sum, default=(1, 1))
        short, long = sorted((rows, columns))
        if (values := self.rank * (rows + columns)) >= rows * columns:
            return None
        few = max(round(values / (2 * long)), 1)
        many = min((values - few * long) // short, short)
        return ((rows, few), (columns, many)) if rows <= columns else ((rows, many), (columns, few))


def _turned(basis: np.ndarray, along: np.ndarray, seen: np.ndarray, generator: np.random.Generator) -> Tree:
    """The next basis: the directions of `seen` that it lacked, and then its own that had most `along` them.

    Error feedback leaves the remainder outside the basis, so that is where the next one must look.
    """
    noise = generator.normal(size=seen.shape) / math.sqrt(seen.size)
    lacked = seen / (np.linalg.norm(seen) or 1) + EXPLORATION * noise
    lacked = np.linalg.svd(lacked - basis @ (basis.T @ lacked), full_matrices=False)[0]
    used = basis @ np.linalg.svd(along, full_matrices=False)[2].T
    return _orthonormal(np.hstack([lacked, used])[:, : basis.shape[1]])


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    return np.linalg.qr(columns)[0].astype(np.float32)


def _check_bits(bits: int) -> None:
    check_count("bits", bits, least=2)
    if bits > MOST_BITS:
        raise InputError(f"bits must be at most {MOST_BITS}, not {bits}")
