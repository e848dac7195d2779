"""The bill of communication and computation."""

import math
import operator
from collections import Counter
from typing import Any, NamedTuple

import jax

from fedkeel.exchange.integers import Integers, is_integers

SCALAR_BYTES = 8


class Ledger(NamedTuple):
    """Totals over all clients."""

    exchanges: int = 0
    gradient_evaluations: int = 0
    """Single-row gradients. A row's loss or Hessian-vector product counts as one."""
    hessian_evaluations: int = 0
    """Single-row Hessians."""
    bytes_up: int = 0
    bytes_down: int = 0

    def plus(self, other: "Ledger") -> "Ledger":
        return Ledger(*map(operator.add, self, other))

    def since(self, earlier: "Ledger") -> "Ledger":
        return Ledger(*map(operator.sub, self, earlier))


def payload_bytes(message: Any) -> int:
    """The size of the values in a message, without framing. A scalar or a fraction counts as 8 bytes."""
    return sum(map(_leaf_bytes, jax.tree.leaves(message, is_leaf=is_integers)))


def _leaf_bytes(leaf: Any) -> int:
    if isinstance(leaf, Integers):
        return leaf.nbytes
    if isinstance(leaf, str):
        return len(leaf.encode())
    if isinstance(leaf, Counter):
        return payload_bytes(list(leaf.items()))
    if isinstance(leaf, set | frozenset):
        return payload_bytes(list(leaf))
    shape = getattr(leaf, "shape", ())
    return math.prod(shape) * leaf.dtype.itemsize if shape else SCALAR_BYTES
