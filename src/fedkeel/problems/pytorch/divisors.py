"""The divisors of a PyTorch loss, as its dispatcher reports them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from fedkeel.problems.arrays import form
from fedkeel.problems.divisor import Divisors, is_even, one_rows_part
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.operators import IGNORED_CLASS, MEAN
from fedkeel.problems.pytorch.translate import Dispatch
from fedkeel.problems.trial import spaced, split, telling_places
from fedkeel.vector import Batch

LAZY_SAMPLE = 20
READ_AT_ONCE = 32
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Divisions(Dispatch):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []
        self.plain = True
        """Whether all are those of a cross-entropy with its defaults."""
        self.by_model = False
        self._means: dict[int, tuple[torch.Tensor, int]] = {}  # by id: each is kept, with its count
        self._read_values = False  # from then on, Python's numbers and the shapes may come from the rows

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__.rstrip("_")
        by = None
        if name in ("nll_loss_forward", "nll_loss2d_forward"):
            if args[3] == MEAN:
                # Counted here, since 16 bits would round PyTorch's own count.
                self.found.append(float((args[1] != args[4]).sum() if args[2] is None else result[1]))
                self.plain &= args[2] is None and args[4] == IGNORED_CLASS
        elif name in ("div", "reciprocal") or (name == "pow" and np.isscalar(args[1]) and args[1] == -1):
            by = self._from_rows(args[name == "div"])
        elif name == "mean" and not result.ndim and not args[0].requires_grad:
            self._means[id(result)] = result, args[0].numel()
        elif self._read_values and name.endswith(("mean", "_loss", "entropy", "logits")) and not result.ndim:
            by = args[0].numel()
        if by is not None:
            self.found.append(float(by))
            self.plain = False
        self._read_values |= not READS_VALUES.isdisjoint(function.tags)
        return result

    def _from_rows(self, by: Any) -> float | None:
        """A divisor as a sum over rows, if it is one number that no parameter moves."""
        if not isinstance(by, torch.Tensor):
            return by if self._read_values else None
        self.by_model |= by.requires_grad
        if by.requires_grad or not by.numel() or (by.numel() > 1 and any(by.stride())):
            return None
        return float(by.flatten()[0]) * self._means.get(id(by), (by, 1))[1]


class TorchDivisors(Divisors):
    """Where all of the module's output depends on its parameters, only the loss is run on each row."""

    def __init__(self, objective: TorchLoss) -> None:
        self.objective, self.plain, self.samples_lazy = objective, True, True
        self._outputs: dict[str, Any] = {}  # by the inputs' form: one that serves for any such, or None
        self._by_target: dict[tuple[Any, ...], np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_outputs": {}}

    def of_batch(self, batch: Batch) -> np.ndarray:
        return np.array(self._divisions(batch).found[::-1])

    def follow_the_model(self, batch: Batch) -> bool:
        return self._divisions(batch).by_model

    def _divisions(self, batch: Batch) -> _Divisions:
        network, shapes = self.objective.network, _shapes(batch)
        replica, (inputs, targets) = network.replica(), network.tensors(jax.tree.map(np.array, batch))
        with self.objective.seeded(), replica.evaluating(), torch.enable_grad(), _Divisions() as divisions:
            if self._outputs.get(shapes) is None:
                output = replica.output(inputs)
                serves = not divisions.found and all(map(_is_trained, tree_leaves(output)))
                self._outputs[shapes] = _copy(output) if serves else None
            else:
                output = _copy(self._outputs[shapes])
            network.loss_of(output, targets)
        self.plain &= divisions.plain
        return divisions

    def of_rows(self, client: Batch, which: int) -> np.ndarray:
        """A plain cross-entropy that ignores no target in a client's telling rows is taken to ignore none."""
        rows, lazy = data.count_rows(client), isinstance(client, data.Lazy)
        if self.plain and (self.samples_lazy or not lazy):
            sample = spaced(rows, LAZY_SAMPLE) if lazy else self._telling(client)
            if is_even(counts := np.array(list(self._each(client, sample, which)))) and counts[0]:
                return np.full(rows, counts[0])
        in_module = any(output is None for output in self._outputs.values())
        if self.plain and in_module and (found := self._by_labels(client, which)) is not None:
            return found
        return np.array(list(self._each(client, np.arange(rows), which)))

    def _by_labels(self, client: Batch, which: int) -> np.ndarray | None:
        """Each row's labels that are not ignored, if a sample shows that the module divides by those.

        That spares running the module on every row. A language model does not predict the first label.
        """
        rows, counts = data.count_rows(client), []
        for piece in split(rows, READ_AT_ONCE):
            if len(targets := jax.tree.leaves(self.objective.take(client, piece)[1])) != 1:
                return None
            counted = np.reshape(data.as_array(targets[0]), (len(piece), -1)) != IGNORED_CLASS
            counts.append([counted.sum(axis=1), counted[:, 1:].sum(axis=1)])
        guesses = np.concatenate(counts, axis=1, dtype=float)
        sample = np.unique([*spaced(rows), *guesses.argmin(axis=1), *guesses.argmax(axis=1)])
        found = list(self._each(client, sample, which))
        return next((guess for guess in guesses if np.array_equal(guess[sample], found)), None)

    def _telling(self, client: Batch) -> np.ndarray:
        by_target = all(output is not None for output in self._outputs.values())
        return np.array(telling_places([client[1] if by_target else client]))[:, 1]

    def _each(self, client: Batch, rows: np.ndarray, which: int) -> Iterator[float]:
        for piece in (rows[at] for at in split(len(rows), READ_AT_ONCE)):
            batch = jax.tree.map(data.as_array, self.objective.take(client, piece))
            shapes, targets = _shapes(data.take(batch, [0, 0])), jax.tree.leaves(batch[1])
            for row in range(len(piece)):
                key = (shapes, *(column[row].tobytes() for column in targets))
                if (parts := self._by_target.get(key)) is None:
                    parts = self._of_row(batch, row)
                    if self._outputs[shapes] is not None:
                        self._by_target[key] = parts
                yield parts[which] if which < len(parts) else 0.0  # it may not divide where nothing counts

    def _of_row(self, batch: Batch, row: int) -> np.ndarray:
        found = {copies: self.of_batch(data.take(batch, [row] * copies)) for copies in (2, 4)}
        shared = min(map(len, found.values()))
        return one_rows_part(lambda copies: found[copies][:shared])


def _shapes(batch: Batch) -> str:
    return str((data.count_rows(batch), form(batch)))


def _is_trained(leaf: object) -> bool:
    return leaf is None or (isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.ndim > 0)


def _copy(output: Any) -> Any:
    return tree_map(lambda leaf: leaf if leaf is None else leaf.detach().requires_grad_().clone(), output)
