"""One client function over one group of clients, as a traced function."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedkeel.engines.compiled_site import CompiledSite
from fedkeel.engines.schedule import Group
from fedkeel.engines.store import Store
from fedkeel.exchange.ledger import payload_bytes
from fedkeel.exchange.reduce import EACH, MAX, MIN, TOTAL, Reduction, by_field, merge, weigh
from fedkeel.exchange.task import Task
from fedkeel.methods.site import Usage
from fedkeel.problems.draws import check_traceable
from fedkeel.vector import Array, Key, Tree, namespace

NOBODY = 2**31 - 1  # an index above every client's


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupReplies:
    """What a group returns. Apart from `total` and `bytes_each`, all has a leading axis over its clients."""

    total: Any
    memory: Tree
    tally: Array
    """Per client present: its rows' gradients and Hessians, and 1 if its reply was not finite."""
    bytes_each: int = field(metadata={"static": True})


class _Slice(NamedTuple):
    indices: Array
    present: Array
    memory: Tree


def _all_finite(tree: Tree) -> Any:
    return functools.reduce(operator.and_, (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)), True)


def run_group(
    store: Store,
    group: Group,
    task: Task,
    name: str,
    memory: Tree,
    message: Any,
    key: Key,
    check: bool = True,
) -> GroupReplies:
    """Without `check`, the tally does not say whose reply was not finite, which saves a pass over each."""
    turns, width = group.shape.turns, group.shape.width
    reply_bytes = 0

    def one(client: _Slice) -> tuple[Any, Any, Any]:
        nonlocal reply_bytes

        def served() -> tuple[Any, Tree, Usage]:
            site = CompiledSite(store, group.shape, client.indices, key)
            reply, kept = getattr(task, name)(site, client.memory, *message)
            return reply, kept, site.counts()

        if not task.built_in:
            check_traceable(served, f"{type(task).__name__}.{name}")
        reply, kept, usage = served()
        reply = jax.tree.map(jnp.asarray, reply)
        reply_bytes = payload_bytes(reply)
        tally = (
            jnp.stack([*usage[:2], 1 - jnp.asarray(not check or _all_finite(reply), int)]) * client.present
        )
        part = weigh(reply, store.weights[client.indices] * client.present)
        part = by_field(
            lambda how, v: jax.tree.map(lambda u: u * client.present, v) if how is TOTAL else v, part
        )
        return part, kept, tally

    @jax.jit  # so that asking for its shapes below does not trace it twice
    def side_by_side(clients: _Slice) -> tuple[Any, Any, Any]:
        if width == 1:
            outputs = jax.tree.map(lambda v: v[None], one(jax.tree.map(lambda v: v[0], clients)))
        else:
            outputs = jax.vmap(one)(clients)
        return by_field(_across_clients, outputs[0]), *outputs[1:]

    clients = _Slice(group.indices, group.present, memory)
    if turns == 1:
        total, memory, tally = side_by_side(clients)
        return GroupReplies(total, memory, tally, reply_bytes)

    def turn(total: Any, numbered: tuple[Any, _Slice]) -> tuple[Any, Any]:
        part, *rest = side_by_side(numbered[1])
        reduced, each = _apart(part)
        merged = merge(total, reduced, each=lambda *_: None)
        return jax.tree.map(
            lambda first, later: jnp.where(numbered[0] == 0, first, later), reduced, merged
        ), (each, *rest)

    clients = jax.tree.map(lambda v: v.reshape(turns, width, *v.shape[1:]), clients)
    shapes = _apart(side_by_side.eval_shape(jax.tree.map(lambda v: v[0], clients))[0])[0]
    total, stacked = jax.lax.scan(turn, jax.tree.map(jnp.zeros_like, shapes), (jnp.arange(turns), clients))
    each, memory, tally = jax.tree.map(lambda v: v.reshape(turns * width, *v.shape[2:]), stacked)
    return GroupReplies(
        by_field(lambda how, u, v: v if how is EACH else u, total, each), memory, tally, reply_bytes
    )


def _across_clients(how: Reduction, values: Any) -> Any:
    if how is EACH:
        return values
    reduce = jnp.max if how is MAX else jnp.min if how is MIN else jnp.sum
    return jax.tree.map(lambda v: reduce(v, axis=0), values)


def _apart(reply: Any) -> tuple[Any, Any]:
    """A reply's reduced fields, and its per-site ones."""
    reduced = by_field(lambda how, v: None if how is EACH else v, reply)
    return reduced, by_field(lambda how, v: v if how is EACH else None, reply)


def cohort_order(groups: list[Group], count: int) -> Any:
    """Where each of the `count` clients stands among the groups' places, taken end to end."""
    xp = namespace(groups[0].indices)
    places = xp.concatenate([xp.where(group.present, group.indices, NOBODY) for group in groups])
    return xp.argsort(places)[:count]


def in_cohort_order(total: Any, groups: list[Group], count: int) -> Any:
    """Put the per-site fields of groups merged in this order back in the order of the `count` clients."""
    if not jax.tree.leaves(_apart(total)[1]):
        return total
    order = cohort_order(groups, count)
    return by_field(lambda how, v: jax.tree.map(lambda u: u[order], v) if how is EACH else v, total)
