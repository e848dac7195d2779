"""What one training step shows of a module, besides its loss."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import nn

from fedkeel.errors import InputError
from fedkeel.problems.draws import moves_a_generator
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.network import Network
from fedkeel.problems.pytorch.refusals import check_graph, check_hooks
from fedkeel.vector import Batch, Tree, Vector

FAULTS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
BROADCAST = "Using a target size"  # PyTorch's warning that it compares each output with every target
SAMPLED = 1000  # values of each frozen parameter, which may be too large to copy
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Behaviour(NamedTuple):
    draws: bool
    other_generators: bool
    """Whether it draws from Python's or NumPy's generator."""
    buffers: Tree
    """The buffers that it changes, at their start."""
    stateful: bool
    """Whether it changes the module's Python attributes."""
    stateful_loss: bool
    """Whether the loss changes attributes of its own, which all threads would share."""
    hooked: bool
    own_backward: bool
    """Whether it runs a `torch.autograd.Function`."""
    fused_attention: bool
    activations: float
    """The values that it computes from the parameters for each row."""
    unused: tuple[bool, ...]
    """For each trainable parameter, whether the loss does not reach it."""

    @property
    def recordable(self) -> bool:
        """Whether the operators of its forward pass say all that it does."""
        return not (self.other_generators or self.stateful or self.hooked or self.own_backward)


def observe(network: Network, batch: Batch, original: nn.Module, client: str) -> Behaviour:
    """Take the loss of a batch on a fresh copy of the user's module, `original`."""
    replica, tensors = network.fresh(), network.tensors(batch)
    module = replica.module
    buffers = {key: (value._version, value.clone()) for key, value in module.named_buffers()}
    attributes, of_loss = _attributes(module), _attributes(network.loss)
    with network.own_random_state(), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", BROADCAST)
        network.seed(0)  # so that a module with random branches is always seen the same way
        own, others = torch.get_rng_state(), _other_random_states()
        try:
            loss = replica.loss(tensors)
        except (*FAULTS, UserWarning) as error:
            raise InputError(f"loss(module(inputs), targets) fails on client {client}: {error}") from error
        other_generators = others != _other_random_states()
        draws = other_generators or network.device.type != "cpu" or not own.equal(torch.get_rng_state())
    if not isinstance(loss, torch.Tensor) or loss.ndim or not loss.requires_grad:
        raise InputError("loss must return one number that depends on the parameters: the batch's mean")
    nodes = list(_graph(loss))
    check_hooks(module)  # which `forward` may have added
    check_graph(nodes)
    used = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    if name := next((name for name, value in original.named_parameters() if id(value) in used), None):
        raise InputError(
            f"the loss reads {name} from your module, but it is a copy that trains. For a penalty, give the "
            "method weight_decay=, or have forward return the penalty beside its output"
        )
    changed = {
        key: data.as_array(buffers[key][1])
        for key, value in module.named_buffers()
        if key in buffers and (value._version != buffers[key][0] or not value.equal(buffers[key][1]))
    }
    parts = [*module.modules(), *module.parameters()]
    return Behaviour(
        draws,
        other_generators,
        changed or None,
        stateful=_changed(attributes, module),
        stateful_loss=_changed(of_loss, network.loss),
        hooked=any(getattr(part, kind, None) for part in parts for kind in HOOKS)
        or bool(nn.modules.module._has_any_global_hook()),
        own_backward=any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes),
        fused_attention=any("ScaledDotProduct" in node.name() for node in nodes),
        activations=_activations(nodes, data.count_rows(batch)),
        unused=tuple(id(parameter) not in used for parameter in replica.parameters),
    )


def fails_on_a_lone_row(network: Network, batch: Batch) -> bool:
    """As it does where `squeeze()` takes the rows' axis with the outputs'."""
    row = network.tensors(jax.tree.map(lambda column: column[:1], batch))
    with network.own_random_state(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", BROADCAST)
        try:
            network.replica().loss(row)
        except (*FAULTS, UserWarning):
            return True
    return False


def check_frozen(network: Network, x: Vector, buffers: Tree, batch: Batch) -> None:
    """All clients share the frozen parameters, so one that keeps changing would mix their training."""
    frozen = {name: p for name, p in network.module.named_parameters() if not p.requires_grad}

    def samples() -> dict[str, bytes]:
        flat = {name: p.detach().to_dense().flatten() for name, p in frozen.items()}
        return {name: data.as_array(v[:: len(v) // SAMPLED + 1]).tobytes() for name, v in flat.items()}

    def written() -> str | None:
        before = samples()
        with network.own_random_state(), torch.enable_grad():
            network.loaded(x, buffers).loss(network.tensors(batch))
        return next((name for name, sample in samples().items() if sample != before[name]), None)

    if frozen and written() and (name := written()):  # a constraint such as `max_norm` settles at once
        raise InputError(
            f"forward keeps changing the frozen parameter {name}, as a moving average would, but frozen "
            "parameters are never sent; hold it as a buffer and update that in place"
        )


def draws_privately(network: Network, batch: Batch) -> bool:
    """Whether the loss moves a generator that some user's code holds. A replay would repeat one draw."""

    def loss() -> None:
        with torch.no_grad(), network.own_random_state():
            network.replica().loss(network.tensors(batch))

    return moves_a_generator(loss)


def _changed(attributes: list[tuple[Any, Any]], holder: object) -> bool:
    return [mark for mark, _ in attributes] != [mark for mark, _ in _attributes(holder)]


def _attributes(holder: object) -> list[tuple[Any, Any]]:
    """For each attribute, a mark that changes with it, and its value, kept so that no id is reused."""

    def mark(value: Any) -> Any:
        if isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, list | dict | set):
            return id(value), len(value)
        return id(value), value._version if isinstance(value, torch.Tensor) else None

    holder = getattr(holder, "__self__", holder)  # of a method
    parts = holder.modules() if isinstance(holder, nn.Module) else [holder]
    return [(mark(value), value) for part in parts for value in getattr(part, "__dict__", {}).values()]


def _graph(loss: torch.Tensor) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def _activations(nodes: list[Any], rows: int) -> float:
    sizes = (math.prod(output.shape) for node in nodes for output in node._input_metadata)
    return sum(size for size in sizes if size % rows == 0) / rows


def _other_random_states() -> tuple[Any, ...]:
    state = np.random.get_state(legacy=False)
    return random.getstate(), state["state"]["pos"], state["state"]["key"][0], state["has_gauss"]
