"""Telling which sites' replies have the form that can be reduced. NumPy would broadcast many that do not."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from fedkeel.exchange import wire
from fedkeel.exchange.reduce import EACH, UNION, by_field
from fedkeel.vector import Vector

MALFORMED = "its reply was malformed"


def well_formed(
    bodies: Mapping[str, bytes], form: Callable[[str, Any], Hashable], model: Vector | None = None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The decoded replies that have the form of most, and a cause for each of the others.

    `form(site, reply)` may raise anything for a reply that has none.
    """
    replies, forms = {}, {}
    for site, body in bodies.items():
        try:
            reply = wire.decode(body, model)
            forms[site], replies[site] = form(site, reply), reply
        except (ValueError, TypeError, AttributeError, KeyError, IndexError, NameError):
            continue
    ranked = Counter(forms.values()).most_common(2)
    if len(ranked) == 2 and ranked[0][1] == ranked[1][1]:
        return {}, {
            site: "its reply has another shape than others'" if site in forms else MALFORMED
            for site in bodies
        }
    good = {site: reply for site, reply in replies.items() if forms[site] == ranked[0][0]}
    return good, {site: MALFORMED for site in bodies if site not in good}


def reply_form(reply: Any, each: Callable[[Any], Hashable]) -> Hashable:
    """What must be alike in replies that are reduced together. `each` gives that of a per-site field."""

    def of_field(how: Any, value: Any) -> Hashable:
        if how is UNION:
            return jax.tree.structure(value), all(
                isinstance(v, set | frozenset) for v in jax.tree.leaves(value)
            )
        return each(value) if how is EACH else tree_form(value)

    return tuple(by_field(of_field, reply)), type(reply).__qualname__


def tree_form(tree: Any, skip_axes: int = 0) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    if any(np.asarray(leaf).dtype.kind in "OUSc" for leaf in leaves):
        raise TypeError("only real numbers can be reduced")
    return structure, tuple(np.shape(leaf)[skip_axes:] for leaf in leaves)


def require(condition: Any) -> None:
    if not condition:
        raise ValueError(MALFORMED)
