"""A module's loss as a JAX function, by recording the operators that PyTorch's dispatcher reports.

An unknown operator, such as a branch on a value, leaves the module to PyTorch itself.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.problems.jax_state import ANY_KEY, StatefulLoss
from fedkeel.problems.pytorch.data import as_array
from fedkeel.problems.pytorch.network import Network
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.operators import PLAIN, TRAINING, Operators, Untranslatable
from fedkeel.randomness import coins, fold
from fedkeel.vector import Batch, Key, Tree, Vector

DRAW = "bernoulli_"  # how dropout fills its mask
DRAWING = (DRAW, "gru")  # the operators that take keys
UNSEEN = ("numpy", "tolist", "__array__", "register_hook", "data_ptr", "__set__")
MOST_OPERATORS = 1000  # which take some ten seconds to compile


class Slot(NamedTuple):
    """An input or an earlier result, by the identity that its tensor had while it was recorded."""

    number: int


class Dispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled by PyTorch, and importing its compiler takes a second


class KeyedMasks(Dispatch):
    """Gives PyTorch the dropout masks that a replay with this key has."""

    def __init__(self, key: Key) -> None:
        super().__init__()
        self.keys = (fold(key, number) for number in itertools.count())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.ops.aten.bernoulli_.float:
            return function(*args, **(kwargs or {}))
        return args[0].copy_(torch.as_tensor(coins(next(self.keys), tuple(args[0].shape), *args[1:])))


class Recorder(Dispatch):
    def __init__(self, inputs: list[torch.Tensor], operators: Operators) -> None:
        super().__init__()
        self.inputs, self.operators = [id(tensor) for tensor in inputs], operators
        self.alive = {id(tensor): tensor for tensor in inputs}  # so that no identity is used twice
        self.stale: set[int] = set()
        self.varying = set(self.alive)  # the tensors that depend on an input or on a draw
        self._within = False
        self.steps: list[tuple[str, Any, list[int]]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensors = function.overloadpacket.__name__, _tensors((args, kwargs))
        if self._within or (name not in self.operators and self._gives_a_constant(function, tensors)):
            return function(*args, **(kwargs or {}))
        if name == DRAW and function is not torch.ops.aten.bernoulli_.float:
            raise Untranslatable(name)
        return self.record(name, function, args, kwargs)

    def record(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Run this as one step, whatever operators it is made of."""
        tensors = _tensors((args, kwargs))
        if name not in self.operators:
            raise Untranslatable(name)
        if len(self.steps) == MOST_OPERATORS:
            raise Untranslatable("too many operators")
        if not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise Untranslatable("no_grad, which a replay would differentiate through")
        arguments = jax.tree.map(self._argument, (args, kwargs or {}))
        if name.endswith("_"):
            self._overwrite(args[0])
        self._within = True
        result = function(*args, **(kwargs or {}))
        self._within = False
        outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
        if name == "native_batch_norm":  # it also writes its running statistics, which it does not return
            outputs += tuple(args[3:5])
        self.alive.update((id(output), output) for output in outputs if output is not None)
        if name in DRAWING or any(id(tensor) in self.varying for tensor in tensors):
            self.varying.update(id(output) for output in outputs if output is not None)
        self.steps.append((name, arguments, [id(output) for output in outputs]))
        return result

    def _gives_a_constant(self, function: Any, tensors: list[torch.Tensor]) -> bool:
        """As it does for positions or a causal mask. PyTorch computes those, with no translation."""
        pure = not function._schema.is_mutable and torch.Tag.nondeterministic_seeded not in function.tags
        fixed = (self.varying | self.stale).isdisjoint(map(id, tensors))
        return self.operators is TRAINING and pure and fixed

    def _overwrite(self, tensor: torch.Tensor) -> None:
        """A replay changes this tensor alone, so the other views of its memory must not be read again."""
        if id(tensor) not in self.alive:
            raise Untranslatable("a write to a tensor that outlives the step")
        memory = tensor.untyped_storage()
        self.stale |= {i for i, v in self.alive.items() if v is not tensor and v.untyped_storage() is memory}

    def _argument(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and id(value) in self.alive):
            return value
        if id(value) in self.stale:
            raise Untranslatable("a view of memory that was written in place")
        return Slot(id(value))

    def replay(self, inputs: list[Any], key: Key, wanted: Any) -> Any:
        """The values that the tensors `wanted` end with, given these inputs."""
        values = dict(zip(self.inputs, inputs, strict=True))
        keys = (fold(key, number) for number in itertools.count())

        def value(argument: Any) -> Any:
            return values[argument.number] if isinstance(argument, Slot) else as_array(argument)

        for name, arguments, outputs in self.steps:
            args, kwargs = jax.tree.map(value, arguments, is_leaf=lambda node: isinstance(node, Slot))
            kwargs |= {"keys": keys} if name in DRAWING else {}
            results = self.operators[name](*args, **kwargs)
            results = results if isinstance(results, tuple | list) else (results,)
            values.update(zip(outputs, results, strict=True))
        return jax.tree.map(lambda tensor: value(self._argument(tensor)), wanted)


class Calls(TorchFunctionMode):
    """What the dispatcher does not see: reading or assigning a tensor's values, and a GRU as a whole."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in UNSEEN:
            raise Untranslatable(function.__name__)
        if function is torch.gru:
            return self.recorder.record("gru", function, args, kwargs)
        return function(*args, **(kwargs or {}))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [value for value in jax.tree.leaves(tree) if isinstance(value, torch.Tensor)]


@dataclass(frozen=True)
class Translated:
    """`loss(params, batch)` in JAX. The module runs on zeros once for each shape that JAX traces."""

    network: Network

    def __call__(self, params: Tree, batch: Batch) -> Any:
        return self.replayed(PLAIN, params, batch, None, ANY_KEY)[0]

    def replayed(self, operators: Operators, params: Tree, batch: Batch, buffers: Tree, key: Key) -> Any:
        """The loss, and the buffers after it."""
        replica, floating = self.network.replica(), jax.tree.leaves(params)[0].dtype
        # Signed integers are recorded as int64, where `.long()` does nothing, so they are replayed wide too.
        batch = jax.tree.map(lambda v: v.astype({"f": floating, "i": int}.get(v.dtype.kind, v.dtype)), batch)
        zeros = jax.tree.map(lambda v: np.zeros(v.shape, np.int64 if v.dtype.kind == "i" else v.dtype), batch)
        tensors, held = self.network.tensors(zeros), replica.held(buffers)
        recorder = Recorder(jax.tree.leaves((replica.parameters, tensors, held)), operators)
        with torch.enable_grad(), Calls(recorder), KeyedMasks(ANY_KEY), recorder:
            loss = replica.loss(tensors)
        if not recorder.stale.isdisjoint(map(id, replica.parameters)):
            raise Untranslatable("a write to a parameter")
        return recorder.replay(jax.tree.leaves((params, batch, buffers)), key, (loss, replica.held(buffers)))


@dataclass(frozen=True)
class TranslatedLoss(JaxLoss):
    """A module of plain layers. It trains on the compiled engine, and leaves held-out scores to PyTorch."""

    function: Translated

    @property
    def unused(self) -> tuple[bool, ...]:
        return self.function.network.unused

    def engine(self, problem: Any) -> str:
        return "compiled"

    def for_scoring(self) -> TorchLoss:
        return TorchLoss(self.function.network, random=False, separable=True)


@dataclass(frozen=True, eq=False)
class TranslatedStep(StatefulLoss):
    """A module in training, with its dropout and running statistics, for a compiled local loop."""

    function: Translated

    @property
    def unused(self) -> tuple[bool, ...]:
        return self.function.network.unused

    def _both(self, x: Vector, batch: Batch) -> tuple[Any, Any]:
        return self.function.replayed(TRAINING, x.tree, batch, self.buffers, self.key)
