"""A private copy of the user's module, into which a model's values are loaded."""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedkeel.errors import InputError
from fedkeel.exchange.spill import LEAST_BYTES
from fedkeel.problems.pytorch import outputs
from fedkeel.problems.pytorch.attention import AttentionKernels
from fedkeel.problems.pytorch.crew import stop_if_told
from fedkeel.problems.pytorch.data import as_array, count_rows
from fedkeel.problems.pytorch.reader import Collate, Reader
from fedkeel.problems.pytorch.refusals import check_hooks, check_modes
from fedkeel.vector import Vector


class Network:
    """The module as it was given. Each thread computes on a `Replica` of its own."""

    stateful = True
    """Whether `forward` may change the module's Python attributes. Each client then gets a fresh copy."""
    other_generators = True
    """Whether the module or a dataset may draw from Python's or NumPy's global generator."""
    doubles_lone_rows = False
    """Whether a batch of one row is passed twice over, as a module that calls `squeeze()` needs."""

    reads_rows = False
    """Whether clients were given row by row, so that a held-out list of dicts is one client too."""
    reads_on_any_thread = True
    """Whether its datasets give other threads the rows that they give the user's."""
    narrows_inputs = False
    """Whether floating inputs are given in the 16 bits of a backbone that does not convert them."""

    channels_last: Sequence[int] = ()
    """The places of the parameters that local steps hold in that layout."""
    activations = 0.0
    """The values that it computes for each row."""
    attention: AttentionKernels | None = None
    """Held by a module that uses a fused attention kernel."""

    unused: tuple[bool, ...] = ()
    """For each parameter, whether the trial rows gave it no gradient. Without branches, no rows do."""

    def __init__(
        self, module: nn.Module, loss: Callable[[Any, Any], Any] | None, device: Any, collate: Collate | None
    ) -> None:
        check_modes()
        if not isinstance(module, nn.Module):
            raise InputError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise InputError("a TorchScript module cannot be copied for training; give the plain module")
        if isinstance(loss, type):
            raise InputError(f"loss is the class {loss.__name__}; give {loss.__name__}()")
        if not (loss is None or callable(loss)):
            raise InputError(f"loss must be a function loss(output, target), not {type(loss).__name__}")
        if not (collate is None or callable(collate)):
            raise InputError(f"collate must be a function of a list of rows, not {type(collate).__name__}")
        check_hooks(module)
        self.module, self.was_training = _copied(module), module.training
        if not module.training:  # otherwise the parts that the user set to evaluation stay so
            self.module.train()
        trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if not trainable:
            raise InputError("the module has no parameter that requires a gradient")
        for name, parameter in trainable.items():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"parameter {name} has no shape yet; call the module on one batch first")
            if parameter.dtype not in (torch.float32, torch.float64, torch.bfloat16):
                raise InputError(f"parameter {name} is {parameter.dtype}; train it in float32 or bfloat16")
        first = next(iter(trainable.values()))
        self.names = sorted(trainable)  # the order of a dict's leaves in JAX
        self.dtype = torch.promote_types(first.dtype, torch.float32)
        self.half = next((p.dtype for p in self.module.parameters() if p.dtype in outputs.HALVES), None)
        try:
            self.device = torch.empty(0, device=device or first.device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"PyTorch cannot use the device {device!r}: {error}") from None
        check_modes(self.device.type)
        self.module.to(self.device)
        self.loss = copy.deepcopy(loss).to(self.device) if isinstance(loss, nn.Module) else loss
        self.signature = inspect.signature(self.module.forward)
        self.takes_logits = loss is not None and outputs.is_pytorchs(loss)
        self.reader = Reader(dict(self.signature.parameters), collate, loss is None, not self.takes_logits)
        self.local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, local=threading.local())

    def frozen(self, changing: Container[str]) -> dict[str, np.ndarray]:
        """The tensors that no run sends: frozen parameters, constant buffers and plain attributes."""
        module = self.module
        tensors: dict[str, torch.Tensor] = {
            name: value for name, value in module.named_parameters() if not value.requires_grad
        }
        tensors |= {name: value for name, value in module.named_buffers() if name not in changing}
        for path, part in module.named_modules():
            if not (self.stateful or part._forward_pre_hooks):  # pruning computes a weight in such a hook
                tensors |= {
                    f"{path}.{name}": v for name, v in vars(part).items() if isinstance(v, torch.Tensor)
                }
        return {name: as_array(value.to_dense()) for name, value in tensors.items()}

    def params(self) -> dict[str, np.ndarray]:
        return {name: as_array(self.module.get_parameter(name).contiguous()) for name in self.names}

    def replica(self) -> Replica:
        """This thread's replica, as it was last left."""
        return getattr(self.local, "replica", None) or self.fresh()

    def fresh(self) -> Replica:
        module = _copied(self.module, shared=[p for p in self.module.parameters() if not p.requires_grad])
        for part in module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False  # whole gradients are sent in any case
        self.local.replica = Replica(self, module)
        return self.local.replica

    def cleared(self) -> Replica:
        """A replica that holds no Python state of an earlier client."""
        return self.fresh() if self.stateful else self.replica()

    def loaded(self, x: Vector, buffers: Any) -> Replica:
        return self.cleared().load(x, buffers)

    def trained(self, x: Vector, buffers: Any) -> nn.Module:
        module = Replica(self, _copied(self.module)).load(x, buffers).module
        return module if self.was_training else module.eval()

    def tensor(self, value: Any) -> Any:
        """An array on the device, with its floating type made the module's."""
        if isinstance(value, np.ndarray | np.generic):
            value = torch.from_dlpack(
                np.asarray(value) if min(value.strides, default=0) >= 0 else value.copy()
            )
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self.device, self.dtype if value.is_floating_point() else None)

    def tensors(self, tree: Any) -> Any:
        return jax.tree.map(self.tensor, tree)

    def loss_of(self, output: Any, targets: Any) -> torch.Tensor:
        return (self.loss or outputs.own_loss)(
            outputs.logits(output) if self.takes_logits else output, targets
        )

    def output(self, forward: Callable[..., Any], inputs: Any) -> Any:
        stop_if_told()
        if self.narrows_inputs:
            inputs = jax.tree.map(lambda v: v.to(self.half) if v.is_floating_point() else v, inputs)
        positional, named = self._arguments(inputs)
        output = forward(*positional, **named)
        return outputs.widened(output) if self.half else output

    def _arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A dict or a tuple is spread over the arguments of `forward` if it fits, or else passed whole."""
        if isinstance(inputs, dict | tuple):
            spread = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
            with contextlib.suppress(TypeError):
                self.signature.bind(*spread[0], **spread[1])
                return spread
        return (inputs,), {}

    @contextlib.contextmanager
    def own_random_state(self) -> Iterator[None]:
        """Leave the user's random number generators as they were."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda")
            )
            if self.other_generators:
                stack.callback(random.setstate, random.getstate())
                stack.callback(np.random.set_state, np.random.get_state(legacy=False))
            yield

    def seed(self, key: Any) -> None:
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(int(key))
        if self.other_generators:
            random.seed(int(key))
            np.random.seed([int(key), 1])  # so that no two of the three give one stream


def _copied(module: nn.Module, shared: Sequence[torch.Tensor] = ()) -> nn.Module:
    """A deep copy with the gradient hooks, and the computed weights that pruning or `weight_norm` leave."""
    memo = {id(tensor): tensor for tensor in shared}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    copied = copy.deepcopy(module, memo)
    for old, new in zip(module.parameters(), copied.parameters(), strict=True):
        for hook in (old._backward_hooks or {}).values() if old.requires_grad else ():
            new.register_hook(hook)
    return copied


class Replica:
    def __init__(self, network: Network, module: nn.Module) -> None:
        self.network, self.module = network, module
        self.parameters = [module.get_parameter(name) for name in network.names]
        # These share the parameters' memory. But bfloat16 would lose small steps, so it has a wider copy.
        self.values = [p.detach().to(torch.promote_types(p.dtype, torch.float32)) for p in self.parameters]
        self._narrow = [
            (p, v) for p, v in zip(self.parameters, self.values, strict=True) if p.dtype != v.dtype
        ]
        self.training = [part for part in module.modules() if part.training]
        self.batch_norms = [part for part in self.training if isinstance(part, _BatchNorm)]

    def load(self, x: Vector, buffers: Any) -> Replica:
        self.rejoin()
        for value, leaf in zip(self.values, x.leaves, strict=True):
            value.copy_(self.network.tensor(np.asarray(leaf)))
        for name, leaf in (buffers or {}).items():
            self.module.get_buffer(name).copy_(self.network.tensor(np.asarray(leaf)))
        self.round_values()
        return self

    def rejoin(self) -> None:
        """Take over what `forward` assigned to a parameter's `.data`, as a max-norm constraint does."""
        for parameter, value in zip(self.parameters, self.values, strict=True):
            if parameter.data_ptr() != value.data_ptr() and parameter.dtype is value.dtype:
                parameter.data = value.copy_(parameter.detach())

    def taken(self) -> list[torch.Tensor]:
        """Its values, to keep. Large ones are not copied: the thread makes another replica next time."""
        if sum(value.nbytes for value in self.values) < LEAST_BYTES:
            return [value.clone(memory_format=torch.contiguous_format) for value in self.values]
        self.network.local.replica = None
        return [value.contiguous() for value in self.values]

    def round_values(self) -> None:
        """Called once `values` have changed."""
        for parameter, value in self._narrow:
            parameter.detach().copy_(value)

    def held(self, like: Any) -> Any:
        """The module's buffers that `like` names."""
        return like and {name: self.module.get_buffer(name) for name in like}

    def buffers(self, like: Any) -> Any:
        """Copies of those."""
        return jax.tree.map(lambda tensor: as_array(tensor).copy(), self.held(like))

    def output(self, inputs: Any) -> Any:
        return self.network.output(self.module, inputs)

    def loss(self, batch: Any) -> torch.Tensor:
        if not (self.batch_norms or self.network.doubles_lone_rows) or count_rows(batch) > 1:
            return self.network.loss_of(self.output(batch[0]), batch[1])
        if self.network.doubles_lone_rows:
            batch = jax.tree.map(lambda v: torch.cat([v, v]) if isinstance(v, torch.Tensor) else v, batch)
        with _evaluating(self.batch_norms):  # one row has no variance, so it takes the running statistics
            return self.network.loss_of(self.output(batch[0]), batch[1])

    def gradients(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """Zero for a parameter that gets none, which the network notes as unused."""
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        self.network.local.unused = tuple(gradient is None for gradient in found)
        pairs = zip(self.values, found, strict=True)
        # Even a conversion that does nothing would hand Python's lock to another thread.
        return [
            torch.zeros_like(v) if g is None else g if g.dtype is v.dtype else g.to(v.dtype) for v, g in pairs
        ]

    def derivatives(self, value: torch.Tensor, **graph: Any) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(value, self.parameters, materialize_grads=True, **graph)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with _evaluating(self.training), torch.no_grad():
            yield


@contextlib.contextmanager
def _evaluating(parts: list[Any]) -> Iterator[None]:
    modes = [part.training for part in parts]
    for part in parts:
        part.training = False
    try:
        yield
    finally:
        for part, mode in zip(parts, modes, strict=True):
            part.training = mode
