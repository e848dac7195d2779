"""Replies that declare how they are reduced over the sites."""

from __future__ import annotations

import enum
import functools
import operator
import typing
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.vector import namespace, scalar_for


class Reduction(enum.Enum):
    """How the sites' values of one field of a reply become the one value that the server sees."""

    MEAN = "the weighted mean over the sites that replied"
    SUM = "Σ p_i · value over the sites that replied, with p_i a site's weight among all sites"
    TOTAL = "the plain sum, of numbers, arrays, or the counts in a `Counter`"
    MAX = "the largest, element by element"
    MIN = "the smallest, element by element"
    UNION = "the union of sets"
    EACH = "one value per site, in the sites' order"


MEAN, SUM, TOTAL, MAX, MIN, UNION, EACH = Reduction

Join = Callable[[Any, Any], Any]

_NOT_ADDED: dict[Reduction, Join] = {
    MAX: lambda a, b: namespace(a, b).maximum(a, b),
    MIN: lambda a, b: namespace(a, b).minimum(a, b),
    UNION: operator.or_,
}


@functools.cache
def reductions(reply_type: type) -> tuple[Reduction, ...]:
    """The declared reduction of each field of a reply."""
    hints = typing.get_type_hints(reply_type, include_extras=True)
    declared = [
        getattr(hints[name], "__metadata__", [None])[0] for name in getattr(reply_type, "_fields", ())
    ]
    if not declared or not all(isinstance(reduction, Reduction) for reduction in declared):
        raise InputError(
            f"a client must reply with a NamedTuple whose fields each declare a reduction, "
            f"as in `change: Annotated[Vector, MEAN]`; {reply_type.__name__} does not"
        )
    return tuple(declared)


def by_field(function: Callable[..., Any], reply: Any, *others: Any) -> Any:
    """A reply whose fields are `function(reduction, field, *fields of others)`."""
    kind: Any = type(reply)
    return kind(*map(function, reductions(kind), reply, *others))


def not_summed(reply: Any) -> list[str]:
    """The fields that hold something other than a sum, and so show sites apart."""
    kind: Any = type(reply)
    declared = zip(reply._fields, reductions(kind), reply, strict=True)
    return [name for name, how, value in declared if how not in (MEAN, SUM, TOTAL) and jax.tree.leaves(value)]


def _scaled(operation: Callable[[Any, Any], Any], tree: Any, factor: Any) -> Any:
    return jax.tree.map(lambda leaf: operation(leaf, scalar_for(leaf, factor)), tree)


def weigh(reply: Any, weight: Any) -> Any:
    """One site's part of the reduced reply."""
    return by_field(lambda how, v: _scaled(operator.mul, v, weight) if how in (MEAN, SUM) else v, reply)


def merge(a: Any, b: Any, *, each: Join = operator.iadd, add: Join = operator.add) -> Any:
    """Two parts as one. `each` joins the values that are kept per site, and `add` the sums."""
    return by_field(
        lambda how, u, v: each(u, v) if how is EACH else jax.tree.map(_NOT_ADDED.get(how, add), u, v), a, b
    )


def finish(total: Any, share: Any) -> Any:
    """The reply that the server sees, given the merged parts and the weight of the sites behind them."""
    return by_field(lambda how, v: _scaled(operator.truediv, v, share) if how is MEAN else v, total)


def gather(replies: Iterable[tuple[Any, Any]]) -> Any:
    """Merge (reply, weight) pairs in the order given, holding one at a time. EACH fields become lists."""
    listed = (by_field(lambda how, v: [v] if how is EACH else v, weigh(*pair)) for pair in replies)
    return functools.reduce(merge, listed)


def stack(reply: Any) -> Any:
    """Turn each list of per-site values into one value with a leading axis over the sites."""

    def stacked(*leaves: Any) -> Any:
        return namespace(*leaves).stack([v if isinstance(v, jax.Array) else np.asarray(v) for v in leaves])

    return by_field(lambda how, v: jax.tree.map(stacked, *v) if how is EACH else v, reply)
