"""Telling which sites' replies have the form that can be reduced. NumPy would broadcast many that do not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from fedkeel.exchange import wire
from fedkeel.exchange.pieces import Buffer
from fedkeel.exchange.reduce import EACH, UNION, by_field
from fedkeel.vector import Vector

MALFORMED = "its reply was malformed"


class Read(NamedTuple):
    """A decoded reply, with what must be alike in the replies of its kind."""

    reply: Any
    form: Hashable
    kind: Hashable = None


def read(
    site: str,
    body: Buffer,
    form: Callable[[str, Any], Hashable],
    model: Vector | None = None,
    kind: Callable[[Any], Hashable] = lambda reply: None,
) -> Read | None:
    """None for a reply that has no form, for which `form(site, reply)` may raise anything."""
    try:
        reply = wire.decode(body, model)
        return Read(reply, form(site, reply), kind(reply))
    except (ValueError, TypeError, AttributeError, KeyError, IndexError, NameError):
        return None


def well_formed(bodies: Mapping[str, Read | None]) -> tuple[dict[str, Any], dict[str, str]]:
    """The replies that have the form of most of their kind, and a cause for each of the others."""
    replies, kinds = {}, defaultdict[Hashable, dict[str, Hashable]](dict)
    for site, each in bodies.items():
        if each is not None:
            replies[site], kinds[each.kind][site] = each.reply, each.form
    causes = {site: MALFORMED for site in bodies if site not in replies}
    for forms in filter(None, kinds.values()):
        (usual, count), *others = Counter(forms.values()).most_common(2)
        if others and others[0][1] == count:
            causes |= dict.fromkeys(forms, "its reply has another shape than others'")
        else:
            causes |= {site: MALFORMED for site, own in forms.items() if own != usual}
    return {site: reply for site, reply in replies.items() if site not in causes}, causes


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
    leaves = [0 if isinstance(leaf, Counter) else leaf for leaf in leaves]
    if not all(map(_is_real, leaves)):
        raise TypeError("only real numbers can be reduced")
    return structure, tuple(np.shape(leaf)[skip_axes:] for leaf in leaves)


def _is_real(leaf: Any) -> bool:
    array = np.asarray(leaf)
    return (
        all(isinstance(v, Real) for v in array.flat)
        if array.dtype == object
        else array.dtype.kind not in "USc"
    )


def require(condition: Any) -> None:
    if not condition:
        raise ValueError(MALFORMED)
